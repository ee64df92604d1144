"""With HIP's own library and headers, and with no library at all."""

import ctypes
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from . import stand_in

_OPEN = """
import sys
import coopmat as cm
cm.target("gfx942")
assert not {"pyhip", "llvmlite.binding"} & set(sys.modules)
%s
assert not [device for device in cm.devices() if device.name.startswith("hip")]
try:
    cm.device("hip:0")
except cm.DeviceError as error:
    print(error)
"""


def _python(code):
    hidden = os.environ | {"HIP_VISIBLE_DEVICES": "-1"}
    return subprocess.check_output([sys.executable, "-c", code], text=True, env=hidden)


@pytest.fixture
def library(need, monkeypatch):
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders += [f"{folder}/hip" for folder in folders if folder]  # where `make tools` puts it
    monkeypatch.setenv("LD_LIBRARY_PATH", os.pathsep.join(folders))
    need(any(Path(folder, "libamdhip64.so").exists() for folder in folders), "HIP's runtime")


def test_without_the_library_there_are_no_gpus_and_the_error_says_what_to_install():
    missing = """
import ctypes
ctypes.cdll.LoadLibrary = lambda name: ctypes.CDLL(f"/nowhere/{name}")"""

    said = _python(_OPEN % missing)

    assert "Install ROCm" in said and "emu:gfx942" in said


@pytest.mark.slow
def test_the_real_library_without_a_gpu_says_so(library):
    said = _python(_OPEN % "")

    assert "hipErrorNoDevice" in said and "/dev/kfd" in said


_FROM_PYHIP = """
import ctypes, json
from pyhip import hip
kind = hip.hipDeviceProperties
facts = {f"offsetof(P, {x.lstrip('_')})": getattr(kind, x).offset for x, *_ in kind._fields_}
facts["sizeof(P)"] = ctypes.sizeof(kind)
facts |= {error.__name__: code for code, error in hip.hipExceptions.items()}
facts |= {name: getattr(hip, name) for name in ("hipMemcpyHostToDevice", "hipMemcpyDeviceToHost")}
print(json.dumps(facts))
"""

_C_TYPES = {
    ctypes.c_int: "int",
    ctypes.c_uint: "unsigned",
    ctypes.c_size_t: "size_t",
}


@pytest.mark.slow
def test_pyhip_and_the_stand_in_agree_with_hips_headers(library, need):
    triton = need(importlib.util.find_spec("triton"), "Triton, which carries HIP's headers")
    include = Path(triton.origin).parent / "backends/amd/include"
    facts = [*json.loads(_python(_FROM_PYHIP)).items(), *stand_in.CONSTANTS.items()]
    facts += [(f"offsetof(P, {name})", offset) for name, offset in stand_in.PROPERTIES.items()]
    lines = ["#include <hip/hip_runtime_api.h>", "#include <hip/hip_deprecated.h>"]
    # The symbol without a version, which pyhip calls, fills the structure of before ROCm 6.
    lines += ["#include <stddef.h>", "typedef hipDeviceProp_tR0000 P;"]
    lines += [f'_Static_assert((size_t)({fact}) == {n}, "{fact}");' for fact, n in facts]
    # A call with the stand-in's own types compiles only if their number and kinds are HIP's.
    for name, function in vars(stand_in.Runtime).items():
        if name.startswith("hip"):
            types = [_C_TYPES.get(kind, "void *") for kind in function.__annotations__.values()]
            given = ", ".join(f"{kind} x{i}" for i, kind in enumerate(types))
            passed = ", ".join(f"x{i}" for i in range(len(types)))
            lines.append(f"void call_{name}({given}) {{ {name}({passed}); }}")
    flags = ["-fsyntax-only", "-Werror=int-conversion", "-Werror=implicit-function-declaration"]
    command = [need(shutil.which("cc"), "a C compiler"), *flags, "-D__HIP_PLATFORM_AMD__"]

    done = subprocess.run(
        [*command, "-I", include, "-xc", "-"],
        input="\n".join(lines),
        text=True,
        capture_output=True,
    )

    assert len(facts) > 100
    assert done.returncode == 0, done.stderr

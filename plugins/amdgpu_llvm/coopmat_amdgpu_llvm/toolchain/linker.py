"""From an object file to a code object that HIP can load, by LLVM's linker."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import coopmat as cm

_OLDEST = 19
_INSTALL = (
    "Install ROCm, or lld-19 with apt, or lld from conda-forge. If it is not on PATH, set "
    "COOPMAT_LLD to its ld.lld. The .source of a kernel, sim: and emu: work without it."
)


def _candidates() -> list[str]:
    if chosen := os.environ.get("COOPMAT_LLD"):
        names = [chosen]
    else:
        rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
        names = [f"{rocm}/llvm/bin/ld.lld", "ld.lld", f"{sys.prefix}/bin/ld.lld"]
        names += [f"ld.lld-{version}" for version in range(_OLDEST, _OLDEST + 8)]
    return [path for path in map(shutil.which, names) if path]


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise cm.UnsupportedError(f"cannot run {command[0]}: {error}", hint=_INSTALL) from None


@functools.cache
def _version(path: str) -> int:
    found = re.search(r"LLD (\d+)", _run(path, "--version").stdout)
    return int(found[1]) if found else 0


def find() -> tuple[str, int]:
    """The linker's path and major version."""
    candidates, problem = _candidates(), "none was found"
    for path in candidates:
        if _version(path) >= _OLDEST:
            return path, _version(path)
        problem = f"{path} is {f'version {_version(path)}' if _version(path) else 'not one'}"
    raise cm.UnsupportedError(
        f"machine code for AMD GPUs needs ld.lld {_OLDEST} or later, and {problem}", hint=_INSTALL
    )


def link(code: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        given, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        given.write_bytes(code)
        # LLVM compiles a misspelt intrinsic as a call, which only --no-undefined catches.
        done = _run(find()[0], "-shared", "--no-undefined", "--threads=1", given, "-o", linked)
        if done.returncode:
            first = next(iter(done.stderr.splitlines()), f"it exited with {done.returncode}")
            hint = "If it is older than the chip, upgrade it. Otherwise this is our bug."
            raise cm.UnsupportedError(f"the linker refused the kernel: {first}", hint=hint)
        return linked.read_bytes()

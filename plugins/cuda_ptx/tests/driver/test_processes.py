"""How a whole program starts and ends."""

import importlib.util
import os
import subprocess
import sys

import pytest

STAND_IN = f"from {__package__} import stand_in; stand_in.install()"


@pytest.fixture
def run(pytestconfig):
    def run(*lines):
        done = subprocess.run(
            [sys.executable, "-W", "error", "-c", "\n".join(lines)],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # for a machine that has a real GPU
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_without_a_gpu_none_is_listed_and_each_name_says_why(run):
    printed = run(
        "import sys, coopmat as cm",
        "cm.target('sm_80'), cm.Array.of([1])",
        "assert 'cuda.bindings' not in sys.modules",
        "from coopmat_cuda_ptx.device import present",
        "assert present() == []",
        "for name in 'cuda', 'cuda:1', 'pycuda:0':",
        "    try: cm.device(name)",
        "    except cm.DeviceError as error: print(error)",
    )

    assert printed.count("the NVIDIA driver") == printed.count("device='cpu'") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver needs Linux")
def test_without_pycuda_its_device_says_what_to_install(run):
    printed = run(
        STAND_IN,
        "import sys, coopmat as cm",
        "sys.modules['pycuda'] = None",
        "try: cm.device('pycuda')",
        "except cm.DeviceError as error: print(error)",
    )

    assert "pip install pycuda" in printed


def test_a_program_ends_quietly_with_its_arrays_alive(run, need):
    need(importlib.util.find_spec("pycuda"), "PyCUDA")

    printed = run(
        STAND_IN,
        "import atexit",
        "atexit.register(lambda: print([x.numpy().tolist() for x in held[:2]]))",
        "import coopmat as cm",
        "held = [cm.device('cuda').array([1]), cm.device('pycuda').array([2])]",
        "import pycuda.autoinit",
        "held.append(cm.device('pycuda').array([3]))",
    )

    assert printed == "[[1], [2]]\n"

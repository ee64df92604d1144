"""The conformance suite on each driver, and its modules under the validators."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .tools import PROFILES

pytestmark = pytest.mark.slow

VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
    "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error,warn",
}


def python(*arguments, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, **pipes
    ).stdout


def conform(*arguments, **environment):
    """What was said on the way, and how many cases passed."""
    output = python(Path(__file__).with_name("conform.py"), *arguments, **environment)
    *said, last = output.splitlines()
    assert last.startswith("{"), output
    counts = json.loads(last)
    assert set(counts) <= {"passed", "unsupported"}, output
    return said, counts["passed"]


def test_lavapipe_conforms_and_the_validation_layer_is_silent(lavapipe, need):
    empty_buffer = "import coopmat; coopmat.device('vulkan:0').create(0, 1)"
    need("VUID" in python("-c", empty_buffer, **VALIDATION), "Vulkan's validation layer")

    said, passed = conform("vulkan:0", **VALIDATION)

    assert said == []
    assert passed > 300


def test_wgpu_conforms(open_driver):
    open_driver("webgpu:0")

    assert conform("webgpu:0")[1] > 250


def test_listing_devices_leaves_triton_loadable(open_driver, need):
    open_driver("webgpu:0")
    need(importlib.util.find_spec("triton"), "Triton")

    assert python("-c", "import coopmat; coopmat.devices(); import triton; print(1)").endswith(
        "1\n"
    )


def test_dawns_subgroup_matrices_conform(open_driver):
    open_driver("wgsl-dawn-lavapipe")

    assert conform("wgsl-dawn-lavapipe", "quick", "^row/|/cells/|/chain/|^block/pipe")[1] > 12


@pytest.mark.parametrize("target", [name for name in PROFILES if name.startswith("spirv")])
def test_modules_pass_spirv_val(need, target):
    need(shutil.which("spirv-val"), "spirv-val")

    assert conform(target, "quick", "^row/|/cells/|^(block|matmul|atomic|control)/")[1] > 30

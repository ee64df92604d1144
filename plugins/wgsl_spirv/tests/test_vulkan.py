import ctypes
import gc
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat_wgsl_spirv.vulkan import api, queue

from .tools import copy


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_without_a_driver_nothing_is_listed_or_said_and_opening_says_why(tmp_path):
    code = """
import sys, coopmat as cm
ours = [x.name for x in cm.devices() if x.name.startswith(("vulkan", "webgpu"))]
print(ours, "wgpu" in sys.modules)
try:
    cm.device("vulkan")
except cm.DeviceError as error:
    print(error.cause)
"""

    said = python(code, VK_DRIVER_FILES=str(tmp_path / "none.json"))

    assert said == "[] False\nthere is no vulkan:0: the driver shows 0 GPUs\n"


@pytest.mark.parametrize("name", ["vulkan:", "vulkan:-1", "vulkan:x", "vulkan:99", "webgpu:0:0"])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(cm.DeviceError, match="there is no"):
        cm.device(name)


@pytest.mark.slow
def test_a_software_driver_is_not_the_default_even_without_the_cpu_plugin(lavapipe):
    code = """
import coopmat as cm, coopmat.plugin
coopmat.plugin.plugins().manager.unregister(name="cpu_llvm")
print(cm.device().evidence)
"""

    assert python(code, PYTHONWARNINGS="ignore") in ("simulated\n", "hardware\n")


@pytest.mark.slow
def test_lavapipes_own_properties_are_its_offline_profile(lavapipe):
    assert lavapipe.target.name == "spirv-lavapipe"


@pytest.mark.slow
def test_our_structs_are_laid_out_as_in_vulkans_header(need, tmp_path):
    validator = need(shutil.which("spirv-val"), "the tools")
    include = Path(validator).parents[1] / "include"
    need((include / "vulkan").is_dir() and shutil.which("cc"), "Vulkan's headers and a compiler")
    header = (include / "vulkan" / "vulkan_core.h").read_text()
    inner = {
        "PhysicalDeviceFeatures2": lambda name: f"features.{name}",
        "PhysicalDeviceProperties2": lambda name: (
            f"properties.{'limits.' * name.startswith('max')}{name}"
        ),
    }
    facts = []
    for name, struct in vars(api).items():
        if isinstance(struct, type) and api.Struct in struct.__bases__:
            facts.append(f"sizeof(Vk{name}) == {ctypes.sizeof(struct)}")
            for field, _ in struct._fields_[2 * (struct.kind is not None) :]:
                if field[0] != "_":
                    path = inner.get(name, str)(field)
                    facts.append(f"offsetof(Vk{name}, {path}) == {getattr(struct, field).offset}")
            if struct.kind is not None:
                spelt = "_?".join(name.upper())
                assert re.search(rf"VK_STRUCTURE_TYPE_{spelt} = {struct.kind},", header), name
    lines = [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    (tmp_path / "check.c").write_text("\n".join(["#include <vulkan/vulkan_core.h>", *lines]))

    subprocess.run(["cc", "-fsyntax-only", "-I", include, tmp_path / "check.c"], check=True)
    assert len(facts) > 150


@pytest.mark.slow
def test_an_array_larger_than_the_staging_buffer_goes_there_and_back(lavapipe):
    values = np.arange(queue._STAGING_BYTES // 2 + 3, dtype=np.int32)

    assert_array_equal(lavapipe.array(values).numpy(), values)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.slow
def test_ten_thousand_launches_on_new_arrays_leak_nothing(lavapipe):
    source = lavapipe.array(np.arange(1024, dtype=np.int32))

    def launch(count):
        for _ in range(count):
            copy.launch(source, out := lavapipe.empty(1024, cm.i32))
        assert_array_equal(out.numpy(), source.numpy())
        gc.collect()

    launch(500)
    # The list of all objects takes megabytes itself, so none is made between the two sizes.
    before = np.array([len(gc.get_objects()), len(lavapipe._buffers), resident_bytes()])
    launch(10_000)
    size = resident_bytes()
    grown = np.array([len(gc.get_objects()), len(lavapipe._buffers), size]) - before

    assert (grown <= [100, 0, 1 << 20]).all(), grown  # a buffer each would be 40 MB


@pytest.mark.slow
def test_webgpu_keeps_no_uploads_of_arrays_that_are_gone(open_driver):
    device, values = open_driver("webgpu:0"), np.ones(4 << 20, np.uint8)
    device.array(values)
    before = resident_bytes()

    for _ in range(50):
        device.array(values)

    assert resident_bytes() - before < 10 * values.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("submitted", [True, False])
def test_ctrl_c_in_a_submission_leaves_later_results_right(lavapipe, submitted):
    code = f"""
import numpy as np, coopmat as cm
gpu, values = cm.device("vulkan:0"), np.ones((256, 256), np.float32)
a, out = gpu.array(values), gpu.array(0 * values)
cm.matmul(a, a)
vk, submit = gpu.queue.vk, gpu.queue.vk.QueueSubmit

def interrupted(*arguments):
    vk.QueueSubmit = submit
    if {submitted}:
        submit(*arguments)
    raise KeyboardInterrupt

vk.QueueSubmit = interrupted
try:
    cm.matmul(a, a, out=out)
except KeyboardInterrupt:
    print({{float(x) for _ in range(20) for x in np.unique(out.numpy())}})
"""

    assert python(code) == ("{256.0}\n" if submitted else "{0.0}\n")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vulkan:0", "webgpu:0"])
def test_what_a_kernel_prints_last_is_not_lost_at_exit(open_driver, name):
    open_driver(name)
    code = f"""
import coopmat as cm

@cm.kernel
def say(x: cm.Tensor):
    if cm.thread_id() == 0:
        x[0] = 1
        print("last words")

say.launch(cm.device("{name}").empty(1, cm.i32))
"""

    assert "last words\n" in python(code)

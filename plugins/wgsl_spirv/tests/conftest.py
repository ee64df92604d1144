import contextlib
import copy
import dataclasses
import shutil
import subprocess

import pytest

import coopmat as cm
from coopmat_wgsl_spirv import profiles, webgpu
from coopmat_wgsl_spirv.vulkan import device as vulkan_device

from .dawn import Dawn

# A bare one is the same driver, told to do without all that is optional.
DRIVERS = ["vulkan:0", "vulkan:bare", "webgpu:0", "webgpu:bare", "wgsl-dawn-lavapipe"]


@pytest.fixture(scope="session")
def open_driver(need):
    opened = {}

    def open_it(name):
        kind = name.partition(":")[0]
        if name.startswith("wgsl"):
            find = ["node", "-e", "require.resolve('webgpu')"]
            need(shutil.which("node") and not subprocess.run(find).returncode, "Dawn")
            dawn = Dawn(name)
            stack.enter_context(dawn.node)
            return dawn
        present = vulkan_device.present() if kind == "vulkan" else webgpu.present()
        need(present, f"the device {kind}:0")
        whole = cm.device(f"{kind}:0")
        if name.endswith(":0"):
            return whole
        if kind == "webgpu":
            return webgpu.WebGpu(name, whole.adapter, profiles.OFFLINE["wgsl"])
        physical = copy.copy(whole.physical)
        modes = physical.profile.float_modes
        physical.profile = dataclasses.replace(profiles.OFFLINE["spirv"], float_modes=modes)
        return vulkan_device.Vulkan(name, physical)

    def cached(name):
        if name not in opened:
            opened[name] = open_it(name)
        return opened[name]

    with contextlib.ExitStack() as stack:
        yield cached


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow) for name in DRIVERS])
def driver(request, open_driver):
    return open_driver(request.param)


@pytest.fixture
def lavapipe(open_driver, need):
    device = open_driver("vulkan:0")
    need(device.evidence == "software driver" and device.target.mma, "lavapipe as vulkan:0")
    return device

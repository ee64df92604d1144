"""What `cm.matmul` does by default with thin results, few rows and many small products."""

import ctypes
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import testing
from coopmat_wgsl_spirv.shader.interface import Interface
from coopmat_wgsl_spirv.vulkan.physical import Physical

from .tools import PROFILES, integers, product

# The shapes of a and b.
SHAPES = {
    "few-rows": ((3, 80), (80, 250)),
    "few-columns": ((250, 80), (80, 3)),
    "many-small": ((70, 7, 5), (70, 5, 8)),
}


@pytest.fixture(params=["vulkan:0", "webgpu:0"])
def gpu(request, open_driver):
    return open_driver(request.param)


@pytest.mark.parametrize("target", PROFILES)
@pytest.mark.parametrize("shape", [(1, 1, 32768), (1, 32768, 2), (4096, 8, 8)], ids=str)
def test_a_tile_is_no_larger_than_the_product_needs(target, shape):
    batch, m, n = shape
    a, b = cm.TensorSpec((batch, m, 256), cm.f16), cm.TensorSpec((batch, 256, n), cm.f16)

    compiled = cm.matmul.compile(a, b, target=target)

    rows, cols = map(int, compiled.notes[0].split("x")[:2])
    assert (rows <= 16, cols <= 16) == (m <= 8, n <= 8)
    assert Interface.of_source(compiled.source).threads <= rows * cols // 2


@pytest.mark.slow
@pytest.mark.parametrize("case", SHAPES)
def test_small_tiles_give_the_product(gpu, case, monkeypatch):
    monkeypatch.setattr(gpu, "workers", 4)
    a, b = (integers(*shape) for shape in SHAPES[case])

    assert_array_equal(cm.matmul(a, b, out_dtype=cm.f32, device=gpu), product(a, b))


@pytest.mark.slow
def test_a_thin_result_is_split_along_k_and_has_the_same_bits_every_time(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "workers", 8)
    a, b = np.random.default_rng(0).standard_normal((2, 8, 4096), np.float32)
    tile = cm.Shape(8, 8, 16)
    asked = [cm.matmul(a, b.T, device=gpu, schedule=cm.Schedule(tile, 1, splits=n)) for n in (1, 8)]

    results = [cm.matmul(a, b.T, device=gpu) for _ in range(4)]

    testing.assert_matmul_close(results[0], a, b.T, target=gpu.target)
    assert all(x.tobytes() == asked[1].tobytes() != asked[0].tobytes() for x in results)


@pytest.mark.slow
def test_a_software_driver_has_a_worker_for_each_cpu(gpu, lavapipe):
    assert gpu.workers == os.cpu_count()


class Pretending:
    """Lavapipe's commands, but as a GPU of that type, which may count its cores."""

    def __init__(self, vk, device_type, structure_type, offset):
        self.vk, self.answers = vk, (device_type, structure_type, offset)

    def GetPhysicalDeviceProperties2(self, handle, reference):
        device_type, structure_type, offset = self.answers
        self.vk.GetPhysicalDeviceProperties2(handle, reference)
        head = reference._obj
        head.deviceType = device_type
        if head.pNext and ctypes.c_uint32.from_address(head.pNext).value == structure_type:
            ctypes.c_uint32.from_address(head.pNext + offset).value = 46


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "answers", "expected"),
    [
        ("VK_NV_shader_sm_builtins", (2, 1000154001, 16), 46),
        ("VK_AMD_shader_core_properties2", (2, 1000227000, 20), 46),
        ("VK_ARM_shader_core_builtins", (1, 1000497001, 24), 46),
        ("VK_NV_shader_sm_builtins", (2, None, 0), 32),
        ("none", (2, None, 0), 32),
        ("none", (1, None, 0), 16),
    ],
)
def test_workers_are_the_drivers_count_or_else_assumed(lavapipe, extension, answers, expected):
    physical = Physical(Pretending(lavapipe.physical.vk, *answers), lavapipe.physical.handle)
    physical._offered = [extension]

    assert physical.workers == expected

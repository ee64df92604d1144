"""The emulator on LLVM IR from Triton, which is known to be right on the hardware."""

import importlib
import importlib.util
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat.sdk import Region
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emulator import Entry

from ..tools import integers, product

pytestmark = pytest.mark.slow


@pytest.fixture
def kernels(need, monkeypatch, tmp_path):
    need(importlib.util.find_spec("triton"), "Triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    return importlib.import_module(".triton_kernels", __package__)


def _run(compiled, target, arrays, numbers=(), blocks=1):
    memory = [Region.at("an array", x.ctypes.data, x.nbytes) for x in arrays]
    arguments = [*(x.ctypes.data for x in arrays), *numbers, 0, 0]  # it adds two unused pointers
    entry = Entry(compiled.asm["llir"], Chip.named(target))
    entry.launch(arguments, (blocks, 1, 1), 4, memory, compiled.metadata.shared)


@pytest.mark.parametrize(
    ("target", "size", "dtype"),
    [
        *((target, 0, cm.f16) for target in ("gfx1100", "gfx1201", "gfx90a", "gfx942")),
        ("gfx942", 16, cm.f16),
        *((target, 0, cm.bf16) for target in ("gfx1100", "gfx1201")),
        *((target, 0, cm.i8) for target in ("gfx1100", "gfx1201", "gfx942")),
        ("gfx1201", 0, cm.e4m3),
        ("gfx942", 0, cm.e4m3fnuz),
        ("gfx942", 16, cm.f32),
        ("gfx942", 16, cm.f64),
    ],
)
@pytest.mark.parametrize("buffers", [False, True], ids=["pointers", "buffers"])
def test_tritons_gemm_gives_the_product(kernels, target, size, dtype, buffers):
    m, n, k = 144, 176, 112
    a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype)
    c = np.zeros((m, n), np.int32 if dtype is cm.i8 else float if dtype is cm.f64 else np.float32)
    compiled = kernels.compile_gemm(target, size, str(dtype), buffers)

    _run(compiled, target, [a, b, c], [m, n, k], blocks=4)

    assert re.search("amdgcn.(wmma|mfma)", compiled.asm["llir"])
    assert_array_equal(c, product(a, b))


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201", "gfx942"])
def test_our_buffer_descriptors_are_tritons(kernels, target):
    square = cm.TensorSpec((64, 64), cm.f16)
    ours = cm.matmul.compile(square, square, target=target).source
    theirs = kernels.compile_gemm(target, 0, "f16", True).asm["llir"]

    fields = re.compile(r"buffer\.rsrc.*(i16 0, i64 \d+, i32 \d+)")
    assert set(fields.findall(ours)) == set(fields.findall(theirs)) != set()


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize(
    "types", [(cm.e4m3, cm.e2m1), (cm.e2m1, cm.e2m1), (cm.e5m2, cm.e4m3)], ids=str
)
def test_tritons_block_scaled_product_is_right_on_gfx950(kernels, size, types):
    values = [integers(64, 128, dtype=dtype, seed=i) for i, dtype in enumerate(types)]
    scales = [2.0 ** integers(64, 4, seed=i).astype(float) for i in range(2)]
    stored = [x.view(np.uint8) for x in values]
    stored = [x[:, ::2] | x[:, 1::2] << 4 if t.bits == 4 else x for x, t in zip(stored, types)]
    c = np.zeros((64, 64), np.float32)
    compiled = kernels.compile_scaled(size, *map(str, types))

    _run(compiled, "gfx950", [*stored, *(x.astype(cm.e8m0.numpy) for x in scales), c])

    a, b = (x.astype(float) * scale.repeat(32, 1) for x, scale in zip(values, scales))
    assert f"mfma.scale.f32.{size}x" in compiled.asm["llir"]
    assert_array_equal(c, a @ b.T)

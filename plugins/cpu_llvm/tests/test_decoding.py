"""Narrow and block-scaled weights, by each way of decoding them."""

import re

import numpy as np
import pytest

import coopmat as cm
from coopmat_cpu_llvm import machine, processors

LEVELS = [x for x in ("avx2", "sse2") if processors.named(x).features <= processors.host().features]


def operands(name, m, k, dtype=cm.f32):
    random = np.random.default_rng(0)
    block, scales = (16, [0x30, 0x3C, 0x40]) if name == "nvfp4" else (32, [126, 127, 129])
    fp4 = name.endswith("4")
    data = random.integers(0, 256 if fp4 else 64, (23, cm.cdiv(k, 2) if fp4 else k), np.uint8)
    factors = np.uint8(random.choice(scales, (23, cm.cdiv(k, block))))
    w = cm.Quantized.from_parts(name, data, factors, shape=(23, k))
    return random.integers(-4, 5, (m, k)).astype(dtype.numpy), w


def check(device, x, w):
    found = cm.matmul(x, w.T, out_dtype=cm.f32, device=device)

    np.testing.assert_array_equal(found, x.astype(float) @ w.dequantize(device="sim:generic").T)


@pytest.mark.parametrize("device", ["sim:host", *(f"cpu:{level}" for level in LEVELS)])
@pytest.mark.parametrize(("name", "m"), [("mxfp4", 1), ("nvfp4", 3)])
def test_every_code_meets_its_own_cell_and_scale(device, name, m):
    check(device, *operands(name, m, 301))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp6_e2m3"])
def test_the_simulator_decodes_to_bf16_as_the_processor_does(name):
    check("sim:host", *operands(name, 2, 75, cm.bf16))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [cm.f32, cm.bf16], ids=str)
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxfp6_e2m3"])
def test_so_it_does_in_registers_in_lines_and_in_panels(name, dtype):
    for m, k in ((1, 301), (9, 301), (70, 301), (70, 2)):
        check("cpu", *operands(name, m, k, dtype))


@pytest.mark.parametrize("dtype", [cm.e4m3, cm.e5m2, cm.e3m2, cm.e2m3], ids=str)
def test_every_code_of_a_small_float_has_its_value(dtype):
    codes = np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy)

    found = cm.matmul(np.ones((1, 1), np.float32), codes[None], device="cpu")

    np.testing.assert_array_equal(found[0], codes.astype(np.float32))


@pytest.mark.parametrize("level", ["avx512", "avx2"])
def test_cells_are_looked_up_by_a_permute(level):
    x, w = operands("mxfp4", 1, 301)

    compiled = cm.matmul.compile(x, w.T, target=f"host-{level}")

    assert "4-bit cells: by a table in a register" in compiled.notes
    assert re.search("vperm(ps|d)", machine.assembly(compiled))


@cm.kernel
def scaled(a: cm.Tensor, b: cm.Tensor, scales: cm.Tensor, out: cm.Tensor, tile: cm.Const):
    acc = cm.Fragment.full(cm.Role.ACC, tile, 0, cm.f32)
    for a_tile, b_tile in cm.pipeline(a, b, tile=tile):
        cm.block_mma(a_tile, b_tile, acc, a.dtype, scales=(None, scales), scale_block=4)
    cm.store(out, acc)


@pytest.mark.parametrize("rows", [2, 20])
def test_a_scale_past_the_tile_s_depth_is_not_applied(rows):
    a, b = np.ones((rows, 8), np.float32), np.ones((8, 16), cm.e4m3.numpy, "F")
    scales, out = np.full((4, 16), np.nan, cm.e4m3.numpy), np.zeros((rows, 16), np.float32)
    scales[:2] = 2

    scaled.launch(a, b, scales, out, cm.Shape(rows, 16, 8), device="cpu")

    assert (out == 16).all()

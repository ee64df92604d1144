"""Operands with strides on both sides of where picking from a run gives way to single loads."""

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing


def spread(array, step):
    """With that step along its rows, and gaps that would spoil a sum."""
    poison = np.nan if array.dtype.kind in "fV" else 99
    view = np.full((len(array), array.shape[1] * step), poison, array.dtype)[:, ::step]
    view[...] = array
    return view


@pytest.mark.parametrize("dtype", [cm.f32, cm.bf16, cm.i8], ids=str)
def test_every_stride_gives_its_own_cells(dtype):
    for k in (6, 7, 17, 63, 131):
        a, b, _ = testing.exact_inputs(1, 23, k, dtype)
        for step in (2, 3, 4, 5, 8, 9, 16, 17):
            testing.assert_matmul_equal(cm.matmul(a, spread(b.T, step).T, device="cpu"), a, b)


@pytest.mark.parametrize("device", ["cpu", "sim:host"])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
def test_short_lines_of_scaled_cells_are_picked_with_their_scales(name, device):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (5, 3)).astype(np.float32)
    for pitch in (3, 4, 5, 16, 17):  # bytes from one line of cells to the next, and of scales
        data = rng.integers(0x30, 0x48, (41, pitch), np.uint8)[:, : 2 if name == "nvfp4" else 3]
        one = 0x38 if name == "nvfp4" else 127
        scales = (one + rng.integers(0, 3, (41, pitch), np.uint8))[:, :1]
        w = cm.Quantized.from_parts(name, data, scales, shape=(41, 3))

        np.testing.assert_array_equal(cm.matmul(x, w.T, device=device), x @ w.dequantize().T)

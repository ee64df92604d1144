"""Conversions on the bits, against ml_dtypes and NumPy."""

import numpy as np
import pytest

import coopmat as cm
from coopmat import dtypes

NARROW = [
    dtype for dtype in dtypes.BY_NAME.values() if dtype.is_narrow_float and dtype is not cm.tf32
]
# The first converts no narrow type by itself. The second converts f16 and bf16.
on_both = pytest.mark.parametrize("device", ["cpu:sse2", "emu:sm_80"])


@cm.kernel
def convert(xs: cm.Tensor, out: cm.Tensor):
    i = cm.block_id() * cm.warp_size() + cm.thread_id()
    if i < len(xs):
        out[i] = xs[i]


def converted(xs, dtype, device):
    if device == "cpu:sse2" and "AVX" not in cm.target("host").description:
        device = "cpu"
    out = np.empty(len(xs), dtype)
    convert.launch(xs, out, grid=cm.cdiv(len(xs), cm.device(device).target.lanes), device=device)
    return out


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def assert_same(found, expected):
    with np.errstate(invalid="ignore"):
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(expected)]) for x in (found, expected)))


@on_both
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_narrow_value_widens(dtype, device):
    assert_same(converted(every_value(dtype), np.float32, device), every_value(dtype))


@on_both
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrowing_rounds_to_nearest_even_at_every_boundary(dtype, device):
    with np.errstate(all="ignore"):
        values = np.unique(every_value(dtype).astype(np.float64))
        values = values[np.isfinite(values)]
        beyond = values[-1] + (values[-1] - values[-2]) / 2
        ties = np.append((values[1:] + values[:-1]) / 2, [beyond, -beyond]).astype(np.float32)
        around = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
        xs = np.concatenate(
            [values, ties, *around, [0, -0.0, 1e38, np.inf, -np.inf, np.nan]], dtype=np.float32
        )
        expected = xs.astype(dtype.numpy)

    assert_same(converted(xs, dtype.numpy, device), expected)


def test_f64_and_integers_are_rounded_once(device):
    just_above_a_tie = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40])
    assert converted(just_above_a_tie, np.float16, device)[0] == 1 + 2.0**-10
    assert converted(just_above_a_tie, cm.bf16.numpy, device)[1] == 1 + 2.0**-7
    assert (
        converted(np.array([2**30 + 2**22 + 1, 0], np.int32), cm.bf16.numpy, device)[0]
        == 2**30 + 2**23
    )


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_floats_truncate_and_saturate_into_integers(source, dtype, device):
    xs, info = np.array([2.9, -0.9, 1e30, -1e30, np.inf, np.nan], source), np.iinfo(dtype)

    assert converted(xs, dtype, device).tolist() == [2, 0, info.max, info.min, info.max, 0]

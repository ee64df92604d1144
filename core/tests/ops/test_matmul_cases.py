"""Inputs on which comparable tools have gone wrong: sizes (A), views (B) and precision (C)."""

import functools
import mmap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import coopmat as cm

F16, F32 = np.float16, np.float32


@pytest.fixture(params=["cpu", "sim:generic", "sim:sm_80", "emu:sm_80"])
def matmul(request):
    return functools.partial(cm.matmul, device=request.param)


def filled(values, shape, dtype=F32):
    return np.broadcast_to(values, shape).astype(dtype, order="C")


def test_a1_no_extent_is_a_multiple_of_a_tile(matmul):
    i, j = np.arange(1, 18)[:, None], np.arange(1, 10)
    assert_array_equal(
        matmul(filled(i, (17, 33), F16), filled(j, (33, 9), F16), out_dtype=F32), 33 * i * j
    )


def test_a2_extents_of_one(matmul):
    assert_array_equal(
        matmul(np.array([[2]], F16), np.arange(128, dtype=F16)[None]), [range(0, 256, 2)]
    )
    assert_array_equal(
        matmul(np.ones((1, 107), F16), np.ones((107, 105), F16)), np.full((1, 105), 107)
    )


def test_a3_extents_of_zero(matmul):
    out = np.ones((3, 2, 3), F32)
    assert not matmul(np.ones((3, 2, 0), F32), np.ones((3, 0, 3), F32), out=out).any()
    assert matmul(np.ones((5, 0, 7), F32), np.ones((5, 7, 9), F32)).shape == (5, 0, 9)


def test_a4_batches_broadcast_both_ways(matmul):
    p, q = np.arange(1, 4)[:, None, None, None], np.arange(1, 6)[:, None, None]
    assert_array_equal(
        matmul(filled(p, (3, 1, 2, 4)), filled(q, (1, 5, 4, 6))),
        filled(4 * p * q, (3, 5, 2, 6)),
        strict=True,
    )


def test_a5_offsets_past_2_to_the_31(matmul):
    a = np.ndarray((3, 16), np.int8, mmap.mmap(-1, 2**31 + 16), strides=(2**30, 1))
    a[...] = [[1], [2], [3]]
    assert_array_equal(matmul(a, np.ones((16, 1), np.int8)), [[16], [32], [48]])
    assert_array_equal(matmul(a[::-1], np.ones((16, 2), np.int8)), [[48] * 2, [32] * 2, [16] * 2])


def test_a6_more_batches_than_a_grids_second_axis_holds(matmul):
    n = np.arange(65537)[:, None, None] % 7
    assert_array_equal(matmul(filled(n, (65537, 1, 2)), np.ones((65537, 2, 1), F32)), 2 * n)


def test_b1_a_transposed_view(matmul):
    assert_array_equal(
        matmul(np.array([[1, 2, 3], [4, 5, 6]], F32).T, np.ones((2, 2), F32)),
        [[5, 5], [7, 7], [9, 9]],
    )


def test_b2_an_odd_start_and_stride(matmul):
    view = (np.arange(1 + 64 * 65) % 23).astype(F16)[1:].reshape(64, 65)[:, :64]
    assert_array_equal(matmul(view, np.eye(64, dtype=F16)), view)


def test_b3_a_stride_of_zero(matmul):
    n = np.arange(1, 5)[:, None, None]
    a = np.broadcast_to(np.ones((1, 32, 32), F32), (4, 32, 32))
    assert_array_equal(matmul(a, filled(n, (4, 32, 32))), filled(32 * n, (4, 32, 32)))


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_b4_a_negative_stride(matmul, wrap):
    a = np.arange(12, dtype=F32).reshape(3, 4)[:, ::-1]
    assert_array_equal(matmul(wrap(a), np.array([[1], [2], [3], [4]], F32)), [[10], [50], [90]])


def test_b5_out_is_an_input_or_overlaps_itself(matmul):
    a = np.ones((300, 300), F32)
    assert (matmul(a, a, out=a) == 300).all()
    for strides in [(0, 4), (4, 4)]:
        with pytest.raises(cm.ArgumentError, match="share memory"):
            matmul(a, a, out=as_strided(np.zeros(600, F32), (300, 300), strides))


def test_c1_f32_stays_f32(matmul):
    a, eye = np.full((64, 64), 1 + 2.0**-20, F32), np.eye(64, dtype=F32)
    assert_array_equal(matmul(a, eye), a)
    rounds = matmul.keywords["device"] != "cpu"
    assert_array_equal(matmul(a, eye, precision="tf32"), np.ones_like(a) if rounds else a)


def test_c2_f16_is_summed_in_f32(matmul):
    assert (
        matmul(np.array([200] * 32 + [-200] * 32 + [1], F16), np.array([200] * 64 + [1], F16)) == 1
    )


def test_c3_integer_signs(matmul):
    low = np.full((9, 3), -128, np.int8)
    assert_array_equal(matmul(low, low.T), np.full((9, 9), 49152, np.int32), strict=True)
    assert (matmul(np.full((9, 32), 200, np.uint8), np.full((32, 9), -3, np.int8)) == -19200).all()


def test_c4_c_is_not_read_when_beta_is_zero(matmul):
    ones = np.ones((8, 8), F32)
    assert (matmul(ones, ones, c=np.full((8, 8), np.nan, F32), beta=0) == 8).all()


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_c5_nothing_past_an_edge_leaks_in(matmul, dtype, poison):
    a, b = np.full((2, 32, 32), poison, dtype)
    a[:16, :17] = b[:17, :16] = 1
    assert (matmul(a[:16, :17], b[:17, :16]) == 17).all()


@pytest.mark.parametrize("precision", [None, "f32", "tf32"])
def test_c6_infinity_survives(matmul, precision):
    assert matmul(np.array([[np.inf]], F32), np.array([[1]], F32), precision=precision) == np.inf


def test_c7_a_long_fp8_sum(matmul):
    x = np.array([256] + [1] * 4095).astype(cm.e4m3.numpy)
    assert matmul(x, x) == 69631

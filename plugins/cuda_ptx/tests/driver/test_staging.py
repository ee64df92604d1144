"""Copies of host arrays on the device, for views of any shape, with no kernel to compile."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat.runtime import staging


def random_view(rng, whole):
    key = []
    for extent in whole.shape:
        start, stop = sorted(rng.integers(0, extent + 1, 2)) if rng.random() < 0.6 else (0, extent)
        key.append(slice(start, stop, rng.choice([1, 1, 2, 4, 16])))
    view = np.flip(whole[tuple(key)], tuple(np.flatnonzero(rng.random(3) < 0.2)))
    return view.transpose(rng.permutation(3))


def assert_keeps_what_kernels_assume(copy, array):
    assert (copy.shape, copy.dtype) == (array.shape, array.dtype)
    if array.address % 16 == array.base % 16 == 0:
        assert copy.address % 16 == copy.base % 16 == 0
    for extent, old, new in zip(array.shape, array.strides, copy.strides):
        if extent > 1:
            assert old != 1 or new == 1
            assert old < 0 or new >= 0
            assert old * array.dtype.itemsize % 16 or new * array.dtype.itemsize % 16 == 0


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
def test_any_views_go_there_and_only_written_elements_come_back(device, dtype):
    rng = np.random.default_rng(np.dtype(dtype).itemsize)
    for _ in range(100):
        whole, other = rng.integers(1, 200, (2, 5, 8, 32)).astype(dtype)
        read = random_view(rng, whole if rng.random() < 0.5 else other)
        read = np.broadcast_to(read, (2, *read.shape)) if rng.random() < 0.3 else read
        written = random_view(rng, whole)
        arrays = [cm.Array.of(read), cm.Array.of(written)]
        # The same view of a copy shows what must come back.
        expected, untouched = whole.copy(), other.copy()
        if written.size:
            arrays[1].over(expected, arrays[1].base - whole.ctypes.data)[...] = 0

        with staging.on_device(device, [*arrays, 7], [1]) as (*copies, number):
            assert number == 7
            for copy, array in zip(copies, arrays):
                assert_keeps_what_kernels_assume(copy, array)
                assert_array_equal(copy.numpy(), array.numpy())
            if np.shares_memory(read, written):
                assert (
                    copies[0].address - copies[1].address == read.ctypes.data - written.ctypes.data
                )
            if size := copies[1].span_bytes:  # zeros over the gaps too, which must not come back
                zeros = np.zeros(size, np.uint8)
                device.upload(copies[1].base, zeros.ctypes.data, size)

        assert_array_equal(whole, expected)
        assert_array_equal(other, untouched)


def test_a_column_is_copied_without_the_rest_of_its_matrix(device):
    column = cm.Array.of(np.ones((100, 1000), np.float32)[:, 3])

    with staging.on_device(device, [column], []) as (copy,):
        assert copy.span_bytes <= 100 * 16


def test_a_packed_array_stays_packed_and_comes_back(device):
    whole = np.arange(64 * 64, dtype=np.uint8).reshape(64, 64)
    array, expected = cm.packed(whole[:, :2], cm.u4), whole.copy()
    expected[0, 0] = 0x5A

    with staging.on_device(device, [array], [0]) as (copy,):
        assert copy.packed
        assert_array_equal(copy.numpy(), array.numpy())
        device.upload(copy.address, expected.ctypes.data, 1)

    assert_array_equal(whole, expected)

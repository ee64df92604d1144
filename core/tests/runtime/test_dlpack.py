"""`cm.Array` as an exporter, read back by NumPy and by coopmat."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import dtypes


class Exporter:
    def __init__(self, array, **fixed):
        self.array, self.fixed = array, fixed

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | self.fixed)


def layout(array):
    return array.address, array.shape, array.strides, array.dtype, array.packed, array.writable


@pytest.mark.parametrize("key", [..., (slice(None, None, -2), 1), (1, 2, ...)], ids=str)
def test_numpy_shares_any_view_and_keeps_it_alive(key):
    values = np.arange(12.0).reshape(3, 4).copy()
    alive, expected = weakref.ref(values), values[key].copy()

    shared = np.from_dlpack(cm.Array.of(values)[key])
    assert np.shares_memory(shared, values)
    del values
    gc.collect()

    assert alive() is not None
    assert_array_equal(shared, expected, strict=True)
    del shared
    assert alive() is None


@pytest.mark.parametrize("dtype", [x for x in dtypes.BY_NAME.values() if x is not cm.tf32], ids=str)
def test_every_type_comes_back(dtype):
    array = cm.Array.of(np.ones((2, 3), dtype.numpy)).T

    assert layout(cm.Array.of(Exporter(array))) == layout(array)


def test_packed_values_come_back_along_their_own_axis():
    pairs = cm.packed(np.arange(12, dtype=np.uint8).reshape(3, 4), cm.e2m1)

    for array in (pairs, pairs.T, pairs[1:, 2:6]):
        assert layout(cm.Array.of(Exporter(array))) == layout(array)


def test_an_empty_array_is_shared():
    assert np.from_dlpack(cm.device("sim:generic").empty((0, 3), cm.f32)).shape == (0, 3)


def test_a_read_only_array_stays_so():
    array = cm.Array.of(np.broadcast_to(np.float32(1), 4))

    assert not np.from_dlpack(array).flags.writeable
    with pytest.raises(BufferError, match="readonly"):
        array.__dlpack__()


def test_a_copy_is_made_on_request():
    values = np.ones(3)

    assert not np.shares_memory(np.from_dlpack(cm.Array.of(values), copy=True), values)


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (cm.TensorSpec((2,), cm.f32), {}, "cannot name"),
        (np.ones(2), {"dl_device": (2, 0)}, "shared in place"),
        (np.ones(2, cm.e2m1.numpy), {"max_version": (1, 0)}, "before 1.1"),
        (cm.packed(np.ones(2, np.uint8), cm.e2m1)[:3], {}, "whole bytes"),
    ],
    ids=["spec", "device", "padded", "odd"],
)
def test_what_dlpack_cannot_say_is_refused(array, options, cause):
    with pytest.raises(BufferError, match=cause):
        cm.Array.of(array).__dlpack__(**options)

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

COPIES = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deep", "pickle"]
)


@COPIES
@pytest.mark.parametrize(
    "view",
    [
        lambda x: cm.Array.of(x.view(np.int16))[::-1, 1:],
        lambda x: cm.Array.of(x)[:0],
        lambda x: cm.packed(x, cm.e2m1)[1:, 2:5].T,
        lambda x: cm.device("sim:generic").array(x)[1, 2],
    ],
    ids=["backwards", "empty", "packed", "device"],
)
def test_a_copy_has_memory_of_its_own(duplicate, view):
    array = view(np.arange(24, dtype=np.uint8).reshape(3, 8))
    expected = array.numpy().copy()

    again = duplicate(array)
    array.owner[...] = 0

    assert again.device is array.device
    assert_array_equal(again.numpy(), expected, strict=True)


@COPIES
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_a_copy_of_quantised_values_reads_its_own_parts(duplicate, format):
    values = np.random.default_rng(0).normal(size=(2, 3, 45)).astype(np.float32)
    original = cm.quantize(values, format)
    expected = original.dequantize().swapaxes(1, 2).T

    again = duplicate(original.mT.T)
    original.data[...] = 0

    assert_array_equal(again.dequantize(), expected)
    again.data[...] = 0
    assert not again.dequantize().any()


@pytest.mark.parametrize("key", [True, [0], 0.0], ids=repr)
def test_an_index_that_would_need_a_copy_is_refused(key):
    with pytest.raises(cm.ArgumentError, match="integers and slices"):
        cm.Array.of(np.ones(3))[key]


def test_a_spec_has_no_values_to_copy():
    with pytest.raises(cm.ArgumentError, match="is a TensorSpec"):
        cm.device("sim:generic").array(cm.TensorSpec((4,), cm.f32))

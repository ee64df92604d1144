import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coopmat as cm
from coopmat import testing
from coopmat.runtime.variant import Variant


def whole(shape, seed=0, dtype=np.float16):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def split(count):
    return cm.Schedule(cm.Shape(16, 16, 32), warps=1, splits=count)


@pytest.fixture
def launched(monkeypatch):
    """The name and grid of each kernel that runs."""
    found, run = [], Variant.run

    def noting(variant, device, given, grid, stream):
        found.append((variant.compiled.ir.name, grid[0]))
        run(variant, device, given, grid, stream)

    monkeypatch.setattr(Variant, "run", noting)
    return found


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
@settings(max_examples=25)
@given(
    st.sampled_from([(), (1,), (5,), (2, 19)]),
    st.sampled_from([(), (1,), (33,)]),
    st.sampled_from([0, 31, 64, 96, 97, 250]),
    st.sampled_from([2, 3]),
    st.booleans(),
)
def test_a_split_product_is_the_whole_one(device, rows, cols, k, splits, backwards):
    a, b = whole((*rows, k)), whole((*cols, k), seed=1).T
    if backwards:
        a, b = a[..., ::-1], b[::-1]
    expected = a.astype(np.float32) @ b
    c = whole(expected.shape, seed=2)

    options = {"schedule": split(splits), "device": device, "out_dtype": cm.f32}
    result = cm.matmul(a, b, c=c, alpha=2, beta=-1, **options)

    assert np.array_equal(result, 2 * expected - c)


def test_the_epilogue_sees_each_whole_sum_once(device, launched):
    a, b, bias = whole((2, 5, 200), dtype=np.int8), whole((200, 7), 1, np.int8), np.arange(7)

    def epilogue(x, row, col, batch):
        return cm.maximum(x, 0) + bias[col] + 10 * row + 100 * batch[0]

    result = cm.matmul(a, b, epilogue=epilogue, schedule=split(3), device=device)

    batch, row, col = np.indices(result.shape)
    assert np.array_equal(result, np.maximum(a @ b.astype(int), 0) + col + 10 * row + 100 * batch)
    assert [name for name, _ in launched] == ["matmul", "matmul", "join"]


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("k", [256, 300])
def test_each_share_of_a_quantised_weight_has_its_own_scales(device, format, k):
    x = whole((3, k))
    w = cm.quantize(whole((9, k), seed=1) * 2.0 ** (np.arange(k) // 32), format)

    result = cm.matmul(x, w.T, out_dtype=cm.f32, schedule=split(4), device=device)

    testing.assert_matmul_close(result, x, w.dequantize().T)


def test_a_thin_result_is_split_to_fill_the_device_and_a_large_one_is_not(launched):
    device = copy.copy(cm.device("sim:generic"))
    device.workers = 8
    a, b = whole((16, 4096)), whole((4096, 16), seed=1)

    result = cm.matmul(a, b, out_dtype=cm.f32, device=device)
    cm.matmul(whole((256, 512)), whole((512, 128)), device=device)

    assert np.array_equal(result, a.astype(np.float32) @ b)
    assert launched == [("matmul", 8), ("join", 4), ("matmul", 8)]


def test_a_split_sum_is_the_same_on_every_run():
    a, b = np.random.default_rng(0).normal(size=(2, 8, 50_000)).astype(np.float32)

    results = {cm.matmul(a, b.T, schedule=split(16)).tobytes() for _ in range(20)}

    assert len(results) == 1


@pytest.mark.parametrize("splits", [0, -1, 2.0, 100_000])
def test_a_schedule_refuses_splits_that_make_no_sense(splits):
    with pytest.raises(cm.ArgumentError, match="splits"):
        split(splits)


def test_a_schedule_whose_grid_has_no_block_is_refused():
    schedule = cm.Schedule(cm.Shape(16, 16, 32), warps=1, grid=(0, 1, 1))

    with pytest.raises(cm.ArgumentError, match="no block"):
        cm.matmul(whole((2, 2)), whole((2, 2)), schedule=schedule)

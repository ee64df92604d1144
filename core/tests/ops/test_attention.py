"""`cm.attention`: its arguments and results. The conformance suite covers each target."""

import importlib.util

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import coopmat as cm
from coopmat import testing


def drawn(queries=9, keys=21, size=16, heads=4, kv_heads=2, dtype=np.float32):
    random = np.random.default_rng(0)
    shapes = (2, heads, queries, size), *[(2, kv_heads, keys, size)] * 2
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def check(q, k, v, device="cpu", **options):
    out, lse = cm.attention(q, k, v, return_lse=True, device=device, **options)
    expected = testing.attention_reference(q, k, v, **options)
    assert (out.dtype, lse.dtype) == (q.dtype, np.float32)
    testing.assert_within(out, expected.out, expected.out_bound)
    testing.assert_within(lse, expected.lse, expected.lse_bound)


@pytest.mark.parametrize("scale", [0, -0.5, 3])
def test_a_scale_of_any_sign(scale):
    check(*drawn(dtype=np.float16), scale=scale, causal="top_left")


def test_a_bias_of_the_lowest_float_hides_keys():
    bias = np.where(np.arange(21) < 15, np.finfo(np.float32).min, 0).astype(np.float32)
    q, k, v = drawn()
    expected = testing.attention_reference(q, k[:, :, 15:], v[:, :, 15:])
    testing.assert_within(cm.attention(q, k, v, bias=bias), expected.out, expected.out_bound)


def test_heads_may_be_the_inner_axis_and_keys_may_run_backwards():
    q, k, v = (np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2) for x in drawn(size=32))
    check(q, k[:, :, ::-1], v[:, :, ::-1])


def test_several_tiles_of_queries_and_keys():
    check(*drawn(300, 600, heads=1, kv_heads=1), causal="bottom_right")


@pytest.mark.parametrize("device", ["sim:generic", "emu:sm_80"])
def test_decoding_splits_the_keys_and_some_shares_are_empty(device):
    q, k, v = drawn(1, 800, dtype=np.float16)
    mask = np.random.default_rng(1).random((4, 1, 800)) < 0.5
    mask[2] = False
    check(q, k, v, device, kv_lengths=[800, 5], mask=mask, causal="bottom_right")


def test_nan_in_a_query_spoils_its_row_alone():
    q, k, v = drawn()
    q[0, 1, 2, 3] = np.nan
    assert_array_equal(np.isnan(cm.attention(q, k, v)).all(-1), np.isnan(q).any(-1))


def test_out_may_be_an_input():
    q, k, v = drawn(21, heads=2)
    expected = cm.attention(q, k, v)
    assert cm.attention(q, k, v, out=v) is v
    assert_array_equal(v, expected)


@pytest.mark.parametrize("empty", [np.s_[:0], np.s_[:, :0]])
def test_no_batches_or_heads(empty):
    q, k, v = (x[empty] for x in drawn())
    assert cm.attention(q, k, v).shape == q.shape


def test_no_queries():
    assert cm.attention(*drawn(queries=0)).shape == (2, 4, 0, 16)


def test_arrays_on_a_device_stay_there():
    device, given = cm.device("emu:sm_80"), drawn(dtype=np.float16)
    out = cm.attention(*map(device.array, given), kv_lengths=device.array(np.array([3, 21])))
    expected = testing.attention_reference(*given, kv_lengths=[3, 21])
    assert out.device is device
    testing.assert_within(out.numpy(), expected.out, expected.out_bound)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"causal": True}, "ambiguous"),
        ({"causal": "bottom"}, "causal is"),
        ({"mask": np.ones((9, 21))}, "mask cannot be f64"),
        ({"bias": np.ones((9, 21), bool)}, "bias cannot be"),
        ({"mask": np.ones((21, 9), bool)}, "does not broadcast"),
        ({"kv_lengths": [1, 22]}, "from 0 to 21, not 22"),
        ({"kv_lengths": [1]}, "one for each batch"),
        ({"scale": float("nan")}, "scale must be"),
        ({"out": np.empty((2, 4, 9, 8), np.float32)}, "out has shape"),
        ({"out": np.empty((2, 4, 9, 16), np.int32)}, "out must be"),
        ({"out": np.broadcast_to(np.float32(0), (2, 4, 9, 16))}, "read-only"),
        ({"q": np.ones((4, 9, 16), np.float32)}, r"\[batch, heads"),
        ({"q": np.ones((2, 4, 9, 16))}, "all f16"),
        ({"q": np.ones((2, 4, 9, 8), np.float32)}, "agree in batch and size"),
        ({"v": np.ones((2, 2, 20, 16), np.float32)}, "k and v must agree"),
        ({"v": np.ones((2, 2, 21, 257), np.float32)}, "from 1 to 256"),
    ],
)
def test_refusals(change, cause):
    with pytest.raises(cm.ArgumentError, match=cause):
        cm.attention(**dict(zip("qkv", drawn())) | change)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "most"), [(64, 4.98), (128, 3.98)])
def test_on_sm_80_scores_stay_in_registers_and_the_loop_is_short(need, size, most):
    need(importlib.util.find_spec("nvidia"), "ptxas")
    x = cm.TensorSpec((4, 16, 4096, size), cm.f16)
    report = cm.attention.compile(x, x, x, target="sm_80").report
    assert not report.spills
    assert "STS" not in report.main_loop
    assert sum(report.main_loop.values()) / report.main_loop["HMMA"] < most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)]
)
def test_it_agrees_with_torch_on_torch_s_tensors(need, dtype, error):
    need(importlib.util.find_spec("torch"), "torch")
    import torch

    q, k, v = (torch.from_numpy(x).to(getattr(torch, dtype)) for x in drawn(70, 90, 40))
    bias = torch.randn(70, 90, generator=torch.Generator().manual_seed(0)).to(q.dtype)
    for ours, theirs in (
        ({"scale": 0.3}, {"scale": 0.3}),
        ({"causal": "top_left"}, {"is_causal": True}),
        ({"mask": bias > 0}, {"attn_mask": bias > 0}),
        ({"bias": bias}, {"attn_mask": bias}),
    ):
        out = cm.attention(q, k, v, **ours)
        wanted = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, enable_gqa=True, **theirs
        )
        assert out.dtype is q.dtype
        assert_allclose(out.float(), wanted.float(), atol=error)

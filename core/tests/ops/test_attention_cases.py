"""Inputs on which comparable tools have gone wrong: attention (E)."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import coopmat as cm

F16 = np.float16


@pytest.fixture(params=["cpu", "emu:sm_80"])
def attention(request):
    return functools.partial(cm.attention, device=request.param)


def rows(values, size=16, heads=1):
    """Each row filled with its value."""
    column = np.asarray(values, F16).reshape(1, heads, -1, 1)
    return column.repeat(size, 3)


def zeros(length, size=16, heads=1):
    return np.zeros((1, heads, length, size), F16)


def test_e1_a_query_that_sees_no_key_or_only_the_last(attention):
    mask = np.zeros((2, 200), bool)
    mask[1, 192:] = True
    out, lse = attention(zeros(2), zeros(200), rows(range(200)), mask=mask, return_lse=True)
    assert_array_equal(out, rows([0, 195.5]))
    assert_allclose(lse, [[[-np.inf, math.log(8)]]], 1e-6)


def test_e1_no_keys(attention):
    out, lse = attention(zeros(2), zeros(0), zeros(0), return_lse=True)
    assert_array_equal(out, zeros(2))
    assert_array_equal(lse, [[[-np.inf] * 2]])


@pytest.mark.parametrize(
    ("causal", "keys", "expected"),
    [
        ("bottom_right", 5, [2.5, 3]),
        ("top_left", 5, [1, 1.5]),
        ("bottom_right", 2, [0, 0, 0, 1, 1.5]),
    ],
)
def test_e2_both_causal_alignments(attention, causal, keys, expected):
    out = attention(zeros(len(expected)), zeros(keys), rows(range(1, keys + 1)), causal=causal)
    assert_array_equal(out, rows(expected))


@pytest.mark.parametrize("size", [72, 59, 160])
def test_e3_the_scale_comes_from_the_size_before_padding(attention, size):
    out = attention(rows([1], size), rows([0, 1 / 8], size), rows([0, 1], size))
    assert_allclose(out, 1 / (1 + math.exp(-math.sqrt(size) / 8)), atol=1e-3)


@pytest.mark.parametrize("queries", [1, 2])
def test_e4_neighbouring_query_heads_share_a_head_of_keys(attention, queries):
    out = attention(zeros(queries, heads=6), zeros(2, heads=2), rows([0, 0, 1, 1], heads=2))
    assert_array_equal(out, rows(np.repeat([0, 0, 0, 1, 1, 1], queries), heads=6))


def test_e4_heads_that_do_not_divide_are_refused(attention):
    with pytest.raises(cm.ArgumentError, match="3 query heads"):
        attention(zeros(1, heads=3), zeros(2, heads=2), zeros(2, heads=2))


def test_e5_nan_past_the_length_is_never_read(attention):
    k, v = rows([0, 0] + [np.nan] * 62), rows([1, 3] + [np.nan] * 62)
    assert_array_equal(attention(zeros(1), k, v, kv_lengths=[2]), rows([2]))


def test_e6_scores_past_the_range_of_f16(attention):
    out = attention(rows([200], 64), rows([200, 200], 64), rows([1, 3], 64))
    assert_array_equal(out, rows([2], 64))


def test_e7_the_logarithm_is_natural(attention):
    _, lse = attention(zeros(1), zeros(4), zeros(4), return_lse=True)
    assert_allclose(lse, math.log(4), 1e-6)

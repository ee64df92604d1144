"""`cm.attention`, against the same in f64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import coopmat as cm
from coopmat import testing
from coopmat_conformance.buffers import PLAIN, Place
from coopmat_conformance.case import Case, Wrong
from coopmat_conformance.rig import Rig


class Sizes(NamedTuple):
    queries: int = 37
    keys: int = 75
    size: int = 32
    value_size: int = 32
    heads: int = 2
    kv_heads: int = 1
    batch: int = 1


def cases(target: cm.Target) -> Iterator[Case]:
    for dtype in (cm.f16, cm.bf16, cm.f32):
        yield Case(f"attention/types/{dtype}", _plain, (dtype, Sizes()), dtype is cm.f16)
    sizes = {
        "whole-tiles": Sizes(128, 128, 64, 64, 1),
        "size-1": Sizes(size=1, value_size=1),
        "size-72-and-59": Sizes(size=72, value_size=59),
        "size-256": Sizes(17, 20, 256, 256, 1),
        "no-keys": Sizes(keys=0),
        "decoding": Sizes(1, 700, heads=4),
    }
    for name, size in sizes.items():
        yield Case(f"attention/size/{name}", _plain, (cm.f16, size))
    yield Case("attention/size/size-256-f32", _plain, (cm.f32, sizes["size-256"]))
    for causal in ("top_left", "bottom_right"):
        yield Case(f"attention/causal/{causal}", _causal, (causal,))
    for place in (Place("col"), Place("row", "odd", "offset")):
        yield Case(f"attention/view/{place}", _plain, (cm.f16, Sizes(), place))
    yield Case("attention/mask-and-bias", _mask_and_bias)
    yield Case("attention/kv-lengths", _lengths)
    yield Case("attention/large-scores", _large)


def _drawn(rig: Rig, dtype: cm.DType, n: Sizes) -> list[Any]:
    shapes = (
        (n.batch, n.heads, n.queries, n.size),
        (n.batch, n.kv_heads, n.keys, n.size),
        (n.batch, n.kv_heads, n.keys, n.value_size),
    )
    return [rig.random.standard_normal(shape).astype(dtype.numpy) for shape in shapes]


def _check(
    rig: Rig, dtype: cm.DType, given: list[Any], place: Place = PLAIN, **options: Any
) -> None:
    expected = testing.attention_reference(*given, **options)
    out = rig.output(expected.out.shape, dtype, place)
    inputs = (rig.input(x, dtype, place) for x in given)
    result = rig.attention(*inputs, out=out, return_lse=True, **options)
    rig.expect(out, expected.out, expected.out_bound)
    if result is not None:
        try:
            testing.assert_within(np.asarray(result[1]), expected.lse, expected.lse_bound)
        except AssertionError as error:
            raise Wrong(f"the log-sum-exp is wrong: {error}") from None


def _plain(rig: Rig, dtype: cm.DType, sizes: Sizes, place: Place = PLAIN) -> None:
    _check(rig, dtype, _drawn(rig, dtype, sizes), place)


def _causal(rig: Rig, causal: str) -> None:
    for sizes in (Sizes(70, 139, heads=1), Sizes(139, 70, heads=1)):
        _check(rig, cm.f16, _drawn(rig, cm.f16, sizes), causal=causal)


def _mask_and_bias(rig: Rig) -> None:
    n = Sizes()
    mask = rig.random.random((n.queries, n.keys)) < 0.6
    mask[3], mask[5, :70] = False, False  # no key at all, and none until the last tile
    bias = rig.random.standard_normal((n.heads, 1, n.keys)).astype(np.float32)
    bias[0, 0, 7] = -np.inf
    _check(rig, cm.f16, _drawn(rig, cm.f16, n), mask=mask, bias=bias)


def _lengths(rig: Rig) -> None:
    q, k, v = _drawn(rig, cm.f16, Sizes(batch=3))
    lengths = np.array([2, 0, 67])
    for batch, length in enumerate(lengths):
        k[batch, :, length:] = v[batch, :, length:] = np.nan
    _check(rig, cm.f16, [q, k, v], kv_lengths=lengths, causal="bottom_right")


def _large(rig: Rig) -> None:
    """Equal scores far past the range of f16 and of exp: the values' mean, to one unit of f16."""
    for cell, length in ((60_000, 2), (200, 128), (60_000, 128)):
        q = k = np.full((1, 1, length, 64), cell)
        v = np.broadcast_to(np.array([[1], [3]] * (length // 2)), k.shape)
        out = rig.output(q.shape, cm.f16)
        rig.attention(*(rig.input(x, cm.f16) for x in (q, k, v)), out=out)
        rig.expect(out, 2, 2.0**-9)

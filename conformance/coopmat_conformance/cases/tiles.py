"""Operations along rows and columns, on the fragments of a warp and of a block."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import Fragment, Role, Shape
from coopmat_conformance.case import Case
from coopmat_conformance.rig import Rig

_WHOLE, _PADDED = Shape(32, 16, 16), Shape(19, 13, 21)


def cases(target: cm.Target) -> Iterator[Case]:
    for shape in (_WHOLE, _PADDED):
        for role, dtype in ((Role.ACC, cm.f32), (Role.A, cm.f16), (Role.B, cm.i8)):
            name, quick = (
                f"tiles/lines/{role}-{dtype}-{shape}",
                (role, shape) == (Role.ACC, _PADDED),
            )
            yield Case(name, _of_a_warp, (role, dtype, shape), quick)
        for dtype in (cm.f16, cm.f32):
            yield Case(f"tiles/block/{dtype}-{shape}", _of_a_block, (dtype, shape))
    yield Case("tiles/softmax", _softmax, quick=True)
    yield Case("tiles/fast-exp2", _fast_exp2)
    yield Case("tiles/reduce-by-a-branch", _by_a_branch)
    yield Case("tiles/gather", _gather)
    yield Case("tiles/transport", _transport)


def _along_lines(x: Fragment, rows: Any, cols: Any, centred: Any, turned: Any) -> None:
    of_rows = cm.row_max(x), cm.row_sum(x), cm.reduce(x, cm.minimum, 1, 1000)
    of_cols = cm.column_max(x, seed=-20), cm.column_sum(x)
    for i in cm.unroll(3):
        cm.store(rows[:, i:], of_rows[i])
    for i in cm.unroll(2):
        cm.store(cols[i:], of_cols[i])
    cm.store(centred, (x - of_rows[0]) * 2 + of_cols[1] + cm.row_sum(of_cols[1]))
    cm.store(turned, cm.transpose(x))


def _expect_lines(rig: Rig, x: Any, kernel: cm.Kernel, *args: Any, warps: int) -> None:
    m, n = x.shape
    outs = [rig.output(shape, cm.f32) for shape in ((m, 3), (2, n), (m, n), (n, m))]
    rig.launch(kernel, *args, *outs, warps=warps)
    rig.expect(outs[0], np.stack([x.max(1), x.sum(1), x.min(1)], 1), what="the rows' values")
    rig.expect(outs[1], [np.maximum(x.max(0), -20), x.sum(0)], what="the columns' values")
    centred = (x - x.max(1, keepdims=True)) * 2 + x.sum(0) + x.sum()
    rig.expect(outs[2], centred, what="the broadcast")
    rig.expect(outs[3], x.T, what="the transpose")


@cm.kernel
def _warp(
    x: cm.Tensor, role: cm.Const, shape: cm.Const, rows: Any, cols: Any, centred: Any, turned: Any
) -> None:
    # What padding holds must not show: here it is far above every cell.
    fragment = Fragment.load(role, shape, x, fill=100)
    _along_lines(fragment, rows, cols, centred, turned)


def _of_a_warp(rig: Rig, role: Role, dtype: cm.DType, shape: Shape) -> None:
    x = rig.random.integers(-120, -1, shape.of(role))
    _expect_lines(rig, x, _warp, rig.input(x, dtype), role, shape, warps=1)


@cm.kernel
def _block(
    a: cm.Tensor, b: cm.Tensor, shape: cm.Const, rows: Any, cols: Any, centred: Any, turned: Any
) -> None:
    acc = Fragment.full(Role.ACC, shape, -30, cm.f32)
    left = Fragment.load(Role.A, shape, a)
    for _, b_tile in cm.pipeline(a, b, tile=shape):
        cm.block_mma(left, b_tile, acc)
    _along_lines(acc, rows, cols, centred, turned)


def _of_a_block(rig: Rig, dtype: cm.DType, shape: Shape) -> None:
    a, b = (rig.random.integers(-3, 4, shape.of(role)) for role in (Role.A, Role.B))
    _expect_lines(rig, a @ b - 30, _block, rig.input(a, dtype), rig.input(b, dtype), shape, warps=2)


def _least(x: Any, y: Any) -> Any:
    if x < y:  # a branch, so that it cannot be applied to whole vectors
        return x
    return y


@cm.kernel
def _minima(x: cm.Tensor, out: cm.Tensor) -> None:
    cm.store(out, cm.reduce(Fragment.load(Role.ACC, Shape(4, 7, 1), x), _least, 1, 1000))


def _by_a_branch(rig: Rig) -> None:
    x, out = rig.random.integers(1, 99, (4, 7)), rig.output((4, 1), cm.f32)
    rig.launch(_minima, rig.input(x, cm.f32), out)
    rig.expect(out, x.min(1, keepdims=True))


@cm.kernel
def _normalise(x: cm.Tensor, out: cm.Tensor) -> None:
    scores = Fragment.load(Role.ACC, _PADDED, x)
    weights = cm.exp_difference(scores, cm.row_max(scores))
    cm.store(out, weights / cm.maximum(cm.row_sum(weights), 1))


def _softmax(rig: Rig) -> None:
    x = (rig.random.standard_normal(_PADDED.of(Role.ACC)) + 500).astype(np.float32)
    x[2], x[4, 1:] = -np.inf, -np.inf
    out, weights = rig.output(x.shape, cm.f32), np.exp(x.astype(np.float64) - 500)
    rig.launch(_normalise, rig.input(x, cm.f32), out)
    expected = weights / np.maximum(weights.sum(1, keepdims=True), 1e-300)
    rig.expect(out, expected, expected * 2.0**-19)


@cm.kernel
def _powers(x: cm.Tensor, out: cm.Tensor) -> None:
    for i in range(cm.thread_id(), x.shape[0], cm.warp_size()):
        out[i] = cm.fast_exp2(x[i])


def _fast_exp2(rig: Rig) -> None:
    drawn = rig.random.uniform(-125, 127, 250)
    x = np.array([*drawn, 0, 0.5, -0.5, -np.inf, np.inf, np.nan], np.float32)
    out, expected = rig.output(x.shape, cm.f32), np.exp2(x.astype(np.float64))
    rig.launch(_powers, rig.input(x, cm.f32), out)
    rig.expect(out, expected, np.where(np.isfinite(expected), expected * 2.0**-21, 0))


@cm.kernel
def _chosen_rows(table: cm.Tensor, chosen: cm.Tensor, b: cm.Tensor, out: cm.Tensor) -> None:
    left = cm.gather(Role.A, _PADDED, lambda row, col: table[chosen[row], col], cm.f16)
    acc = Fragment.full(Role.ACC, _PADDED, 0, cm.f32)
    cm.store(out, cm.execute(left, Fragment.load(Role.B, _PADDED, b), acc))


def _gather(rig: Rig) -> None:
    table, b = (rig.random.integers(-9, 9, s) for s in ((50, _PADDED.k), _PADDED.of(Role.B)))
    chosen, out = rig.random.integers(0, 50, _PADDED.m), rig.output(_PADDED.of(Role.ACC), cm.f32)
    given = rig.input(table, cm.f16), rig.input(chosen, cm.i32), rig.input(b, cm.f16)
    rig.launch(_chosen_rows, *given, out)
    rig.expect(out, table[chosen] @ b)


@cm.kernel
def _by_lanes(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor) -> None:
    acc = Fragment.full(Role.ACC, _WHOLE, 0, cm.f32)
    for a_tile, b_tile in cm.pipeline(a, b, tile=_WHOLE):
        left = Fragment.load(Role.A, _WHOLE, a_tile, transport="lanes")
        cm.execute(left, Fragment.load(Role.B, _WHOLE, b_tile), acc)
    cm.store(out, acc)


def _transport(rig: Rig) -> None:
    a, b = (rig.random.integers(-9, 9, _WHOLE.of(role)) for role in (Role.A, Role.B))
    out = rig.output(_WHOLE.of(Role.ACC), cm.f32)
    rig.launch(_by_lanes, rig.input(a, cm.f16), rig.input(b, cm.f16), out)
    rig.expect(out, a @ b)

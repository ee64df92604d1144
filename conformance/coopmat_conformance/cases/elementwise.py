"""Applies a function to arrays on the device: to scalars, and again to vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_conformance import numbers
from coopmat_conformance.buffers import Values
from coopmat_conformance.rig import Rig

WARPS = 2


def global_id() -> Any:
    return cm.block_id(0) * (cm.num_warps() * cm.warp_size()) + cm.thread_id()


@cm.kernel
def _each(
    x: cm.Tensor, out: cm.Tensor, function: cm.Const, arity: cm.Const, width: cm.Const
) -> None:
    i = global_id()
    if i < x.shape[1]:
        out[0, i] = function(*[x[j, i] for j in cm.unroll(arity)])
    if width > 1:
        vectors = [cm.load_vector(x[j, i * width :], width) for j in cm.unroll(arity)]
        cm.store(out[1, i * width :], function(*vectors))


def _subnormal(values: Values, dtype: cm.DType) -> Values:
    """Which are subnormal in the type that `dtype` is computed in."""
    size = abs(values.astype(np.float64))
    return (size > 0) & (size < numbers.least_normal(cm.f64 if dtype is cm.f64 else cm.f32))


def check(
    rig: Rig,
    function: Callable[..., Any],
    operands: Sequence[Values],
    types: tuple[cm.DType, cm.DType],
    expected: Values,
    bound: Any = 0,
    *,
    width: int = 4,
    signed_zeros: bool = False,
) -> None:
    """`types` are those of the operands and of the result."""
    if rig.target.flushes_subnormals:
        passing = cm.f32 if types[1].is_narrow_float else types[0]  # which is reached through f32
        normal = ~_subnormal(expected, types[1]) & ~_subnormal(np.stack(operands), passing).any(0)
        operands, expected = [x[normal] for x in operands], expected[normal]
        bound = np.broadcast_to(bound, normal.shape)[normal]
    count = len(expected)
    x = rig.input(np.stack(operands), types[0])
    out = rig.output((1 + (width > 1), count), types[1])
    grid = cm.cdiv(count, WARPS * rig.lanes)
    rig.launch(_each, x, out, function, len(operands), width, grid=grid, warps=WARPS)
    rig.expect(
        out,
        expected,
        bound,
        what="the results (row 0 of scalars, row 1 of vectors)",
        signed_zeros=signed_zeros,
        inputs=lambda index: ", ".join(str(operand[index[-1]]) for operand in operands),
    )

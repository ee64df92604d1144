"""Which types `cm.matmul` multiplies, sums, scales and stores in."""

from __future__ import annotations

import functools
from typing import NamedTuple

from coopmat import dtypes
from coopmat.capability import Target
from coopmat.dtypes import DType, f32, f64, tf32
from coopmat.errors import ArgumentError
from coopmat.ir.builder import promote


class Types(NamedTuple):
    operands: tuple[DType, DType]
    acc: DType
    scaled: DType  # of alpha, beta, and what an epilogue is given
    out: DType
    arity: int  # of the epilogue; 0 if there is none
    scale_blocks: tuple[int, int] = (0, 0)  # cells of a and of b that share a scale, if any do

    def swapped(self) -> Types:
        (a, b), (of_a, of_b) = self.operands, self.scale_blocks
        return self._replace(operands=(b, a), scale_blocks=(of_b, of_a))


@functools.cache
def matmul_types(
    a: DType,
    b: DType,
    c: DType | None,
    out: DType | None,
    whole_factors: bool,
    precision: str | None,
    arity: int,
    target: Target,
) -> Types:
    for name, dtype in (("a", a), ("b", b), ("the result", out)):
        if dtype is dtypes.boolean:
            raise ArgumentError(
                f"{name} of a matmul cannot be bool", hint="Convert it to a number type."
            )
    joint = dtypes.common(a, b)
    acc = dtypes.accumulator(joint)
    out = out or (joint if joint.is_float and joint.bits >= 16 else acc)
    # tf32 is a permission: a target that would gain nothing by rounding does not round.
    may_round = precision == "tf32" and any(s.a is tf32 and s.native for s in target.mma)
    a, b = (tf32 if may_round and x is f32 is acc else x if acc.holds(x) else acc for x in (a, b))

    scaled = promote(promote(acc, c or acc), acc if whole_factors else f32)
    if not arity and not out.is_float and not (scaled.is_integer and out.holds(scaled)):
        cause = (
            f"the result is {scaled}"
            if acc.is_float or scaled.is_integer
            else "alpha, beta or c is a float"
        )
        raise ArgumentError(
            f"{cause}, which an output of {out} cannot hold",
            hint="Ask for a wider out_dtype, or round and clamp in an epilogue.",
        )
    if out is f64 or (not arity and (out.bits == 64 or out.is_float)):
        scaled = promote(scaled, out)
    return Types((a, b), acc, scaled, out, arity)

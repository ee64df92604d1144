"""Rows that core makes up, for types that a target has no instruction for."""

from __future__ import annotations

import functools

from coopmat import dtypes
from coopmat.capability.mma import EMULATED, MmaSpec, Numerics, Scales
from coopmat.dtypes import DType
from coopmat.layout import Layout, Role, Shape, cdiv
from coopmat.layout.linear import steps

_MOST_IN_A_LANE = 4  # along each axis: 16 bytes of f32, which is one load


@functools.cache
def multiply_adds(acc: DType, shape: Shape, lanes: int) -> MmaSpec:
    """A row of plain multiply-adds, in the type that `acc` is summed in.

    Its layouts give each lane all the operands of its own accumulator cells, by duplication.
    Loads, stores and tiling then work as for any row, and no lane needs another.
    """
    lanes_down = 1 << (lanes.bit_length() - 1) // 2
    lanes_across = lanes // lanes_down
    rows, cols, depth = (
        min(1 << (extent - 1).bit_length(), _MOST_IN_A_LANE)
        for extent in (cdiv(shape.m, lanes_down), cdiv(shape.n, lanes_across), shape.k)
    )
    m, n = rows * lanes_down, cols * lanes_across
    down, across = steps(0, rows, m), steps(1, cols, n)
    same_down, same_across = ((0, 0),) * len(down), ((0, 0),) * len(across)
    own_rows, own_cols = steps(0, 1, rows), steps(1, 1, cols)
    layouts = {
        Role.A: Layout(lane_bases=same_across + down, element_bases=steps(1, 1, depth) + own_rows),
        Role.B: Layout(lane_bases=across + same_down, element_bases=own_cols + steps(0, 1, depth)),
        Role.ACC: Layout(lane_bases=across + down, element_bases=own_cols + own_rows),
    }
    operand = dtypes.accumulator(acc)
    return MmaSpec(
        instruction=f"{EMULATED}{operand} multiply-add",
        shape=Shape(m, n, depth),
        a=operand,
        b=operand,
        acc=acc,
        layouts=layouts,
        native=False,
        numerics=Numerics(),
    )


def stand_in(
    base: MmaSpec | None,
    lanes: int,
    types: tuple[DType, DType, DType],
    shape: Shape | None,
    scale: DType | None,
    scale_count: int | None,
) -> MmaSpec | None:
    """A row for the manual level that widens its operands for `base`, or for multiply-adds.

    None if that would lose digits, or if the shape can have no layout.
    """
    a, b, acc = types
    count = scale_count or 1
    shape = shape or Shape(
        min(16, 2 * lanes),
        16 if base and base.n > 8 else 8,
        count * (32 if scale is dtypes.e8m0 else 16),
    )
    summed = dtypes.accumulator(acc)
    sound = acc.bits >= 16 and summed.holds(a) and summed.holds(b) and (acc.is_float or not scale)
    if not sound or shape.k % count or any(n & n - 1 for n in (shape.m, shape.n, shape.k)):
        return None
    base = base or multiply_adds(acc, shape, lanes)

    def layout(role: Role) -> Layout:
        atom, (rows, cols) = base.layout(role), shape.of(role)
        fits = not atom.opaque and atom.shape[0] <= rows and atom.shape[1] <= cols
        return (
            atom.grown(rows, cols)
            if fits
            else Layout.plain(rows, cols, lanes, int(role is not Role.B))
        )

    def scale_layout(axis: int, lines: int) -> Layout:
        spread = Layout.plain(*((lines, 1) if axis == 0 else (1, lines)), lanes)
        return Layout(
            lane_bases=spread.lane_bases,
            element_bases=steps(1 - axis, 1, count) + spread.element_bases,
        )

    layouts = {Role.A: scale_layout(0, shape.m), Role.B: scale_layout(1, shape.n)}
    return MmaSpec(
        instruction=f"{EMULATED}{a}*{b} on {base.instruction.removeprefix(EMULATED)}",
        shape=shape,
        a=a,
        b=b,
        acc=acc,
        layouts={role: layout(role) for role in Role},
        scales=Scales(dtype=scale, count=count, layouts=layouts) if scale else None,
        native=False,
        numerics=base.numerics,
    )

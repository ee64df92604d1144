"""Products of types that a target has no instruction for, by plain multiply-adds.

Core makes up a row whose layouts give each lane all the operands of its own accumulator cells,
by duplication. Loads, stores and tiling then work as for any row, and no lane needs another.
"""

from __future__ import annotations

import functools

from coopmat import dtypes
from coopmat.capability import MmaSpec, Numerics
from coopmat.dtypes import DType
from coopmat.ir import Expr
from coopmat.layout import Layout, Role, Shape, cdiv
from coopmat.layout.linear import steps

_MOST_IN_A_LANE = 4  # along each axis: 16 bytes of f32, which is one load


@functools.cache
def emulated_spec(acc: DType, shape: Shape, lanes: int) -> MmaSpec:
    """A row that multiplies in the type that `acc` is summed in."""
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
        instruction=f"emulated {operand} multiply-add",
        shape=Shape(m, n, depth),
        a=operand,
        b=operand,
        acc=acc,
        layouts=layouts,
        native=False,
        numerics=Numerics(),
    )


def multiply_add(spec: MmaSpec, a: Expr, b: Expr, acc: Expr) -> Expr:
    """One atom of an emulated row."""
    builder = acc.builder
    a_cells, b_cells, cells = (spec.layout(role).element_cells for role in Role)
    total = acc.to(spec.a)
    for k in range(spec.k):
        left = builder.pick([a], [a_cells.index((cell[0], k)) for cell in cells if cell])
        right = builder.pick([b], [b_cells.index((k, cell[1])) for cell in cells if cell])
        total = (
            builder.apply("fma", left, right, total) if spec.a.is_float else left * right + total
        )
    return total.to(acc.dtype)

"""Where `mma.sync` keeps each cell, from the PTX ISA's sections on matrix fragments."""

from __future__ import annotations

import functools

import coopmat as cm
from coopmat import Layout, Role
from coopmat.sdk import along, steps

# Every shape since Turing follows one rule. Four neighbouring lanes (a quad) share a row of A or
# of the accumulator, or a column of B, and each of them holds a run of neighbouring cells in it.
# Who holds each cell of the 16x8 accumulator, whose runs are 2 long, as lane:element:
#
#   col      0     1     2     3   ...    7
#   row  0  0:0   0:1   1:0   1:1  ...   3:1
#   row  1  4:0   4:1   5:0   5:1  ...   7:1
#   ...
#   row  8  0:2   0:3   1:2   1:3  ...   3:3
#
# An operand's run fills a 32-bit register. Further registers go down 8 rows, then along k.


@functools.cache
def quad_layout(role: Role, shape: cm.Shape, slot_bits: int) -> Layout:
    run = 2 if role is Role.ACC else max(32 // slot_bits, 1)
    inner = 0 if role is Role.B else 1
    length, lines = shape.of(role)[inner], shape.of(role)[1 - inner]
    return Layout(
        lane_bases=steps(inner, run, 4 * run) + steps(1 - inner, 1, 8),
        element_bases=steps(inner, 1, run)
        + steps(1 - inner, 8, lines)
        + steps(inner, 4 * run, length),
    )


def volta_layouts(a_order: str, b_order: str, acc: cm.DType) -> dict[Role, Layout]:
    """m8n8k4 does four products, chosen by lane bits 2 and 3. Set 2x2, they are one 16x16x4."""

    def operand(outer: int, k_in_lane: bool) -> Layout:
        few, deep = steps(outer, 1, 4), steps(1 - outer, 1, 4)
        product = ((0, 8), (0, 0)) if outer else ((0, 0), (8, 0))
        lanes, elements = (few, deep) if k_in_lane else (deep, few)
        return Layout(lane_bases=(*lanes, *product, along(outer, 4)), element_bases=elements)

    second_lane, second_element = ((2, 0), (0, 2)) if acc is cm.f16 else ((0, 2), (2, 0))
    return {
        Role.A: operand(0, a_order == "row"),
        Role.B: operand(1, b_order == "col"),
        Role.ACC: Layout(
            lane_bases=((1, 0), second_lane, (0, 8), (8, 0), (4, 0)),
            element_bases=((0, 1), second_element, (0, 4)),
        ),
    }


def scale_layouts(count: int) -> dict[Role, Layout]:
    """With both selectors 0, a quad's first two lanes give A's rows, and its first B's column."""
    padding = (None,) * (3 - count.bit_length())  # the register always has four bytes
    return {
        Role.A: Layout(
            lane_bases=((8, 0), (0, 0), *steps(0, 1, 8)), element_bases=steps(1, 1, count) + padding
        ),
        Role.B: Layout(
            lane_bases=((0, 0), (0, 0), *steps(1, 1, 8)), element_bases=steps(0, 1, count) + padding
        ),
    }

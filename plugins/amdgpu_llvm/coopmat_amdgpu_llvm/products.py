"""How a block covers its product with the table's instructions.

An instruction does not care which row, column or k a register stands for, as long as its three
matrices agree. So a block relabels them to suit memory:

- k is dealt out so that each lane holds 16 neighbouring bytes, which one read of shared memory
  brings. That may be several instructions' worth.
- The operands trade places, which transposes the accumulator, and its columns are dealt out so
  that a lane holds neighbours in a row. A row-major result is then stored 16 bytes at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import coopmat as cm
from coopmat import Layout, Role
from coopmat.ir import Expr, ops
from coopmat.sdk import Cell, Lowering, Registers, fragments, steps


def _columns(acc: Layout) -> dict[int, int]:
    """For each step down the instruction's accumulator, the step along the block's."""
    down = [basis[0] for basis in acc.element_bases + acc.lane_bases if basis and basis[0]]
    return {row: 1 << bit for bit, row in enumerate(down)}


@functools.cache
def block_accumulator(acc: Layout) -> Layout:
    return _turned(acc, _columns(acc))


def deepened(a: Layout, dtype: cm.DType, depth: int) -> Layout:
    """An A operand that is 16 bytes deep in each lane, as far as `depth` allows."""
    k, own = a.shape[1], a.elements_per_lane
    while own * dtype.itemsize < 16 and depth % (2 * k) == 0:
        k, own = 2 * k, 2 * own
    run = min(own, 16 // dtype.itemsize)
    further = iter(steps(1, run, k))
    lanes = tuple(next(further) if basis[1] else basis for basis in a.lane_bases)
    return Layout(lane_bases=lanes, element_bases=(*steps(1, 1, run), *further))


def _turned(layout: Layout, lines: dict[int, int] | None = None) -> Layout:
    """The layout of the transposed matrix. `lines` renumbers the steps down the rows first."""

    def moved(basis: Cell) -> Cell:
        return basis[1], (lines or {}).get(basis[0], basis[0])

    return Layout(
        lane_bases=tuple(map(moved, layout.lane_bases)),
        element_bases=tuple(basis and moved(basis) for basis in layout.element_bases),
    )


def for_block(target: cm.Target, spec: cm.MmaSpec, depth: int) -> cm.MmaSpec:
    """`spec` relabelled, for a product of that depth. It names the row that takes B first."""
    left, right, acc = spec.layout(Role.A), _turned(spec.layout(Role.B)), spec.layout(Role.ACC)
    if left == right and not spec.scales:  # as they are unless fp8 meets a narrower float
        left = right = deepened(left, spec.a, depth)
    scales, scale = spec.scales, spec.scales.dtype if spec.scales else None
    swapped = target.find_mma(a=spec.b, b=spec.a, acc=spec.acc, shape=spec.shape, scale=scale)
    if scales:  # those of B follow its columns
        dealt = _turned(_turned(scales.layouts[Role.B]), _columns(acc))
        scales = scales.model_copy(update={"layouts": scales.layouts | {Role.B: dealt}})
    layouts = {
        Role.A: left,
        Role.B: _turned(right, _columns(acc)),
        Role.ACC: block_accumulator(acc),
    }
    shape = cm.Shape(spec.m, spec.n, left.shape[1])
    return spec.model_copy(
        update={
            "instruction": swapped.instruction,
            "shape": shape,
            "layouts": layouts,
            "scales": scales,
        }
    )


def execute(
    b: Lowering,
    spec: cm.MmaSpec,
    lhs: Registers,
    rhs: Registers,
    acc: Registers,
    scales: Sequence[Expr],
) -> None:
    """Multiplies by what `for_block` gave. The operands are one such step deep."""
    own = b.target.by_instruction[spec.instruction].elems_per_lane(Role.A)
    left, right = fragments.read_atoms(b, lhs), fragments.read_atoms(b, rhs)
    for first in range(0, spec.elems_per_lane(Role.A), own):
        part = slice(first, first + own)
        for (row, col), variable in acc.atoms.items():
            x, y = left[row, 0][part].to(spec.a), right[0, col][part].to(spec.b)
            b.emit(
                ops.Mma, spec.instruction, y, x, variable, tuple(x.operand for x in scales[::-1])
            )

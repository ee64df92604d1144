"""Operands whose cells share a scale with their neighbours along k."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from coopmat.capability import MmaSpec, Target
from coopmat.compiler.homes import Home, Positions, Registers
from coopmat.compiler.transfer import load_atoms
from coopmat.dtypes import f32, u8
from coopmat.ir import Expr, Scalar, View, Window, ops
from coopmat.layout import Cell, Role, Tiling

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


@dataclass(frozen=True, eq=False)
class BlockScales:
    """The scales of one operand. A line is a row of A or a column of B."""

    view: Window  # [line, k // block]
    block: int  # a power of two

    @staticmethod
    def of(b: Lowering, op: ops.BlockMma) -> tuple[BlockScales | None, BlockScales | None]:
        of_a, of_b = op.a_scales, op.b_scales
        return (
            BlockScales(b.window(of_a.view), of_a.block) if of_a else None,
            BlockScales(b.window(of_b.view).T, of_b.block) if of_b else None,
        )

    def from_line(self, line: Scalar) -> BlockScales:
        return BlockScales(self.view.shifted(line, 0), self.block)

    def stored(self, b: Lowering, line: Scalar, part: Scalar, count: int = 1) -> Expr:
        """Neighbouring scales of a line. Past the edge they are 1, which leaves padding zero."""
        view = self.view
        if count > 1 and view.strides[1].constant != 1:
            return b.pick([self.stored(b, line, part + i) for i in range(count)])
        inside, left = view.holds(line, None), view.shape[1] - part
        return b.load(view.memory, view.at(line, part), count, inside, 1, left)


def instruction(target: Target, op: ops.BlockMma) -> MmaSpec | None:
    """The target's block-scaled instruction for just these cells and scales, if it has one."""
    if not (op.a_scales and op.b_scales and isinstance(op.a, View)):
        return None
    wanted = {(x.view.memory.dtype, x.block) for x in (op.a_scales, op.b_scales)}
    fitting = [
        spec
        for spec in target.mma
        if spec.scales
        and spec.native
        and (spec.a, spec.b, spec.acc) == (op.a.memory.dtype, op.b.memory.dtype, op.acc.dtype)
        and wanted == {(spec.scales.dtype, spec.k // spec.scales.count)}
        and op.depth % spec.k == 0
    ]
    return max(fitting, key=lambda spec: spec.k, default=None)


def execute(
    b: Lowering, spec: MmaSpec, homes: Sequence[Home], scales: Sequence[BlockScales | None], k: int
) -> None:
    """One step of a block-scaled instruction at depth `k`. Each atom has scales of its own."""

    def atom(role: Role, home: Home, corner: Cell) -> Registers:
        assert isinstance(home, Registers)
        rows, cols = spec.shape.of(role)
        fragment = replace(home.fragment, rows=rows, cols=cols)
        return Registers(fragment, Tiling(spec.layout(role), (1, 1)), {(0, 0): home.atoms[corner]})

    @functools.cache
    def factors(role: Role, first: int) -> Expr:
        own = scales[role is Role.B]
        assert spec.scales
        assert own
        layout, order = spec.scales.layouts[role], 1 if role is Role.A else -1
        positions = Positions(b, Tiling(layout, (1, 1)))
        cells = [positions.of((0, 0), i)[::order] for i in range(layout.elements_per_lane)]
        codes = b.pick([own.stored(b, first + line, k // own.block + part) for line, part in cells])
        dtype = codes.dtype  # the instruction takes no sign
        return (codes.bitcast(u8) & 0x7F).to(u8).bitcast(dtype) if dtype.min < 0 else codes

    assert isinstance(homes[2], Registers)
    for row, col in homes[2].atoms:
        x, y, total = map(atom, Role, homes, ((row, 0), (0, col), (row, col)))
        b.execute(spec, x, y, total, (factors(Role.A, row), factors(Role.B, col)))


def load(b: Lowering, operand: Home, view: Window, scales: BlockScales, k: Scalar) -> None:
    """Fills `operand`, which begins at depth `k`, with the cells of `view` times their scales."""
    assert isinstance(operand, Registers)
    fragment, tiling = operand.fragment, operand.tiling
    positions, order = Positions(b, tiling), 1 if fragment.role is Role.A else -1
    depth = (fragment.rows, fragment.cols)[::order][1]
    in_one_block = scales.block % depth == 0  # `k` is a multiple of the depth
    factor = functools.cache(
        lambda line, part: scales.stored(b, b.expr(line), b.expr(part)).to(f32)
    )
    view = view.cut(fragment.rows, fragment.cols)
    for corner, atom in load_atoms(b, tiling, view, b.expr(0, f32)).items():
        factors = []
        for element in range(atom.width):
            line, at = positions.of(corner, element)[::order]
            part = b.expr(k if in_one_block else k + at) // scales.block
            factors.append(factor(line.operand, part.operand))
        b.write(operand.atoms[corner], atom * b.pick(factors))

"""Operands whose cells share a scale with their neighbours along k."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from coopmat.compiler.homes import Home, Positions, Registers
from coopmat.compiler.transfer import load_atoms
from coopmat.dtypes import f32
from coopmat.ir import Expr, Scalar, Window, ops
from coopmat.layout import Role, cdiv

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

    def along_k(self, b: Lowering, line: Scalar, k: Scalar, length: int, step: int = 1) -> Expr:
        """As f32, the scale of every `step`th of `length` cells, which must divide `k`."""
        scales = self.stored(b, line, k // self.block, cdiv(length, self.block)).to(f32)
        return b.pick([scales], [i // self.block for i in range(0, length, step)])


def load(b: Lowering, operand: Home, view: Window, scales: BlockScales, k: int) -> None:
    """Fills `operand`, which begins at depth `k`, with the cells of `view` times their scales."""
    assert isinstance(operand, Registers)
    fragment, tiling = operand.fragment, operand.tiling
    positions, order = Positions(b, tiling), 1 if fragment.role is Role.A else -1
    depth = (fragment.rows, fragment.cols)[::order][1]
    in_one_block = k % scales.block + depth <= scales.block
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

"""`sums += a @ b` on views, in whichever way suits the tile's shape and the operands' layout."""

from __future__ import annotations

from dataclasses import dataclass

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import BlockScales, Lowering
from coopmat_cpu_llvm.dots import Dots
from coopmat_cpu_llvm.fragments import InMemory
from coopmat_cpu_llvm.packing import Operand
from coopmat_cpu_llvm.panels import Panels
from coopmat_cpu_llvm.sums import Sums
from coopmat_cpu_llvm.unit import FEW_ROWS, Unit


@dataclass(frozen=True, eq=False)
class Factors:
    a: ir.Window
    b: ir.Window
    asked: tuple[cm.DType, ...]
    scales: tuple[BlockScales | None, ...]
    tile: cm.Shape  # the views are no larger

    @staticmethod
    def of(b: Lowering, op: ops.BlockMma) -> Factors:
        left = b.home(op.a) if isinstance(op.a, ir.Fragment) else b.window(op.a)
        a = left.view if isinstance(left, InMemory) else left
        assert isinstance(a, ir.Window)
        tile = cm.Shape(*op.acc.shape, op.depth)
        return Factors(a, b.window(op.b), op.dtypes, BlockScales.of(b, op), tile)

    def turned(self) -> Factors:
        """Those of the transposed product."""
        tile = cm.Shape(self.tile.n, self.tile.m, self.tile.k)
        return Factors(self.b.T, self.a.T, self.asked[::-1], self.scales[::-1], tile)


def multiply(b: Lowering, unit: Unit, factors: Factors, sums: Sums) -> None:
    tile, axis = factors.tile, factors.b.contiguous_axis
    dots = Dots.suits(tile, unit.group, axis) and not sums.exact
    if axis == 1 and tile.m <= FEW_ROWS and not sums.exact and not factors.scales[1]:
        unit = unit.widened()
    depth = b.max(b.min(factors.a.shape[1], factors.b.shape[0]), 0)
    lhs, rhs = (
        Operand(view, asked, scales, unit, dtype).within(lines, depth)
        for view, lines, asked, scales, dtype in zip(
            (factors.a, factors.b.T),
            (sums.rows, sums.cols),
            factors.asked,
            factors.scales,
            (unit.a, unit.b),
        )
    )
    (Dots if dots else Panels)(b, lhs, rhs, sums, tile).add()

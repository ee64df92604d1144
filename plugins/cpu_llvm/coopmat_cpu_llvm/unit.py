"""The instruction that a product is summed with, and the loops that suit its registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering
from coopmat_cpu_llvm import intrinsics
from coopmat_cpu_llvm.processors import BIASED, Processor

BIAS = 0x80808080
FEW_ROWS = 4  # with no more, a cell of B is used too little to repay a copy


@dataclass(frozen=True)
class Unit:
    """A word is the one, two or four neighbouring cells along k that a lane multiplies."""

    processor: Processor
    a: cm.DType
    b: cm.DType
    sums: cm.DType
    row: str | None = None  # in the target's table; without one, plain multiply-adds

    @staticmethod
    def of(processor: Processor, spec: cm.MmaSpec) -> Unit:
        if spec.is_emulated:
            return Unit(processor, spec.a, spec.a, spec.a)
        return Unit(processor, spec.a, spec.b, spec.acc, spec.instruction)

    def widened(self) -> Unit:
        """One whose words are single cells, so that rows of B need not be interleaved."""
        return self if self.group == 1 else Unit(self.processor, self.sums, self.sums, self.sums)

    @property
    def group(self) -> int:
        return self.sums.itemsize // self.a.itemsize

    @property
    def width(self) -> int:
        return self.processor.vector_bytes // self.sums.itemsize

    @property
    def biased(self) -> bool:
        return self.row == BIASED

    @property
    def flushes(self) -> bool:
        return self.row == "vdpbf16ps"

    def padded_words(self, depth: int) -> int:
        """Those of a line of that depth, once it is packed in whole vectors."""
        return int(cm.cdiv(depth, self.group * self.width) * self.width)

    def new_sum(self, b: Lowering, start: ir.Scalar = 0) -> ir.Variable:
        total = b.variable("sum", self.sums, self.width)
        b.write(total, start)
        return total

    def add(self, b: Lowering, total: ir.Variable, x: ir.Expr, y: ir.Expr) -> None:
        """`total += x * y`, for a vector of words y and as many of x, or one for all."""
        instruction = "vpdpbusd" if self.biased else self.row
        if instruction and x.width == 1:
            x = x.bitcast(cm.u8 if self.biased else self.a)
            b.emit(ir.ops.Mma, instruction, x, y.bitcast(self.b), total)
        elif instruction and self.group > 1:
            b.write(total, intrinsics.dot(b, instruction, b.read(total), x, y))
        elif self.sums.is_float and self.processor.has_fma:
            b.write(total, b.apply("fma", x, y, b.read(total)))
        else:
            b.write(total, b.read(total) + x * y)


Band = Callable[[list[ir.Expr], list[ir.Expr]], None]


def in_bands(
    b: Lowering, first: ir.Expr, end: ir.Expr, most: int, heights: Sequence[int], band: Band
) -> None:
    """Covers up to `most` rows with bands of those heights, tallest first.

    Calls `band(rows, real)`. A row that is past the end is not `real`, and repeats the last one.
    """
    heights = [height for height in heights[:-1] if _least(height) <= most] + [heights[-1]]
    for height in heights:
        least = 1 if height == heights[-1] else _least(height)
        stop = first + b.max(end - first + (height - least), 0) // height * height
        with b.loop(first, stop, height) as top:
            b.stop_hoisting()
            rows = [top + r if r < least else b.min(top + r, end - 1) for r in range(height)]
            band(rows, [b.expr(True) if r < least else top + r < end for r in range(height)])
        first = stop
        if stop.constant is not None and end.constant is not None and stop.constant >= end.constant:
            return


def _least(height: int) -> int:
    """One idle row costs less than two more bands would."""
    return height - (height > 2)

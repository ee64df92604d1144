"""How TMA lays a tile out in shared memory, and how `wgmma` is told of it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering, Swizzle, matrix_moves

ALIGNMENT = 1024  # a swizzle acts on the address itself, and the widest repeats after this
LEAST_ROW_BYTES = 32
_MODES = {128: 1, 64: 2, 32: 3}  # bits 62 and 63 of a descriptor


@dataclass(frozen=True)
class Panels:
    """A tile of `lines` lines, each `length` neighbours in the source.

    A swizzled row has at most 128 bytes, so a longer line is cut. 64 lines of 128 f16:

        byte 0       line 0, cells 0-63       byte 8192    line 0, cells 64-127
        byte 128     line 1, cells 0-63       byte 8320    line 1, cells 64-127
        ...          (panel 0)                ...          (panel 1)
    """

    lines: int  # a multiple of 8, so that each panel starts the swizzle's pattern afresh
    length: int
    dtype: cm.DType

    @property
    def row_bytes(self) -> int:
        return math.gcd(self.length * self.dtype.itemsize, 128)

    @property
    def width(self) -> int:
        return self.row_bytes // self.dtype.itemsize

    @property
    def count(self) -> int:
        return self.length // self.width

    @property
    def size(self) -> int:
        return self.lines * self.length

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reserve(self, b: Lowering, name: str, tiles: int) -> ir.Memory:
        swizzle = Swizzle.for_rows(self.width, self.dtype.itemsize)
        memory = b.shared(name, self.dtype, tiles * self.size, swizzle)
        return dataclasses.replace(memory, align=ALIGNMENT)

    def offset(self, line: ir.Expr, along: ir.Expr) -> ir.Expr:
        """Of a cell, in elements and before the swizzle."""
        return (along // self.width * self.lines + line) * self.width + along % self.width

    def store(
        self,
        b: Lowering,
        memory: ir.Memory,
        start: ir.Expr,
        corner: tuple[ir.Scalar, int],
        cells: ir.Expr,
    ) -> None:
        """A warp stores 16 lines of 32 bytes, which it holds as it would an A."""
        line, along = corner[0] + b.lane_id % 16, b.lane_id // 16 * (16 // self.dtype.itemsize)
        at = start + self.offset(line, b.expr(corner[1])) + along
        matrix_moves.store_matrix(b, memory, at, cells, b.expr(True), False)

    def descriptor(self, along_k: bool, spread: int = 1) -> tuple[int, int]:
        """The low and high words of a matrix descriptor, but for the address in bits 0 to 13.

        All distances count 16 bytes. Bits 32 to 45 lead from eight lines to the next eight, or
        with a `spread`, to eight that far on. Bits 16 to 29 lead to the next panel; where lines
        run along k an instruction stays in one, and they are not read.
        """
        leading = 1 if along_k else self.lines * self.row_bytes // 16
        return leading << 16, _MODES[self.row_bytes] << 30 | 8 * spread * self.row_bytes // 16

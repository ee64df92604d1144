"""Tiles of a pipeline in shared memory, and each thread's share of copying them there."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from coopmat.compiler import opaque
from coopmat.dtypes import DType
from coopmat.ir import Expr, Memory, Scalar, Window, ops, walk
from coopmat.layout import Cell, Role, Swizzle, cdiv

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


class Piece(NamedTuple):
    """Neighbouring elements that one thread copies from a source to a tile."""

    source: Expr
    to: Expr
    width: int
    mine: Expr  # false if the tile has run out before this thread's turn
    guard: Expr  # the masks for reading the source
    valid: Expr
    cell: tuple[Expr, ...]  # its first, in the tile


def _down(b: Lowering, offset: Expr, stride: Expr, rows: int) -> Expr:
    return offset + rows * stride


Down = Callable[["Lowering", Expr, Expr, int], Expr]

# A piece that has been loaded: its `to`, its value and its `mine`.
Fetched = tuple[Expr, Expr, Expr]


@dataclass(frozen=True, eq=False)
class Staging:
    """Swizzled shared memory for some tiles of one pipeline operand.

    A tile's rows run along the axis that is contiguous in the source, so copies can be wide.
    """

    stage: ops.Stage
    source: Window
    advances: int  # the axis along which the pipeline moves
    memory: Memory
    pitch: int  # from one row to the next
    size: int  # from one tile to the next

    @staticmethod
    @contextlib.contextmanager
    def reserve(
        b: Lowering, op: ops.Pipeline, slots: int, together: Sequence[Sequence[Cell]] = ((), ())
    ) -> Iterator[tuple[Staging, Staging]]:
        """Memory for `slots` tiles of each operand. End with a barrier, as it will be reused."""
        with (
            Staging.single(b, op, Role.A, slots, None, together[0]) as of_a,
            Staging.single(b, op, Role.B, slots, None, together[1]) as of_b,
        ):
            yield of_a, of_b

    @staticmethod
    @contextlib.contextmanager
    def single(
        b: Lowering,
        op: ops.Pipeline,
        role: Role,
        slots: int,
        dtype: DType | None = None,
        together: Sequence[Cell] = (),
    ) -> Iterator[Staging]:
        """The same for one operand, whose tiles may hold another `dtype` than its source.

        `together` has the steps between the cells that a warp reads at once, if those are not the
        same 16 bytes of eight neighbouring rows.
        """
        stage = op.a if role is Role.A else op.b
        source, dtype = b.window(stage.source), dtype or stage.memory.dtype
        order = -1 if source.contiguous_axis == 0 else 1
        lines, pitch = (stage.rows, stage.cols)[::order]
        rows_and_cols = [step[::order] for step in together] or [(1, 0), (2, 0), (4, 0)]
        # An odd factor of the pitch only changes the order in which rows meet the banks.
        distances = [row * (pitch & -pitch) + col for row, col in rows_and_cols if row < lines]
        swizzle = Swizzle.spreading(distances, dtype.itemsize)
        # An opaque load knows no swizzle. One more step of padding spreads the banks.
        specs = [b.spec(inner) for inner in walk.walk(op.body) if isinstance(inner, ops.BlockMma)]
        for hidden in {spec.layout(role).opaque for spec in specs}:
            if hidden:
                chunk = 16 // dtype.itemsize  # rows stay aligned if it is of a wider type
                swizzle, pitch = None, cdiv(opaque.pitch(hidden, pitch + 1), chunk) * chunk
        unit = swizzle.period if swizzle else 32
        size = cdiv(lines * pitch, unit) * unit
        with b.scratch(f"{role}_tiles", dtype, size * slots, swizzle) as memory:
            yield Staging(stage, source, int(role is Role.A), memory, pitch, size)

    def tile(self, b: Lowering, slot: Scalar) -> Window:
        rows, cols = self.stage.rows, self.stage.cols
        strides = (1, self.pitch) if self.source.contiguous_axis == 0 else (self.pitch, 1)
        return Window.of(b, self.memory, (rows, cols), strides, slot * self.size)

    def pieces(
        self, b: Lowering, k: Scalar, slot: Scalar, width: int | None = None, down: Down = _down
    ) -> Iterator[Piece]:
        """This thread's share of copying the tile at depth `k` to `slot`."""
        source = self.source.shifted(*((0, k) if self.advances else (k, 0)))
        tile, rows, cols, order = self.tile(b, slot), self.stage.rows, self.stage.cols, 1
        if self.source.contiguous_axis == 0:  # shifting may change it, if both strides are 1
            source, tile, rows, cols, order = source.T, tile.T, cols, rows, -1
        width = width or access_width(b, self.stage, self.source)
        across, threads = cols // width, b.warps * b.target.lanes
        for first in range(0, rows * across, threads):
            # Pieces that differ by a constant number of rows share most of their address.
            lower, rest = (first // across, 0) if threads % across == 0 else (0, first)
            top, col = (b.thread_id + rest) // across, (b.thread_id + rest) % across * width
            row, at = top + lower, down(b, source.at(top, col), source.strides[0], lower)
            mine, count = row < rows, source.shape[1] - col
            inside = source.holds(row, None) & mine
            yield Piece(at, tile.at(row, col), width, mine, inside, count, (row, col)[::order])

    def fetch(self, b: Lowering, k: Scalar, slot: Scalar) -> list[Fetched]:
        """Loads this thread's share of a tile into registers."""
        return [
            (to, b.load(self.source.memory, at, width, inside, 0, count), mine)
            for at, to, width, mine, inside, count, _ in self.pieces(b, k, slot)
        ]

    def copy(self, b: Lowering, k: Scalar, slot: Scalar) -> None:
        """Copies a tile by plain loads and stores, with all the loads in flight together."""
        for to, value, mine in self.fetch(b, k, slot):
            b.store(self.memory, to, value, mine)


def access_width(b: Lowering, stage: ops.Stage, source: Window) -> int:
    """How many neighbouring cells of any tile of `source` one access can read."""
    if source.contiguous_axis is None:
        return 1
    source, cols = (source, stage.cols) if source.contiguous_axis else (source.T, stage.rows)
    return math.gcd(cols, *(b.aligned_width(source.memory, source.at(row, 0)) for row in (0, 1)))

"""A product as dot products: for a B whose columns are contiguous, and an A of not many rows.

Turning B into panels would cost more than its few uses repay. So it is read once, a few columns at
a time and where it lies, and each sum has a vector of its own, whose lanes are joined at the end.
"""

from __future__ import annotations

import contextlib
import functools

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering
from coopmat_cpu_llvm.fragments import padded, scratch
from coopmat_cpu_llvm.packing import FAR, Operand
from coopmat_cpu_llvm.sums import Sums
from coopmat_cpu_llvm.unit import BIAS, FEW_ROWS, in_bands

MOST_ROWS, DEEP = 64, 1024  # more than a few rows take a tile of that many words
FEW_COLS, _TRIP_CELLS = 16, 64
_LONG = 4096  # bytes


class Dots:
    @staticmethod
    def suits(tile: cm.Shape, group: int, contiguous_axis: int | None) -> bool:
        """Joining the lanes costs the same at any depth, and for each row."""
        is_deep = tile.m <= MOST_ROWS and tile.k >= DEEP * group
        return contiguous_axis != 1 and (
            is_deep or (contiguous_axis == 0 and tile.m <= 2 * FEW_ROWS)
        )

    def __init__(self, b: Lowering, lhs: Operand, rhs: Operand, sums: Sums, tile: cm.Shape) -> None:
        self.b, self.lhs, self.rhs, self.sums = b, lhs, rhs, sums
        self.tile, self.words = tile, lhs.words
        unit = self.unit = lhs.unit
        # If a column is one vector, the joining is most of the work, and serves a full vector.
        self.is_brief = tile.m == 1 and tile.k <= unit.width * unit.group
        self.cols = unit.width if self.is_brief else min(4, unit.width)
        self.heights = (4, 2, 1) if unit.processor.registers >= 32 else (2, 1)
        # A copy of A is aligned, which repays it only if there are rows and columns enough.
        is_small = tile.m == 1 or tile.n <= FEW_COLS
        self.packs_a = not (is_small and lhs.is_ready and lhs.runs_along_k and not unit.biased)
        # Several bands would each convert or gather it again.
        most = self.heights[0] if rhs.runs_along_k else 1  # and a gather is long to repeat
        self.packs_b = not (rhs.is_ready and rhs.runs_along_k) and tile.m > most
        # The words of one trip. Short runs of scaled cells would be mostly addressing.
        self.trip = unit.width
        if rhs.scales and not self.packs_b:
            self.trip = max(self.trip, min(4 * unit.width, _TRIP_CELLS // unit.group))

    def add(self) -> None:
        b, sums, unit = self.b, self.sums, self.unit
        pitch, wide = padded(unit.padded_words(self.tile.k), self.lhs.word), sums.block_wide
        with contextlib.ExitStack() as stack:
            if self.packs_a:
                lines = self.lhs.room_for(self.tile.m)
                self.packed_a = stack.enter_context(
                    scratch(b, "packed_a", self.lhs.word, lines, pitch, wide)
                )
                self._pack(self.lhs, self.packed_a, unit.biased)
            if self.packs_b:
                self.packed_b = stack.enter_context(
                    scratch(b, "packed_b", self.rhs.word, self.cols, pitch, wide)
                )
            whole = self.words + (unit.width - 1)  # what is packed is padded with zeros
            if not self.packs_b:
                whole = self.rhs.whole(b, sums.cols)
            elif not self.packs_a:
                whole = self.lhs.whole(b, sums.rows)
            whole, zero = whole & -self.trip, b.expr(0)
            to = sums.begin(b, zero, zero).cut(sums.rows, sums.cols)
            with b.loop(0, b.select(sums.rows > 0, sums.cols, 0), self.cols) as left:
                if self.packs_b:
                    self._pack(self.rhs.lines(left, self.cols), self.packed_b, False)
                band = functools.partial(self._band, left, to, whole)
                in_bands(b, zero, sums.rows, self.tile.m, self.heights, band)
            sums.end(b, zero, zero, sums.rows, sums.cols)

    def _pack(self, operand: Operand, to: ir.Window, biased: bool) -> None:
        def put(line: ir.Expr, word: ir.Expr, vector: ir.Expr) -> None:
            self.b.store(to.memory, to.at(line, word), vector ^ BIAS if biased else vector)
            if operand is not self.lhs:
                operand.fetch_at(self.b, line + 2 * self.cols, word * self.unit.group)

        operand.pack(self.b, True, put)

    def _band(
        self, left: ir.Expr, to: ir.Window, whole: ir.Expr, rows: list[ir.Expr], real: list[ir.Expr]
    ) -> None:
        b, unit, width = self.b, self.unit, self.unit.width
        # Past the edge the last column is read again, and its sums are dropped.
        cols = [left, *(b.min(left + c, self.sums.cols - 1) for c in range(1, self.cols))]
        sums = [[unit.new_sum(b) for _ in cols] for _ in range(len(rows) + unit.biased)]

        def vector(operand: Operand, line: ir.Expr, word: ir.Expr, is_whole: bool) -> ir.Expr:
            if operand is self.lhs and self.packs_a:
                return b.load(self.packed_a.memory, self.packed_a.at(line, word), width)
            if operand is self.rhs and self.packs_b:
                return b.load(self.packed_b.memory, self.packed_b.at(line - left, word), width)
            k, length = word * unit.group, width * unit.group
            count = None if is_whole else operand.view.shape[1] - k
            return operand.run(b, line, k, 1, length, count).bitcast(operand.word)

        def step(word: ir.Expr, is_whole: bool) -> None:
            xs = [vector(self.lhs, row, word, is_whole) for row in rows]
            xs += [b.expr(BIAS, cm.u32, width)] if unit.biased else []
            for c, col in enumerate(cols):
                y = vector(self.rhs, col, word, is_whole)
                for x, totals in zip(xs, sums):
                    unit.add(b, totals[c], x, y)

        # A long column would be pushed out again before its turn. Only memory is slower than that.
        size = self.rhs.view.shape[1] * self.rhs.view.memory.dtype.bits // 8
        ahead = b.select((size > _LONG) & (size * self.sums.cols < FAR), 0, 2 * self.cols)
        if self.is_brief:
            b.branch(self.words > 0, lambda: step(b.expr(0), False))
        else:
            with b.loop(0, whole, self.trip) as word:
                for col in cols if not self.packs_b else ():
                    self.rhs.fetch_at(b, col + ahead, word * unit.group)
                for first in range(0, self.trip, width):
                    step(word + first, True)
            if not (self.packs_a and self.packs_b):
                with b.loop(whole, self.words, width) as word:
                    step(word, False)

        totals = [[b.read(total) for total in of_row] for of_row in sums]
        if unit.biased:
            totals = [[x - bias for x, bias in zip(of_row, totals[-1])] for of_row in totals[:-1]]
        joined = [b.variable("joined", unit.sums, self.cols) for _ in rows]
        for total, found in zip(joined, _joined(b, totals)):
            b.write(total, found)
        band = [(row, is_real, [total]) for row, is_real, total in zip(rows, real, joined)]
        self.sums.put(b, to.shifted(0, left), b.expr(0), left, band)


def _joined(b: Lowering, rows: list[list[ir.Expr]]) -> list[ir.Expr]:
    """For each row of vectors, the sums of their lanes. Each addition serves two vectors."""
    cols, width = len(rows[0]), rows[0][0].width

    def halved(vectors: list[ir.Expr], size: int, span: int) -> list[ir.Expr]:
        """In each span of lanes, adds neighbouring runs of that size: of x, and then of y."""
        even = [
            source + start + run + lane
            for start in range(0, width, span)
            for source in (0, width)
            for run in range(0, span, 2 * size)
            for lane in range(size)
        ]
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        return [b.pick(pair, even) + b.pick(pair, [i + size for i in even]) for pair in pairs]

    vectors = [vector for row in rows for vector in row]
    for _ in range(cols.bit_length() - 1):
        vectors = halved(vectors, 1, cols)
    for _ in range((width // cols).bit_length() - 1):
        vectors = halved(vectors, cols, width)
    return [vectors[i // width][i % width :][:cols] for i in range(0, len(rows) * cols, cols)]

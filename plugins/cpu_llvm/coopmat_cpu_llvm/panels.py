"""A product by a register micro-kernel: a band of rows of A times a panel of columns of B.

Each step along k multiplies one word of each row by a few vectors of the panel. An operand is
packed only if it must be, or if it is read often enough to repay that:

- A is read where it lies if it needs no conversion, unless it is turned and the tile is wide.
- So is a row-major B, if the tile is narrow or shallow or has a few rows.
- A short tile keeps all of its A in the cache, and packs B one panel at a time.
- A tall tile packs all of B first, and then takes A a strip at a time.
"""

from __future__ import annotations

import contextlib
import functools

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering
from coopmat_cpu_llvm.fragments import padded, scratch
from coopmat_cpu_llvm.packing import Operand
from coopmat_cpu_llvm.sums import Sums
from coopmat_cpu_llvm.unit import BIAS, FEW_ROWS, in_bands

NARROW, SHORT = 128, 144  # the most columns, and rows, of such a tile
FLAT, SHALLOW = 64, 32  # the most words
_CACHED_SUMS = 140_000  # a tile of more cells does not stay in the second-level cache
_STREAMS = 8  # rows of B that a single row of A reads side by side
STRIP = 24  # rows, which bands of each height divide

# The heights of the bands for each number of vectors. There is a register for each sum, for each
# vector and for a word of A, and at least eight sums, as each waits for its last step.
_HEIGHTS: dict[int, dict[int, tuple[int, ...]]] = {
    32: {4: (6, 2), 3: (4,), 2: (6,), 1: (8, 4)},
    16: {2: (6, 4), 1: (8, 4)},
}


class Panels:
    def __init__(self, b: Lowering, lhs: Operand, rhs: Operand, sums: Sums, tile: cm.Shape) -> None:
        self.b, self.lhs, self.rhs, self.sums = b, lhs, rhs, sums
        self.tile, self.words = tile, lhs.words
        unit = self.unit = lhs.unit
        self.heights = _HEIGHTS[unit.processor.registers]
        self.vectors = min(max(self.heights), cm.cdiv(tile.n, unit.width))
        self.cols = self.vectors * unit.width
        self.most_words = unit.padded_words(tile.k)
        self.narrow, self.short = tile.n <= NARROW, tile.m <= SHORT
        single, few = unit.group == 1, tile.m <= FEW_ROWS
        self.packs_a = not (single and lhs.is_ready and (self.narrow or few or lhs.runs_along_k))
        # A wide B that few rows use is read along a few of its own rows at a time.
        self.shallow = self.short and tile.k <= SHALLOW * unit.group and tile.n > 2 * NARROW
        is_near = rhs.is_ready and (self.narrow or self.shallow)
        self.packs_b = not (
            single and rhs.runs_along_k is False and not rhs.scales and (few or is_near)
        )
        self.by_panel = (
            self.packs_b and self.short and (self.shallow or rhs.runs_along_k is not False)
        )
        flat = tile.k <= FLAT * unit.group  # writing the result takes the time, so go by its rows
        self.fetches_sums = tile.m * tile.n > _CACHED_SUMS and not flat
        self.strip = tile.m if self.short else self.heights[self.vectors][0] if flat else STRIP
        if self.packs_a and lhs.runs_along_k is False:  # it is turned in squares
            self.strip = cm.cdiv(tile.m, unit.width) * unit.width if self.short else 2 * STRIP

    def add(self) -> None:
        b, sums, tile = self.b, self.sums, self.tile
        # One more row in a panel spreads them over the cache, and holds the bias if there is one.
        b_rows = (self.most_words + 1) * (1 if self.by_panel else cm.cdiv(tile.n, self.cols))
        a_pitch, wide = padded(self.most_words, self.lhs.word), sums.block_wide
        with contextlib.ExitStack() as stack:
            if self.packs_a:
                self.packed_a = stack.enter_context(
                    scratch(b, "packed_a", self.lhs.word, self.strip, a_pitch, wide)
                )
            if self.packs_b:
                self.packed_b = stack.enter_context(
                    scratch(b, "packed_b", self.rhs.word, b_rows, self.cols, wide)
                )
                if not self.by_panel:
                    self._pack_b(self.rhs)
            with b.loop(0, b.min(sums.rows, 1) if self.short else sums.rows, self.strip) as top:
                b.stop_hoisting()
                top = b.expr(0) if self.short else top
                rows = b.min(sums.rows - top, self.strip)
                if self.packs_a:
                    self.lhs.lines(top, self.strip).pack(b, True, self._put_a)
                with b.loop(0, sums.cols, self.cols) as left:
                    b.stop_hoisting()
                    self._strip_times_panel(top, rows, left)
                if not self.short:
                    sums.end(b, top, b.expr(0), rows, sums.cols)

    def _put_a(self, row: ir.Expr, word: ir.Expr, vector: ir.Expr) -> None:
        to = self.packed_a
        self.b.store(to.memory, to.at(row, word), vector ^ BIAS if self.unit.biased else vector)

    def _panel(self, col: ir.Expr) -> ir.Window:
        if self.by_panel:
            return self.packed_b.shifted(0, col % self.cols)
        return self.packed_b.shifted(col // self.cols * (self.most_words + 1), col % self.cols)

    def _pack_b(self, rhs: Operand) -> None:
        b, unit, memory = self.b, self.unit, self.packed_b.memory

        def put(col: ir.Expr, word: ir.Expr, vector: ir.Expr) -> None:
            b.store(memory, self._panel(col).at(word, 0), vector)

        rhs.pack(b, False, put)
        if unit.biased:
            with b.loop(0, rhs.view.shape[0], unit.width) as col:
                panel, total = self._panel(col), unit.new_sum(b)
                with b.loop(0, self.words) as word:
                    words = b.load(memory, panel.at(word, 0), unit.width)
                    unit.add(b, total, b.expr(BIAS, cm.u32), words)
                b.store(memory, panel.at(self.most_words, 0), -b.read(total))

    def _strip_times_panel(self, top: ir.Expr, rows: ir.Expr, left: ir.Expr) -> None:
        b, width = self.b, self.unit.width
        cols = b.min(self.sums.cols - left, self.cols)
        if self.by_panel:
            self._pack_b(self.rhs.lines(left, self.cols))
        with b.loop(0, rows, STRIP) as first:
            b.stop_hoisting()
            first = b.expr(0) if self.strip <= STRIP else first
            end, to = b.min(first + STRIP, rows), self.sums.begin(b, top + first, left)
            if not self.short:
                to = self.sums.begin(b, top, b.expr(0)).shifted(first, left)
            self._fetch_ahead(top, rows, left, first)

            def with_vectors(count: int) -> None:
                heights = self.heights[count]
                if self.tile.m <= FEW_ROWS:
                    heights = (4, 2, 1) if count == self.vectors else (self.tile.m,)
                band = functools.partial(self._band, top, left, to.shifted(-first, 0), count)
                b.branch(
                    cols > (count - 1) * width if count > 1 else b.expr(True),
                    lambda: in_bands(b, first, end, self.tile.m, heights, band),
                    lambda: with_vectors(count - 1),
                )

            with_vectors(self.vectors)
            if self.short:
                self.sums.end(b, top + first, left, end - first, cols)

    def _fetch_ahead(self, top: ir.Expr, rows: ir.Expr, left: ir.Expr, first: ir.Expr) -> None:
        """Asks for a share of what will be packed or read next."""
        b, parts, part = self.b, cm.cdiv(rows, STRIP), first // STRIP
        if self.narrow:
            return
        if self.shallow:
            # The schedule halves the depth for a B that is too large for the cache.
            if self.tile.k < SHALLOW * self.unit.group and self.tile.m > 1:
                self.rhs.lines(left + 2 * self.cols, self.cols).fetch(b, part, parts)
        elif self.by_panel:
            following = self.rhs.lines(left + self.cols, self.cols)
            is_long = self.words >= 2 * self.unit.width  # else the processor fetches well enough
            b.branch(is_long, lambda: following.fetch(b, part, parts))
        elif not self.short:
            panels, panel = cm.cdiv(self.sums.cols, self.cols), left // self.cols
            following = self.lhs.lines(top + self.strip, self.strip)
            following.fetch(b, panel * parts + part, panels * parts)

    def _band(
        self,
        top: ir.Expr,
        left: ir.Expr,
        to: ir.Window,
        vectors: int,
        rows: list[ir.Expr],
        real: list[ir.Expr],
    ) -> None:
        b, unit, width = self.b, self.unit, self.unit.width
        starts = range(0, vectors * width, width)
        a = self.packed_a if self.packs_a else self.lhs.view.shifted(top, 0)

        def vector(word: ir.Scalar, col: int, masked: bool = True) -> ir.Expr:
            if self.packs_b:
                return b.load(self.packed_b.memory, self._panel(left).at(word, col), width)
            count = self.rhs.view.shape[0] - (left + col) if masked and col == starts[-1] else None
            return self.rhs.run(b, left + col, b.expr(word), 0, width, count)

        if self.fetches_sums and vectors == self.vectors:
            for row in rows:
                self.sums.fetch(b, top + row, left, self.cols)
        # They start from zero and are added to memory at the end, which also rounds less.
        sums = [
            [unit.new_sum(b, vector(self.most_words, col) if unit.biased else 0) for col in starts]
            for _ in rows
        ]

        def step(word: ir.Expr, masked: bool) -> None:
            ys = [vector(word, col, masked) for col in starts]
            for row, totals in zip(rows, sums):
                x = b.load(a.memory, a.at(row, word))
                for total, y in zip(totals, ys):
                    unit.add(b, total, x, y)

        whole = b.expr(0)
        if self.shallow and self.tile.m == 1 and vectors == self.vectors:
            # With a load of its own for each row of B, the processor sees which way each goes.
            whole = b.select(left + self.cols <= self.sums.cols, self.words & -_STREAMS, 0)
            with b.loop(0, whole, _STREAMS) as first:
                for stream in range(_STREAMS):
                    step(first + stream, masked=False)
        with b.loop(whole, self.words) as word:
            step(word, masked=True)

        self.sums.put(b, to, top, left, list(zip(rows, real, sums)))

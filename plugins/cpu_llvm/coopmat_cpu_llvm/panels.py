"""A product by a register micro-kernel: a band of rows of A times a panel of columns of B.

Each step along k multiplies one word of each row by a few vectors of the panel. An operand is
packed only if it must be, or if it is read often enough to repay that:

- A is read where it lies if it needs no conversion. In a wide tile it must also run along k, and
  end with a whole word.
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
from coopmat_cpu_llvm.packing import CACHE_LINE, Operand
from coopmat_cpu_llvm.sums import Sums
from coopmat_cpu_llvm.unit import BIAS, FEW_ROWS, in_bands

TINY, NARROW, SHORT = 16, 128, 144  # the most columns, columns and rows of such a tile
FLAT, SHALLOW = 64, 32  # the most words
_CACHED_SUMS = 140_000  # a tile of more cells does not stay in the second-level cache
STREAMS, _AHEAD = 8, 256  # rows of B that one row of A reads side by side, and cells to fetch ahead
STRIP = 24  # rows, which bands of each height divide

# The heights of the bands for each number of vectors. There is a register for each sum, for each
# vector and for a word of A, and at least eight sums, as each waits for its last step.
_HEIGHTS: dict[int, dict[int, tuple[int, ...]]] = {
    32: {4: (6, 2), 3: (4,), 2: (6,), 1: (8, 6)},
    16: {2: (6, 4), 1: (8, 6)},
}

Totals = list[list[ir.Variable]]  # for each row, its vectors of sums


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
        if self.narrow and unit.processor.registers == 32:  # two vectors may be all that it has
            self.heights = self.heights | {2: (8, 4)}
        self.is_tiny = tile.m <= FEW_ROWS and tile.n <= TINY
        single, few = unit.group == 1, tile.m <= 2 * FEW_ROWS
        self.is_ragged = b.facts(lhs.view.shape[1]).multiple_of < unit.group
        if single:
            in_place = self.narrow or few or lhs.runs_along_k
        else:  # half a word at the end takes one more step in each band, which a narrow tile repays
            can_end = not self.is_ragged or (self.narrow and unit.group == 2)
            in_place = lhs.runs_along_k and can_end and not unit.biased
        self.packs_a = not (lhs.is_ready and in_place)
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
        # Turning A repays itself only in a large tile. Else it is packed the way it lies.
        is_turned = self.packs_a and lhs.runs_along_k is False
        self.is_large = not (self.narrow or flat)
        self.a_along_k = self.is_large or not is_turned
        if self.short:
            self.strip = tile.m
        elif self.narrow and not self.packs_a:  # a row is so little work that starting one tells
            self.strip = 4 * STRIP
        elif flat:
            self.strip = self.heights[self.vectors][0] * (2 if is_turned and not single else 1)
        else:
            self.strip = 2 * STRIP if is_turned else STRIP
        # The rows from one turn of fetching and finishing to the next.
        self.part = self.strip if self.narrow and not self.short else STRIP

    def add(self) -> None:
        b, sums, tile = self.b, self.sums, self.tile
        # One more row in a panel spreads them over the cache, and holds the bias if there is one.
        b_rows = (self.most_words + 1) * (1 if self.by_panel else cm.cdiv(tile.n, self.cols))
        a_pitch, wide = padded(self.most_words, self.lhs.word), sums.block_wide
        with contextlib.ExitStack() as stack:
            if self.packs_a:
                lines = self.lhs.room_for(self.strip)
                shape = (lines, a_pitch) if self.a_along_k else (self.most_words, lines)
                packed = stack.enter_context(scratch(b, "packed_a", self.lhs.word, *shape, wide))
                self.packed_a = packed if self.a_along_k else packed.T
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
                    self.lhs.lines(top, self.strip).pack(
                        b, self.a_along_k, self._put_a, self.is_large
                    )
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

        rhs.pack(b, False, put, self.is_large)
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
        with b.loop(0, rows, self.part) as first:
            b.stop_hoisting()
            first = b.expr(0) if self.strip <= self.part else first
            end, to = b.min(first + self.part, rows), self.sums.begin(b, top + first, left)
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

    def _fetch_along(self, left: ir.Expr, k: ir.Expr) -> None:
        """Asks for a later panel of one row of B, or past its end for the next step's row."""
        b, later = self.b, left + _AHEAD
        wraps = later >= self.sums.cols
        later, k = b.select(wraps, later - self.sums.cols, later), k + b.select(wraps, STREAMS, 0)
        for col in range(0, self.cols, CACHE_LINE // self.rhs.view.memory.dtype.itemsize):
            self.rhs.fetch_at(b, later + col, k)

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
        a, depth = self.lhs.view.shifted(top, 0), self.lhs.view.shape[1]

        def of_a(row: ir.Expr, word: ir.Expr, ragged: bool) -> ir.Expr:
            if self.packs_a:
                return b.load(self.packed_a.memory, self.packed_a.at(row, word))
            cells = b.load(a.memory, a.at(row, word * unit.group), 1 if ragged else unit.group)
            return cells.bitcast(cm.u16).to(cm.u32) if ragged else cells.bitcast(self.lhs.word)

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

        def step(word: ir.Expr, masked: bool, ragged: bool = False, into: Totals = sums) -> None:
            ys = [vector(word, col, masked) for col in starts]
            for row, totals in zip(rows, into):
                x = of_a(row, word, ragged)
                for total, y in zip(totals, ys):
                    unit.add(b, total, x, y)

        whole, words = b.expr(0), self.words if self.packs_a else depth // unit.group
        if self.shallow and self.tile.m == 1 and vectors == self.vectors:
            # With a load of its own for each row of B, the processor sees which way each goes.
            whole = b.select(left + self.cols <= self.sums.cols, self.words & -STREAMS, 0)
            with b.loop(0, whole, STREAMS) as first:
                for stream in range(STREAMS):
                    step(first + stream, masked=False)
                    if self.tile.k == STREAMS:
                        self._fetch_along(left, first + stream)
        elif vectors == 1 and self.is_tiny and not self.sums.exact:
            # So few sums would each wait for their last step, unless they are kept in parts.
            more = range(1 if len(rows) > 2 else 3)
            parts = [sums, *([[unit.new_sum(b)] for _ in rows] for _ in more)]
            whole = words & -len(parts)
            with b.loop(0, whole, len(parts)) as first:
                for i, part in enumerate(parts):
                    step(first + i, masked=True, into=part)
            for (total,), *others in zip(*parts):
                b.write(total, sum((b.read(other) for (other,) in others), b.read(total)))
        with b.loop(whole, words) as word:
            step(word, masked=True)
        if not self.packs_a and self.is_ragged:
            b.branch(words < self.words, lambda: step(words, masked=True, ragged=True))

        self.sums.put(b, to, top, left, list(zip(rows, real, sums)))

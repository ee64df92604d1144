"""`acc += a @ b` on views: a register micro-kernel that walks packed panels.

All of B is packed first, into panels as wide as the micro-kernel, and stays in the second-level
cache. Then a few rows of A at a time are packed, and stay in the first while they meet each panel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import coopmat as cm
from coopmat import ir
from coopmat.sdk import BlockScales, Lowering
from coopmat_cpu_llvm.fragments import InMemory, padded, share
from coopmat_cpu_llvm.packing import Operand, prefetch
from coopmat_cpu_llvm.processors import BIASED

MICRO_ROWS = 6
_UNROLL = 4
_BIAS = 0x80808080


def micro_vectors(registers: int) -> int:
    """Vectors across the micro-kernel: one register for each sum, one for each of B, one for A."""
    return 4 if registers >= 32 else 2


class Product:
    def __init__(
        self, b: Lowering, spec: cm.MmaSpec, acc: InMemory, depth: int, registers: int
    ) -> None:
        self.b, self.spec, self.acc = b, spec, acc
        self.biased = spec.instruction == BIASED
        self.instruction = "vpdpbusd" if self.biased else spec.instruction
        self.group = 1 if spec.is_emulated else spec.k
        self.sum_type = spec.a if spec.is_emulated else spec.acc
        self.width = b.target.vector_bytes // self.sum_type.itemsize
        rows, cols = acc.fragment.rows, acc.fragment.cols
        self.vectors = min(micro_vectors(registers), cm.cdiv(cols, self.width))
        # A narrow micro-kernel is made taller, so that enough sums are in flight.
        tallest = MICRO_ROWS * min(micro_vectors(registers) // self.vectors, 2)
        self.rows = cm.cdiv(rows, cm.cdiv(rows, tallest)) if rows < 4 * tallest else tallest
        self.cols = self.vectors * self.width
        self.most_words: int = _round_up(cm.cdiv(depth, self.group), max(self.width, _UNROLL))

    def add(
        self,
        a: ir.Window,
        b_view: ir.Window,
        asked: tuple[cm.DType, ...],
        scales: Sequence[BlockScales | None],
    ) -> None:
        b, spec = self.b, self.spec
        lhs = Operand(a, asked[0], spec.a, self.group, self.width, scales[0])
        rhs = Operand(b_view.T, asked[1], spec.b, self.group, self.width, scales[1])
        depth = b.min(a.shape[1], b_view.shape[0])
        words = _round_up(cm.cdiv(b.max(depth, 0), self.group), _UNROLL)
        # Rows and columns past the operands' edges would gain only zeros.
        rows, cols = b.select(a.guard & b_view.guard, a.shape[0], 0), b_view.shape[1]

        # A that has to be turned is packed in squares, so more rows at a time.
        strip = self.rows if lhs.runs_along_k is not False else math.lcm(self.rows, self.width)
        a_pitch = padded(self.most_words, lhs.word)
        # One more row in a panel spreads them over the cache, and holds the bias if there is one.
        panel = self.cols * (self.most_words + 1)
        a_size, b_size = strip * a_pitch, cm.cdiv(self.acc.fragment.cols, self.cols) * panel
        copies, mine = share(b, self.acc.block_wide)
        with (
            b.scratch("packed_a", lhs.word, a_size * copies) as a_memory,
            b.scratch("packed_b", rhs.word, b_size * copies) as b_memory,
        ):
            packed_a = ir.Window.of(b, a_memory, (strip, words), (a_pitch, 1), mine * a_size)

            def panel_at(col: ir.Expr) -> ir.Window:
                start = mine * b_size + col // self.cols * panel + col % self.cols
                return ir.Window.of(b, b_memory, (words, self.cols), (self.cols, 1), start)

            def put_b(col: ir.Expr, word: ir.Expr, vector: ir.Expr) -> None:
                b.store(b_memory, panel_at(col).at(word, 0), vector)

            def put_a(row: ir.Expr, word: ir.Expr, vector: ir.Expr) -> None:
                b.store(a_memory, packed_a.at(row, word), vector ^ _BIAS if self.biased else vector)

            rhs.pack(b, _round_up(cols, self.cols), words, False, put_b)
            if self.biased:
                with b.loop(0, cols, self.cols) as col:
                    self._note_bias(panel_at(col))
            with b.loop(0, rows, strip) as top:
                b.stop_hoisting()
                lhs.from_line(top).pack(b, strip, words, True, put_a)
                with (
                    b.loop(0, b.min(strip, rows - top), self.rows) as row,
                    b.loop(0, cols, self.cols) as col,
                ):
                    b.stop_hoisting()
                    self._fetch_ahead(lhs, top + row, col, strip)
                    self._micro_kernel(packed_a.shifted(row, 0), panel_at(col), top + row, col)

    def _fetch_ahead(self, lhs: Operand, row: ir.Expr, col: ir.Expr, strip: int) -> None:
        """Asks for this tile of sums, and for a share of the rows of A that come next."""
        b, acc, view = self.b, self.acc.view, lhs.view
        if self.acc.fragment.rows * self.acc.fragment.cols < 64 * 64:
            return
        for r in range(self.rows):
            for c in range(0, self.cols, 64 // acc.memory.dtype.itemsize):
                prefetch(b, acc.memory, acc.at(row + r, col + c))
        if lhs.runs_along_k:
            line = 64 // view.memory.dtype.itemsize
            share_of_row = cm.cdiv(
                self.most_words * self.group, cm.cdiv(self.acc.fragment.cols, self.cols)
            )
            for r in range(self.rows):
                for k in range(0, min(share_of_row, 8 * line), line):
                    prefetch(
                        b,
                        view.memory,
                        view.at(row + strip + r, col // self.cols * share_of_row + k),
                    )

    def _sums(
        self, rows: int, panel: ir.Window, a_word: Callable[[int, ir.Expr], ir.Expr]
    ) -> dict[tuple[int, int], ir.Variable]:
        """Products of some rows with a panel. They start from zero, which also rounds less."""
        b, spec, width, starts = self.b, self.spec, self.width, range(0, self.cols, self.width)
        sums = {
            (r, c): b.variable("sum", self.sum_type, width) for r in range(rows) for c in starts
        }
        for total in sums.values():
            b.write(total, 0)
        with b.loop(0, panel.shape[0], _UNROLL) as first:
            for word in (first + i for i in range(_UNROLL)):
                right = {c: b.load(panel.memory, panel.at(word, c), width) for c in starts}
                for (r, c), total in sums.items():
                    x, y = a_word(r, word), right[c]
                    if spec.is_emulated:
                        b.write(total, b.read(total) + x * y)
                    else:
                        x = x.bitcast(cm.u8 if self.biased else spec.a)
                        b.emit(ir.ops.Mma, self.instruction, x, y.bitcast(spec.b), total)
        return sums

    def _note_bias(self, panel: ir.Window) -> None:
        b = self.b
        for (_, c), total in self._sums(1, panel, lambda *_: b.expr(_BIAS, cm.u32)).items():
            b.store(panel.memory, panel.at(self.most_words, c), b.read(total))

    def _micro_kernel(self, a: ir.Window, panel: ir.Window, top: ir.Expr, left: ir.Expr) -> None:
        b, width, acc = self.b, self.width, self.acc.view
        sums = self._sums(self.rows, panel, lambda row, word: b.load(a.memory, a.at(row, word)))
        for (r, c), total in sums.items():
            at, inside, count = (
                acc.at(top + r, left + c),
                acc.holds(top + r, None),
                acc.shape[1] - (left + c),
            )
            before = b.load(acc.memory, at, width, inside, 0, count)
            if self.biased:
                before -= b.load(panel.memory, panel.at(self.most_words, c), width).to(cm.i32)
            b.store(acc.memory, at, before + b.read(total), inside, count)


def _round_up(count: ir.Scalar, step: int) -> Any:
    return cm.cdiv(count, step) * step

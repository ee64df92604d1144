"""`acc += a @ b` on views: a register micro-kernel that walks packed panels.

All of B is packed first, into panels as wide as the micro-kernel, and stays in the second-level
cache. Then a few rows of A at a time are packed, and stay in the first while they meet each panel.
"""

from __future__ import annotations

import math

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering
from coopmat_cpu_llvm.fragments import InMemory, padded, share
from coopmat_cpu_llvm.packing import Operand, prefetch

MICRO_ROWS = 6
_UNROLL = 4


def micro_vectors(registers: int) -> int:
    """Vectors across the micro-kernel: one register for each sum, one for each of B, one for A."""
    return 4 if registers >= 32 else 2


class Product:
    def __init__(
        self, b: Lowering, spec: cm.MmaSpec, acc: InMemory, depth: int, registers: int
    ) -> None:
        self.b, self.spec, self.acc = b, spec, acc
        self.group = 1 if spec.is_emulated else spec.k
        self.sum_type = spec.a if spec.is_emulated else spec.acc
        self.width = b.target.vector_bytes // self.sum_type.itemsize
        rows, cols = acc.fragment.rows, acc.fragment.cols
        self.rows = (
            cm.cdiv(rows, cm.cdiv(rows, MICRO_ROWS)) if rows < 4 * MICRO_ROWS else MICRO_ROWS
        )
        self.vectors = min(micro_vectors(registers), cm.cdiv(cols, self.width))
        self.cols = self.vectors * self.width
        self.most_words = _round_up(cm.cdiv(depth, self.group), max(self.width, _UNROLL))

    def add(self, a: ir.Window, b_view: ir.Window, asked: tuple[cm.DType, ...]) -> None:
        b, spec = self.b, self.spec
        lhs = Operand(a, asked[0], spec.a, self.group, self.width)
        rhs = Operand(b_view.T, asked[1], spec.b, self.group, self.width)
        depth = b.min(a.shape[1], b_view.shape[0])
        words = _round_up(cm.cdiv(b.max(depth, 0), self.group), _UNROLL)
        # Rows and columns past the operands' edges would gain only zeros.
        rows, cols = b.select(a.guard & b_view.guard, a.shape[0], 0), b_view.shape[1]

        # A that has to be turned is packed in squares, so more rows at a time.
        strip = self.rows if lhs.runs_along_k is not False else math.lcm(self.rows, self.width)
        a_pitch = padded(self.most_words, lhs.word)
        panel = self.cols * self.most_words + self.width  # one more vector, to spread cache sets
        a_size, b_size = strip * a_pitch, cm.cdiv(self.acc.fragment.cols, self.cols) * panel
        copies, mine = share(b, self.acc.block_wide)
        with (
            b.scratch("packed_a", lhs.word, a_size * copies) as packed_a,
            b.scratch("packed_b", rhs.word, b_size * copies) as packed_b,
        ):

            def b_at(col: ir.Expr, word: ir.Scalar) -> ir.Expr:
                return mine * b_size + col // self.cols * panel + word * self.cols + col % self.cols

            def a_at(row: ir.Scalar, word: ir.Scalar) -> ir.Expr:
                return b.expr(mine * a_size + row * a_pitch + word)

            rhs.pack(
                b,
                _round_up(cols, self.cols),
                words,
                False,
                lambda *x: b.store(packed_b, b_at(*x[:2]), x[2]),
            )
            with b.loop(0, rows, strip) as top:
                b.stop_hoisting()
                part = Operand(a.shifted(top, 0), lhs.asked, lhs.dtype, self.group, self.width)
                part.pack(b, strip, words, True, lambda *x: b.store(packed_a, a_at(*x[:2]), x[2]))
                with (
                    b.loop(0, b.min(strip, rows - top), self.rows) as row,
                    b.loop(0, cols, self.cols) as col,
                ):
                    b.stop_hoisting()
                    self._fetch_ahead(lhs, top + row, col, strip)
                    self._micro_kernel(
                        packed_a,
                        a_at(row, 0),
                        a_pitch,
                        packed_b,
                        b_at(col, 0),
                        words,
                        top + row,
                        col,
                    )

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

    def _micro_kernel(
        self,
        packed_a: ir.Memory,
        a_start: ir.Expr,
        a_pitch: int,
        packed_b: ir.Memory,
        b_start: ir.Expr,
        words: ir.Expr,
        top: ir.Expr,
        left: ir.Expr,
    ) -> None:
        b, spec, width, acc = self.b, self.spec, self.width, self.acc.view
        # Sums start from zero and join the accumulator at the end, which also rounds less.
        sums = {
            (r, c): b.variable("sum", self.sum_type, width)
            for r in range(self.rows)
            for c in range(0, self.cols, width)
        }
        for total in sums.values():
            b.write(total, 0)
        with b.loop(0, words, _UNROLL) as first:
            for word in (first + i for i in range(_UNROLL)):
                right = {
                    c: b.load(packed_b, b_start + word * self.cols + c, width)
                    for c in range(0, self.cols, width)
                }
                for (r, c), total in sums.items():
                    x, y = b.load(packed_a, a_start + r * a_pitch + word), right[c]
                    if spec.is_emulated:
                        b.write(total, b.read(total) + x * y)
                    else:
                        b.emit(
                            ir.ops.Mma,
                            spec.instruction,
                            x.bitcast(spec.a),
                            y.bitcast(spec.b),
                            total,
                        )
        for (r, c), total in sums.items():
            at, inside, count = (
                acc.at(top + r, left + c),
                acc.holds(top + r, None),
                acc.shape[1] - (left + c),
            )
            before = b.load(acc.memory, at, width, inside, 0, count)
            b.store(acc.memory, at, before + b.read(total), inside, count)


def _round_up(count: ir.Scalar, step: int) -> ir.Expr:
    return cm.cdiv(count, step) * step  # type: ignore[no-any-return]

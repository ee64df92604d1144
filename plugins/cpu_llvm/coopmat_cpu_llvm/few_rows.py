"""`acc += a @ b` when `a` has a few rows. Each cell of `b` is used too little to repay packing,
so it is read where it lies, in long runs, and the speed is that of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import coopmat as cm
from coopmat import ir
from coopmat.sdk import BlockScales, Lowering

MOST_ROWS = 4
STREAMS = 4  # runs of `b` that are read side by side

Sums = dict[tuple[int, int], ir.Variable]  # by row and stream


class FewRows:
    def __init__(
        self,
        b: Lowering,
        acc: ir.Window,
        rows: int,
        asked: tuple[cm.DType, ...],
        has_fma: bool,
        scales: Sequence[BlockScales | None],
    ) -> None:
        self.scales = scales
        self.b, self.acc, self.rows, self.asked = b, acc, range(rows), asked
        self.dtype = acc.memory.dtype
        self.fused = has_fma and self.dtype.is_float
        self.width = b.target.vector_bytes // self.dtype.itemsize
        self.step = self.width  # cells that one trip takes of a run

    @staticmethod
    def suits(rows: int, a: ir.Window, b: ir.Window, scaled: bool) -> bool:
        return rows <= MOST_ROWS and (
            (b.contiguous_axis == 1 and not scaled)
            or (b.contiguous_axis, a.contiguous_axis) == (0, 1)
        )

    def add(self, lhs: ir.Window, rhs: ir.Window) -> None:
        depth = self.b.min(lhs.shape[1], rhs.shape[0])
        cols = self.b.select(lhs.guard & rhs.guard, rhs.shape[1], 0)
        (self._along_rows if rhs.contiguous_axis == 1 else self._along_k)(lhs, rhs, depth, cols)

    def _load(
        self,
        operand: int,
        view: ir.Window,
        at: ir.Expr,
        width: int,
        guard: ir.Scalar,
        count: ir.Expr | None,
    ) -> ir.Expr:
        return (
            self.b.load(view.memory, at, width, guard, 0, count)
            .to(self.asked[operand])
            .to(self.dtype)
        )

    def _run(
        self, operand: int, lines: ir.Window, line: ir.Expr, k: ir.Expr, count: ir.Expr | None
    ) -> ir.Expr:
        """A vector along k, of a row of `a` or a column of `b`."""
        b, scales, at = self.b, self.scales[operand], lines.at(line, k)
        if scales is None:
            return self._load(operand, lines, at, self.width, True, count)
        cells = b.load(lines.memory, at, self.width, True, 0, count).to(cm.f32)
        return (cells * scales.along_k(b, line, k, self.width)).to(self.dtype)

    def _multiply_add(self, x: ir.Expr, y: ir.Expr, total: ir.Expr) -> ir.Expr:
        return self.b.apply("fma", x, y, total) if self.fused else x * y + total

    def _vectors(self, length: ir.Expr, body: Callable[[ir.Expr, ir.Expr | None], None]) -> None:
        """Calls `body(start, count)` for each step. Only the last has a count."""
        b, whole = self.b, self.b.max(length, 0) & -self.step
        with b.loop(0, whole, self.step) as start:
            body(start, None)
        b.branch(whole < length, lambda: body(whole, length - whole))

    def _accumulate(
        self, at: ir.Expr, value: ir.Expr, guard: ir.Scalar, count: ir.Expr | None
    ) -> None:
        b, memory = self.b, self.acc.memory
        b.store(memory, at, b.load(memory, at, value.width, guard, 0, count) + value, guard, count)

    def _along_rows(self, lhs: ir.Window, rhs: ir.Window, depth: ir.Expr, cols: ir.Expr) -> None:
        """Adds a few rows of `b` at a time, each times a cell of `a`, to the accumulator's rows."""
        b = self.b

        def add_rows(first: ir.Expr, count: int) -> None:
            ks = [first + i for i in range(count)]
            factors = [
                [self._load(0, lhs, lhs.at(r, k), 1, lhs.holds(r, None), None) for k in ks]
                for r in self.rows
            ]

            def body(col: ir.Expr, left: ir.Expr | None) -> None:
                runs = [self._load(1, rhs, rhs.at(k, col), self.width, True, left) for k in ks]
                for r in self.rows:
                    total = factors[r][0] * runs[0]
                    for factor, run in zip(factors[r][1:], runs[1:]):
                        total = self._multiply_add(factor, run, total)
                    self._accumulate(self.acc.at(r, col), total, r < lhs.shape[0], left)

            self._vectors(cols, body)

        whole = b.max(depth, 0) & -2 * STREAMS
        with b.loop(0, whole, 2 * STREAMS) as k:
            add_rows(k, 2 * STREAMS)
        with b.loop(whole, depth) as k:
            add_rows(k, 1)

    def _along_k(self, lhs: ir.Window, rhs: ir.Window, depth: ir.Expr, cols: ir.Expr) -> None:
        """Takes dot products of the rows of `a` with a few columns of `b` at a time."""
        b, width = self.b, self.width
        with b.loop(0, cols, STREAMS) as first:
            sums = {
                (r, c): b.variable("sum", self.dtype, width)
                for r in self.rows
                for c in range(STREAMS)
            }
            for total in sums.values():
                b.write(total, 0)

            def body(k: ir.Expr, left: ir.Expr | None) -> None:
                # Past the edge the last row or column is read again, and its sums are dropped.
                near = [b.min(first + c, cols - 1) for c in range(STREAMS)]
                self._add_step(sums, lhs, rhs, near, k, left)

            self._vectors(b.select(lhs.shape[0] > 0, depth, 0), body)
            for r in self.rows:
                totals = b.pick([_sum(b.read(sums[r, c])) for c in range(STREAMS)])
                self._accumulate(self.acc.at(r, first), totals, r < lhs.shape[0], cols - first)

    def _add_step(
        self,
        sums: Sums,
        lhs: ir.Window,
        rhs: ir.Window,
        cols: list[ir.Expr],
        k: ir.Expr,
        left: ir.Expr | None,
    ) -> None:
        b = self.b
        xs = [self._run(0, lhs, b.min(r, lhs.shape[0] - 1), k, left) for r in self.rows]
        ys = [self._run(1, rhs.T, col, k, left) for col in cols]
        for (r, c), total in sums.items():
            b.write(total, self._multiply_add(xs[r], ys[c], b.read(total)))


def _sum(vector: ir.Expr) -> ir.Expr:
    half = vector.width // 2
    return _sum(vector[:half] + vector[half:]) if half else vector

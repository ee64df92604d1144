"""A few rows times block-scaled e2m1, at the speed of memory.

A lane loads a word of eight neighbouring cells of a column of `b`, and looks each up in a table
that one register holds. `a` is dealt out beforehand in the order in which the lanes meet its cells.
The eight products share a scale, so it is applied once to their sum.
"""

from __future__ import annotations

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering
from coopmat_cpu_llvm.few_rows import STREAMS, FewRows, Sums
from coopmat_cpu_llvm.packing import prefetch
from coopmat_cpu_llvm.processors import Processor

LOOK_UP = "look_up"  # of (table, indices): table[index % width] in each lane
_WORD = 8  # cells
_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Nibbles(FewRows):
    @staticmethod
    def applies(
        b: Lowering, processor: Processor, rhs: ir.Window, acc: cm.DType, block: int
    ) -> bool:
        in_bytes = all(b.facts(x).multiple_of > 1 for x in (rhs.offset, rhs.strides[1]))
        packed = rhs.memory.packed and rhs.memory.dtype is cm.e2m1 and in_bytes
        return processor.has_avx2 and packed and acc is cm.f32 and block >= _WORD

    def add_deep(self, lhs: ir.Window, rhs: ir.Window, most_depth: int) -> None:
        b, self.step = self.b, _WORD * self.width
        pitch = cm.cdiv(most_depth, self.step) * self.step
        depth = b.min(b.min(lhs.shape[1], rhs.shape[0]), most_depth)
        with b.scratch("dealt_a", cm.f32, len(self.rows) * pitch) as memory:
            self.dealt = ir.Window.of(b, memory, (len(self.rows), pitch), (pitch, 1))
            rows = b.select(lhs.guard & (lhs.shape[0] > 0), len(self.rows), 0)
            with b.loop(0, rows) as row, b.loop(0, depth, self.step) as k:
                source = b.min(row, lhs.shape[0] - 1)
                starts = [k + i * self.width for i in range(_WORD)]
                runs = [self._run(0, lhs, source, at, depth - at) for at in starts]
                for i, at in enumerate(starts):
                    b.store(
                        memory, self.dealt.at(row, at), b.pick(runs, range(i, self.step, _WORD))
                    )
            self.add(lhs, rhs)

    def _add_step(
        self,
        sums: Sums,
        lhs: ir.Window,
        rhs: ir.Window,
        cols: list[ir.Expr],
        k: ir.Expr,
        left: ir.Expr | None,
    ) -> None:
        b, scales, dealt = self.b, self.scales[1], self.dealt
        assert scales
        xs = [
            [
                b.load(dealt.memory, dealt.at(r, k + i * self.width), self.width)
                for i in range(_WORD)
            ]
            for r in self.rows
        ]
        for c, col in enumerate(cols):
            # Half a byte past the end meets a zero of `a`, and e2m1 has no NaN.
            count = None if left is None else left + 1 >> 1
            pairs = b.load(*b.unpacked(rhs.memory, rhs.at(k, col)), self.step // 2, True, 0, count)
            prefetch(b, *b.unpacked(rhs.memory, rhs.at(k, col + STREAMS)))
            prefetch(b, scales.view.memory, scales.view.at(col + STREAMS, k // scales.block))
            ys = [self._decoded(pairs.bitcast(cm.u32) >> 4 * i) for i in range(_WORD)]
            factors = scales.along_k(b, col, k, self.step, _WORD)
            for r in self.rows:
                part = xs[r][0] * ys[0]
                for x, y in zip(xs[r][1:], ys[1:]):
                    part = self._multiply_add(x, y, part)
                b.write(sums[r, c], self._multiply_add(part, factors, b.read(sums[r, c])))

    def _decoded(self, words: ir.Expr) -> ir.Expr:
        """The cell in the lowest four bits of each word."""
        b, values = self.b, (*_SIZES, *(-size for size in _SIZES))
        table, out = (
            b.pick([b.expr(x, cm.f32) for x in values[: self.width]]),
            b.value(cm.f32, self.width),
        )
        b.emit(ir.ops.Intrinsic, (out,), LOOK_UP, (table.operand, words.operand))
        if self.width == len(values):
            return b.expr(out)
        return (b.expr(out).bitcast(cm.u32) | words >> 3 << 31).bitcast(cm.f32)

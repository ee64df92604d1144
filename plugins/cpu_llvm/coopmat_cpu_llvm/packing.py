"""Copies operands into the order, and the type, in which the micro-kernel reads them.

An operand is seen as lines (rows of A, columns of B) that run along k. The unit is a word: the
one, two or four neighbouring cells of a line that one lane of an instruction multiplies.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import coopmat as cm
from coopmat import ir
from coopmat.sdk import UNSIGNED, BlockScales, Lowering

PREFETCH = "prefetch"
_LINES_AHEAD = 4


def prefetch(b: Lowering, memory: ir.Memory, offset: ir.Expr) -> None:
    """A hint, so the offset may lie outside the memory."""
    if not memory.packed:
        b.emit(ir.ops.Intrinsic, (), PREFETCH, (offset.operand,), (memory,))


@dataclass(frozen=True, eq=False)
class Operand:
    view: ir.Window  # [line, k]
    asked: cm.DType  # what the kernel converts it to
    dtype: cm.DType  # what the instruction takes, which holds that exactly
    group: int  # cells in a word
    width: int  # words in a vector
    scales: BlockScales | None = None

    def from_line(self, line: ir.Expr) -> Operand:
        scales = self.scales and self.scales.from_line(line)
        return replace(self, view=self.view.shifted(line, 0), scales=scales)

    @property
    def word(self) -> cm.DType:
        return self.dtype if self.group == 1 else UNSIGNED[self.dtype.itemsize * self.group]

    @property
    def runs_along_k(self) -> bool | None:
        """Which way vectors can be loaded. None if cells are neighbours along neither axis."""
        axis = self.view.contiguous_axis
        return None if axis is None else axis == 1

    def _run(
        self, b: Lowering, line: ir.Expr, k: ir.Expr, axis: int, length: int, whole: bool
    ) -> ir.Expr:
        """`length` cells along an axis. Past the view's edge they are zero."""
        view = self.view
        guard = True if whole else view.holds(line, None) if axis else view.holds(None, k)
        count = b.expr(length) if whole else view.shape[axis] - (k if axis else line)
        start, stride = view.at(line, k), view.strides[axis]
        if stride.constant == 1:
            cells = b.load(view.memory, start, length, guard, 0, count)
        else:
            cells = b.pick(
                [
                    b.load(view.memory, start + i * stride, 1, guard & (count > i))
                    for i in range(length)
                ]
            )
        if self.scales is None:
            return cells.to(self.asked).to(self.dtype)
        if axis:
            factors = self.scales.along_k(b, line, k, length)
        else:
            factors = b.pick([self.scales.along_k(b, line + i, k, 1) for i in range(length)])
        return (cells.to(cm.f32) * factors).to(self.dtype)

    def vector(
        self, b: Lowering, line: ir.Expr, word: ir.Expr, along_k: bool, whole: bool
    ) -> ir.Expr:
        """Neighbouring words of one line, or the same word of neighbouring lines."""
        k, group, width = word * self.group, self.group, self.width
        if along_k:
            return self._run(b, line, k, 1, width * group, whole).bitcast(self.word)
        runs = [self._run(b, line, k + i, 0, width, whole) for i in range(group)]
        while len(runs) > 1:  # two at a time, which is what a shuffle instruction takes
            runs = [_zip(b, runs[i], runs[i + len(runs) // 2]) for i in range(len(runs) // 2)]
        return runs[0].bitcast(self.word)

    def pack(
        self,
        b: Lowering,
        lines: ir.Scalar,
        words: ir.Scalar,
        along_k: bool,
        put: Callable[[ir.Expr, ir.Expr, ir.Expr], None],
    ) -> None:
        """Calls `put(line, word, vector)` for vectors that run the way `along_k` says.

        It covers `lines` x `words`, rounded up to whole vectors.
        """
        width, view = self.width, self.view
        reads_along_k = along_k if self.runs_along_k is None else self.runs_along_k
        turned = reads_along_k != along_k
        # The outer loop goes across the source's rows, and the inner one along them.
        outer, inner = (lines, words) if reads_along_k else (words, lines)
        across = width if turned else 1
        with b.loop(0, outer, across) as i:

            def block(j: ir.Expr, whole: bool) -> None:
                corners = [(i + n, j) if reads_along_k else (j, i + n) for n in range(across)]
                vectors = [self.vector(b, *corner, reads_along_k, whole) for corner in corners]
                if whole and not turned and not along_k:
                    for cell in range(self.group):
                        prefetch(b, view.memory, view.at(j, (i + _LINES_AHEAD) * self.group + cell))
                if turned:
                    vectors = _transposed(b, vectors)
                    corners = [(i, j + n) if reads_along_k else (j + n, i) for n in range(width)]
                for corner, vector in zip(corners, vectors):
                    put(*corner, vector)

            # Blocks that lie wholly inside the view need no masks.
            full = view.shape[0], view.shape[1] // self.group
            rows, length = full if reads_along_k else full[::-1]
            plain = b.select(
                view.guard & (i + across <= rows), b.max(b.min(length, inner), 0) & -width, 0
            )
            with b.loop(0, plain, width) as j:
                block(j, True)
            with b.loop(plain, inner, width) as j:
                block(j, False)


def _zip(b: Lowering, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    return b.pick([x, y], [i // 2 + i % 2 * x.width for i in range(2 * x.width)])


def _transposed(b: Lowering, vectors: list[ir.Expr]) -> list[ir.Expr]:
    """Each round swaps one bit of the vector's number with the same bit of the element's."""
    size, vectors = len(vectors), list(vectors)
    for bit in (1 << i for i in range(size.bit_length() - 1)):
        for low in (i for i in range(size) if not i & bit):
            pair = [vectors[low], vectors[low | bit]]
            vectors[low] = b.pick(pair, [size + (i ^ bit) if i & bit else i for i in range(size)])
            vectors[low | bit] = b.pick(
                pair, [size + i if i & bit else i | bit for i in range(size)]
            )
    return vectors

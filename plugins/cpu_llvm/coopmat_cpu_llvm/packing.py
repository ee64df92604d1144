"""Copies operands into the order, and the type, in which the micro-kernel reads them.

An operand is seen as lines (rows of A, columns of B) that run along k.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import coopmat as cm
from coopmat import ir
from coopmat.sdk import UNSIGNED, BlockScales, Lowering
from coopmat_cpu_llvm import decoding, intrinsics
from coopmat_cpu_llvm.unit import Unit

CACHE_LINE = 64
_LINES_AHEAD = 4


@dataclass(frozen=True, eq=False)
class Operand:
    view: ir.Window  # [line, k]
    asked: cm.DType  # what the kernel converts it to
    scales: BlockScales | None
    unit: Unit
    dtype: cm.DType  # what the unit takes, which holds `asked` exactly

    def from_line(self, line: ir.Scalar) -> Operand:
        scales = self.scales and self.scales.from_line(line)
        return replace(self, view=self.view.shifted(line, 0), scales=scales)

    @property
    def word(self) -> cm.DType:
        return self.dtype if self.unit.group == 1 else UNSIGNED[self.unit.sums.itemsize]

    @property
    def runs_along_k(self) -> bool | None:
        """Which way vectors can be loaded. None if cells are neighbours along neither axis."""
        axis = self.view.contiguous_axis
        return None if axis is None else axis == 1

    @property
    def is_ready(self) -> bool:
        """Whether its memory holds the very cells that are multiplied."""
        stored = self.view.memory.dtype
        return stored is self.dtype and self.asked.holds(stored) and not self.scales

    def whole(self, b: Lowering, lines: ir.Scalar) -> ir.Expr:
        """How many words of the first `lines` lines can be read without a mask."""
        inside, depth = self.view.guard & (lines <= self.view.shape[0]), self.view.shape[1]
        if self.scales:
            of = self.scales.view
            inside &= of.guard & (lines <= of.shape[0])
            depth = b.min(depth, of.shape[1] * self.scales.block)
        return b.select(inside, b.max(depth, 0) // self.unit.group, 0)

    def run(
        self,
        b: Lowering,
        line: ir.Expr,
        k: ir.Expr,
        axis: int,
        length: int,
        count: ir.Expr | None,
        guard: ir.Scalar = True,
    ) -> ir.Expr:
        """`length` cells along an axis. With a `count`, they are masked as for a load."""
        view, scales, stored = self.view, self.scales, self.view.memory.dtype
        start, stride = view.at(line, k), view.strides[axis]
        valid = b.expr(length) if count is None else count
        if stride.constant == 1:
            cells = b.load(view.memory, start, length, guard, 0, valid)
        else:
            places = [(start + i * stride, guard & (valid > i)) for i in range(length)]
            cells = b.pick([b.load(view.memory, at, 1, inside) for at, inside in places])
        if scales is None:
            if stored.is_float and stored.bits <= 8 and self.asked.holds(stored):
                return decoding.narrowed(decoding.widened(b, cells), self.dtype, exact=True)
            if self.unit.flushes and stored is cm.f32 and self.asked is cm.bf16:
                return intrinsics.flushed_bf16(b, cells)
            return cells.to(self.asked).to(self.dtype)

        of, block = scales.view, scales.block
        places = [(line, k + i) if axis else (line + i, k) for i in range(length)]
        codes = [
            b.load(of.memory, of.at(row, _divided(b, at, block)))
            if count is None and axis
            else scales.stored(b, row, at // block)
            for row, at in places[:: block if axis else 1]
        ]
        looks_up = decoding.can_look_up(self.unit.processor, stored, of.memory.dtype, self.dtype)
        if looks_up and axis and block >= 16:
            b.notes["4-bit cells: by a table in a register"] = None
            in_bytes = view.memory.packed and stride.constant == 1
            if in_bytes and count is None and b.facts(view.at(line, 0)).multiple_of > 1:
                memory, first = b.unpacked(view.memory, view.at(line, 0))
                pairs = b.load(memory, first + _divided(b, k, 2), length // 2)
                indices = decoding.spread(b, pairs, self.dtype)
            else:
                indices = cells.bitcast(cm.u8).to(UNSIGNED[self.dtype.itemsize])
            return decoding.looked_up(b, indices, codes, self.dtype)
        picks = [i // block if axis else i for i in range(length)]
        factors = b.pick([decoding.factor(b, code) for code in codes], picks)
        exact = of.memory.dtype is cm.e8m0 and cm.bf16.holds(stored)
        return decoding.narrowed(decoding.widened(b, cells) * factors, self.dtype, exact)

    def _cut_run(
        self, b: Lowering, line: ir.Expr, k: ir.Expr, axis: int, length: int, whole: bool
    ) -> ir.Expr:
        inside = self.view.holds(line, None) if axis else self.view.holds(None, k)
        count = self.view.shape[axis] - (k if axis else line)
        return self.run(b, line, k, axis, length, *((None, True) if whole else (count, inside)))

    def fetch_at(self, b: Lowering, line: ir.Expr, k: ir.Expr) -> None:
        memory, first = b.unpacked(self.view.memory, self.view.at(line, 0))
        intrinsics.prefetch(
            b, memory, first + (_divided(b, k, 2) if self.view.memory.packed else k)
        )

    def fetch(self, b: Lowering, lines: int, part: ir.Expr, parts: ir.Expr) -> None:
        """Asks for one of that many parts of the first lines, to be in the second-level cache."""
        if self.runs_along_k is None:
            return
        view = self.view.cut(lines, self.view.shape[1])
        view = view if self.runs_along_k else view.T
        share = (view.shape[0] + parts - 1) // parts
        step = CACHE_LINE * (2 if view.memory.packed else 1) // view.memory.dtype.itemsize
        with (
            b.loop(part * share, b.min((part + 1) * share, view.shape[0])) as row,
            b.loop(0, view.shape[1], step) as col,
        ):
            intrinsics.prefetch(b, view.memory, view.at(row, col), 2)

    def vector(
        self, b: Lowering, line: ir.Expr, word: ir.Expr, along_k: bool, whole: bool
    ) -> ir.Expr:
        """Neighbouring words of one line, or the same word of neighbouring lines."""
        group, width = self.unit.group, self.unit.width
        k = word * group
        if along_k:
            return self._cut_run(b, line, k, 1, width * group, whole).bitcast(self.word)
        runs = [self._cut_run(b, line, k + i, 0, width, whole) for i in range(group)]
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
        width, group, view = self.unit.width, self.unit.group, self.view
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
                    for cell in range(group):
                        ahead = view.at(j, (i + _LINES_AHEAD) * group + cell)
                        intrinsics.prefetch(b, view.memory, ahead)
                if turned and whole and reads_along_k:
                    for line, word in corners:
                        self.fetch_at(b, line + width, word * group)
                if turned:
                    vectors = _transposed(b, vectors)
                    corners = [(i, j + n) if reads_along_k else (j + n, i) for n in range(width)]
                for corner, vector in zip(corners, vectors):
                    put(*corner, vector)

            # Blocks that lie wholly inside the view need no masks.
            if reads_along_k:
                length = self.whole(b, i + across)
            else:
                length = b.select(view.holds(None, (i + across) * group - 1), view.shape[0], 0)
            plain = b.max(b.min(length, inner), 0) & -width
            with b.loop(0, plain, width) as j:
                block(j, True)
            with b.loop(plain, inner, width) as j:
                block(j, False)


def _divided(b: Lowering, x: ir.Expr, by: int) -> ir.Expr:
    """`x // by`, with a constant term kept apart, where it can become part of an address."""
    rest, constant = b.split(x)
    return rest // by + constant // by if b.facts(rest).multiple_of >= by else x // by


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

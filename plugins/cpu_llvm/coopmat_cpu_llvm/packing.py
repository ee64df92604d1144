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
from coopmat_cpu_llvm.gathering import gathered
from coopmat_cpu_llvm.unit import Unit

CACHE_LINE = 64
FAR = 1 << 23  # an operand of more bytes comes from memory
_LINES_AHEAD = 4

Put = Callable[[ir.Expr, ir.Expr, ir.Expr], None]


@dataclass(frozen=True, eq=False)
class Operand:
    view: ir.Window  # [line, k]
    asked: cm.DType  # what the kernel converts it to
    scales: BlockScales | None
    unit: Unit
    dtype: cm.DType  # what the unit takes, which holds `asked` exactly

    def within(self, lines: ir.Expr, depth: ir.Expr) -> Operand:
        """Scales past `depth` are cut off too, as a NaN there would spoil the padding of zeros."""
        b, scales = depth.builder, self.scales
        if scales:
            blocks = cm.cdiv(depth, scales.block)
            scales = replace(scales, view=scales.view.cut(scales.view.shape[0], blocks))
        view = replace(self.view, shape=(b.min(self.view.shape[0], lines), depth))
        return replace(self, view=view, scales=scales)

    def lines(self, first: ir.Scalar, count: int) -> Operand:
        view = self.view.shifted(first, 0).cut(count, self.view.shape[1])
        return replace(self, view=view, scales=self.scales and self.scales.from_line(first))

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

    @property
    def words(self) -> ir.Expr:
        words: ir.Expr = cm.cdiv(self.view.shape[1], self.unit.group)
        return words

    def room_for(self, lines: int) -> int:
        """The lines that `pack` may write: a turned operand is read in whole vectors of them."""
        width = self.unit.width
        return int(cm.cdiv(lines, width) * width) if self.runs_along_k is False else lines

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
        if stride.constant == 1:
            cells = b.load(view.memory, start, length, guard, 0, length if count is None else count)
        else:
            cells = gathered(b, view.memory, start, stride, length, count, guard)
        if scales is None:
            if stored.is_float and stored.bits <= 8 and self.asked.holds(stored):
                return decoding.narrowed(decoding.widened(b, cells), self.dtype, exact=True)
            if self.unit.flushes and stored is cm.f32 and self.asked is cm.bf16:
                return intrinsics.flushed_bf16(b, cells)
            return cells.to(self.asked).to(self.dtype)

        of, block = scales.view, scales.block
        if not axis:
            inside = b.select(of.holds(None, k // block), of.shape[0] - line, 0)
            first = of.at(line, k // block)
            across = gathered(b, of.memory, first, of.strides[0], length, inside, fill=1)
            return self._scaled(b, cells, decoding.widened(b, across))
        codes = [
            b.load(of.memory, of.at(line, _divided(b, at, block)))
            if count is None
            else scales.stored(b, line, at // block)
            for at in (k + i for i in range(0, length, block))
        ]
        looks_up = decoding.can_look_up(self.unit.processor, stored, of.memory.dtype, self.dtype)
        if looks_up and block >= 16:
            b.notes["4-bit cells: by a table in a register"] = None
            in_bytes = view.memory.packed and stride.constant == 1
            if in_bytes and count is None and b.facts(view.at(line, 0)).multiple_of > 1:
                memory, first = b.unpacked(view.memory, view.at(line, 0))
                pairs = b.load(memory, first + _divided(b, k, 2), length // 2)
                indices = decoding.spread(b, pairs, self.dtype)
            else:
                indices = cells.bitcast(cm.u8).to(UNSIGNED[self.dtype.itemsize])
            return decoding.looked_up(b, indices, codes, self.dtype)
        factors = [decoding.factor(b, code) for code in codes]
        return self._scaled(b, cells, b.pick(factors, [i // block for i in range(length)]))

    def _scaled(self, b: Lowering, cells: ir.Expr, factors: ir.Expr) -> ir.Expr:
        assert self.scales
        exact = self.scales.view.memory.dtype is cm.e8m0 and cm.bf16.holds(cells.dtype)
        return decoding.narrowed(decoding.widened(b, cells) * factors, self.dtype, exact)

    def fetch_at(self, b: Lowering, line: ir.Expr, k: ir.Expr) -> None:
        view = self.view
        memory, first = b.unpacked(view.memory, view.at(line, 0))
        along = k * view.strides[1]
        intrinsics.prefetch(b, memory, first + _divided(b, along, 2 if view.memory.packed else 1))

    def fetch(self, b: Lowering, part: ir.Expr, parts: ir.Expr) -> None:
        """Asks for one of that many parts of the view, to be in the second-level cache."""
        if self.runs_along_k is None:
            return
        view = self.view if self.runs_along_k else self.view.T
        share = (view.shape[0] + parts - 1) // parts
        step = CACHE_LINE * (2 if view.memory.packed else 1) // view.memory.dtype.itemsize
        with (
            b.loop(part * share, b.min((part + 1) * share, view.shape[0])) as row,
            b.loop(0, view.shape[1], step) as col,
        ):
            intrinsics.prefetch(b, view.memory, view.at(row, col), 2)

    def _vector(
        self, b: Lowering, line: ir.Expr, word: ir.Expr, along_k: bool, whole: bool, squares: bool
    ) -> ir.Expr:
        """Neighbouring words of one line, or the same word of neighbouring lines."""
        view, group, width = self.view, self.unit.group, self.unit.width

        def cells(k: ir.Expr, axis: int, length: int, may_be_outside: bool) -> ir.Expr:
            if whole:
                return self.run(b, line, k, axis, length, None)
            across = (line, None) if axis else (None, k)
            inside = view.holds(*across) if may_be_outside else view.guard
            return self.run(b, line, k, axis, length, view.shape[axis] - (line, k)[axis], inside)

        if along_k:
            return cells(word * group, 1, width * group, squares).bitcast(self.word)
        runs = [cells(word * group + i, 0, width, squares or i > 0) for i in range(group)]
        while len(runs) > 1:  # two at a time, which is what a shuffle instruction takes
            runs = [_zip(b, runs[i], runs[i + len(runs) // 2]) for i in range(len(runs) // 2)]
        return runs[0].bitcast(self.word)

    def pack(self, b: Lowering, along_k: bool, put: Put, is_large: bool = False) -> None:
        """Calls `put(line, word, vector)` for vectors that run the way `along_k` says.

        They cover the view, and are zero past its edges. If it `is_large` as a rule, no code is
        spent on its being tiny.
        """
        if self.runs_along_k in (None, along_k):
            self._pack(b, along_k, along_k, put)
            return
        # Turning a whole square takes as long as gathering a few cells for each of its rows.
        width, (lines, depth) = self.unit.width, self.view.shape
        each = 12 if self.scales else 3  # starting a gather takes as long as that many more
        cost = (b.min(lines, width) + each) * b.min(depth, width * self.unit.group)
        b.branch(
            (cost <= 3 * (width + each)) & (not is_large),
            lambda: self._pack(b, along_k, along_k, put, all_ragged=True),
            lambda: self._pack(b, not along_k, along_k, put),
        )

    def _pack(
        self, b: Lowering, reads_along_k: bool, along_k: bool, put: Put, all_ragged: bool = False
    ) -> None:
        width, group, view = self.unit.width, self.unit.group, self.view
        lines, words = view.shape[0], self.words
        turned = reads_along_k != along_k
        # The outer loop goes across the source's rows, and the inner one along them.
        outer, inner = (lines, words) if reads_along_k else (words, lines)
        across = width if turned else 1
        with b.loop(0, outer, across) as i:

            def block(j: ir.Expr, whole: bool) -> None:
                corners = [(i + n, j) if reads_along_k else (j, i + n) for n in range(across)]
                vectors = [self._vector(b, *at, reads_along_k, whole, turned) for at in corners]
                for line, word in corners if whole and not along_k else ():
                    if turned:
                        self.fetch_at(b, line + width, word * group)
                    for cell in () if turned else range(group):
                        self.fetch_at(b, line, (word + _LINES_AHEAD) * group + cell)
                if turned:
                    vectors = _transposed(b, vectors)
                    corners = [(i, j + n) if reads_along_k else (j + n, i) for n in range(width)]
                for corner, vector in zip(corners, vectors):
                    put(*corner, vector)

            # Blocks that lie wholly inside the view need no masks.
            if all_ragged:
                length = b.expr(0)
            elif reads_along_k:
                length = self.whole(b, i + across if turned else lines)
            else:
                last = None if across * group == 1 else (i + across) * group - 1
                length = b.max(b.select(view.holds(None, last), lines, 0), 0)
            if length.constant != 0:
                with b.loop(0, length & -width, width) as j:
                    block(j, True)
            with b.loop(length & -width, inner, width) as j:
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

"""Where the sums of a product go."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import coopmat as cm
from coopmat import ir
from coopmat.sdk import CellFunction, Lowering
from coopmat_cpu_llvm import intrinsics, mapping
from coopmat_cpu_llvm.fragments import InMemory
from coopmat_cpu_llvm.packing import CACHE_LINE

# For each row: its number, whether it is real and no repeat, and its vectors of sums.
Band = Sequence[tuple[ir.Expr, ir.Expr, Sequence[ir.Variable]]]


@dataclass(frozen=True, eq=False)
class Sums:
    """`rows` x `cols` cells of `view`. The rest of the view may be written too."""

    view: ir.Window
    rows: ir.Expr
    cols: ir.Expr
    fresh: ir.Expr  # they hold nothing yet, so they are set and not added to
    block_wide: bool = True
    exact: bool = False  # the kernel has asked for one instruction by name

    @staticmethod
    def added_to(acc: InMemory, a: ir.Window, b_view: ir.Window) -> Sums:
        """Rows and columns past the operands' edges would gain only zeros."""
        b = a.offset.builder
        rows = b.select(a.guard & b_view.guard, a.shape[0], 0)
        exact = bool(acc.fragment.instruction)
        return Sums(acc.view, rows, b_view.shape[1], b.expr(False), acc.block_wide, exact)

    def begin(self, b: Lowering, top: ir.Expr, left: ir.Expr) -> ir.Window:
        """Where the sums from that corner on go, until `end`."""
        return self.view.shifted(top, left)

    def put(self, b: Lowering, to: ir.Window, top: ir.Expr, left: ir.Expr, band: Band) -> None:
        """Adds sums in registers to their place. `to` is where `begin` put the corner given."""

        def add_earlier() -> None:
            for row, _, totals in band:
                for total, at, count in _vectors(to, row, totals):
                    b.write(total, b.load(to.memory, at, total.width, count=count) + b.read(total))

        b.branch(~self.fresh, add_earlier)
        self._write(b, to, top, left, band)

    def _write(self, b: Lowering, to: ir.Window, top: ir.Expr, left: ir.Expr, band: Band) -> None:
        _store(b, to, band, flushed=False)

    def end(self, b: Lowering, top: ir.Expr, left: ir.Expr, rows: ir.Expr, cols: ir.Expr) -> None:
        """Says that those sums have had this step's products."""

    def fetch(self, b: Lowering, row: ir.Expr, left: ir.Expr, cols: int) -> None:
        """Asks for the lines that some sums of a row will be written to."""
        _fetch(b, self.view, row, left, cols)


@dataclass(frozen=True, eq=False, kw_only=True)
class Finished(Sums):
    """Sums that pass through `function` to `out` once they are complete, while still in cache."""

    last: ir.Expr  # this step completes them
    out: ir.Window
    function: CellFunction | None
    turned: bool  # they are the transpose of `out`
    flushed: bool  # their instruction has flushed subnormals

    def _is_only_converted(self, b: Lowering) -> bool:
        """Then they go to `out` from registers, if the conversion is short enough to repeat."""
        dtype = self.out.memory.dtype
        is_quick = dtype in b.target.conversions or (self.flushed and dtype is cm.bf16)
        is_plain = not self.function and not self.turned and self.out.strides[1].constant == 1
        return is_quick and is_plain and "masked_access" in b.target.features

    def _write(self, b: Lowering, to: ir.Window, top: ir.Expr, left: ir.Expr, band: Band) -> None:
        b.branch(
            self.last & self._is_only_converted(b),
            lambda: _store(b, self.out.shifted(top, left), band, self.out.memory.dtype is cm.bf16),
            lambda: _store(b, to, band, flushed=False),
        )

    def begin(self, b: Lowering, top: ir.Expr, left: ir.Expr) -> ir.Window:
        # After a single step nothing need be kept, so all parts share the first one's memory.
        kept = super().begin(b, top, left)
        return replace(kept, offset=b.select(self.fresh & self.last, self.view.offset, kept.offset))

    def end(self, b: Lowering, top: ir.Expr, left: ir.Expr, rows: ir.Expr, cols: ir.Expr) -> None:
        if self._is_only_converted(b):
            return
        sums, rows = self.begin(b, top, left), b.select(self.last, rows, 0)
        if self.turned:
            sums, top, left, rows, cols = sums.T, left, top, cols, rows
        out = replace(self.out.shifted(top, left), shape=(rows, cols), guard=b.expr(True))

        def finish(cells: Sequence[ir.Expr], row: ir.Expr, col: ir.Expr) -> ir.Expr:
            return self.function(cells, top + row, left + col) if self.function else cells[0]

        if self.turned:  # along the longer side
            mapping.apply(b, out.T, [sums.T], lambda cells, col, row: finish(cells, row, col))
        else:
            mapping.apply(b, out, [sums], finish)

    def fetch(self, b: Lowering, row: ir.Expr, left: ir.Expr, cols: int) -> None:
        b.branch(~(self.fresh & self.last), lambda: _fetch(b, self.view, row, left, cols))
        if not self.turned:
            b.branch(self.last, lambda: _fetch(b, self.out, row, left, cols))


def _fetch(b: Lowering, view: ir.Window, row: ir.Expr, left: ir.Expr, cols: int) -> None:
    for col in range(0, cols, CACHE_LINE // view.memory.dtype.itemsize):
        intrinsics.prefetch(b, view.memory, view.at(row, left + col))


def _vectors(
    view: ir.Window, row: ir.Expr, totals: Sequence[ir.Variable]
) -> Iterator[tuple[ir.Variable, ir.Expr, ir.Expr | None]]:
    """Each with its offset and its count. Only the last can hang over the edge."""
    for i, total in enumerate(totals):
        col = i * total.width
        yield total, view.at(row, col), view.shape[1] - col if total is totals[-1] else None


def _store(b: Lowering, view: ir.Window, band: Band, flushed: bool) -> None:
    def store_row(row: ir.Expr, totals: Sequence[ir.Variable]) -> None:
        for total, at, count in _vectors(view, row, totals):
            cells = intrinsics.flushed_bf16(b, b.read(total)) if flushed else b.read(total)
            b.store(view.memory, at, cells, count=count)

    for row, is_real, totals in band:
        b.branch(is_real, functools.partial(store_row, row, totals))

"""Where the sums of a product go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import coopmat as cm
from coopmat import ir
from coopmat.sdk import CellFunction, Lowering
from coopmat_cpu_llvm import intrinsics, mapping
from coopmat_cpu_llvm.fragments import InMemory
from coopmat_cpu_llvm.packing import CACHE_LINE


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

    def begin(self, b: Lowering, top: ir.Expr, left: ir.Expr) -> ir.Window:
        # After a single step nothing need be kept, so all parts share the first one's memory.
        kept = super().begin(b, top, left)
        return replace(kept, offset=b.select(self.fresh & self.last, self.view.offset, kept.offset))

    def end(self, b: Lowering, top: ir.Expr, left: ir.Expr, rows: ir.Expr, cols: ir.Expr) -> None:
        sums, rows = self.begin(b, top, left), b.select(self.last, rows, 0)
        if self.turned:
            sums, top, left, rows, cols = sums.T, left, top, cols, rows
        out = replace(self.out.shifted(top, left), shape=(rows, cols), guard=b.expr(True))

        def finish(cells: Sequence[ir.Expr], row: ir.Expr, col: ir.Expr) -> ir.Expr:
            return self.function(cells, top + row, left + col) if self.function else cells[0]

        if self.turned:  # along the longer side
            mapping.apply(b, out.T, [sums.T], lambda cells, col, row: finish(cells, row, col))
        elif self.function or out.strides[1].constant != 1:
            mapping.apply(b, out, [sums], finish)
        else:
            with b.loop(0, rows) as row:
                self._copy(b, sums.shifted(row, 0), out.shifted(row, 0), cols)

    def _copy(self, b: Lowering, sums: ir.Window, out: ir.Window, cols: ir.Expr) -> None:
        width = b.target.vector_bytes // min(max(out.memory.dtype.itemsize, 2), 4)

        def move(col: ir.Expr, count: ir.Expr | None) -> None:
            cells = b.load(sums.memory, sums.at(0, col), width, count=count)
            if self.flushed and out.memory.dtype is cm.bf16:
                cells = intrinsics.flushed_bf16(b, cells)
            b.store(out.memory, out.at(0, col), cells, count=count)

        mapping.in_vectors(b, cols, width, move)

    def fetch(self, b: Lowering, row: ir.Expr, left: ir.Expr, cols: int) -> None:
        b.branch(~(self.fresh & self.last), lambda: _fetch(b, self.view, row, left, cols))
        if not self.turned:
            b.branch(self.last, lambda: _fetch(b, self.out, row, left, cols))


def _fetch(b: Lowering, view: ir.Window, row: ir.Expr, left: ir.Expr, cols: int) -> None:
    for col in range(0, cols, CACHE_LINE // view.memory.dtype.itemsize):
        intrinsics.prefetch(b, view.memory, view.at(row, left + col))

"""Fragments on the CPU live in memory, where loops walk them. A warp has one lane, so in
registers even a small one would be thousands of unrolled instructions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import coopmat as cm
from coopmat import ir
from coopmat.sdk import CellFunction, Home, Lowering
from coopmat_cpu_llvm import mapping
from coopmat_cpu_llvm.packing import CACHE_LINE

_CHAINS = 4  # a reduction keeps this many vectors going, as each step waits for the last


@dataclass(frozen=True, eq=False)
class InMemory(Home):
    view: ir.Window
    block_wide: bool

    @staticmethod
    def declare(b: Lowering, fragment: ir.Fragment, block_wide: bool) -> InMemory:
        pitch = padded(fragment.cols, fragment.dtype)
        size, (copies, mine) = fragment.rows * pitch, share(b, block_wide)
        memory = b.shared(fragment.name, fragment.dtype, size * copies)
        view = ir.Window.of(b, memory, (fragment.rows, fragment.cols), (pitch, 1), mine * size)
        return InMemory(fragment, view, block_wide)


def share(b: Lowering, block_wide: bool) -> tuple[int, ir.Scalar]:
    """How many copies of a buffer a block needs, and which of them is this thread's."""
    return (1, 0) if block_wide else (b.warps, b.warp_id)


@contextlib.contextmanager
def scratch(
    b: Lowering, name: str, dtype: cm.DType, rows: int, pitch: int, block_wide: bool
) -> Iterator[ir.Window]:
    copies, mine = share(b, block_wide)
    with b.scratch(name, dtype, rows * pitch * copies) as memory:
        yield ir.Window.of(b, memory, (rows, pitch), (pitch, 1), mine * rows * pitch)


def padded(length: int, dtype: cm.DType) -> int:
    """A pitch of an odd number of cache lines, so that rows do not compete for a cache set."""
    line = CACHE_LINE // dtype.itemsize
    return length if length <= line else int(cm.cdiv(length, line) | 1) * line


def once(b: Lowering, home: InMemory, work: Callable[[], None]) -> None:
    """A block's threads take turns on one core, so the first does all the work of a block."""
    b.branch(b.thread_id == 0 if home.block_wide else b.expr(True), work)


@contextlib.contextmanager
def _cells(b: Lowering, view: ir.Window, width: int = 1) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    with (
        b.loop(0, b.select(view.guard, view.shape[0], 0)) as row,
        b.loop(0, view.shape[1], width) as col,
    ):
        yield row, col


def _width(b: Lowering, home: InMemory, *views: ir.Window) -> int:
    if any(view.strides[1].constant != 1 for view in views):
        return 1
    most = b.target.vector_bytes // max(home.fragment.dtype.itemsize, 4)
    return min(most, 1 << (home.fragment.cols - 1).bit_length())


def fill(b: Lowering, home: InMemory, value: ir.Expr) -> None:
    view, width = home.view, _width(b, home)
    with _cells(b, view, width) as (row, col):
        b.store(
            view.memory, view.at(row, col), b.expr(value, width=width), True, view.shape[1] - col
        )


def copy(b: Lowering, home: InMemory, to: ir.Window, source: ir.Window, extent: ir.Window) -> None:
    """Copies the cells that `extent`, which is one of the two, has."""
    width = _width(b, home, to, source)
    with _cells(b, extent, width) as (row, col):
        count = extent.shape[1] - col if width > 1 else None
        cells = b.load(source.memory, source.at(row, col), width, count=count)
        b.store(to.memory, to.at(row, col), cells, count=count)


def load(b: Lowering, home: InMemory, view: ir.Window, value: ir.Expr) -> None:
    rows, cols = home.fragment.rows, home.fragment.cols
    b.branch(~view.holds(rows - 1, cols - 1), lambda: fill(b, home, value))
    copy(b, home, home.view, view, view)


def apply(b: Lowering, to: ir.Window, sources: Sequence[InMemory], function: CellFunction) -> None:
    views = [_repeated(b, source) for source in sources]
    if to.shape[1].constant == 1 and not function.uses_position:  # a column, as one row
        to, views = to.T, [view.T for view in views]
    mapping.apply(b, to, views, function)


def _repeated(b: Lowering, home: InMemory) -> ir.Window:
    """A single row or column stands for all."""
    pairs = zip(home.fragment.shape, home.view.strides)
    return replace(home.view, strides=tuple(x if n > 1 else b.expr(0) for n, x in pairs))


def reduce(
    b: Lowering,
    line: InMemory,
    source: InMemory,
    axis: int,
    function: CellFunction,
    identity: ir.Expr,
) -> None:
    # In vectors of our own: LLVM may not reorder a sum of floats.
    view, to, (rows, cols), width = source.view, line.view, source.fragment.shape, _width(b, source)

    def add(total: ir.Variable, row: ir.Expr, col: ir.Scalar, count: ir.Scalar) -> None:
        cells = b.load(view.memory, view.at(row, col), width, count=count).to(identity.dtype)
        if isinstance(count, int) and count < width:
            cells = b.pick([cells, identity], [i if i < count else width for i in range(width)])
        b.write(total, function.joined(b.read(total), cells))

    def new_total() -> ir.Variable:
        total = b.variable("total", identity.dtype, width)
        b.write(total, identity)
        return total

    if axis == 0:
        with b.loop(0, cols, width) as col:
            total = new_total()
            with b.loop(0, rows) as row:
                add(total, row, col, cols - col)
            b.store(to.memory, to.at(0, col), b.read(total), count=cols - col)
        return
    with b.loop(0, rows) as row:
        totals = [new_total() for _ in range(min(_CHAINS, cm.cdiv(cols, width)))]
        step = len(totals) * width
        whole = cols // step * step
        with b.loop(0, whole, step) as col:
            for i, total in enumerate(totals):
                add(total, row, col + i * width, width)
        for total, first in zip(totals, range(whole, cols, width)):
            add(total, row, first, cols - first)
        folded = functools.reduce(function.joined, map(b.read, totals))
        while half := folded.width // 2:
            folded = function.joined(folded[:half], folded[half:])
        b.store(to.memory, to.at(row, 0), folded)

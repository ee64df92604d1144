"""Which block takes which tile of `cm.tiles`, with no number that could wrap around."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from coopmat.dtypes import f32
from coopmat.ir import Expr, ops
from coopmat.layout import cdiv

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering

# Tiles are numbered down this many rows before moving right, so that the blocks that run at
# the same time share their operands in the cache.
_GROUP_ROWS = 8


def tiles(
    b: Lowering, op: ops.Tiles, group_rows: int = _GROUP_ROWS, backwards: bool = False
) -> None:
    """Block i of n takes tiles i, i + n and so on, counted from the last if `backwards`.

    If the rows of tiles and `group_rows` are even, tiles 2p and 2p + 1 differ only in their row.
    """
    shape = [b.get(extent) for extent in op.shape]
    block, blocks = b.expr(0), b.expr(1)
    for axis in range(3):
        block += b.position("block_id", axis) * blocks
        blocks *= b.position("grid_size", axis)
    with _boxes(b, op) as (firsts, counts):
        total = b.max(math.prod(counts, start=b.expr(1)), 0)
        # The runtime keeps a grid's size within `_most` too.
        with b.loop(b.assume(block, 0), total, b.assume(blocks, 1)) as number:
            b.stop_hoisting()
            number = b.assume(total - 1 - number, 0) if backwards else number
            positions = _unravel(b, number, counts, group_rows)
            for value, first, at, size, extent in zip(op.corner, firsts, positions, op.tile, shape):
                b.bind(value, b.assume((first + at) * size, 0, below=extent))
            b.lower(op.body)


def tile_counts(b: Lowering, op: ops.Tiles) -> list[Expr]:
    """The tiles along each axis, for a back end that numbers them in an order of its own.

    The launch fails if there are more than half as many in all as an index can count.
    """
    counts = _counts(b, op)
    if not _are_few(b, op, counts):
        about = math.prod((count.to(f32) for count in counts), start=b.expr(1, f32))
        cause = f"cm.tiles has more tiles than an index of type {b.index} can count"
        # An empty shape may give infinity times 0, which is NaN and passes.
        b.emit(ops.Assert, ~(about >= float(_most(b))), f"{cause}\n  {op.location}")
    return counts


def _most(b: Lowering) -> int:
    """The most tiles that are numbered at once. The step past the last must fit in an index."""
    return 1 << b.index.bits - 2


def _pieces(b: Lowering, count: Expr, size: Expr) -> Expr:
    """`cdiv` of a count that may be close to the largest index."""
    if b.facts(count).high + b.facts(size).high <= b.index.max:
        pieces: Expr = cdiv(count, size)
        return pieces
    return count // size + (count % size > 0)


def _counts(b: Lowering, op: ops.Tiles) -> list[Expr]:
    return [_pieces(b, b.max(b.get(n), 0), b.expr(size)) for n, size in zip(op.shape, op.tile)]


def _are_few(b: Lowering, op: ops.Tiles, counts: list[Expr]) -> bool:
    """Whether it is certain that there are no more tiles than `_most`."""
    loose, arrays = 1, collections.defaultdict(list)
    extents = dict(b.extents)
    for extent, count in zip(op.shape, counts):
        if (known := extents.pop(b.get(extent).operand, None)) and known.high:
            arrays[known.extent_of, known.high].append(b.facts(count).high)
        else:
            loose *= b.facts(count).high
    # The extents of one array multiply to no more than each of them may be.
    of_arrays = math.prod(min(math.prod(highs), most) for (_, most), highs in arrays.items())
    return bool(loose * of_arrays <= _most(b))


@contextlib.contextmanager
def _boxes(b: Lowering, op: ops.Tiles) -> Iterator[tuple[list[Expr], list[Expr]]]:
    """Loops over boxes of at most `_most` tiles, and gives their first tiles and their counts.

    There is just one unless the shape is vast.
    """
    counts = _counts(b, op)
    firsts, room = [b.expr(0)] * len(counts), b.expr(_most(b))
    # Rows come first, so that a box has an even number of them if the whole has.
    axes = sorted(range(len(counts)), key=lambda axis: axis != len(counts) - 2)
    with contextlib.ExitStack() as loops:
        for axis in () if _are_few(b, op, counts) else axes:
            count, size = counts[axis], b.max(b.min(counts[axis], room), 1)
            if not b.at_most(count, room):
                # An empty shape has no box, however long its other axes are.
                boxes = _pieces(b, count, size)
                for other in counts:
                    boxes = b.select(other == 0, 0, boxes)
                firsts[axis] = b.assume(loops.enter_context(b.loop(0, boxes)) * size, 0)
                counts[axis] = b.max(b.min(count - firsts[axis], size), 0)
            room = b.max(room // size, 1)
        yield firsts, counts


def _unravel(b: Lowering, number: Expr, counts: list[Expr], group_rows: int) -> list[Expr]:
    counts = [b.max(count, 1) for count in counts]
    position: list[Expr] = []
    if len(counts) >= 2:
        *counts, rows, cols = counts
        in_plane, group = b.max(rows * cols, 1), cols * group_rows
        if b.facts(cols).high * group_rows > b.index.max:
            group = cols * b.min(rows, group_rows)
        group = b.max(group, 1)
        inside, number = (number % in_plane, number // in_plane) if counts else (number, number)
        top = inside // group * group_rows
        height = b.max(b.min(rows - top, group_rows), 1)
        row, col = top + inside % group % height, inside % group // height
        position = [b.expr(0) if n.constant == 1 else at for at, n in ((row, rows), (col, cols))]
    for count in reversed(counts):
        position.insert(0, number % count)
        number //= count
    return position

"""`LoadMatrix` and `StoreMatrix`: as they are where the target has them, else by shuffles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from coopmat.ir import Expr, Memory, ops

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def load_matrix(
    b: Lowering, memory: Memory, offset: Expr, guard: Expr, count: int, transposed: bool
) -> Expr:
    if _is_native(b, "load_matrix", memory, offset, guard):
        width, at = count * 4 // memory.dtype.itemsize, b.physical(memory, offset)
        return b.define(ops.LoadMatrix, memory.dtype, width, memory, at, guard, transposed)
    pieces = _pieces(b, memory, offset, guard, count, transposed)
    return b.pick([b.load(memory, at, width, inside) for at, width, inside in pieces])


def store_matrix(
    b: Lowering, memory: Memory, offset: Expr, value: Expr, guard: Expr, transposed: bool
) -> None:
    if _is_native(b, "store_matrix", memory, offset, guard):
        b.emit(ops.StoreMatrix, memory, b.physical(memory, offset), value, guard, transposed)
        return
    count = value.width * memory.dtype.itemsize // 4
    for i, (at, width, inside) in enumerate(_pieces(b, memory, offset, guard, count, transposed)):
        b.store(memory, at, value[i * width : (i + 1) * width], inside & (b.lane_id < 32))


def _is_native(b: Lowering, feature: str, memory: Memory, offset: Expr, guard: Expr) -> bool:
    aligned = b.aligned_width(memory, offset) * memory.dtype.itemsize >= 16
    if feature in b.target.features and memory.space == "shared" and aligned and guard.constant:
        return True
    b.notes[f"{feature} of {memory.name} is emulated"] = None
    return False


def _pieces(
    b: Lowering, memory: Memory, offset: Expr, guard: Expr, count: int, transposed: bool
) -> Iterator[tuple[Expr, int, Expr]]:
    """The offset, width and guard of each part of this lane's words. Lanes past 31 repeat."""
    quad, in_quad = b.lane_id % 32 // 4, b.lane_id % 4
    parts = [(2 * in_quad + half, quad) for half in (0, 1)] if transposed else [(quad, in_quad)]
    width = 4 // len(parts) // memory.dtype.itemsize
    for matrix in range(count):
        for row, position in parts:
            start, inside = (b.shuffle(x, 8 * matrix + row) for x in (offset, guard))
            start = b.assume(start, multiple_of=min(b.facts(offset).multiple_of, 16))
            yield start + position * width, width, inside

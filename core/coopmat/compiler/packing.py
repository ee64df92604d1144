"""Loads and stores of memory that has two 4-bit elements in a byte, the even one low."""

from __future__ import annotations

from typing import TYPE_CHECKING

from coopmat.dtypes import i32, u8, u32
from coopmat.ir import Expr, Memory, ops

if TYPE_CHECKING:
    from coopmat.compiler.legalizer import Legalizer


def _in_whole_bytes(b: Legalizer, offset: Expr, width: int, count: Expr) -> bool:
    known = b.facts(count)
    return (
        width % 2 == 0
        and b.facts(offset).multiple_of > 1
        and (known.multiple_of > 1 or known.low >= width)
    )


def load(
    b: Legalizer, memory: Memory, offset: Expr, width: int, guard: Expr, fill: Expr, count: Expr
) -> Expr:
    filler = fill.bitcast(u8).to(u32) & 15
    if _in_whole_bytes(b, offset, width, b.expr(width)):
        ragged = not _in_whole_bytes(b, offset, width, count)
        masks = guard, filler * 17, count + int(ragged) >> 1
        pairs = b.load(*b.unpacked(memory, offset), width // 2, *masks).to(u32)
        codes = b.pick(
            [pairs & 15, pairs >> 4], [i // 2 + i % 2 * (width // 2) for i in range(width)]
        )
        if ragged:  # the high half of the last byte may lie past the end
            places = b.pick([b.expr(i, i32) for i in range(width)])
            codes = b.select(places < b.max(b.min(count, width), 0).to(i32), codes, filler)
    else:
        cells = []
        for i in range(width):
            pair = b.load(*b.unpacked(memory, offset + i), 1, guard & (count > i), filler * 17)
            cells.append(pair.to(u32) >> _shift(offset + i) & 15)
        codes = b.pick(cells)
    return codes.to(u8).bitcast(memory.dtype)


def store(
    b: Legalizer, memory: Memory, offset: Expr, value: Expr, guard: Expr, count: Expr
) -> None:
    codes = value.bitcast(u8).to(u32) & 15
    if _in_whole_bytes(b, offset, value.width, count):
        b.store(*b.unpacked(memory, offset), codes[::2] | codes[1::2] << 4, guard, count >> 1)
        return
    # Another thread may own the other half of the byte.
    for i in range(value.width):
        at, shift, inside = b.unpacked(memory, offset + i), _shift(offset + i), guard & (count > i)
        b.define(ops.Atomic, u8, 1, "and", *at, (0xF0 >> shift).to(u8), inside)
        b.define(ops.Atomic, u8, 1, "or", *at, (codes[i] << shift).to(u8), inside)


def _shift(offset: Expr) -> Expr:
    return ((offset & 1) * 4).to(u32)

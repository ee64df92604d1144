"""Vectors of cells that are not neighbours in memory."""

from __future__ import annotations

from contextlib import nullcontext

import coopmat as cm
from coopmat import ir
from coopmat.sdk import UNSIGNED, Lowering
from coopmat_cpu_llvm import intrinsics

_LANES, _BITS = 16, 32  # of the permute that picks cells
_NEAR, _MANY = 128, 6  # picking beats loads for over so many cells, at most so many bits apart


def gathered(
    b: Lowering,
    memory: ir.Memory,
    start: ir.Expr,
    stride: ir.Expr,
    length: int,
    count: ir.Expr | None,
    guard: ir.Scalar = True,
    fill: int = 0,
) -> ir.Expr:
    """As `b.load`, with a stride. Without a `count` there is no mask."""
    # This changes nothing, but keeps LLVM from giving each cell a counter in the loops around it.
    start = b.min(start, 1 << 62)
    bits = UNSIGNED[memory.dtype.itemsize]  # a select would convert narrow floats, there and back
    cells, filler = b.variable("gathered", bits, length), b.expr(fill, memory.dtype).bitcast(bits)
    lanes = b.pick([b.expr(i, cm.i32) for i in range(length)])
    real = b.expr(length) if count is None else b.select(guard, b.min(b.max(count, 0), length), 0)

    def cell(i: ir.Scalar) -> ir.Expr:
        return b.load(memory, start + i * stride).bitcast(bits)

    def by_loads() -> None:
        if count is None:
            b.write(cells, b.pick([cell(i) for i in range(length)]))
            return
        b.write(cells, filler)
        with b.loop(0, real) as i:
            b.write(cells, b.select(lanes == i.to(cm.i32), cell(i), b.read(cells)))

    def by_picking() -> None:
        parts = [
            _picked(b, memory, start + i * stride, stride, b.min(real - i, _LANES), count is None)
            for i in range(0, length, _LANES)
        ]
        found = b.pick(parts, range(length))
        b.write(cells, found if count is None else b.select(lanes < real.to(cm.i32), found, filler))

    # Picking reads the gaps too, which in shared memory may never have been written.
    can_pick = "masked_access" in b.target.features and memory.space == "global"
    is_narrow = _bits(memory) <= (_BITS // 2 if count is None else _BITS)
    is_near = (
        (stride >= 0)
        & (stride <= (_BITS if count is None else _NEAR) // _bits(memory))
        & (real > _MANY)
    )
    b.branch(is_near & (can_pick and is_narrow), by_picking, by_loads)
    return b.read(cells).bitcast(memory.dtype)


def _bits(memory: ir.Memory) -> int:
    return 4 if memory.packed else 8 * memory.dtype.itemsize


def _picked(
    b: Lowering,
    memory: ir.Memory,
    start: ir.Expr,
    stride: ir.Expr,
    count: ir.Expr,
    is_one_run: bool,
) -> ir.Expr:
    """Loads all memory from the first cell to the last. A lane takes the word that has its cell.

    Lanes past `count` hold anything.
    """
    bits, (raw, first) = _bits(memory), b.unpacked(memory, start)
    raw_bits, lead = _bits(raw), (start & 1) * bits if memory.packed else b.expr(0)
    places = b.pick([b.expr(i * bits, cm.u32) for i in range(_LANES)]) * stride.to(cm.u32)
    places += lead.to(cm.u32)
    span = b.select(count > 0, ((count - 1) * stride * bits + lead) // raw_bits + 1, 0)
    found, width = b.variable("picked", cm.f32, _LANES), _LANES * _BITS // raw_bits
    b.write(found, 0)
    with nullcontext(b.expr(0)) if is_one_run else b.loop(0, span, width) as at:
        run = b.load(raw, first + at, width, count=span - at).bitcast(cm.f32)
        taken = intrinsics.look_up(b, run, places // _BITS)
        b.write(found, b.select(places >= (at * raw_bits).to(cm.u32), taken, b.read(found)))
    result = b.read(found).bitcast(cm.u32)
    if bits < _BITS:
        result = (result >> places % _BITS & (1 << bits) - 1).to(UNSIGNED[raw.dtype.itemsize])
    return result

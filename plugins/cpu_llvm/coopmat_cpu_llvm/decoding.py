"""Vectors of narrow or block-scaled cells, in the type that an instruction takes."""

from __future__ import annotations

import coopmat as cm
from coopmat import ir
from coopmat.sdk import UNSIGNED, Lowering
from coopmat_cpu_llvm import intrinsics
from coopmat_cpu_llvm.intrinsics import narrow
from coopmat_cpu_llvm.processors import Processor

_LIKE_F16 = (cm.e5m2, cm.e4m3, cm.e3m2, cm.e2m3, cm.e2m1)


def widened(b: Lowering, cells: ir.Expr) -> ir.Expr:
    """As f32. Small floats are moved into the bits of an f16, which the processor converts."""
    dtype = cells.dtype
    if dtype not in _LIKE_F16 or cm.f16 not in b.target.conversions:
        return cells.to(cm.f32)
    bits, gap = cells.bitcast(cm.i8).to(cm.i16), 5 - dtype.exponent_bits
    if dtype is cm.e4m3:  # the sign is repeated in the top of the exponent, which only NaN sets
        bits = narrow("shl", bits, 7)
        bits = narrow("xor", bits, narrow("and", narrow("add", bits, 0x80), 0x4000))
    else:
        bits = narrow("shl", bits, 16 - dtype.bits)
        if gap:
            bits = narrow("and", narrow("ashr", bits, gap), -0x8000 | 0x7FFF >> gap)
    factor: float = 2.0 ** (cm.f16.bias - dtype.bias)
    return bits.bitcast(cm.f16).to(cm.f32) * factor


def factor(b: Lowering, scale: ir.Expr) -> ir.Expr:
    """One scale as f32."""
    return intrinsics.multiples(b, scale, cm.f32, 1) if _is_byte(scale.dtype) else scale.to(cm.f32)


def narrowed(x: ir.Expr, dtype: cm.DType, exact: bool) -> ir.Expr:
    """An f32 as `dtype`. What is known to be `exact` in bf16 need only be cut in half."""
    return x.bitcast(cm.u16)[1::2].bitcast(dtype) if exact and dtype is cm.bf16 else x.to(dtype)


def can_look_up(processor: Processor, cells: cm.DType, scales: cm.DType, dtype: cm.DType) -> bool:
    permutes = processor.has_avx2 if dtype is cm.f32 else processor.has_avx512 and dtype is cm.bf16
    return permutes and cells is cm.e2m1 and _is_byte(scales)


def spread(b: Lowering, pairs: ir.Expr, dtype: cm.DType) -> ir.Expr:
    """Bytes of two 4-bit codes as lanes of the size of `dtype`, with a code low in each."""
    lane, each, lanes = UNSIGNED[dtype.itemsize], dtype.bits // 4, range(2 * pairs.width)
    shifts = b.pick([b.expr(4 * i, lane) for i in range(each)], [i % each for i in lanes])
    return narrow("lshr", b.pick([pairs.bitcast(lane)], [i // each for i in lanes]), shifts)


def looked_up(b: Lowering, codes: ir.Expr, scales: list[ir.Expr], dtype: cm.DType) -> ir.Expr:
    """e2m1 times its scale, by a permute of that scale's multiples. 32 lanes may have two."""
    tables = [intrinsics.multiples(b, x, dtype, min(codes.width, 16)) for x in scales]
    if codes.width == 8:  # the table has no room for the sign
        sizes = intrinsics.look_up(b, tables[0], codes)
        return (sizes.bitcast(cm.u32) ^ codes >> 3 << 31).bitcast(dtype)
    if len(tables) == 2:
        halves = b.pick([b.expr(0, cm.u32), b.expr(0x100010, cm.u32)], [0] * 8 + [1] * 8)
        codes = (codes.bitcast(cm.u32) & 0xF000F | halves).bitcast(cm.u16)
    table = b.pick(tables, [i % (16 * len(tables)) for i in range(codes.width)])
    return intrinsics.look_up(b, table, codes)


def _is_byte(scale: cm.DType) -> bool:
    return scale in (cm.e8m0, cm.e4m3)

"""Conversions in terms of what every emitter has.

Emitters convert among the integers, f32 and f64, and between f32 and the narrow floats that
their target lists. Every other conversion goes through f32, and is done on the bits.
"""

from __future__ import annotations

from collections.abc import Collection

from coopmat import dtypes
from coopmat.dtypes import UNSIGNED, DType, boolean, e8m0, f32, f64, i32, tf32, u32
from coopmat.ir import Expr

_SIGN = 0x8000_0000
_INFINITY = 0x7F80_0000
_NAN = 0x7FC0_0000


def expand(x: Expr, dtype: DType, native: Collection[DType]) -> Expr | None:
    """`x` as `dtype` by simpler steps, or None if the emitter can do it in one."""
    source, b = x.dtype, x.builder
    if source is boolean:
        return b.select(x, b.expr(1, dtype), b.expr(0, dtype))
    if source.is_narrow_float:
        if dtype is not f32:
            return x.to(f32).to(dtype)
        if source is tf32:
            return x.bitcast(f32)
        return None if source in native else _decode(x)
    if dtype.is_narrow_float:
        if source.is_integer and source.bits >= 32:
            return _unfolded_f32(_to_odd_integer(x)).to(dtype)
        if source is not f32:
            return (_unfolded_f32(x) if f32.holds(source) else _to_odd_f32(x.to(f64))).to(dtype)
        return None if dtype in native else _encode(x, dtype)
    if source.is_float and dtype.bits < 32:
        return b.min(b.max(x.to(i32), dtype.min), dtype.max).to(dtype)
    if source.bits == 4:  # the low half of a byte
        bits = x.bitcast(dtypes.u8).to(i32)
        return (bits << 28 >> 28 if source.kind == "int" else bits & 15).to(dtype)
    if dtype.bits == 4:
        return (x & 15).to(dtypes.u8).bitcast(dtype)
    return None


def _unfolded_f32(x: Expr) -> Expr:
    # Adding -0 changes no value, and stops the folder from joining the two steps again.
    return x.to(f32) + -0.0


def _to_odd_f32(x: Expr) -> Expr:
    """The f32 neighbour with an odd last bit, after which a second rounding is safe."""
    nearest = x.to(f32)
    back = nearest.to(f64)
    bits = nearest.bitcast(u32) - (abs(back) > abs(x)).to(u32)
    return (bits | (back != x).to(u32)).bitcast(f32)


def _to_odd_integer(x: Expr) -> Expr:
    """The same for an integer, without f64: bits that f32 would lose leave a mark in the next."""
    marked = x
    for top in range(24, x.dtype.bits, 8):  # a byte at a time, which leaves at least 16 bits
        lost = top - 16
        short, mask = (x < 1 << top) & (x >= max(x.dtype.min, -1 << top)), (1 << lost) - 1
        marked = x.builder.select(short, marked, (x | (x & mask) + mask) >> lost << lost)
    return marked


def _decode(x: Expr) -> Expr:
    source, b = x.dtype, x.builder
    code = x.bitcast(UNSIGNED[source.itemsize]).to(u32)
    shift = 23 - source.fraction_bits
    if source is e8m0:  # 2**-127 is a subnormal of f32
        return b.select(code == 255, _NAN, b.max(code << 23, 1 << 22)).bitcast(f32)
    if source.exponent_bits == 8:
        return (code << shift).bitcast(f32)
    sign = 1 << source.bits - 1
    magnitude = code & sign - 1
    normal = (magnitude << shift) + (127 - source.bias << 23)
    subnormal = (magnitude.to(i32).to(f32) * source.tiny).bitcast(u32)
    bits = b.select(magnitude < 1 << source.fraction_bits, subnormal, normal)
    if source.specials == "ieee":
        bits = b.select(magnitude >= sign - (1 << source.fraction_bits), bits | _INFINITY, bits)
    elif source.specials == "ones":
        bits = b.select(magnitude == sign - 1, _NAN, bits)
    elif source.specials == "minus_zero":
        bits = b.select(code == sign, _NAN, bits)
    return (bits | (code & sign) << 32 - source.bits).bitcast(f32)


def _encode(x: Expr, dtype: DType) -> Expr:
    b, bits = x.builder, x.bitcast(u32)
    shift = 23 - dtype.fraction_bits
    if dtype is tf32:
        return b.select(x != x, _NAN, (bits + 0x1000) & 0xFFFF_E000).bitcast(tf32)
    if dtype is e8m0:
        code = b.select(bits >= 3 << 21, (bits + (1 << 22)) >> 23, 0)
        code = b.select((bits == 0) | (bits >= _INFINITY), 255, code)
    elif dtype.exponent_bits == 8:
        code = b.select(x != x, _NAN >> shift, _round_to_even(bits, shift))
    else:
        code = code_of(x, dtype)
    return code.to(UNSIGNED[dtype.itemsize]).bitcast(dtype)


def code_of(x: Expr, dtype: DType) -> Expr:
    """The bits, in a u32, of an f32 as a float with a shorter exponent."""
    b, sign = x.builder, 1 << dtype.bits - 1
    size = abs(x)
    normal = _round_to_even(size.bitcast(u32) - (127 - dtype.bias << 23), 23 - dtype.fraction_bits)
    # The last bit of this sum is worth one subnormal step, so the addition does the rounding.
    subnormal = (size + dtype.tiny * 2**23).bitcast(u32) & 0xFFFF
    code = b.select(size < 2.0 ** (1 - dtype.bias), subnormal, normal)
    negative = (x.bitcast(u32) & _SIGN) >> 32 - dtype.bits
    if dtype.specials == "ieee":
        infinity = sign - (1 << dtype.fraction_bits)
        return b.select(x != x, sign - 1, b.min(code, infinity)) | negative
    if dtype.specials == "minus_zero":
        return b.select(code >= sign, sign, b.select(code == 0, 0, code | negative))
    # All ones is NaN where there is one. Where there is none, it is the largest value.
    code = b.min(code, sign - 1) | negative
    return code if dtype.specials == "ones" else b.select(x != x, negative ^ sign, code)


def _round_to_even(bits: Expr, shift: int) -> Expr:
    return (bits + ((bits >> shift) & 1) + ((1 << shift - 1) - 1)) >> shift

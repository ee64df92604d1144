"""Inputs, and what each type makes of a number. Worked out here, so that core's is checked too."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_conformance.buffers import Values, has_nan, stored
from coopmat_conformance.diagnosis import widened

INTEGERS = (cm.i4, cm.u4, cm.i8, cm.u8, cm.i16, cm.u16, cm.i32, cm.u32, cm.i64, cm.u64)
SMALL_FLOATS = (cm.e4m3, cm.e5m2, cm.e4m3fnuz, cm.e5m2fnuz, cm.e3m2, cm.e2m3, cm.e2m1)
FLOATS = (cm.f64, cm.f32, cm.tf32, cm.f16, cm.bf16, *SMALL_FLOATS, cm.e8m0)


def has_infinity(dtype: cm.DType) -> bool:
    return dtype.is_float and dtype.specials == "ieee"


def least_normal(dtype: cm.DType) -> float:
    return dtype.tiny * 2.0**dtype.fraction_bits


def converted(values: Any, dtype: cm.DType, saturate: bool = False) -> Values:
    """`values` as `cm.cast` defines it, in an array that holds `dtype`."""
    array = values if np.asarray(values).dtype.kind == "O" else widened(np.asarray(values))
    results = [_converted(x, dtype, saturate) for x in array.ravel().tolist()]
    wide = np.float64 if dtype.is_float else np.uint64 if dtype is cm.u64 else np.int64
    return np.array(results, wide).reshape(array.shape).astype(stored(dtype).numpy)


def _converted(x: Any, dtype: cm.DType, saturate: bool) -> float:
    if dtype is cm.boolean:
        return bool(x != 0)
    if x != x:
        return math.nan if dtype.is_float else 0
    if saturate or (dtype.is_integer and not isinstance(x, int)):
        x = min(max(x, dtype.min), dtype.max)
    if dtype.is_integer:
        return (int(x) - dtype.min) % (1 << dtype.bits) + dtype.min
    if dtype is cm.e8m0 and x <= 0:
        return math.nan
    size = _rounded(Fraction(abs(x)), dtype) if abs(x) != math.inf else math.inf
    if size > dtype.max:
        size = math.inf if has_infinity(dtype) else math.nan if has_nan(dtype) else dtype.max
    if size == 0 and dtype.specials == "minus_zero":
        return 0.0
    negative = x < 0 or (x == 0 and math.copysign(1, x) < 0)
    return -float(size) if negative else float(size)


def _rounded(size: Fraction, dtype: cm.DType) -> Fraction:
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = max(Fraction(2) ** (exponent - dtype.fraction_bits), Fraction(dtype.tiny))
    if dtype is cm.tf32:  # ties go away from zero
        return math.floor(size / step + Fraction(1, 2)) * step
    return max(round(size / step), dtype is cm.e8m0) * step


def anything(random: np.random.Generator, shape: tuple[int, ...], dtype: cm.DType) -> Values:
    """Integers from all of the type's range, or floats of both signs and with all their digits."""
    if dtype.is_integer:
        wide = np.uint64 if dtype is cm.u64 else np.int64
        drawn = random.integers(int(dtype.min), int(dtype.max), shape, wide, endpoint=True)
        return drawn.astype(dtype.numpy)
    if dtype is cm.boolean:
        return random.random(shape) < 0.5
    values = np.clip(random.normal(size=shape) * 2, dtype.min, dtype.max)
    if dtype is cm.tf32:
        return (values.astype(np.float32).view(np.uint32) >> 13 << 13).view(np.float32)
    return values.astype(dtype.numpy)


def landmarks(dtype: cm.DType) -> list[float]:
    """The values of a type around which mistakes gather, without subnormals."""
    if dtype is cm.boolean:
        return [0, 1]
    if dtype.is_integer:
        powers = [(1 << n) + d for n in (0, 3, 8, 16, 24, 31, 32, 53) for d in (-1, 1)]
        near = [dtype.min, dtype.min + 1, dtype.max - 1, dtype.max, *powers, 1, -1, -2, -7, -257]
        return sorted({n for n in near if dtype.min <= n <= dtype.max})
    sizes = [0.0, 0.5, 1.0, 1.5, 2.5, 1 + 2.0**-dtype.fraction_bits, least_normal(dtype), dtype.max]
    sizes += [math.inf] * has_infinity(dtype)
    return [*sizes, *(-size for size in sizes), *[math.nan] * has_nan(dtype)]

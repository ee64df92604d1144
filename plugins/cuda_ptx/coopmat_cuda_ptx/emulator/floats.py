"""Rounding, and the floating-point operations that NumPy does not do as the GPU does."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from coopmat import DType
from coopmat_cuda_ptx.emulator.scalars import Array

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}


def rounded(values: Array, dtype: DType, mode: str) -> Array:
    """The values of `dtype` that wider `values` round to, still in the wider type."""
    exponent = np.maximum(np.frexp(values)[1] - 1, 1 - dtype.bias) - dtype.fraction_bits
    result = np.ldexp(ROUNDINGS[mode](np.ldexp(values, -exponent)), exponent)
    inwards = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
    limit = np.where(inwards & np.isfinite(values), dtype.max, np.inf)
    return np.where(np.abs(result) > dtype.max, np.copysign(limit, values), result)


def canonical(values: Array) -> Array:
    """An f32 result that is NaN has all but its sign bit set, whatever the operands held."""
    if values.dtype != np.float32 or not (nan := np.isnan(values)).any():
        return values
    return np.where(nan, np.uint32(0x7FFFFFFF), values.view(np.uint32)).view(np.float32)


def flushed(values: Array) -> Array:
    return np.where(np.abs(values) < 2.0**-126, np.copysign(0, values), values)


def saturated(values: Array) -> Array:
    return np.where(values > 0, np.minimum(values, 1), 0)


def extreme(a: Array, b: Array, *, largest: bool, nan_wins: bool) -> Array:
    """`min` or `max`, in which -0 is less than +0."""
    first = (a > b if largest else a < b) | ((a == b) & (np.signbit(a) != largest))
    return np.where(first | np.isnan(a if nan_wins else b), a, b)

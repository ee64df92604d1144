"""The fused multiply-add, which NumPy lacks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what it lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """The f64 sum with an odd last bit if it is inexact, so that rounding it again is safe."""
    total, lost = _two_sum(a, b)
    moves = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    if not moves.any():
        return total
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _halves(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def fma(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once. For f64 this is Boldo and Melquiond's method."""
    if a.dtype == np.float32:
        return _sum_to_odd(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    rest = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, lost = _two_sum(c, product)
    result = total + _sum_to_odd(lost, rest)
    # The method needs room above and below the product. Elsewhere a long double comes close.
    exact = np.isfinite(result) & (np.abs(product) > 2.0**-900)
    return np.where(exact, result, (a.astype(np.longdouble) * b + c).astype(np.float64))

"""Sums of products, rounded bit for bit as a row's `Numerics` says that its unit rounds them.

Numbers are held in f64, which has room for every product and every aligned sum here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coopmat import dtypes
from coopmat.capability import MmaSpec, Numerics
from coopmat.dtypes import DType
from coopmat.errors import Location, UnsupportedError
from coopmat.ir import opcodes
from coopmat.ir.fused import fma
from coopmat.sim.memory import Array

_NONE = -400  # the exponent of a zero: below all others, and still within f64's range
_F32_LEAST = -126


class Unit(NamedTuple):
    """What the rounding needs to know of an instruction that is no row of a table."""

    a: DType
    b: DType
    acc: DType
    k: int
    numerics: Numerics


def require_measured(spec: MmaSpec, location: Location | None) -> None:
    numerics = spec.numerics
    if spec.acc.is_float and numerics != Numerics() and not (numerics and numerics.adder):
        raise UnsupportedError(
            f"how {spec.instruction} rounds on this target has not been measured",
            location,
            "Open the device without bit_exact, or choose other types or another target.",
        )


def multiply_add(spec: MmaSpec | Unit, a: Array, b: Array, total: Array) -> Array:
    """`total + a @ b` for a row of floats that `require_measured` accepts."""
    numerics, types = spec.numerics, (spec.a, spec.b)
    assert numerics
    if spec.a is dtypes.tf32:  # what lies below its ten bits is not read
        a, b = (_cut(x, _exponents(x, dtypes.f32) - 10, np.trunc) for x in (a, b))
    if not numerics.adder:
        wide = np.float64 if spec.acc is dtypes.f64 else np.float32
        for k in range(spec.k):
            given = np.broadcast_arrays(a[..., :, k, None], b[..., None, k, :], total)
            total = _rounded(fma(*(x.astype(wide) for x in given)), spec.acc)
        return total
    if numerics.flushes_subnormals:
        a, b, total = map(_flushed, (a, b, total))
    if numerics.widened:
        types = dtypes.f16, dtypes.f16
    order = np.array(numerics.order or range(spec.k))
    running = np.zeros_like(total) if numerics.widened else total
    for first in range(0, spec.k, numerics.block):
        ks = order[first : first + numerics.block]
        # The products of a block lie along the first axis.
        left = np.moveaxis(a[..., ks], -1, 0)[..., :, None]
        right = np.moveaxis(b[..., ks, :], -2, 0)[..., None, :]
        products = _Terms(left * right, _exponents(left, types[0]) + _exponents(right, types[1]))
        running = _rounded(_ADDERS[numerics.adder](products, running, spec, numerics), spec.acc)
    return _rounded(running + total, spec.acc) if numerics.widened else running


class _Terms(NamedTuple):
    """A product is not normalised: its exponent is the sum of its factors'."""

    values: Array
    exponents: Array

    def part(self, which: slice) -> _Terms:
        return _Terms(self.values[which], self.exponents[which])

    def summed(self, bits: int, direction: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Their sum, with each cut `bits` below the largest exponent; and that exponent."""
        largest = self.exponents.max(0)
        return _cut(self.values, largest - bits, direction).sum(0), largest


def _leading(x: Array) -> Array:
    return np.where(x == 0, _NONE, np.frexp(x)[1] - 1)


def _exponents(x: Array, dtype: DType) -> Array:
    return np.where(x == 0, _NONE, np.maximum(_leading(x), 1 - dtype.bias))


def _cut(x: Array, place: Array, direction: Callable[[Array], Array]) -> Array:
    """`x` as a multiple of 2**place."""
    step = np.ldexp(1.0, place)
    return np.asarray(direction(x / step) * step)


def _rounded(x: Array, dtype: DType) -> Array:
    return opcodes.convert(x, dtype).astype(np.float64)


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) < 2.0**_F32_LEAST, np.copysign(0.0, x), x)


def _truncating(products: _Terms, acc: Array, spec: MmaSpec | Unit, numerics: Numerics) -> Array:
    bits = numerics.fraction_bits or 0
    largest = np.maximum(products.exponents.max(0), _exponents(acc, spec.acc))
    place = np.maximum(largest, numerics.least_exponent or _NONE) - bits
    total = _cut(products.values, place, np.trunc).sum(0) + _cut(acc, place, np.trunc)
    if spec.acc is not dtypes.f32:
        return np.asarray(total)
    return _cut(total, _exponents(total, spec.acc) - min(bits, 23), np.trunc)


def _two_stage(products: _Terms, acc: Array, spec: MmaSpec | Unit, numerics: Numerics) -> Array:
    overflowed = np.abs(products.values) >= 2.0**128
    products = products._replace(values=products.values * np.where(overflowed, np.inf, 1))
    of_acc = np.maximum(_leading(acc), _F32_LEAST)
    if spec.a.bits == 8:  # two trees, which take the products in turn
        trees = [products.part(slice(side, None, 2)).summed(24, np.trunc) for side in (0, 1)]
        dot, largest = _Terms(*map(np.stack, zip(*trees))).summed(24, np.floor)
        acc = np.where((largest - of_acc > 25) & np.isfinite(acc), 0, acc)
    else:
        dot, largest = products.summed(24, np.trunc)
    largest = np.maximum(largest, of_acc)
    total = _cut(dot, largest - 32, np.floor) + _cut(acc, largest - 24, np.floor)
    return _cut(total, _exponents(total, spec.acc) - 31, np.floor) + 0.0  # never -0


def _complementing(products: _Terms, acc: Array, spec: MmaSpec | Unit, numerics: Numerics) -> Array:
    leading = np.maximum(_leading(products.values).max(0), _leading(acc))
    place = np.maximum(products.exponents.max(0) - 24, leading - 26)
    # Negating by flipping bits, with no carry, moves a product one step away from zero.
    flipped = np.signbit(products.values) != np.signbit(acc)
    excess = np.where(flipped, np.copysign(np.ldexp(1.0, place), products.values), 0)
    total = (_cut(products.values, place, np.trunc) + excess).sum(0) + _cut(acc, place, np.trunc)
    return _flushed(_cut(total, _leading(total) - 23, np.rint)) + 0.0


def _pairwise(products: _Terms, acc: Array, spec: MmaSpec | Unit, numerics: Numerics) -> Array:
    place = np.maximum(products.exponents.max(0) - 24, np.maximum(_leading(acc), _F32_LEAST) - 26)
    vanishes = (_leading(acc) < place) & (place > _F32_LEAST) & np.isfinite(acc)
    total = np.where(vanishes, 0, _cut(acc, place, np.floor))
    for first in range(0, numerics.block, 2):
        pair = products.part(slice(first, first + 2)).summed(24, np.floor)[0]
        total = total + _cut(pair, place, np.floor)
    return total + 0.0


_ADDERS = {
    "truncating": _truncating,
    "two-stage": _two_stage,
    "complementing": _complementing,
    "pairwise": _pairwise,
}

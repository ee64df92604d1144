"""Mathematical functions of numbers, vectors and fragments.

Each is written in arithmetic that every target has, so a CPU can vectorise them. They compute in
f32, or in f64 if given that. single.py has the f32 forms that differ.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat.dtypes import f32, f64, i32, i64
from coopmat.ir import Expr
from coopmat.ir.opcodes import Opcode
from coopmat.language import single
from coopmat.language.context import current
from coopmat.language.fragment import Fragment, combine
from coopmat.language.scalars import real
from coopmat.language.single import polynomial
from coopmat.language.without_f64 import LN2_HEAD, LN2_TAIL, logarithm_times, quarter_turns

_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)  # in parts
_LARGEST_ANGLE = 2.0**40


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of numbers take fragments too."""

    @functools.wraps(function)
    def lifted(*operands: Any) -> Any:
        if any(isinstance(operand, Fragment) for operand in operands):
            return combine(function, operands)
        return function(*operands)

    return lifted


def _terms(x: Expr, for_f32: int, for_f64: int) -> range:
    return range(for_f64 if x.dtype is f64 else for_f32)


def _primitive(opcode: Opcode, doc: str) -> Callable[..., Any]:
    def function(x: Any) -> Expr:
        return current().apply(opcode, x)

    function.__name__, function.__doc__ = opcode, doc
    return _elementwise(function)


sqrt = _primitive("sqrt", "The square root, correctly rounded.")
floor = _primitive("floor", "The largest whole number that is not above `x`, as a float.")
ceil = _primitive("ceil", "The smallest whole number that is not below `x`, as a float.")
trunc = _primitive("trunc", "`x` without its fraction, as a float.")
rint = _primitive("rint", "The nearest whole number, ties to even, as a float.")


@_elementwise
def fma(a: Any, b: Any, c: Any) -> Expr:
    """`a * b + c` with one rounding."""
    return current().apply("fma", a, b, c)


@_elementwise
def minimum(a: Any, b: Any) -> Expr:
    """The smaller, or NaN if either is."""
    return current().min(a, b)


@_elementwise
def maximum(a: Any, b: Any) -> Expr:
    """The larger, or NaN if either is."""
    return current().max(a, b)


@_elementwise
def where(condition: Any, a: Any, b: Any) -> Expr:
    """`a` where `condition` holds, else `b`. Both are evaluated."""
    return current().select(condition, a, b)


@_elementwise
def isnan(x: Any) -> Expr:
    """Whether `x` is NaN."""
    return real(x) != real(x)


@_elementwise
def isinf(x: Any) -> Expr:
    """Whether `x` is infinite, of either sign."""
    return abs(real(x)) == math.inf


@_elementwise
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def _expm1_near_zero(x: Expr) -> Expr:
    """For |x| up to ln(2) / 2."""
    return fma(x * x, polynomial(x, [1 / math.factorial(n + 2) for n in _terms(x, 6, 12)]), x)  # type: ignore[no-any-return]


def _scaled(x: Expr, exponent: Expr) -> Expr:
    """`x * 2 ** exponent`, in two steps so that it can overflow or become subnormal."""
    dtype = x.dtype
    whole = exponent.to(i32).to(i64 if dtype is f64 else i32)
    for part in (whole >> 1, whole - (whole >> 1)):
        x *= (part + dtype.bias << dtype.fraction_bits).bitcast(dtype)
    return x


def _clamped(x: Expr, per_doubling: float) -> Expr:
    """`x`, held where its power of two has just overflowed or vanished."""
    limit = (x.dtype.bias + x.dtype.fraction_bits + 3) * per_doubling
    return where(x > limit, limit, where(x < -limit, -limit, x))  # type: ignore[no-any-return]


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`m` and `n` such that exp(x) = (1 + m) * 2 ** n."""
    x = _clamped(x, math.log(2))
    n = rint(x * (1 / math.log(2)))
    return _expm1_near_zero(fma(n, -LN2_TAIL, fma(n, -LN2_HEAD, x))), n


@_elementwise
def exp(x: Any) -> Expr:
    """`e ** x`."""
    m, n = _exp_parts(real(x))
    return _scaled(m + 1, n)


@_elementwise
def exp2(x: Any) -> Expr:
    """`2 ** x`."""
    x = _clamped(real(x), 1)
    return _scaled(_expm1_near_zero((x - rint(x)) * math.log(2)) + 1, rint(x))


@_elementwise
def fast_exp2(x: Any) -> Any:
    """`2 ** x` in f32, to 4 ulps for x from -126 to 127, by the hardware's own if it has one.

    Targets differ in the last bits. Below that range it may be 0, and above it infinite.
    """
    return single.fast_exp2(current().expr(x, f32))


def _doublings(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `m` such that x = m * 2 ** n, and m lies between the roots of 1/2 and 2."""
    dtype, b = x.dtype, x.builder
    bits, integer = dtype.fraction_bits, i64 if dtype is f64 else i32
    subnormal = x < 2.0 ** (1 - dtype.bias)
    code = where(subnormal, x * 2.0**bits, x).bitcast(integer)
    n = code - b.expr(math.sqrt(0.5), dtype).bitcast(integer) >> bits
    return (n - where(subnormal, bits, 0)).to(dtype), (code - (n << bits)).bitcast(dtype)


def _logarithm(x: Expr, finish: Callable[[Expr, Expr], Any]) -> Any:
    """`finish(n, ln(m))`, for the parts that `_doublings` gives."""
    n, m = _doublings(x)
    s = (m - 1) / (m + 1)
    ln_m = fma(s * s * s, polynomial(s * s, [2 / (2 * i + 3) for i in _terms(x, 4, 10)]), 2 * s)
    result = finish(n, ln_m)
    return where(x > 0, where(x == math.inf, x, result), where(x == 0, -math.inf, math.nan))


@_elementwise
def log(x: Any) -> Any:
    """The natural logarithm."""
    return _logarithm(real(x), lambda n, ln_m: fma(n, LN2_HEAD, fma(n, LN2_TAIL, ln_m)))


@_elementwise
def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return _logarithm(real(x), lambda n, ln_m: fma(ln_m, 1 / math.log(2), n))


def _power(size: Expr, power: Expr) -> Any:
    rough = power * log(size)
    if size.dtype is f64:
        return exp(rough)
    head, tail = logarithm_times(*_doublings(size), power)
    n = rint(rough * (1 / math.log(2)))
    fine = _expm1_near_zero((head - n * LN2_HEAD) + (tail - n * LN2_TAIL)) + 1
    return where(abs(rough) < 105, _scaled(fine, n), exp(rough))


@_elementwise
def pow(x: Any, y: Any) -> Any:
    """`x ** y`. A small whole exponent that is known at compile time becomes multiplications."""
    b = current()
    if isinstance(y, int) and abs(y) <= 64:
        result, square = b.expr(1, b.meet(x, 1)), b.expr(x)
        for bit in range(abs(y).bit_length()):
            result, square = result * square if abs(y) >> bit & 1 else result, square * square
        return result if y >= 0 else 1 / result
    dtype = b.meet(x, y, 0.0)
    # The logarithm's error grows with the power.
    wide, bits = (dtype, i32) if f64 in b.target.missing_types else (f64, i64)
    base, power = b.expr(x, wide), b.expr(y, wide)
    size = where((abs(base) == 1) | (power == 0), 1.0, _power(abs(base), power)).to(wide)
    whole = trunc(power) == power
    odd = whole & (trunc(power / 2) != power / 2)
    signed = where(odd & (base.bitcast(bits) < 0), -size, size)
    return where((base < 0) & ~whole & ~isinf(base), math.nan, signed).to(dtype)


@_elementwise
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    x = real(x)
    if x.dtype is not f64:
        return single.tanh(x)
    m, n = _exp_parts(-2 * abs(x))
    power = _scaled(x.builder.expr(1.0, x.dtype), n)
    less_one = fma(m, power, power - 1)  # exp(-2|x|) - 1, without cancellation near zero
    size = -less_one / (less_one + 2)
    return where(x < 0, -size, where(x == 0, x, size))


@_elementwise
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    x = real(x)
    if x.dtype is not f64:
        return single.sigmoid(x)
    small = exp(-abs(x))
    return where(x < 0, small, 1.0) / (1 + small)


@functools.cache
def _erfc_fit(degree: int) -> list[float]:
    """Coefficients in u = (x - 3) / (x + 3) of erfc(x) * exp(x * x) * (1 + 2 * x), for x >= 0."""

    def scaled_erfc(u: float) -> float:
        x = 3 * (1 + u) / (1 - u)
        if x < 2:
            return math.erfc(x) * math.exp(x * x) * (1 + 2 * x)
        fraction = x  # Laplace's continued fraction, where exp would lose digits or overflow
        for n in range(200, 0, -1):
            fraction = x + n / 2 / fraction
        return (1 + 2 * x) / fraction / math.sqrt(math.pi)

    # Chebyshev interpolation. NumPy's own, by a recurrence, leaves noise of ten units in f64.
    count = degree + 1

    def cosine(steps: int) -> float:
        return math.sin(
            math.pi * (count - abs((steps + 2 * count) % (4 * count) - 2 * count)) / (2 * count)
        )

    values = {node: scaled_erfc(cosine(node)) for node in range(1, 2 * count, 2)}
    series = [
        math.fsum(value * cosine(node * k) for node, value in values.items())
        * (2 if k else 1)
        / count
        for k in range(count)
    ]
    return np.polynomial.chebyshev.cheb2poly(series).tolist()


def _erfc_of_size(x: Expr) -> Any:
    """erfc(|x|)."""
    size = where(abs(x) > 28, 28.0, abs(x))
    fit = polynomial((size - 3) / (size + 3), _erfc_fit(28))
    return fit * exp(-size * size) / fma(size, 2, 1)


@_elementwise
def erf(x: Any) -> Any:
    """The error function."""
    x = real(x)
    if x.dtype is not f64:
        return single.erf(x)
    factor = 2 / math.sqrt(math.pi)
    series = [factor * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(17)]
    far = 1 - _erfc_of_size(x)
    return where(abs(x) < 0.875, x * polynomial(x * x, series), where(x < 0, -far, far))


@_elementwise
def gelu(x: Any) -> Any:
    """`x` times the normal distribution function of `x`: the exact form, not the tanh one."""
    x = real(x)
    if x.dtype is not f64:
        return single.gelu(x)
    tail = 0.5 * _erfc_of_size(x * math.sqrt(0.5))
    share = where(x < 0, tail, 1 - tail)
    # The fit is at its worst near zero, where erf has a series.
    share = where(abs(x) < 0.7, fma(erf(x * math.sqrt(0.5)), 0.5, 0.5), share)
    return where(x == -math.inf, -0.0, x * share)


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    if f64 in current().target.missing_types and x.dtype is not f64:
        return quarter_turns(x)
    angle = x.to(f64)  # f32 has too few digits to take whole turns away
    turns = rint(angle * (2 / math.pi))
    for part in _HALF_PI:
        angle = fma(turns, -part, angle)
    return angle.to(x.dtype), turns.to(i64)


def _sine(x: Expr, more_turns: int) -> Any:
    r, quadrant = _reduced(x)
    quadrant += more_turns
    odd, even = ([(-1) ** n / math.factorial(2 * n + k) for n in _terms(x, 6, 10)] for k in (1, 0))
    size = where(quadrant & 1, polynomial(r * r, even), r * polynomial(r * r, odd))
    return where(abs(x) <= _LARGEST_ANGLE, where(quadrant & 2, -size, size), math.nan)


@_elementwise
def sin(x: Any) -> Any:
    """The sine. It is NaN past `2**40` radians."""
    return _sine(real(x), 0)


@_elementwise
def cos(x: Any) -> Any:
    """The cosine. It is NaN past `2**40` radians."""
    return _sine(real(x), 1)

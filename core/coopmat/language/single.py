"""The f32 forms of the functions that epilogues use most. None divides: a GPU does that slowly.

Each polynomial is a minimax fit of the function named beside it, with its constant term first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from coopmat.dtypes import f32, i32
from coopmat.ir import Expr
from coopmat.language.without_f64 import LN2_HEAD, LN2_TAIL

_LOG2_E = 1 / math.log(2)

# fmt: off
# 2 ** x, for |x| up to 1/2
_EXP2 = 1, 0.6931472, 0.24022648, 0.055503596, 0.009618499, 0.001339097, 0.0001532931
# exp(x), for |x| up to ln(2) / 2
_EXP = 1, 1, 0.49999994, 0.16666521, 0.041668274, 0.00836868, 0.0013820099
# 1 / (1 + x) to 9 bits, for x from 0 to 1
_RECIPROCAL = 0.99826676, -0.94280547, 0.6655059, -0.22183365
# (tanh(x) - x) / x**3 in x**2, up to 5/8; and from there on, tanh(x) in exp(-2 * x)
_TANH_NEAR = -0.3333328, 0.13331409, -0.053736918, 0.020629836, -0.005694468
_TANH_FAR = 1, -1.9999965, 1.9997567, -1.99424, 1.9361023, -1.6271412, 0.8210554
# (erf(x) - x) / x in x**2, up to 7/8; and from there to 4, log2(erfc(x))
_ERF_NEAR = 0.12837915, -0.37612507, 0.11281961, -0.026772091, 0.0050014723, -0.00060342613
_ERF_FAR = (
    -0.0003807893, -1.6264082, -0.92021924, -0.14895767, 0.03151646, -0.004231333, 0.0002640899,
)
# log2 of the normal distribution's tail past x, up to 14.5: three terms in x, and x**3 times a
# polynomial in x - 6, which in x itself would lose too many digits
_TAIL_FIRST = -1, -1.1511084, -0.45918253
_TAIL_REST = (
    -0.025368571, 0.0023902731, -0.00021470796, 1.78489e-05, -1.2931628e-06, 7.1511224e-08,
    -1.1030027e-09, -7.5862033e-10, 2.1322201e-10, -3.0128452e-11, 2.159452e-12, -6.1872857e-14,
)
# fmt: on


def polynomial(x: Expr, coefficients: Sequence[float | Expr]) -> Expr:
    """By Horner's rule. The constant term comes first."""
    *rest, total = (x.builder.expr(c, x.dtype) for c in coefficients)
    for coefficient in reversed(rest):
        total = _fma(total, x, coefficient)
    return total


def _fma(a: Expr, b: Any, c: Any) -> Expr:
    return a.builder.apply("fma", a, b, c)


def _has_exp2(x: Expr) -> bool:
    return "exp2" in x.builder.target.features  # type: ignore[attr-defined]


def _at_most(x: Expr, limit: float) -> Expr:
    """NaN stays. A GPU has one instruction for `min`, and a CPU has one for the choice."""
    return x.builder.min(x, limit) if _has_exp2(x) else x.builder.select(x > limit, limit, x)


def _power(whole: Expr, more: int = 0) -> Expr:
    """`2 ** (whole + more)`. Beside 2**23 a whole number lands in the low bits."""
    return ((whole + (2.0**23 + f32.bias + more)).bitcast(i32) << 23).bitcast(f32)


def _with_sign(size: Expr, x: Expr) -> Expr:
    return (size.bitcast(i32) | x.bitcast(i32) & i32.min).bitcast(f32)


def _exp2(x: Expr, more: int = 0) -> Expr:
    """For x up to 128. What is below `2 ** (-126 - more)` may be 0."""
    b = x.builder
    if _has_exp2(x) and not more:
        return b.apply("exp2", x)
    if _has_exp2(x):  # it gives no subnormals, but their roots
        is_small = x < 1 - f32.bias
        root = b.apply("exp2", b.select(is_small, x * 0.5, x))
        return b.select(is_small, root * root, root)
    x = b.select(x < -f32.bias - more, float(-f32.bias - more), x)
    whole = b.apply("rint", x)
    return polynomial(x - whole, [c * 2.0**-more for c in _EXP2]) * _power(whole, more)


def fast_exp2(x: Expr) -> Expr:
    return _exp2(x if _has_exp2(x) else _at_most(x, 128.0))


def sigmoid(x: Expr) -> Expr:
    # The hardware's exp2 would use up all of the error that is allowed.
    b, size = x.builder, _at_most(abs(x), 105.0)
    whole = b.apply("rint", size * -_LOG2_E)
    rest = _fma(whole, -LN2_TAIL, _fma(whole, -LN2_HEAD, -size))
    small = polynomial(rest, [c * 2.0**-32 for c in _EXP]) * _power(
        whole, 32
    )  # it may be subnormal
    guess = polynomial(small, _RECIPROCAL)
    slip = _fma(-small, guess, 1 - guess)
    share = _fma(guess, _fma(slip, slip, slip), guess)  # 1 / (1 + small), but for slip ** 3
    return b.select(x < 0, small * share, share)


def tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    near = _fma(square * polynomial(square, _TANH_NEAR), size, size)
    far = polynomial(_exp2(size * (-2 * _LOG2_E)), _TANH_FAR)
    return _with_sign(x.builder.select(size < 0.625, near, far), x)


def erf(x: Expr) -> Expr:
    size = _at_most(abs(x), 4.0)
    near = _fma(polynomial(x * x, _ERF_NEAR), size, size)
    far = 1 - _exp2(polynomial(size, _ERF_FAR))
    return _with_sign(x.builder.select(size < 0.875, near, far), x)


def gelu(x: Expr) -> Expr:
    size = _at_most(abs(x), 14.5)
    tail = _exp2(polynomial(size, [*_TAIL_FIRST, polynomial(size - 6, _TAIL_REST)]), 32)
    return _fma(-size, tail, x.builder.select(x < 0, -0.0, x))

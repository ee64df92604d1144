"""Constant folding and algebra, applied to each pure op as it is built.

Floats are folded only where the result is the same for every input, NaN and -0 included.
Integer sums are kept in one form, `(outer + inner) + constant`: the part that a loop does not
change can then leave the loop, and the constant can become the offset of an address.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from coopmat.dtypes import DType, boolean, e8m0
from coopmat.ir import Const, Expr, Operand, const, opcodes

if TYPE_CHECKING:
    from coopmat.compiler.optimizer import Optimizer


@functools.lru_cache(maxsize=1 << 14)
def evaluated(opcode: str, args: tuple[Const, ...], dtype: DType, width: int) -> Const | None:
    """The result on constants, unless it is a vector of differing elements."""
    if opcode == "convert" and not args[0].bits and e8m0 not in (args[0].dtype, dtype):
        return Const(dtype, 0, width)  # without ml_dtypes, whose import outlasts ten compilations
    with np.errstate(all="ignore"):
        result = opcodes.evaluate(opcode, [opcodes.as_array(arg) for arg in args], dtype)
    bits = set(result.view(f"u{dtype.itemsize}").tolist())
    return Const(dtype, bits.pop(), width) if len(bits) == 1 else None


def simplified(b: Optimizer, opcode: str, args: list[Expr], dtype: DType) -> Expr | None:
    """Something cheaper that equals the op, or None. A constant operand comes last if it can."""
    x, y = args[0], args[-1]
    if opcode == "select":
        return _select(*args)
    if opcode == "bitcast" and (inner := b.operands(x, "bitcast")):
        return inner[0].bitcast(dtype)
    if opcode == "convert":
        return _convert(b, x, dtype)
    if x.dtype is boolean:
        return _logic(opcode, x, y)
    if x.dtype.is_float:
        return x if opcode in ("mul", "div") and y.constant == 1 else None
    if x.width > 1 or len(args) != 2 or opcode not in _INTEGER_RULES:
        return None
    return _INTEGER_RULES[opcode](b, x, y)


def picked(
    b: Optimizer, args: tuple[Operand, ...], picks: tuple[int, ...]
) -> list[tuple[Operand, int]]:
    """The source and index of each picked element, looking through earlier picks if that helps."""
    direct = _elements(args, picks)
    deeper = [b.element_source(*element) for element in direct]
    sources = {source for source, _ in deeper}
    # A network of two-input permutations must not collapse into many-input ones.
    helps = len(sources) <= len({source for source, _ in direct})
    return deeper if helps or all(source.width == 1 for source in sources) else direct


def _elements(args: tuple[Operand, ...], picks: tuple[int, ...]) -> list[tuple[Operand, int]]:
    laid_out = [(arg, index) for arg in args for index in range(arg.width)]
    return [laid_out[pick] for pick in picks]


def _wrapped(b: Optimizer, number: int, dtype: DType) -> Expr:
    """A sum or difference of constants, which may have outgrown every type."""
    return Expr(b, const(number, dtype))


def _same(x: Expr, y: Expr) -> bool:
    return x.operand is y.operand or (x.constant is not None and x.operand == y.operand)


def _convert(b: Optimizer, x: Expr, dtype: DType) -> Expr | None:
    """Skips a conversion that loses nothing, unless it decides how the next one behaves."""
    (source,) = b.operands(x, "convert") or (None,)
    if source is None or not x.dtype.holds(source.dtype):
        return None
    if source.dtype.is_narrow_float and source.dtype is not dtype:
        return None  # a narrow float is expanded into these very two steps
    if x.dtype.is_float and source.dtype.is_integer and dtype.is_integer:
        # From a float it saturates, where from an integer it would wrap around.
        return source.to(dtype) if dtype.holds(source.dtype) else None
    return source.to(dtype)


def _select(condition: Expr, x: Expr, y: Expr) -> Expr | None:
    if condition.constant is not None:
        return x if condition.constant else y
    return x if _same(x, y) else None


def _logic(opcode: str, x: Expr, y: Expr) -> Expr | None:
    if opcode not in ("and", "or"):
        return None
    if y.constant is not None:
        return x if y.constant == (opcode == "and") else y
    return x if _same(x, y) else None


def _add(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    if y.constant == 0:
        return x
    (x_rest, x_constant), (y_rest, y_constant) = b.split(x), b.split(y)
    if y.constant is not None:
        return x_rest + _wrapped(b, x_constant + y_constant, x.dtype) if x_constant else None
    if x_constant or y_constant:
        return (x_rest + y_rest) + _wrapped(b, x_constant + y_constant, x.dtype)
    outer, inner = sorted((x, y), key=b.level)
    if b.level(outer) < b.level(inner) and (terms := b.operands(inner, "add")):
        steady, varying = sorted(terms, key=b.level)
        if b.level(steady) < b.level(varying):
            return (outer + steady) + varying
    return None


def _sub(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    if y.constant is not None:
        return x + _wrapped(b, -y.constant, x.dtype)
    if _same(x, y):
        return b.expr(0, x.dtype)
    (x_rest, x_constant), (y_rest, y_constant) = b.split(x), b.split(y)
    if x.constant is None and (x_constant or y_constant):
        return (x_rest - y_rest) + _wrapped(b, x_constant - y_constant, x.dtype)
    return None


def _mul(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    if y.constant in (0, 1):
        return x if y.constant else y
    for this, other in ((x, y), (y, x)):
        rest, constant = b.split(this)
        if constant and this.constant is None and (other is y or b.split(other)[1] == 0):
            return rest * other + b.expr(constant, x.dtype) * other
    if y.constant is not None and (factors := b.operands(x, "mul")) and factors[1].constant:
        return factors[0] * (factors[1] * y)
    return None


def _min(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    return x if b.at_most(x, y) else y if b.at_most(y, x) else None


def _max(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    return y if b.at_most(x, y) else x if b.at_most(y, x) else None


def _lt(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    return b.expr(True) if b.below(x, y) else b.expr(False) if b.at_most(y, x) else None


def _le(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    return b.expr(True) if b.at_most(x, y) else b.expr(False) if b.below(y, x) else None


def _eq(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    return (
        b.expr(True) if _same(x, y) else b.expr(False) if b.below(x, y) or b.below(y, x) else None
    )


def _ne(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    equal = _eq(b, x, y)
    return None if equal is None else ~equal


def _and(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    return x if y.constant is not None and not b.facts(x).bits & ~y.constant else None


def _join(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    return None if b.facts(x).bits & b.facts(y).bits else x + y


def _shl(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    if y.constant is None or not 0 <= y.constant < x.dtype.bits - 1:
        return None
    factor: int = 1 << y.constant
    return x * factor


def _shr(b: Optimizer, x: Expr, y: Expr) -> Expr | None:
    return x if y.constant == 0 else None


def _divmod(b: Optimizer, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Python's division from C's. What the caller does not use is dead code."""
    if y.constant is not None and y.constant > 0 and y.constant.bit_count() == 1:
        return x >> y.constant.bit_length() - 1, x & y.constant - 1
    signed = b.facts(y).low < 0
    # Hardware may trap on 0, and on -1 when the quotient overflows.
    safe = b.select((y == 0) | (y == -1), 1, y) if signed else b.max(y, 1)
    quotient, rest = b.apply("quot", x, safe), b.apply("rem", x, safe)
    if signed:
        quotient = b.select(y == -1, -x, quotient)
    rounded_up = (rest != 0) & ((rest < 0) ^ (y < 0))
    quotient, rest = (
        b.select(rounded_up, quotient - 1, quotient),
        b.select(rounded_up, rest + y, rest),
    )
    return b.select(y == 0, 0, quotient), rest


def divided(b: Optimizer, opcode: str, x: Expr, y: Expr) -> Expr:
    """`floordiv` or `mod` in terms of what every target has."""
    return _divmod(b, x, y)[opcode == "mod"]


_INTEGER_RULES: dict[str, Callable[[Optimizer, Expr, Expr], Expr | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "min": _min,
    "max": _max,
    "lt": _lt,
    "le": _le,
    "eq": _eq,
    "ne": _ne,
    "and": _and,
    "or": _join,
    "xor": _join,
    "shl": _shl,
    "shr": _shr,
}

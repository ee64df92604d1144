"""The operators, on each type that kernels compute in. Python's own arithmetic is the oracle."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

import coopmat as cm
from coopmat_conformance import numbers
from coopmat_conformance.buffers import Values
from coopmat_conformance.case import Case, Unsupported
from coopmat_conformance.cases import elementwise
from coopmat_conformance.rig import Rig

Function = Callable[..., Any]


class Operation(NamedTuple):
    arity: int
    on_device: Function
    on_host: Function | None = None  # if it is another
    gives_bool: bool = False


def _exact_fma(a: Values, b: Values, c: Values) -> Values:
    def one(x: float, y: float, z: float) -> Any:
        if not (math.isfinite(x) and math.isfinite(y)):
            return x * y + z
        return (Fraction(x) * Fraction(y) + Fraction(z) or x * y + z) if math.isfinite(z) else z

    return np.array(list(map(one, a.tolist(), b.tolist(), c.tolist())), object)


_COMMON = {
    **{name: Operation(2, getattr(operator, name)) for name in ("add", "sub", "mul")},
    **{
        name: Operation(2, getattr(operator, name), gives_bool=True)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "neg": Operation(1, operator.neg),
    "abs": Operation(1, abs),
}
_INTEGER = {
    **_COMMON,
    **{name: Operation(2, getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    "not": Operation(1, operator.invert),
    "min": Operation(2, cm.minimum, min),
    "max": Operation(2, cm.maximum, max),
    "where": Operation(2, lambda x, y: cm.where(x & 1, x, y), lambda x, y: x if x & 1 else y),
    "floordiv": Operation(2, operator.floordiv, lambda x, y: y and x // y),
    "mod": Operation(2, operator.mod, lambda x, y: y and x % y),
    "shl": Operation(2, lambda x, y: x << (y & 127)),
    "shr": Operation(2, lambda x, y: x >> (y & 127)),
    # With a constant, each of these has a cheaper form that is wrong for some operands.
    "floordiv-by-8": Operation(1, lambda x: x // 8),
    "floordiv-by-7": Operation(1, lambda x: x // 7),
    "mod-by-8": Operation(1, lambda x: x % 8),
    "mod-by-7": Operation(1, lambda x: x % 7),
    "mul-by-constants": Operation(1, lambda x: x * 16 + x * 3 - 5),
    "bit-field": Operation(1, lambda x: (x >> 5 & 7) << 2 | x & 3),
}
_FLOAT = {
    **_COMMON,
    "div": Operation(2, operator.truediv),
    "div-by-3": Operation(1, lambda x: x / 3),
    "times-zero": Operation(1, lambda x: x * 0.0),
    "plus-zero": Operation(1, lambda x: x + 0.0),
    # A compiler that does algebra on floats gets these wrong.
    "minus-itself": Operation(1, lambda x: x - x),
    "plus-its-negative": Operation(1, lambda x: x + -x),
    "rounded-by-a-sum": Operation(1, lambda x: x + 1.5 * 2.0**23 + -1.5 * 2.0**23),
    "scaled-twice": Operation(1, lambda x: x * 3 * 7),
    "added-and-taken-away": Operation(2, lambda x, y: x + y - x),
    "min": Operation(2, cm.minimum, np.minimum),
    "max": Operation(2, cm.maximum, np.maximum),
    "where": Operation(2, lambda x, y: cm.where(x < y, x, y), lambda x, y: np.where(x < y, x, y)),
    "fma": Operation(3, cm.fma, _exact_fma),
    **{
        name: Operation(1, getattr(cm, name), getattr(np, name), name.startswith("is"))
        for name in ("sqrt", "floor", "ceil", "trunc", "rint", "isnan", "isinf")
    },
}
_QUICK_WIDE = ("add", "mul", "lt", "shr", "floordiv", "div")
_RANDOM = 101


def cases(target: cm.Target) -> Iterator[Case]:
    for dtype in (cm.i32, cm.u32, cm.i64, cm.u64, cm.f32, cm.f64):
        for name in _FLOAT if dtype.is_float else _INTEGER:
            quick = dtype.bits == 32 or name in _QUICK_WIDE
            check = _on_floats if dtype.is_float else _on_integers
            yield Case(f"arithmetic/{dtype}/{name}", check, (dtype, name), quick)
    for dtype in (cm.f32, cm.f64):
        for name in ("add", "mul", "div", "fma", "sqrt", "lt"):
            arguments = dtype, name, True
            yield Case(f"arithmetic/{dtype}/subnormal-{name}", _on_floats, arguments, name == "mul")
    for dtype in (cm.i8, cm.u8, cm.i16, cm.u16, cm.i4, cm.f16, cm.bf16, cm.e4m3):
        yield Case(f"arithmetic/{dtype}/widens", _narrow_types_widen, (dtype,), dtype.bits == 16)
    yield Case("arithmetic/bool/logic", _logic, quick=True)


def _operands(rig: Rig, dtype: cm.DType, arity: int, marks: list[float]) -> list[Values]:
    """Every pair of `marks`, then random values."""
    pairs = list(itertools.product(marks, repeat=min(arity, 2)))
    columns = [*zip(*pairs), [marks[i % 7] for i in range(len(pairs))]][:arity]
    return [
        np.concatenate([np.array(c, dtype.numpy), numbers.anything(rig.random, (_RANDOM,), dtype)])
        for c in columns
    ]


def _on_integers(rig: Rig, dtype: cm.DType, name: str) -> None:
    operation = _INTEGER[name]
    operands = _operands(rig, dtype, operation.arity, numbers.landmarks(dtype))
    exact = map(operation.on_host or operation.on_device, *(x.tolist() for x in operands))
    result = cm.boolean if operation.gives_bool else dtype
    expected = numbers.converted(np.array(list(exact), object), result)
    elementwise.check(rig, operation.on_device, operands, (dtype, result), expected)


def _on_floats(rig: Rig, dtype: cm.DType, name: str, subnormal: bool = False) -> None:
    if subnormal and rig.target.flushes_subnormals:
        raise Unsupported(f"{rig.target} may flush subnormals to zero")
    operation, edge = _FLOAT[name], numbers.least_normal(dtype)
    small = [0.0, dtype.tiny, -3 * dtype.tiny, edge / 2, edge, -1.5 * edge, 0.25, 2.0**30]
    operands = _operands(
        rig, dtype, operation.arity, small if subnormal else numbers.landmarks(dtype)
    )
    if name == "fma":  # what remains is the product's rounding error
        operands[2][-_RANDOM:] = -(operands[0] * operands[1])[-_RANDOM:]
    result = cm.boolean if operation.gives_bool else dtype
    expected = numbers.converted((operation.on_host or operation.on_device)(*operands), result)
    if not subnormal:  # those have cases of their own, so that a failure says which is broken
        normal = ~((abs(expected) < edge) & (expected != 0))
        operands, expected = [x[normal] for x in operands], expected[normal]
    signed = name not in ("min", "max")  # which may give either zero
    elementwise.check(
        rig, operation.on_device, operands, (dtype, result), expected, signed_zeros=signed
    )


def _narrow_types_widen(rig: Rig, dtype: cm.DType) -> None:
    wide = cm.f32 if dtype.is_float else cm.i32
    x, y = (numbers.anything(rig.random, (_RANDOM,), dtype) for _ in range(2))
    expected = x.astype(wide.numpy) * y.astype(wide.numpy)
    elementwise.check(rig, operator.mul, [x, y], (dtype, wide), expected)


def _logic(rig: Rig) -> None:
    def formula(x: Any, y: Any, z: Any) -> Any:
        return (x & ~y | z) ^ (x == z)

    operands = list(np.array(list(itertools.product([False, True], repeat=3))).T)
    elementwise.check(rig, formula, operands, (cm.boolean, cm.boolean), formula(*operands))

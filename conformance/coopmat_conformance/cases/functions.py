"""The mathematical functions, against Python's, in units of the last place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_conformance import numbers
from coopmat_conformance.buffers import Values
from coopmat_conformance.case import Case
from coopmat_conformance.cases import elementwise
from coopmat_conformance.rig import Rig

ULPS = 4
_COUNT = 200

_erf, _erfc = np.vectorize(math.erf), np.vectorize(math.erfc)

# The function in f64, and how far from zero its arguments are spread evenly.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], float]] = {
    "exp": (np.exp, 80),
    "exp2": (np.exp2, 120),
    "log": (np.log, 4),
    "log2": (np.log2, 4),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 4),
    "tanh": (np.tanh, 10),
    "sigmoid": (lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), 30),
    "erf": (_erf, 4),
    "gelu": (lambda x: np.where(x == -np.inf, 0, x * (_erfc(-x / math.sqrt(2)) / 2)), 8),
    "sin": (np.sin, 1000),
    "cos": (np.cos, 1000),
    "pow": (np.power, 4),
}


def cases(target: cm.Target) -> Iterator[Case]:
    for dtype in (cm.f32, cm.f64):
        for name in _FUNCTIONS:
            yield Case(f"math/{dtype}/{name}", _function, (dtype, name), dtype is cm.f32)


def _arguments(rig: Rig, dtype: cm.DType, reach: float) -> Values:
    even = rig.random.uniform(-reach, reach, _COUNT)
    scattered = rig.random.normal(size=_COUNT) * 2.0 ** rig.random.integers(-30, 30, _COUNT)
    return np.concatenate([numbers.landmarks(dtype), even, scattered]).astype(dtype.numpy)


def _function(rig: Rig, dtype: cm.DType, name: str) -> None:
    function, reach = _FUNCTIONS[name]
    operands = [_arguments(rig, dtype, reach)]
    if name == "pow":
        marks = np.array([*numbers.landmarks(dtype), 2, 3, -3], dtype.numpy)
        exponents = rig.random.uniform(-3, 3, operands[0].size).astype(dtype.numpy)
        operands = [
            np.concatenate([abs(operands[0]), np.repeat(marks, marks.size)]),
            np.concatenate([exponents, np.tile(marks, marks.size)]),
        ]
    x = operands[0].astype(np.float64)
    expected = function(*(operand.astype(np.float64) for operand in operands))
    if name in ("sin", "cos"):
        expected = np.where(abs(x) > 2.0**40, np.nan, expected)
    nearest = expected.astype(dtype.numpy)
    expected = np.where(np.isinf(nearest), nearest, expected)

    # These two round an exponent first, and its error grows by the exponent's size.
    exponent = {
        "gelu": np.minimum(x, 0) ** 2,
        "pow": abs(np.log(abs(expected))) * (dtype is cm.f64),
    }
    ulps = ULPS * (1 + np.minimum(np.nan_to_num(exponent.get(name, 0)), 1000))
    bound = ulps * np.maximum(abs(expected) * 2.0**-dtype.fraction_bits, dtype.tiny)
    elementwise.check(rig, getattr(cm, name), operands, (dtype, dtype), expected, bound, width=2)

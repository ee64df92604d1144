"""Python's and NumPy's own functions, when they meet run-time values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat import dtypes
from coopmat.errors import KernelError
from coopmat.ir import Expr, ops
from coopmat.language import math as run_time
from coopmat.language.context import current
from coopmat.language.fragment import Fragment, cast
from coopmat.language.inspecting import printable, show_cells
from coopmat.language.loops import Range
from coopmat.language.scalars import real
from coopmat.language.tensor import Tensor


class Text(tuple[Any, ...]):
    """An f-string with run-time parts. It can only be printed."""


def is_run_time(item: Any) -> bool:
    if isinstance(item, tuple | list):
        return any(map(is_run_time, item))
    return isinstance(item, Expr | Fragment | Tensor)


def as_text(text: str) -> str:
    """Escapes what no device's strings can hold: a null, and half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def pieces(item: Any) -> list[Any]:
    """What is printed for `item`, with its run-time values apart from the text around them."""
    if isinstance(item, Text):
        return [piece for part in item for piece in pieces(part)]
    if type(item) not in (tuple, list) or not is_run_time(item):
        return [item]
    inner = [
        x for each in item for x in (", ", *(pieces(each) if is_run_time(each) else [repr(each)]))
    ]
    start, end = "[]" if type(item) is list else ("(", ",)" if len(item) == 1 else ")")
    return [start, *inner[1:], end]


def kernel_print(*items: Any, sep: str = " ") -> None:
    parts: list[Any] = []
    for position, item in enumerate(items):
        parts += [sep] * (position > 0) + pieces(item)
    b = current()
    shown: list[Any] = []
    for part in parts:
        if isinstance(part, Fragment):
            show_cells(len(shown), part)
            shown.append(len(shown))
        elif isinstance(part, Expr):
            numbers = [printable(part[i], b.target).operand for i in range(part.width)]
            cells = [x for number in numbers for x in (", ", number)][1:]
            shown += cells if part.width == 1 else ["[", *cells, "]"]
        else:
            shown.append(as_text(str(part)))
    if any(isinstance(part, Fragment) for part in parts):
        b.emit(ops.Probe, "print", tuple(shown))
    else:
        b.emit(ops.Print, tuple(shown))


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *items: functools.reduce(function, items if len(items) > 1 else items[0])


def _length(item: Any) -> Any:
    return item.shape[0] if isinstance(item, Tensor) else len(item)


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Python's roundings give an int."""
    return lambda x: x if x.dtype.is_integer else cast(rounding(x), current().index)


def truth(item: Any) -> Any:
    """`bool(item)`, at compile time if it can be."""
    if not isinstance(item, Expr):
        return bool(item)
    if item.width > 1:
        raise KernelError(f"{item!r} is neither true nor false", hint="Use cm.where, or any().")
    return item.to(dtypes.boolean)


_SAME_NAME = ["sqrt", "exp", "exp2", "log", "log2", "tanh", "sin", "cos", "isnan", "isinf"]

# What stands in for a function when one of its arguments is a run-time value.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    range: Range,
    len: _length,
    min: _fold(run_time.minimum),
    max: _fold(run_time.maximum),
    any: lambda items: functools.reduce(operator.or_, map(truth, items)),
    all: lambda items: functools.reduce(operator.and_, map(truth, items)),
    divmod: lambda a, b: (a // b, a % b),
    bool: truth,
    float: real,
    int: lambda x: x if x.dtype.is_integer else cast(x, current().index),
    round: _whole(run_time.rint),
    pow: run_time.pow,
    operator.pow: run_time.pow,
    operator.ipow: run_time.pow,
    operator.not_: lambda x: ~truth(x),
    math.floor: _whole(run_time.floor),
    math.ceil: _whole(run_time.ceil),
    math.trunc: _whole(run_time.trunc),
    math.fabs: lambda x: abs(real(x)),
    math.erf: run_time.erf,
    math.pow: lambda x, y: run_time.pow(real(x), y),
    np.abs: abs,
    np.power: run_time.pow,
    np.clip: lambda x, low, high: run_time.minimum(run_time.maximum(x, low), high),
    **{
        getattr(module, name): getattr(run_time, name)
        for name in _SAME_NAME
        for module in (math, np)
    },
    **{
        getattr(np, name): getattr(run_time, name)
        for name in ("minimum", "maximum", "where", "floor", "ceil", "trunc", "rint")
    },
}

"""All that a call's launches depend on, read from its arguments as cheaply as can be."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from coopmat.language.captures import token
from coopmat.language.signature import NARROW_LIMIT
from coopmat.runtime.array import Array, is_array

Key = Callable[[Any], Hashable]

# What reading a key may raise. The call then takes the long way, which says what is wrong.
UNKNOWN = (KeyError, TypeError, ValueError, RuntimeError)

# `os.environ.get` alone would cost half as much as NumPy's smallest matmul.
environment: Callable[[Any], Any] = os.environ._data.get  # type: ignore[attr-defined]
DEFAULT_DEVICE = os.environ.encodekey("COOPMAT_DEVICE")


def _integer(number: int) -> type:
    if not -NARROW_LIMIT < number < NARROW_LIMIT:
        raise KeyError(number)
    return int


def number(value: Any) -> Any:
    """Of a number whose value is built into a shortcut. 0.0 equals -0.0, but does not act so."""
    return type(value), value or repr(value)


def _unknown(item: Any) -> None:
    if is_array(item):
        raise KeyError(type(item))


def constant(item: Any) -> Hashable:
    """Of a compile-time argument. What it holds is for the kernel's captures to check."""
    return token(item, _unknown)


def reader(tables: Sequence[Mapping[type, Key]]) -> Callable[..., Any]:
    """A function that gives the keys of its arguments, each by its table."""
    made: Callable[..., Any] = _unrolled(len(tables))(*tables)
    return made


@functools.cache
def _unrolled(count: int) -> Any:
    """A loop would take as long again."""
    tables, values = (", ".join(f"{stem}{i}" for i in range(count)) for stem in "tx")
    parts = "".join(f"t{i}[type(x{i})](x{i}), " for i in range(count))
    return eval(f"lambda {tables}: lambda {values}: ({parts})")


class _Constants(dict[type, Key]):
    def __missing__(self, kind: type) -> Key:
        return self.setdefault(kind, constant)


class _Either(dict[type, Key]):
    def __missing__(self, kind: type) -> Key:
        if issubclass(kind, np.generic | int | float):
            return RUN_TIME[kind]
        return RUN_TIME.get(kind, constant)


# By an argument's class. Other libraries' classes join as their arrays arrive, and their keys
# leave the details to `Library.guard`.
RUN_TIME: dict[type, Key] = {
    np.ndarray: operator.attrgetter("shape", "strides", "dtype", "flags.num"),
    Array: Array.kind,
    int: _integer,
    **dict.fromkeys((type(None), bool, float, np.float32, np.float64, np.int32, np.int64), type),
}
COMPILE_TIME = _Constants()
EITHER = _Either()  # for a parameter without an annotation

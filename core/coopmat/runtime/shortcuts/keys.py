"""All that a call's launches depend on, read from its arguments as cheaply as can be.

Each parameter has a table, which gives the function that reads a key from each class of argument.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Hashable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from coopmat.language.captures import ATOMS, token
from coopmat.language.signature import NARROW_LIMIT
from coopmat.runtime.array import Array, is_array

Key = Callable[[Any], Hashable]
Table = Mapping[type, Key]

# What reading a key may raise. The call then takes the long way, which says what is wrong.
UNKNOWN = (KeyError, TypeError, ValueError, RuntimeError)

# `os.environ.get` alone would cost half as much as NumPy's smallest matmul.
environment: Callable[[Any], Any] = os.environ._data.get  # type: ignore[attr-defined]
DEFAULT_DEVICE = os.environ.encodekey("COOPMAT_DEVICE")


def _integer(number: int) -> type:
    if not -NARROW_LIMIT < number < NARROW_LIMIT:
        raise KeyError(number)
    return int


def value(item: Any) -> Any:
    """Of something that is built into a shortcut. 1 equals True, but does not act so."""
    return type(item), item


def number(item: Any) -> Any:
    """The same for a number, as 0.0 equals -0.0."""
    return type(item), item or repr(item)


def is_fraction(item: Any) -> bool:
    """Such factors all act alike: none is 0 or 1, allows integers, or is out of range in f32."""
    return type(item) is float and 0 < abs(item) % 1 < 1


def _factor(item: float) -> Any:
    return float if is_fraction(item) else number(item)


def present(_: Any) -> str:
    return "present"


def _unknown(item: Any) -> None:
    if is_array(item):
        raise KeyError(type(item))


def constant(item: Any) -> Hashable:
    """Of a compile-time argument. What it holds is for the kernel's captures to check."""
    return token(item, _unknown)


def _option(kind: type) -> Key:
    if issubclass(kind, float | np.floating):
        return number
    return constant if hasattr(kind, "__dlpack__") else value  # an array may change in place


def introduce(item: Any, array: Array) -> None:
    """Lets arrays of the class of `item` have keys, if their library says how."""
    if array.library and array.library.key and array is not item:
        RUN_TIME[type(item)] = array.library.key
        if array.library.guard:
            GUARDED.add(type(item))


class _ByRule(dict[type, Key]):
    def __init__(self, rule: Callable[[type], Key]) -> None:
        self._rule = rule

    def __missing__(self, kind: type) -> Key:
        return self.setdefault(kind, self._rule(kind))


class _Either(dict[type, Key]):
    def __missing__(self, kind: type) -> Key:
        if issubclass(kind, np.generic | int | float):
            return RUN_TIME[kind]
        return RUN_TIME.get(kind) or COMPILE_TIME[kind]


# As `Array.kind`, but a guard checks the alignment. An array with an `original` has no hash.
ARRAY_FIELDS = (
    "shape", "strides", "dtype", "device", "on_host", "writable", "foreign", "packed", "original",
    "library",
)  # fmt: skip

# Other libraries' classes join as their arrays arrive.
RUN_TIME: dict[type, Key] = {
    np.ndarray: operator.attrgetter("shape", "strides", "dtype", "flags.num"),
    Array: operator.attrgetter(*ARRAY_FIELDS, "owner.__class__"),
    int: _integer,
    **dict.fromkeys((bool, float, np.float32, np.float64, np.int32, np.int64), type),
}
GUARDED: set[type] = set()  # those whose keys are only hints, as `Library.guard` checks it all
COMPILE_TIME = _ByRule(lambda kind: value if issubclass(kind, (*ATOMS, ModuleType)) else constant)
EITHER = _Either()  # for a parameter without an annotation
OPTION = _ByRule(_option)
FACTOR = _ByRule(lambda kind: _factor if kind is float else _option(kind))
PRESENT = _ByRule(lambda _: present)  # it matters only whether it is None

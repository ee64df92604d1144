"""Records what a kernel read from outside itself, so that a launch can tell if it has changed.

A read is a step from the kernel's function, from a compile-time argument, or from an earlier
read: a global, a closure cell, an attribute or an item. A launch repeats the steps and compares
what they give. An array that they reach becomes a hidden argument, so only its type is compared.
"""

from __future__ import annotations

import builtins
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, MutableSequence, Sequence
from typing import Any, NamedTuple

import numpy as np

from coopmat.capability import MmaSpec, Target
from coopmat.dtypes import DType
from coopmat.language.signature import TensorType
from coopmat.layout import Layout, Role, Shape

Step = Callable[[Any, Any], Any]
Describe = Callable[[Any], TensorType | None]  # the type of an array; None for anything else

ATOMS = (int, str, bytes, type(None), range, DType, Shape, Role, MmaSpec, Layout, Target, np.dtype)
_INEXACT = (float, complex, np.generic)
_WATCHED_DEPTH = 3  # an object from outside may lead to a whole program
_UNCHANGING = frozenset({"coopmat", "numpy", "ml_dtypes", *sys.stdlib_module_names})


def global_of(function: types.FunctionType, name: str) -> Any:
    if name in function.__globals__:
        return function.__globals__[name]
    if hasattr(builtins, name):
        return getattr(builtins, name)
    raise NameError(f"name {name!r} is not defined")


def cell_of(function: types.FunctionType, index: int) -> Any:
    assert function.__closure__
    return function.__closure__[index].cell_contents


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is one that does not change while a program runs."""
    return (module or "").partition(".")[0] in _UNCHANGING


class Identity:
    """Compares an object by identity. It may be a whole model, so it is held weakly if it can."""

    __slots__ = ("_id", "get")

    def __init__(self, item: Any) -> None:
        self._id = id(item)
        self.get = weakref.ref(item) if type(item).__weakrefoffset__ else lambda: item

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.get() is self.get() is not None

    def __hash__(self) -> int:
        return self._id


def token(item: Any, describe: Describe) -> object:
    """What must stay equal for a trace that saw `item` to hold. Its contents are other reads."""
    kind = type(item)
    if kind is types.FunctionType:
        # A lambda made anew for each call is the same lambda, but a library's is never read.
        return item if is_library(item.__module__) else item.__code__
    if isinstance(item, ATOMS):
        return kind, item
    if kind is _Contents:
        return item
    if isinstance(item, _INEXACT):
        return kind, repr(item)  # tells -0 from 0, and makes NaN equal NaN
    if isinstance(item, tuple | list):
        return kind, len(item)
    if isinstance(item, dict | set | frozenset):
        return kind, tuple(item)
    if kind is types.MethodType:
        return item if is_library(item.__module__) else kind
    if kind is functools.partial:
        return kind
    if kind is types.ModuleType:
        return item
    return describe(item) or Identity(item)


def state(item: Any) -> list[Any] | None:
    """What a mutable object holds, if it is a sequence or of a user's class."""
    if isinstance(item, MutableSequence):
        return list(item)
    is_users = isinstance(item, types.SimpleNamespace) or not is_library(type(item).__module__)
    if is_users and hasattr(item, "__dict__") and not isinstance(item, type):
        return list(vars(item).values())
    return None


class _Contents(tuple[Any, ...]):
    """The tokens of all that an object holds. It is its own token."""


def _contents(item: Any, depth: int) -> _Contents:
    if isinstance(item, dict):
        item = tuple(item.values())
    parts = (item if isinstance(item, tuple) else state(item)) if depth else None
    return _Contents((token(x, lambda _: None), _contents(x, depth - 1)) for x in parts or ())


def _attribute_contents(item: Any, name: str) -> _Contents:
    return _contents((getattr(item, name),), _WATCHED_DEPTH)


class Read(NamedTuple):
    value: int  # which of the values it gives
    source: int
    step: Step
    key: Any
    token: object
    same: object  # what it gave, if seeing that again settles it and the token keeps it alive


_UNSETTLED = object()


class Captures:
    def __init__(self, roots: Sequence[Any], describe: Describe) -> None:
        self._describe = describe
        self._values = list(roots)
        self.reads: list[Read] = []
        self._blanks: list[Any] = []
        self._by_read: dict[tuple[int, Step, Any], int] = {}
        self._by_identity: dict[int, int] = {}
        self.twins: list[tuple[int, int]] = []  # values that must stay one object
        self._given: dict[int, Any] = {}
        self.arrays: list[int] = []  # which values are hidden arguments, in order
        self.declare: Callable[[str, TensorType], Any]  # makes a tensor of one

    def root(self, index: int, name: str) -> Any:
        return self._give(index, name)

    def read(self, parent: Any, step: Step, key: Any, name: str = "") -> Any:
        """`step(parent, key)`, recorded if `parent` came from outside the kernel."""
        source = self._by_identity.get(id(parent))
        return step(parent, key) if source is None else self._read(source, step, key, name or key)

    def watch(self, item: Any, names: Collection[str] = ()) -> Any:
        """`item`, on its way to code that is not traced, and so might read anything in it.

        Of a module or a class, only the attributes among `names` are watched.
        """
        source = self._by_identity.get(id(item))
        if source is not None and state(item) is not None:
            self._record(source, _contents, _WATCHED_DEPTH)
        elif source is not None and isinstance(item, types.ModuleType | type):
            for name in sorted(vars(item).keys() & names):
                self._record(source, _attribute_contents, name)
        return item

    def _read(self, source: int, step: Step, key: Any, name: Any) -> Any:
        return self._give(self._record(source, step, key), str(name))

    def _record(self, source: int, step: Step, key: Any) -> int:
        read = source, step, key
        if read not in self._by_read:
            item = step(self._values[source], key)
            index = self._by_read[read] = len(self._values)
            found = token(item, self._describe)
            settles = found is item or isinstance(item, ATOMS)
            self._values.append(item)
            self._blanks.append(None)
            self.reads.append(Read(index, *read, found, item if settles else _UNSETTLED))
        return self._by_read[read]

    def _give(self, index: int, name: str) -> Any:
        """What the kernel sees of a value: a tensor for an array, and a copy of a container."""
        if index not in self._given:
            self._given[index] = self._convert(index, name)
        return self._given[index]

    def _convert(self, index: int, name: str) -> Any:
        item = self._values[index]
        if isinstance(item, ATOMS + _INEXACT):
            return item
        if isinstance(item, tuple | list):
            items = [self._read(index, operator.getitem, i, name) for i in range(len(item))]
            return getattr(item, "_make", tuple if isinstance(item, tuple) else list)(items)
        if isinstance(item, dict):
            return {key: self._read(index, operator.getitem, key, key) for key in item}
        if isinstance(item, set):
            return set(item)
        if isinstance(item, types.ModuleType | types.FunctionType | type):
            if is_library(getattr(item, "__module__", item.__name__)):
                return item
        elif (kind := self._describe(item)) is not None:
            self.arrays.append(index)
            return self.declare(name, kind)
        # Later reads are recorded from the first path to an object, so two paths must stay one.
        first = self._by_identity.setdefault(id(item), index)
        if first != index:
            self.twins.append((first, index))
        return item

    def finish(self) -> list[Any]:
        """Hands over the hidden arguments and lets go, so that a cached kernel keeps none alive."""
        arrays = [self._values[index] for index in self.arrays]
        self._values, self._given, self._by_identity = [], {}, {}
        del self.declare
        return arrays

    def replay(self, roots: Sequence[Any]) -> list[Any] | None:
        """All the values for these roots, or None if the kernel must be traced again."""
        values = [*roots, *self._blanks]
        for index, source, step, key, expected, same in self.reads:
            try:
                item = values[index] = step(values[source], key)
            except (AttributeError, LookupError, NameError, ValueError):
                return None
            if not (
                item is same
                or (type(expected) is Identity and expected.get() is item is not None)
                or token(item, self._describe) == expected
            ):
                return None
        for first, second in self.twins:
            if values[first] is not values[second]:
                return None
        return values

"""Writes a Python function that repeats a call, for other arguments with the same keys.

Checking, planning and specialising take far longer than a small kernel does. What is left is this:

    def shortcut(stream, x0, x1):
        new2 = k0()
        k1(stream, x0, x1, new2)
        return new2

It returns None, having done nothing, if a guard fails. It keeps none of the arrays alive.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coopmat.language.signature import ALIGNMENT
from coopmat.runtime import keys, streams
from coopmat.runtime.array import Array, is_array
from coopmat.runtime.device import Accelerator, Device
from coopmat.runtime.step import Step

Shortcut = Callable[..., Any]

_MOST_KEYS = 4096
_MOST_FOR_A_KEY = 8  # they differ in their guards

# Where NumPy's C API has an array's address. Its Python attributes cost ten times as much.
_NUMPY_ADDRESS = f"read(id({{}}) + {object.__basicsize__}).value"


class Irregular(Exception):
    """The call needs more than a shortcut does, such as copying arrays to the device."""


class Shortcuts:
    """Those of one kernel or library call. Look in `known`, and after a miss call `learn`."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Sequence[Shortcut]] = {}
        self._closed: set[Hashable] = set()  # keys that get no more

    def learn(self, key: Hashable, write: Callable[[], Shortcut]) -> None:
        """Only when a key comes again, as many never do."""
        if key in self._closed:
            return
        if (earlier := self.known.get(key)) is None:
            if len(self.known) >= _MOST_KEYS:
                self.known.clear()
                self._closed.clear()
            self.known[key] = ()
            return
        try:
            self.known[key] = write(), *earlier
        except Irregular:
            self._closed.add(key)
        if len(earlier) + 1 >= _MOST_FOR_A_KEY:
            self._closed.add(key)


@dataclass(frozen=True)
class _Source:
    """The owner of a stand-in, which its views inherit."""

    name: str  # in the shortcut, of what the array is read from
    pointer: str
    address: int
    is_new: bool


@dataclass(frozen=True)
class _Number:
    name: str
    value: Any


class Writer:
    """Gives stand-ins for the arrays, and takes the steps that were planned with them."""

    def __init__(self, values: Sequence[Any], device: Device, stream: Any) -> None:
        self._values, self._device, self._stream = values, device, stream
        self._names = [f"x{i}" for i in range(len(values))]
        self._guards: list[str] = []
        self._work: list[str] = []  # from where the shortcut can no longer give up
        self._kept: list[Any] = []
        self._arrays: list[Array] = []
        self._items: dict[str, Any] = {}

    def array(self, position: int, part: str | None = None) -> Array:
        """For the array among the values, or for the one that is an attribute of it."""
        item, name = self._values[position], self._names[position]
        if part:
            item, name = getattr(item, part), f"{name}.{part}"
        return self._stand_in(item, name, self._guards)

    def number(self, position: int) -> Any:
        return _Number(self._names[position], self._values[position])

    def result(self, specimen: Any) -> Array:
        """For a result that each call makes, like `specimen`."""
        if isinstance(specimen, np.generic):
            specimen = np.asarray(specimen)
        array = Array.of(specimen)
        make: Callable[[], Any] | None = None
        if type(specimen) is np.ndarray:
            make = functools.partial(np.empty, specimen.shape, specimen.dtype)
        elif specimen is array and array.device:
            make = functools.partial(array.device.empty, array.shape, array.dtype)
        elif array.library:
            make = array.library.maker(specimen)
        if make is None:
            raise Irregular
        return self._new(specimen, f"{self._keep(make)}()")

    def scratch(self, specimen: Array) -> Array:
        """The same for a temporary."""
        if not isinstance(self._device, Accelerator) or specimen.foreign:
            return self.result(specimen.owner)
        make = functools.partial(self._device.scratch, specimen.shape, specimen.dtype)
        return self._new(specimen, f"{self._keep(make)}(stream)")

    def require(self, test: Callable[[Any], object], position: int) -> None:
        self._guards.append(f"if not {self._keep(test)}({self._names[position]}): return")

    def require_apart(self, out: Array, other: Array, *, or_same: bool = False) -> None:
        if out.owner.is_new or out.on_host is not other.on_host:
            return
        gap = f"{out.owner.pointer} - {other.owner.pointer}"
        shift = (out.base - out.owner.address) - (other.base - other.owner.address)
        low, high = self._keep(-out.span_bytes - shift), self._keep(other.span_bytes - shift)
        self._guards.append(f"if {low} < {gap} < {high}{f' and {gap}' * or_same}: return")

    def captured(self, step: Step, places: Mapping[int, int | None]) -> Step:
        """`step`, with a check that the kernel still sees what it was compiled for.

        `places` has the roots whose contents may change, and says which of the values each is.
        None is for one that is the same object at every call.
        """
        captures, roots = step.variant.captures, ["None"] * len(step.roots)
        narrow = captures.narrowed(places)
        if narrow is None:
            return step
        for index, place in places.items():
            roots[index] = self._keep(step.roots[index]) if place is None else self._names[place]
        arrays = captures.replay(step.roots)
        if arrays is None:  # it reads a new object each time, or another thread has changed one
            raise Irregular
        seen, replay = f"seen{len(self._guards)}", self._keep(narrow.replay)
        self._guards += [f"{seen} = {replay}([{', '.join(roots)}])", f"if {seen} is None: return"]
        stand_ins = []
        for index, item in enumerate(arrays):
            name, key = f"{seen}[{index}]", _key_function(item)
            kind, expected = self._keep(type(item)), self._keep(key(item))
            self._guards.append(f"if not has_key({name}, {kind}, {expected}): return")
            stand_ins.append(self._stand_in(item, name, self._guards))
        return step._replace(captured=stand_ins)

    def launch(self, step: Step) -> None:
        if 0 in step.grid or not all(
            type(x.owner) is _Source for x in step.arguments if type(x) is Array
        ):
            raise Irregular
        for array in step.variant.written(step.arguments).values():
            source = array.owner
            if array.library and not source.is_new:
                owner = source.name + ".owner" * (type(self._items[source.name]) is Array)
                self._work.append(f"{self._keep(array.library.wrote)}({owner})")
        program, params = step.variant.program(self._device), step.variant.params(step.arguments)
        varying = [i for i, x in enumerate(params) if type(x) in (Array, _Number)]
        if bind := getattr(program, "coopmat_bind", None):
            specimens = [x.value if type(x) is _Number else x for x in params]
            direct = getattr(program, "reads_numpy", False)
            values = ", ".join(self._value(params[i], direct) for i in varying)
            self._work.append(
                f"{self._keep(bind(specimens, step.grid, varying))}(stream, {values})"
            )
        else:
            values, grid = ", ".join(map(self._argument, params)), self._keep(step.grid)
            self._work.append(f"{self._keep(program)}([{values}], {grid}, stream)")

    def finish(self, *results: Array) -> Shortcut:
        """It returns what these stand for, or True if there are none."""
        returned = [
            x.owner.name + "[()]" * (x.owner.is_new and self._is_numpy_scalar(x)) for x in results
        ]
        lines = [*self._guards, *self._choose_stream(), *self._work]
        lines.append(f"return {', '.join(returned) or True}")
        lines = _without_unused_pointers(lines)
        source = "\n        ".join([f"def shortcut(stream, {', '.join(self._names)}):", *lines])
        made: Shortcut = _factory(source, len(self._kept))(*self._kept)
        return made

    def _new(self, specimen: Any, expression: str) -> Array:
        name = f"new{len(self._arrays)}"
        self._work.append(f"{name} = {expression}")
        return self._stand_in(specimen, name, self._work)

    def _is_numpy_scalar(self, array: Array) -> bool:
        return type(self._items[array.owner.name]) is np.ndarray and not array.ndim

    def _choose_stream(self) -> list[str]:
        if not isinstance(self._device, Accelerator):
            return []
        if self._stream is None and (current := streams.in_common(self._arrays)):
            return [f"stream = {self._keep(current)}()"]
        if any(array.foreign or array.library for array in self._arrays):
            raise Irregular  # there are streams to put in order
        return []

    def _keep(self, item: Any) -> str:
        self._kept.append(item)
        return f"k{len(self._kept) - 1}"

    def _stand_in(self, item: Any, name: str, lines: list[str]) -> Array:
        _key_function(item)
        array, device, is_new = Array.of(item), self._device, lines is self._work
        if array.original is not None or array.on_host is isinstance(device, Accelerator):
            raise Irregular
        pointer, library = f"p{len(self._arrays)}", None if array is item else array.library
        any_alignment = "any_alignment" in device.target.features
        self._arrays.append(array)
        self._items[name] = item
        if type(item) is np.ndarray:
            if not any_alignment:  # its key leaves that out
                raise Irregular
            lines.append(f"{pointer} = {_NUMPY_ADDRESS.format(name)}")
        elif library is None:
            if array.library and not is_new:
                lines.append(f"if {self._keep(array.library.has_moved)}({name}.owner): return")
            lines.append(f"{pointer} = {name}.address")
        else:
            if not is_new and (alike := library.guard(item)):
                lines.append(f"if not {self._keep(alike)}({name}): return")
            lines.append(f"{pointer} = {library.address.format(name)}")
            if not array.address:
                raise Irregular
            if not is_new:
                step = array.dtype.itemsize if any_alignment else ALIGNMENT
                lines.append(
                    f"if {pointer} % {step} != {array.address % step} or not {pointer}: return"
                )
        return replace(array, owner=_Source(name, pointer, array.address, is_new))

    def _value(self, param: Any, reads_numpy: bool) -> str:
        if type(param) is _Number:
            return param.name
        offset = param.base - param.owner.address
        if reads_numpy and not offset and type(self._items[param.owner.name]) is np.ndarray:
            return str(param.owner.name)
        return f"{param.owner.pointer} + {self._keep(offset)}" if offset else param.owner.pointer

    def _argument(self, param: Any) -> str:
        if type(param) is not Array:
            return param.name if type(param) is _Number else self._keep(param)
        skip = (param.address - param.owner.address) * 8 // param.bits
        return f"of({param.owner.name}).viewed(*{self._keep((param.shape, param.strides, skip))})"


def introduce(item: Any, array: Array) -> None:
    """Lets arrays of the class of `item` have keys, if their library says how."""
    if array.library and array.library.key and array is not item:
        keys.RUN_TIME[type(item)] = array.library.key


def _key_function(item: Any) -> keys.Key:
    introduce(item, Array.of(item))
    if type(item) not in keys.RUN_TIME or not is_array(item):  # a number may stand for an array
        raise Irregular
    return keys.RUN_TIME[type(item)]


def _without_unused_pointers(lines: list[str]) -> list[str]:
    pointers = re.findall(r"\bp\d+\b", "\n".join(lines))
    unused = tuple(f"{name} = " for name in pointers if pointers.count(name) == 1)
    return [line for line in lines if not line.startswith(unused)]


def _has_key(item: Any, kind: type, expected: Hashable) -> bool:
    try:
        return type(item) is kind and keys.RUN_TIME[kind](item) == expected
    except keys.UNKNOWN:
        return False


@functools.lru_cache(maxsize=256)
def _factory(source: str, kept: int) -> Callable[..., Shortcut]:
    """The source holds no size and no text of the user's, so few are ever compiled."""
    scope: dict[str, Any] = {"read": ctypes.c_size_t.from_address, "of": Array.of}
    scope["has_key"] = _has_key
    names = ", ".join(f"k{i}" for i in range(kept))
    exec(f"def factory({names}):\n    {source}\n    return shortcut", scope)
    factory: Callable[..., Shortcut] = scope["factory"]
    return factory

"""Writes the script of a call, by planning it again with stand-ins for its arrays."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coopmat.interop.library import FAR, Library
from coopmat.language.captures import Identity
from coopmat.language.signature import ALIGNMENT
from coopmat.runtime import streams
from coopmat.runtime.array import Array, is_array
from coopmat.runtime.device import Accelerator, Device
from coopmat.runtime.shortcuts import keys
from coopmat.runtime.shortcuts.script import (
    Address,
    Fixed,
    Let,
    Line,
    Locate,
    Operand,
    Require,
    RequireAddress,
    RequireApart,
    RequireKey,
    Script,
)
from coopmat.runtime.step import Step

_OWNER, _ADDRESS, _CODE = map(operator.attrgetter, ("owner", "address", "__code__"))


class Irregular(Exception):
    """The call needs more than a shortcut does, such as copying arrays to the device."""


@dataclass(frozen=True)
class _Source:
    """The owner of a stand-in, which its views inherit."""

    name: str  # in the script, of what the array is read from
    pointer: str
    address: int
    is_new: bool


@dataclass(frozen=True)
class _Number:
    name: str
    value: Any


class Writer:
    """Gives stand-ins for the arrays, and takes the steps that were planned with them."""

    def __init__(self, values: Sequence[Any], device: Device) -> None:
        """`values` are those of `Shortcuts.run`."""
        self._values, self._device = values, device
        self._names = [f"x{i}" for i in range(len(values))]
        self._stream = self._names[-1]
        self._guards: list[Line] = []
        self._placed: list[Line] = []  # the last guards, on addresses and contents
        self._work: list[Line] = []
        self._theirs: dict[str, Library] = {}  # of the arrays that other libraries' guards check
        self._arrays: list[Array] = []
        self._items: dict[str, Any] = {}
        self._count = 0

    def array(self, position: int, part: str | None = None) -> Array:
        """For the array among the values, or for the one that is an attribute of it."""
        item, name = self._values[position], self._names[position]
        if part:
            item = getattr(item, part)
            name = self._let(self._guards, operator.attrgetter(part), name)
        return self._stand_in(item, name, self._guards)

    def view(self, view: Array, position: int, part: str | None) -> Array:
        """The same, as `view` sees that array."""
        whole = self.array(position, part)
        if whole.address != view.address:  # it is a copy
            raise Irregular
        return replace(view, owner=whole.owner)

    def number(self, position: int) -> Any:
        return _Number(self._names[position], self._values[position])

    def result(self, specimen: Any) -> Array:
        """For a result that each call makes, like `specimen`."""
        if isinstance(specimen, np.generic):
            specimen = np.asarray(specimen)
        array = Array.of(specimen)
        make: Sequence[Any] | None = None
        if type(specimen) is np.ndarray:
            make = np.empty, specimen.shape, specimen.dtype
        elif specimen is array and array.device:
            make = array.device.empty, array.shape, array.dtype
        elif array.library:
            make = array.library.maker(specimen)
        if make is None:
            raise Irregular
        name = self._let(self._work, make[0], *map(Fixed, make[1:]))
        return self._stand_in(specimen, name, self._work)

    def scratch(self, specimen: Array) -> Array:
        """The same for a temporary."""
        if not isinstance(self._device, Accelerator) or specimen.foreign:
            return self.result(specimen.owner)
        form = Fixed(specimen.shape), Fixed(specimen.dtype)
        name = self._let(self._work, self._device.scratch, *form, self._stream)
        return self._stand_in(specimen, name, self._work)

    def require(self, test: Callable[[Any], bool], position: int) -> None:
        """`test` sees an array only once that is known to be of the same kind and device."""
        self._placed.append(Require(test, [self._names[position]], True))

    def require_apart(self, out: Array, other: Array, *, or_same: bool = False) -> None:
        if out.owner.is_new or out.on_host is not other.on_host:
            return
        shift = (out.base - out.owner.address) - (other.base - other.owner.address)
        low, high = -out.span_bytes - shift, other.span_bytes - shift
        for gaps in ((low, 0), (0, high)) if or_same else ((low, high),):
            self._placed.append(RequireApart(out.owner.pointer, other.owner.pointer, *gaps))

    def captured(self, step: Step, places: Mapping[int, int | None]) -> Step:
        """`step`, with a check that the kernel still sees what it was compiled for.

        `places` has the roots whose contents may change, and says which of the values each is.
        None is for one that is the same object at every call.
        """
        captures = step.variant.captures
        seen = captures.replay(step.roots)
        if seen is None:  # it reads a new object each time, or another thread has changed one
            raise Irregular
        names: dict[int, Any] = {
            index: Fixed(step.roots[index]) if place is None else self._names[place]
            for index, place in places.items()
        }
        for read in captures.reads:
            if read.source in names:
                name = self._let(self._guards, read.step, names[read.source], Fixed(read.key))
                names[read.value] = name
                if read.value not in captures.arrays:
                    self._require_token(name, seen[read.value], read.token)
        for pair in captures.twins:
            if names.keys() >= set(pair):
                self._guards.append(Require(operator.is_, [names[index] for index in pair], True))
        stand_ins = []
        for index in captures.arrays:
            if type(names.get(index)) is not str:  # a parameter's default
                raise Irregular
            item, name = seen[index], names[index]
            read_key = _key_function(item)
            if type(item) not in keys.GUARDED:
                self._guards.append(RequireKey(name, type(item), read_key, read_key(item)))
            stand_ins.append(self._stand_in(item, name, self._guards))
        return step._replace(captured=stand_ins)

    def launch(self, step: Step) -> None:
        if 0 in step.grid or not all(
            type(x.owner) is _Source for x in step.arguments if type(x) is Array
        ):
            raise Irregular
        for array in step.variant.written(step.arguments).values():
            if array.library and not array.owner.is_new:
                owner = array.owner.name
                if type(self._items[owner]) is Array:
                    owner = self._let(self._work, _OWNER, owner)
                self._let(self._work, array.library.wrote, owner)
        program, params = step.variant.program(self._device), step.variant.params(step.arguments)
        varying = [i for i, x in enumerate(params) if type(x) in (Array, _Number)]
        if bind := getattr(program, "coopmat_bind", None):
            specimens = [x.value if type(x) is _Number else x for x in params]
            direct = getattr(program, "reads_numpy", False)
            operands = [self._operand(params[i], direct) for i in varying]
            self._let(self._work, bind(specimens, step.grid, varying), self._stream, *operands)
        else:
            arguments = self._let(self._work, _listed, *map(self._argument, params))
            self._let(self._work, program, arguments, Fixed(step.grid), self._stream)

    def finish(self, *results: Array) -> Script:
        """It returns what these stand for, or True if there are none."""
        names = list(map(self._returned, results))
        if len(names) > 1:
            names = [self._let(self._work, _tupled, *names)]
        work = [*self._choose_stream(), *self._work]
        return Script(self._names, self._all_guards(), work, names[0] if names else Fixed(True))

    def answer(self, item: Any) -> Script:
        """It does nothing, and returns `item`."""
        return Script(self._names, self._all_guards(), [], Fixed(item))

    def _all_guards(self) -> list[Line]:
        return [*self._guards, *self._library_guards(), *self._placed]

    def _library_guards(self) -> Iterator[Line]:
        for library in dict.fromkeys(x.library for x in self._arrays):
            names = [name for name, theirs in self._theirs.items() if theirs is library]
            if names and library and library.guard:
                for test, given, expected in library.guard([self._items[x] for x in names]):
                    yield Require(test, [names[index] for index in given], expected)

    def _require_token(self, name: str, item: Any, token: object) -> None:
        read_key: keys.Key = type if type(token) is Identity else keys.COMPILE_TIME[type(item)]
        if type(token) is types.CodeType:
            read_key = _CODE
        self._guards.append(RequireKey(name, type(item), read_key, read_key(item)))
        if type(token) is Identity:
            same = self._let(self._guards, token.get)
            self._guards.append(Require(operator.is_, [name, same], True))

    def _returned(self, array: Array) -> str:
        name: str = array.owner.name
        if array.owner.is_new and type(self._items[name]) is np.ndarray and not array.ndim:
            return self._let(self._work, operator.getitem, name, Fixed(()))  # NumPy's scalar
        return name

    def _choose_stream(self) -> list[Line]:
        if not isinstance(self._device, Accelerator):
            return []
        if self._values[-1] is None and (current := streams.in_common(self._arrays)):
            return [Let(self._stream, current, [])]
        if any(array.foreign or array.library for array in self._arrays):
            raise Irregular  # there are streams to put in order
        return []

    def _let(self, lines: list[Line], function: Callable[..., Any], *operands: Operand) -> str:
        self._count += 1
        lines.append(Let(f"v{self._count}", function, operands))
        return f"v{self._count}"

    def _stand_in(self, item: Any, name: str, lines: list[Line]) -> Array:
        _key_function(item)
        array, device, is_new = Array.of(item), self._device, lines is self._work
        if array.original is not None or array.on_host is isinstance(device, Accelerator):
            raise Irregular
        pointer, library = f"p{len(self._arrays)}", array.library
        any_alignment = "any_alignment" in device.target.features
        step = array.dtype.itemsize if any_alignment else ALIGNMENT
        self._arrays.append(array)
        self._items[name] = item
        if type(item) is np.ndarray:
            if not any_alignment:  # its key leaves that out
                raise Irregular
            lines.append(Locate(pointer, name, None))
        elif array is item or library is None:
            if library and not is_new:
                lines.append(Require(library.has_moved, [self._let(lines, _OWNER, name)], False))
            lines.append(Locate(pointer, name, _ADDRESS))
            if not is_new:
                lines.append(RequireAddress(pointer, 0, step, array.address % step))
        elif not (library.address and library.address(item) == array.address != 0):
            raise Irregular
        elif is_new:
            lines.append(Locate(pointer, name, library.address))
        else:
            self._theirs[name] = library
            least = FAR if array.address >= FAR else 1
            self._placed.append(Locate(pointer, name, library.address))
            self._placed.append(RequireAddress(pointer, least, step, array.address % step))
        return replace(array, owner=_Source(name, pointer, array.address, is_new))

    def _operand(self, param: Any, reads_numpy: bool) -> Operand:
        if type(param) is _Number:
            return param.name
        offset = param.base - param.owner.address
        name = param.owner.name
        as_it_is = reads_numpy and not offset and type(self._items[name]) is np.ndarray
        return Address(param.owner.pointer, offset, name if as_it_is else None)

    def _argument(self, param: Any) -> Operand:
        if type(param) is not Array:
            return param.name if type(param) is _Number else Fixed(param)
        form = replace(param, address=param.address - param.owner.address, owner=None)
        return self._let(self._work, _within, Fixed(form), param.owner.name)


def _key_function(item: Any) -> keys.Key:
    keys.introduce(item, Array.of(item))
    if type(item) not in keys.RUN_TIME or not is_array(item):  # a number may stand for an array
        raise Irregular
    return keys.RUN_TIME[type(item)]


def _within(form: Array, item: Any) -> Array:
    """A view of `item`. The address of `form` counts from that of `item`."""
    whole = Array.of(item)
    return replace(form, address=whole.address + form.address, owner=whole.owner)


def _listed(*items: Any) -> list[Any]:
    return list(items)


def _tupled(*items: Any) -> tuple[Any, ...]:
    return items

"""What is left of a call once it is checked and planned, and the Python function that does it.

    def shortcut(x0, x1, x2, x3):
        v1 = k0(k1, k2)
        _ = k3(x3, x0, x1, v1)
        return v1

It returns None, having done nothing, if a guard fails or raises: the long way then says what is
wrong. It keeps none of the arrays alive.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from coopmat.runtime.launcher import NumpyArray
from coopmat.runtime.shortcuts import keys


class Fixed(NamedTuple):
    """An operand that is the same object at every call."""

    item: Any


class Address(NamedTuple):
    """An operand that is an integer."""

    pointer: str
    offset: int
    array: str | None = None  # NumPy's, if the function would take that instead


Operand = str | Fixed | Address  # text is the name of a value of the call, or of a line's result


class Let(NamedTuple):
    name: str | None
    function: Callable[..., Any]
    operands: Sequence[Operand]


class Locate(NamedTuple):
    """Reads an array's address. NumPy's need no function."""

    pointer: str
    array: str
    function: Callable[[Any], int] | None


class Require(NamedTuple):
    function: Callable[..., Any]
    operands: Sequence[Operand]
    expected: Hashable


class RequireKey(NamedTuple):
    name: str
    kind: type
    read: keys.Key
    expected: Hashable


class RequireAddress(NamedTuple):
    pointer: str
    least: int
    step: int  # a power of two
    remainder: int


class RequireApart(NamedTuple):
    """`first - second` must not lie strictly between `low` and `high`."""

    first: str
    second: str
    low: int
    high: int


Line = Let | Locate | Require | RequireKey | RequireAddress | RequireApart


class Script(NamedTuple):
    values: Sequence[str]
    guards: list[Line]
    work: list[Line]  # it can no longer give up
    result: Operand

    def in_python(self) -> Callable[..., Any]:
        used = {name for line in self.guards + self.work for name in _pointers(line)}
        text = _Text()
        guards, work = (
            [text.line(x) for x in lines if type(x) is not Locate or x.pointer in used]
            for lines in (self.guards, self.work)
        )
        lines = [f"def shortcut({', '.join(self.values)}):", "try:"]
        lines += [f"    {line}" for line in (*guards, "pass")]
        lines += ["except Exception: return", *work, f"return {text.operand(self.result)}"]
        made: Callable[..., Any] = _factory("\n        ".join(lines), len(text.kept))(*text.kept)
        return made


def _pointers(line: Line) -> Iterator[str]:
    if isinstance(line, Let | Require):
        yield from (x.pointer for x in line.operands if type(x) is Address and not x.array)
    elif isinstance(line, RequireAddress):
        yield line.pointer
    elif isinstance(line, RequireApart):
        yield from (line.first, line.second)


class _Text:
    def __init__(self) -> None:
        self.kept: list[Any] = []

    def line(self, line: Line) -> str:
        keep = self._keep
        match line:
            case Let(name, function, operands):
                return f"{name or '_'} = {self._call(function, operands)}"
            case Locate(pointer, array, None):
                # Its Python attributes cost ten times as much.
                return f"{pointer} = read(id({array}) + {NumpyArray.data.offset}).value"
            case Locate(pointer, array, function):
                return f"{pointer} = {keep(function)}({array})"
            case Require(function, operands, expected):
                return f"if {self._call(function, operands)} != {keep(expected)}: return"
            case RequireKey(name, kind, read, expected):
                differs = f"{keep(read)}({name}) != {keep(expected)}"
                return f"if type({name}) is not {keep(kind)} or {differs}: return"
            case RequireAddress(pointer, least, step, remainder):
                return f"if {pointer} % {step} != {remainder} or {pointer} < {least}: return"
            case RequireApart(first, second, low, high):
                return f"if {keep(low)} < {first} - {second} < {keep(high)}: return"

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, Address):
            plus = f" + {self._keep(operand.offset)}" if operand.offset else ""
            return operand.array or operand.pointer + plus
        return self._keep(operand.item) if isinstance(operand, Fixed) else operand

    def _call(self, function: Callable[..., Any], operands: Sequence[Operand]) -> str:
        return f"{self._keep(function)}({', '.join(map(self.operand, operands))})"

    def _keep(self, item: Any) -> str:
        self.kept.append(item)
        return f"k{len(self.kept) - 1}"


@functools.lru_cache(maxsize=256)
def _factory(source: str, kept: int) -> Callable[..., Any]:
    """The source holds no size and no text of the user's, so few are ever compiled."""
    scope: dict[str, Any] = {"read": ctypes.c_size_t.from_address}
    names = ", ".join(f"k{i}" for i in range(kept))
    exec(f"def factory({names}):\n    {source}\n    return shortcut", scope)
    factory: Callable[..., Any] = scope["factory"]
    return factory

"""Reads the text of an LLVM module: its shared memory, and the blocks of its one kernel."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

import coopmat as cm
from coopmat.sdk import Location

_TOKEN = re.compile(r'[%@]?"[^"]*"|[%@!#]?[-+\w.$]+|\S')
_FLOATS = {"half": cm.f16, "bfloat": cm.bf16, "float": cm.f32, "double": cm.f64}
_INTEGERS = {"i1": bool, "i8": np.uint8, "i16": np.uint16, "i32": np.uint32, "i64": np.uint64}
_MOST_ELEMENTS = 1 << 12


@dataclass(frozen=True, slots=True)
class Line(Location):
    text: str

    def __str__(self) -> str:
        return f"line {self.line} of the LLVM IR: {self.text.strip()[:200]}"


class Type(NamedTuple):
    """Integers are held unsigned, and pointers as 64-bit integers."""

    dtype: np.dtype[Any]
    width: int = 1
    space: int | None = None  # of a pointer

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.width


class Tokens:
    """One line, read from the left."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self._rest = _TOKEN.findall(line.text)[::-1]

    def refuse(self, what: str) -> NoReturn:
        raise cm.UnsupportedError(f"the emulator does not know {what}", self.line)

    def peek(self) -> str:
        return self._rest[-1] if self._rest else ""

    def next(self) -> str:
        return str(self._rest.pop()) if self._rest else self.refuse("a line that ends here")

    def take(self, *words: str) -> str | None:
        return self.next() if self.peek() in words else None

    def need(self, *words: str) -> None:
        """Reads all of them, in that order."""
        for word in words:
            if not self.take(word):
                self.refuse(f"{self.peek()!r} in place of {word!r}")

    def skip(self, words: frozenset[str]) -> None:
        """Passes over any of them, with what they have in parentheses."""
        while self.peek() in words:
            self.next()
            if self.take("("):
                while self.next() != ")":
                    pass

    def number(self) -> int:
        word = self.next()
        return int(word) if re.fullmatch(r"-?[0-9]{1,20}", word) else self.refuse(repr(word))

    def items(self, end: str) -> Iterator[None]:
        """Yields before each item of a list, whose commas and `end` it reads."""
        while not self.take(end):
            yield
            self.take(",")

    def type(self) -> Type:
        word = self.next()
        if word in ("<", "["):
            count = self.number()
            self.need("x")
            element = self.type()
            self.need(">" if word == "<" else "]")
            if count < 0 or (word == "<" and not 0 < count * element.width <= _MOST_ELEMENTS):
                self.refuse(f"a type of {count} elements")
            return element._replace(width=count * element.width)
        if word == "ptr":
            return Type(np.dtype(np.uint64), 1, self.space())
        return _scalar(word) or self.refuse(f"the type {word}")

    def space(self) -> int:
        if not self.take("addrspace"):
            return 0
        self.need("(")
        space = self.number()
        self.need(")")
        return space


@functools.lru_cache(maxsize=64)
def _scalar(word: str) -> Type | None:
    if word in _FLOATS:
        return Type(_FLOATS[word].numpy)
    return Type(np.dtype(_INTEGERS[word])) if word in _INTEGERS else None


class Shared(NamedTuple):
    name: str
    size: int | None  # None if the launch decides
    align: int


@dataclass
class Module:
    name: str = ""
    parameters: dict[str, Type] = field(default_factory=dict)
    shared: list[Shared] = field(default_factory=list)
    blocks: dict[str, list[Line]] = field(default_factory=dict)


def parse(text: str) -> Module:
    module = Module()
    block: list[Line] | None = None
    for number, content in enumerate(text.split("\n"), 1):
        content = content.partition(";")[0].partition(", !")[0]  # comments, and metadata
        line = Line("LLVM IR", number, content)
        if content.startswith("define"):
            _header(Tokens(line), module)
            # A first block without a label is numbered after the parameters that have no name.
            unnamed = sum(name[1:].isdigit() for name in module.parameters)
            block = module.blocks[f"%{unnamed}"] = []
        elif content.startswith("@"):
            module.shared.append(_shared(Tokens(line)))
        elif content.startswith("}"):
            block = None
        elif block is not None and content.rstrip().endswith(":"):
            if not block:
                module.blocks.popitem()
            block = module.blocks[f"%{content.strip()[:-1]}"] = []
        elif block is not None and content.strip():
            block.append(line)
    if not module.blocks or not all(module.blocks.values()):
        raise cm.UnsupportedError("this text holds no whole kernel in LLVM IR")
    return module


def _header(tokens: Tokens, module: Module) -> None:
    if module.name:
        tokens.refuse("a module with a second function")
    tokens.need("define", "amdgpu_kernel", "void")
    module.name = tokens.next()[1:]
    tokens.need("(")
    for _ in tokens.items(")"):
        kind = tokens.type()
        while not (name := tokens.next()).startswith("%"):
            pass
        module.parameters[name] = kind


def _shared(tokens: Tokens) -> Shared:
    name = tokens.next()
    tokens.need("=")
    external = tokens.take("internal", "external") == "external"
    tokens.take("local_unnamed_addr")
    if tokens.space() != 3:
        tokens.refuse("a global that is not in shared memory")
    tokens.need("global")
    size = tokens.type().size
    tokens.take("poison", "undef")
    tokens.need(",", "align")
    return Shared(name, None if external else size, max(tokens.number(), 1))

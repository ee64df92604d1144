"""Operands, and the machine that holds their values: arrays `[block, thread, element]`."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coopmat.sdk import Engine, Spaces
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emulator.text import Line, Tokens, Type

Array = NDArray[Any]

_ATTRIBUTES = frozenset({"noundef", "nonnull", "readonly", "writeonly", "inreg", "range"})


@dataclass
class Machine:
    engine: Engine
    memory: Spaces
    values: dict[str, Array]  # by name
    mask: Array = field(init=False)  # the threads that are running
    diverged: bool = False  # whether others are waiting for their turn

    def assign(self, name: str, value: Array, mask: Array | None = None) -> None:
        """Sets a value for the running threads, or for those in `mask`, and no others."""
        if (self.diverged or mask is not None) and name in self.values:
            chosen = self.mask if mask is None else mask
            value = np.where(chosen[..., None], value, self.values[name])
        self.values[name] = value


Action = Callable[[Machine], Array | None]


class Operand(NamedTuple):
    type: Type
    read: Callable[[Machine], Array]
    name: str | None = None
    constant: Array | None = None

    def number(self, it: Instruction) -> int:
        """Its value, where LLVM demands a constant."""
        if self.constant is None:
            it.refuse("a run-time value in place of a constant")
        return int(self.constant.flat[0])


def signed(values: Array) -> Array:
    return -values.astype(np.int8) if values.dtype == bool else values.view(f"i{values.itemsize}")


@functools.cache
def poison(kind: Type) -> Array:
    """All ones is NaN in every float, so it shows in a result."""
    ones = np.full((1, 1, kind.size), 1 if kind.dtype == bool else 0xFF, np.uint8)
    return ones.view(kind.dtype)


@functools.lru_cache(maxsize=1 << 12)
def _scalar(word: str, dtype: np.dtype[Any]) -> Array | None:
    if word in ("poison", "undef"):
        return poison(Type(dtype))
    number: float
    if word in ("zeroinitializer", "null", "false", "true"):
        number = word == "true"
    elif dtype.kind in "bu":
        if not re.fullmatch(r"-?[0-9]{1,20}", word):
            return None
        number = int(word) % (2 if dtype.kind == "b" else 1 << 8 * dtype.itemsize)
    elif re.fullmatch("0x[HR][0-9A-F]{4}", word) and dtype.itemsize == 2:
        return np.full((1, 1, 1), int(word[3:], 16), np.uint16).view(dtype)
    elif re.fullmatch("0x[0-9A-Fa-f]{16}", word):
        (number,) = struct.unpack(">d", bytes.fromhex(word[2:]))
    elif re.fullmatch(r"-?[0-9]+\.[0-9]*(e[-+]?[0-9]+)?", word):
        number = float(word)
    else:
        return None
    with np.errstate(all="ignore"):
        return np.full((1, 1, 1), number, dtype)


class Instruction(Tokens):
    """A line that is being decoded."""

    def __init__(self, line: Line, chip: Chip, addresses: dict[str, int]) -> None:
        super().__init__(line)
        self.chip = chip
        self.reads: list[str] = []
        self._addresses = addresses

    def typed(self) -> Operand:
        kind = self.type()
        self.skip(_ATTRIBUTES)
        return self.value(kind)

    def following(self, kind: Type | None = None) -> Operand:
        """The operand after a comma, which spells its type unless that is given."""
        self.need(",")
        return self.value(kind) if kind else self.typed()

    def value(self, kind: Type) -> Operand:
        if self.peek().startswith("%"):
            name = self.next()
            self.reads.append(name)
            return Operand(kind, lambda m: m.values[name], name)
        constant = self._constant(kind)
        if constant.shape[2] not in (1, kind.width) or constant.dtype != kind.dtype:
            self.refuse("a constant of another type than it is said to have")
        if constant.shape[2] != kind.width:
            constant = constant.repeat(kind.width, 2)
        return Operand(kind, lambda m: constant, None, constant)

    def _constant(self, kind: Type) -> Array:
        word = self.next()
        if word == "<":
            elements = [self._constant(self.type()) for _ in self.items(">")]
            return np.concatenate(elements, 2) if elements else self.refuse("an empty vector")
        if word == "splat":
            self.need("(")
            element = self._constant(self.type())
            self.need(")")
            return element
        if word == "getelementptr":
            while self.take("inbounds", "nuw"):
                pass
            self.need("(")
            size, base, index = self.type().size, self.following(), self.following()
            self.need(")")
            address = base.number(self) + size * index.number(self)
            return np.full((1, 1, 1), address % (1 << 32), np.uint64)
        if word in self._addresses:
            return np.full((1, 1, 1), self._addresses[word], np.uint64)
        found = _scalar(word, kind.dtype)
        return self.refuse(f"the value {word}") if found is None else found


class Call(NamedTuple):
    it: Instruction
    name: str
    arguments: list[Operand]
    result: Type | None

    def given(self, count: int) -> list[Operand]:
        if len(self.arguments) != count:
            self.it.refuse(f"{self.name} with {len(self.arguments)} arguments")
        return self.arguments

    @property
    def returns(self) -> Type:
        return self.result or self.it.refuse(f"{self.name} without a result")

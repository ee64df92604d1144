"""What the native player can do. Each instruction is eight words: its number, then its fields.

The player has registers of one word, and a call's values start in the first of them. A field named
`item` or `function` is stored as that object's address. Where a check fails and there is no other
branch, the player *gives up*: it goes to where the last `Try` said.
"""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import Any, NamedTuple

WORDS = 8
BYTES = 8 * WORDS
REGISTERS = 256  # and no run makes more objects than that, or passes more to a function


class Try(NamedTuple):
    """Names where to go on giving up, which an `Exception` does too. With 0, it is raised."""

    otherwise: int


class Jump(NamedTuple):
    target: int


class Return(NamedTuple):
    register: int


class Set(NamedTuple):
    result: int
    item: Any


class Load(NamedTuple):
    """Reads the word at `offset` bytes from where a register points."""

    result: int
    base: int
    offset: int


class Expect(NamedTuple):
    """Goes on if such a word has that value. Those for other values form a search tree."""

    base: int
    offset: int
    mask: int
    value: int
    lower: int = 0
    higher: int = 0
    item: Any = None  # what must stay alive for `value` to keep its meaning


class Match(NamedTuple):
    """Goes on if a register has this object, and else to where the dict `others` says for it."""

    register: int
    item: Any
    others: int = 0


class Aligned(NamedTuple):
    register: int
    least: int
    step: int
    remainder: int


class Apart(NamedTuple):
    first: int
    second: int
    low: int
    high: int


class Push(NamedTuple):
    """Adds an argument for the next `Call` or `Launch`."""

    register: int
    offset: int = 0


class PushAddress(NamedTuple):
    """The same as a Python integer."""

    register: int
    offset: int


class Call(NamedTuple):
    result: int
    function: Callable[..., Any]


class Launch(NamedTuple):
    """Calls a `Launcher`'s function with bare addresses."""

    result: int
    entry: int
    item: Any


class Unbox(NamedTuple):
    """From a Python integer to a word."""

    result: int
    register: int


class Export(NamedTuple):
    """Has a library describe its array in the registers after `result`, which points to them."""

    result: int
    register: int
    exporter: int


Instruction = (
    Try | Jump | Return | Set | Load | Expect | Match | Aligned | Apart
    | Push | PushAddress | Call | Launch | Unbox | Export
)  # fmt: skip
KINDS: tuple[Any, ...] = typing.get_args(Instruction)

# Spreads the values of a search tree, which often come in rising order.
SCRAMBLE = 0x9E3779B97F4A7C15

_OBJECTS = {
    kind: [1 + i for i, name in enumerate(kind._fields) if name in ("item", "function")]
    for kind in KINDS
}


def place(kind: Any, field: str) -> int:
    """Which of an instruction's words holds that field."""
    return 1 + int(kind._fields.index(field))


def encoded(instruction: Instruction) -> list[int]:
    kind = type(instruction)
    words: list[Any] = [KINDS.index(kind), *instruction, *[0] * (WORDS - 1 - len(instruction))]
    for index in _OBJECTS[kind]:
        words[index] = id(words[index])
    return words

"""The tapes of one function's shortcuts, merged where they begin alike.

    Try -> Expect(ndim 2) -> Expect(rows 16) -> ... -> Jump -> Try -> guards, work
     |                           | another value                |  they fail
     v                           v                              v
    Python's table           Expect(rows 64) -> ...            an older script, or Python's table

A tree only grows, one pointer at a time, so other threads may be playing it meanwhile.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from coopmat.runtime import launcher
from coopmat.runtime.shortcuts import instructions as do
from coopmat.runtime.shortcuts import keys, player
from coopmat.runtime.shortcuts.script import Script
from coopmat.runtime.shortcuts.tape import Tape

_MOST_SCRIPTS = 1024

_at = (ctypes.c_int64 * do.WORDS).from_address
_VALUE, _LOWER, _HIGHER = (do.place(do.Expect, name) for name in ("value", "lower", "higher"))
_TARGET = do.place(do.Jump, "target")


class Tree:
    def __init__(self, tables: Sequence[keys.Table], otherwise: Callable[..., Any]) -> None:
        assert player.address
        self._tables = tables
        self._kept: list[Any] = []  # all that an address leads to
        self._others: dict[int, dict[Any, int]] = {}  # by the address of a `Match`
        self._scripts: set[tuple[int, int]] = set()  # the address of a `Jump`, and a script's id
        pushes, result = map(do.Push, range(len(tables))), len(tables)
        self._otherwise = self._store(
            [do.Try(0), *pushes, do.Call(result, otherwise), do.Return(result)]
        )
        self._root = self._store([do.Try(self._otherwise), do.Jump(self._otherwise)])
        self.run = launcher.builtin(player.address, (self._root, self._kept))

    @property
    def is_full(self) -> bool:
        return len(self._scripts) >= _MOST_SCRIPTS

    def add(self, values: Sequence[Any], key: Sequence[Any], script: Script) -> bool:
        """Makes values like these lead to `script`, unless it is too large for the player."""
        tape = Tape(script.values)
        reading, playing = tape.reading(self._tables, values, key), tape.playing(script)
        if tape.registers > do.REGISTERS or (end := self._follow(reading)) is None:
            return False
        if (end, id(script)) not in self._scripts:
            self._scripts.add((end, id(script)))
            self._kept.append(script)
            _at(end)[_TARGET] = self._store([do.Try(_at(end)[_TARGET]), *playing])
        return True

    def _follow(self, reading: list[do.Instruction]) -> int | None:
        """The address of the `Jump` that follows those instructions. They are added if need be."""

        def rest(start: int) -> int:
            return self._store([*reading[start:], do.Jump(self._otherwise)])

        first = _at(self._root + do.BYTES)
        if first[_TARGET] == self._otherwise:
            first[_TARGET] = rest(0)
        at: int = first[_TARGET]
        for index, instruction in enumerate(reading):
            # What is expected may differ. Anything else only if a library has changed its ways.
            same = {do.Expect: _VALUE, do.Match: 2}.get(type(instruction), do.WORDS)
            if _at(at)[:same] != do.encoded(instruction)[:same]:
                return None
            if type(instruction) is do.Match:
                others = self._others[at]
                at = others.get(instruction.item) or others.setdefault(
                    instruction.item, rest(index + 1)
                )
                continue
            while type(instruction) is do.Expect and (node := _at(at))[_VALUE] != instruction.value:
                is_lower = _scrambled(instruction.value) < _scrambled(node[_VALUE])
                side = _LOWER if is_lower else _HIGHER
                at = node[side] = node[side] or rest(index)
            at += do.BYTES
        return at if _at(at)[0] == do.KINDS.index(do.Jump) else None

    def _store(self, instructions: list[do.Instruction]) -> int:
        memory = (ctypes.c_int64 * (do.WORDS * len(instructions)))()
        start = ctypes.addressof(memory)
        for index, instruction in enumerate(instructions):
            if type(instruction) is do.Match:
                at = start + index * do.BYTES
                others = self._others[at] = {instruction.item: at + do.BYTES}
                instructions[index] = instruction._replace(others=id(others))
                self._kept.append(others)
        memory[:] = list(itertools.chain.from_iterable(map(do.encoded, instructions)))
        self._kept += memory, instructions
        return start


def _scrambled(value: int) -> int:
    return value * do.SCRAMBLE % (1 << 64)

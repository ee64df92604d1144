"""Turns a call's keys and its script into the player's instructions."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from coopmat.runtime import dlpack, launcher
from coopmat.runtime.array import Array
from coopmat.runtime.launcher import CLASS_OFFSET, NumpyArray
from coopmat.runtime.shortcuts import instructions as do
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

_WORD, _INT = -1, (1 << 32) - 1


@functools.cache
def _slots() -> dict[str, int]:
    """Where each field lies in an `Array`, as found in one that holds the fields' own names."""
    names: list[Any] = [field.name for field in dataclasses.fields(Array)]
    specimen = Array(*names)
    words = list((ctypes.c_size_t * (Array.__basicsize__ // 8)).from_address(id(specimen)))
    return {name: 8 * words.index(id(name)) for name in names}


class Tape:
    def __init__(self, names: Sequence[str]) -> None:
        self.registers = len(names)
        self._named = {name: register for register, name in enumerate(names)}
        self._exported: dict[str, int] = {}
        self._written: list[do.Instruction] = []

    def reading(
        self, tables: Sequence[keys.Table], values: Sequence[Any], key: Sequence[Any]
    ) -> list[do.Instruction]:
        """What goes on only for values that have this key, or need no more than their guard.

        Each instruction depends only on what those before it have expected.
        """
        for name, table, item, expected in zip(list(self._named), tables, values, key):
            kind, register = type(item), self._named[name]
            self._require_class(register, kind)
            if item is None:
                continue
            read = table[kind]
            if (
                read is keys.RUN_TIME.get(kind)
                and kind in keys.GUARDED
                and self._export(name, item)
            ):
                continue
            self._require_key(register, read, expected)
        if values[-2] is None:
            self._require(keys.environment, [Fixed(keys.DEFAULT_DEVICE)], key[-1])
        return self._taken()

    def playing(self, script: Script) -> list[do.Instruction]:
        for line in script.guards:
            self._line(line)
        self._add(do.Try(0))
        for line in script.work:
            self._line(line)
        self._add(do.Return(self._operand(script.result)))
        return self._taken()

    def _line(self, line: Line) -> None:
        named = self._named
        match line:
            case Let(name, function, operands):
                named[name or "_"] = self._call(function, operands)
            case Locate(pointer, array, _) if array in self._exported:
                named[pointer] = self._load(self._exported[array], dlpack.Tensor.data.offset)
            case Locate(pointer, array, None):
                named[pointer] = self._load(named[array], NumpyArray.data.offset)
            case Locate(pointer, array, function) if function:
                number, named[pointer] = self._call(function, [array]), self._fresh()
                self._add(do.Unbox(named[pointer], number))
            case Require(function, operands, expected):
                self._require(function, operands, expected)
            case RequireKey(name, kind, read, expected):
                self._require_class(named[name], kind)
                self._require_key(named[name], read, expected)
            case RequireAddress(pointer, least, step, remainder):
                self._add(do.Aligned(named[pointer], least, step, remainder))
            case RequireApart(first, second, low, high):
                self._add(do.Apart(named[first], named[second], low, high))

    def _require_class(self, register: int, kind: type) -> None:
        self._add(do.Expect(register, CLASS_OFFSET, _WORD, id(kind), item=kind))

    def _require_key(self, register: int, read: keys.Key, expected: Any) -> None:
        """For an object whose class is known."""
        if read is keys.RUN_TIME[np.ndarray]:
            shape, strides, dtype, flags = expected
            self._add(do.Expect(register, NumpyArray.ndim.offset, _INT, len(shape)))
            self._require_words(register, NumpyArray.shape.offset, shape)
            self._require_words(register, NumpyArray.strides.offset, strides)
            self._add(do.Expect(register, NumpyArray.flags.offset, _INT, flags & _INT))
            self._add(do.Match(self._load(register, NumpyArray.dtype.offset), dtype))
        elif read is keys.RUN_TIME[Array]:
            for name, item in zip(keys.ARRAY_FIELDS, expected):
                self._add(do.Match(self._load(register, _slots()[name]), item))
            self._require_class(self._load(register, _slots()["owner"]), expected[-1])
        elif read is keys.value:
            self._add(do.Match(register, expected[1]))
        elif read not in (type, keys.present):
            self._add(do.Push(register))
            self._add(do.Match(self._call(read, []), expected))

    def _export(self, name: str, item: Any) -> bool:
        """Reads it through DLPack's C functions, if its library has them."""
        if (described := dlpack.describe(item)) is None:
            return False
        exporter, tensor = described
        words = (ctypes.c_int64 * (ctypes.sizeof(tensor) // 8)).from_buffer(tensor)
        fields, at = dlpack.Tensor, self._fresh(1 + len(words))
        self._add(do.Export(at, self._named[name], exporter))
        # The type shares a word with the number of axes.
        for offset in (fields.device.offset, fields.ndim.offset, fields.byte_offset.offset):
            self._add(do.Expect(at, offset, _WORD, words[offset // 8]))
        self._require_words(at, fields.shape.offset, tensor.shape[: tensor.ndim])
        self._require_words(at, fields.strides.offset, tensor.strides[: tensor.ndim])
        if not tensor.byte_offset:
            self._exported[name] = at
        return True

    def _require_words(self, base: int, offset: int, values: Sequence[int]) -> None:
        """Of the list that a field points to."""
        start = self._load(base, offset)
        for index, value in enumerate(values):
            self._add(do.Expect(start, 8 * index, _WORD, value))

    def _require(
        self, function: Callable[..., Any], operands: Sequence[Operand], expected: Hashable
    ) -> None:
        self._add(do.Match(self._call(function, operands), expected))

    def _call(self, function: Callable[..., Any], operands: Sequence[Operand]) -> int:
        entry = launcher.bare_entry(function)
        for operand in operands:
            if isinstance(operand, Address):
                self._fresh()  # so that `registers` also bounds how many objects are made
                push = do.Push if entry else do.PushAddress
                self._add(push(self._named[operand.pointer], operand.offset))
            else:
                self._add(do.Push(self._operand(operand)))
        result, bound = self._fresh(), cast("Any", function)
        self._add(do.Launch(result, entry, bound.__self__) if entry else do.Call(result, function))
        self.registers = max(self.registers, len(operands))
        return result

    def _operand(self, operand: Operand) -> int:
        if isinstance(operand, str):
            return self._named[operand]
        assert isinstance(operand, Fixed)
        result = self._fresh()
        self._add(do.Set(result, operand.item))
        return result

    def _load(self, base: int, offset: int) -> int:
        result = self._fresh()
        self._add(do.Load(result, base, offset))
        return result

    def _fresh(self, count: int = 1) -> int:
        self.registers += count
        return self.registers - count

    def _add(self, instruction: do.Instruction) -> None:
        self._written.append(instruction)

    def _taken(self) -> list[do.Instruction]:
        taken, self._written = self._written, []
        return taken

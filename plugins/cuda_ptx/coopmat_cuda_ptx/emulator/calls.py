"""What a kernel asks of the driver: `vprintf`, `__assertfail` and `trap`."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from coopmat_cuda_ptx.emulator.decoder import Action, Decoder, Instruction, Machine
from coopmat_cuda_ptx.emulator.memory import aligned
from coopmat_cuda_ptx.emulator.scalars import Array

_ARGUMENTS = {"vprintf": 2, "__assertfail": 5}
_FIELD = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(l{0,2})(.?)")
_FIELD_TYPES = {
    **dict.fromkeys("dic", "i"),
    **dict.fromkeys("uxXo", "u"),
    **dict.fromkeys("eEfFgG", "f"),
    "s": "i",
}


def _read(m: Machine, addresses: Array, code: str, threads: Array) -> Array:
    return m.memory.load(None, addresses, code, 1, threads, np.dtype(code).itemsize)[..., 0]


def _string(m: Machine, address: int, threads: Array) -> str:
    """The text at a generic address, as the first of `threads` sees it."""
    first = np.zeros(m.engine.shape, bool)
    first.flat[np.broadcast_to(threads, first.shape).argmax()] = True
    text = bytearray()
    while byte := _read(m, np.full((1, 1), address + len(text)), "u1", first)[first][0]:
        text.append(byte)
    return text.decode(errors="replace")


def _fields(m: Machine, form: str, buffer: Array, threads: Array) -> tuple[str, list[list[Any]]]:
    """A format of C's as one of Python's, and the values of each field, thread by thread."""
    columns: list[list[Any]] = []
    offset = 0

    def translate(field: re.Match[str]) -> str:
        nonlocal offset
        flags, long, letter = field.groups()
        if field[0] == "%%":
            return "%%"
        if letter not in _FIELD_TYPES:
            m.engine.fail(f"the emulator's printf does not know {field[0]}", threads)
        size = 8 if long or letter == "s" or _FIELD_TYPES[letter] == "f" else 4
        offset = aligned(offset, size) + size
        values = _read(m, buffer + offset - size, f"{_FIELD_TYPES[letter]}{size}", threads)
        column = (values & 0xFF if letter == "c" else values)[threads].tolist()
        if letter == "s":
            texts = {at: _string(m, at, threads & (values == at)) for at in set(column)}
            column = [texts[at] for at in column]
        columns.append(column)
        return f"%{flags}{letter}"

    return _FIELD.sub(translate, form), columns


def _print(m: Machine, forms: Array, buffer: Array) -> None:
    forms, mask = np.broadcast_to(forms, m.engine.shape), np.broadcast_to(m.mask, m.engine.shape)
    for address in np.unique(forms[mask]):
        threads = mask & (forms == address)
        form, columns = _fields(m, _string(m, int(address), threads), buffer, threads)
        for index in range(threads.sum()):
            print(form % tuple(column[index] for column in columns), end="")


def _call(it: Instruction) -> Action:
    it.take("uni")
    *result, name, listed = it.operands(2, 3)
    if name not in _ARGUMENTS:
        it.refuse(f"the function {name}")
    given = it.items(listed, [_ARGUMENTS[name]])
    # An argument is a register or a `.param` variable. Only the first two matter here.
    readers = [
        it.address(f"[{text}]", None) if it.variable(text) else it.source(text, "s64")
        for text in given[:2]
    ]
    in_memory = [bool(it.variable(text)) for text in given[:2]]
    if result and not it.variable(out := it.items(result[0], [1])[0]):
        it.destination(out, "b32")  # checked, but left as it is: nothing uses printf's count

    def call(m: Machine) -> None:
        first, second = (
            _read(m, read(m), "i8", m.mask) if stored else read(m)
            for read, stored in zip(readers, in_memory)
        )
        if name == "vprintf":
            _print(m, first, second)
        else:
            messages, mask = np.broadcast_arrays(first, m.mask)
            cause, _, rest = _string(m, int(messages[mask][0]), m.mask).partition("\n")
            m.engine.fail(cause, m.mask, rest)

    return call


def _trap(it: Instruction) -> Action:
    it.operands(0)
    return lambda m: m.engine.fail("the kernel reached a trap", m.mask)


DECODERS: dict[str, Decoder] = {"call": _call, "trap": _trap}

"""Matrices in a warp's registers, and their product. `mma` and `wmma` share this."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coopmat import Shape
from coopmat_cuda_ptx.emulator.conversions import FORMATS, decode, encode
from coopmat_cuda_ptx.emulator.decoder import Action, Instruction, Machine, Reader, Writer
from coopmat_cuda_ptx.emulator.layouts import Layout
from coopmat_cuda_ptx.emulator.scalars import Array

INTEGER_BITS = {"s32": 32, "s8": 8, "u8": 8, "s4": 4, "u4": 4}
ELEMENT_TYPES = (*INTEGER_BITS, *FORMATS)
_SHAPES = {
    f"m{m}n{n}k{k}": Shape(m, n, k)
    for m, n, k in itertools.product((8, 16, 32), (8, 16, 32), (4, 8, 16, 32, 64))
}


def bits_of(type_: str) -> int:
    return INTEGER_BITS.get(type_) or FORMATS[type_].bits


def take_shape(it: Instruction) -> Shape:
    it.need("sync")
    it.need("aligned")
    return _SHAPES[it.need(*_SHAPES)]


def unpacked(words: Array, bits: int) -> Array:
    """The elements along the last axis, low bits first, each as an unsigned integer."""
    if bits > 4:
        return words.view(f"u{bits // 8}")
    pairs = words.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)


def packed(elements: Array, bits: int) -> Array:
    return elements if bits > 4 else elements[..., ::2] | elements[..., 1::2] << 4


class Fragment(NamedTuple):
    """Reads and writes the bits of `[block, warp, product, row, column]`."""

    type: str
    bits: int  # of an element's room in a register
    layout: Layout

    @property
    def size(self) -> int:
        """Bytes in each lane."""
        return int(self.layout.cells.shape[1]) * self.bits // 8

    def _registers(self, it: Instruction, text: str) -> tuple[list[str], str]:
        word = max(self.bits, 32)
        return it.items(text, [self.size * 8 // word]), f"b{word}"

    def reader(self, it: Instruction, text: str) -> Reader:
        read = it.sources(*self._registers(it, text))
        return lambda m: self.layout.gather(m.engine.by_warp(unpacked(read(m), self.bits)))

    def writer(self, it: Instruction, text: str) -> Writer:
        write, word = it.destinations(*self._registers(it, text)), f"u{max(self.bits // 8, 4)}"
        return lambda m, bits: write(m, packed(self.layout.scatter(bits), self.bits).view(word))

    def values(self, bits: Array) -> Array:
        """As f64, which holds every one of these types."""
        if self.type in FORMATS:  # in a byte, e2m1 has two bits of padding on each side
            return decode(bits >> 2 if (self.type, self.bits) == ("e2m1", 8) else bits, self.type)
        sign = 1 << self.bits - 1 if self.type[0] == "s" else 0
        return (bits ^ sign).astype(np.float64) - sign


def result_bits(total: Array, type_: str, saturates: bool) -> Array:
    if type_ != "s32":
        return encode(total, type_)
    total = np.clip(total, -(2**31), 2**31 - 1) if saturates else total
    return total.astype(np.int64).astype(np.uint32)


def multiply_add(
    it: Instruction,
    fragments: tuple[Fragment, Fragment, Fragment, Fragment],
    scales: Callable[[Machine], tuple[Array, Array]] | None = None,
) -> Action:
    """`d = a * b + c` on the first four operands. The engine takes the sum, in f64."""
    d, *sources = fragments
    opcode, (out, *given) = it.statement.opcode, it.statement.operands
    readers = [fragment.reader(it, text) for fragment, text in zip(sources, given)]
    write, saturates = d.writer(it, out), d.type == "s32" and it.take("satfinite")
    if d.type == "f64":
        it.take("rn")

    def run(m: Machine) -> None:
        m.engine.whole_warps(m.mask, it.name)
        a, b, c = (fragment.values(read(m)) for fragment, read in zip(sources, readers))
        if scales:
            of_a, of_b = scales(m)
            a, b = a * of_a, b * of_b
        # f64 is exact for integers, which stay far below 2**53.
        total = m.engine.multiply_add(lambda row: row.instruction == opcode, a, b, c, m.mask)
        write(m, result_bits(total, d.type, bool(saturates)))

    return run

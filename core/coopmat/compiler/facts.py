"""What is known about an integer before it is computed: its range and which bits it may have.

These prove guards idle, and give the alignment from which vector widths follow. They hold
wherever the value is visible, whatever branch was taken, so a value may be moved freely.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from coopmat.dtypes import DType

_ANY_ALIGNMENT = 1 << 62


class Facts(NamedTuple):
    low: int
    high: int
    bits: int  # those that may be set; negative if the value may be

    @property
    def multiple_of(self) -> int:
        """The largest power of two that is known to divide the value."""
        return self.bits & -self.bits or _ANY_ALIGNMENT


def exactly(number: int) -> Facts:
    return Facts(number, number, number)


def anything(dtype: DType) -> Facts:
    return bounded(dtype, int(dtype.min), int(dtype.max))


def bounded(dtype: DType, low: int, high: int, bits: int = -1) -> Facts:
    """The facts of a result that would lie in that range if it could not wrap around."""
    if low < dtype.min or high > dtype.max:
        low, high, bits = int(dtype.min), int(dtype.max), -(bits & -bits)
    if low >= 0:
        bits &= (1 << high.bit_length()) - 1
        high = min(high, bits)
    else:
        bits = -(bits & -bits)
    step = bits & -bits or 1
    return Facts(-(-low // step) * step, high // step * step, bits)


def of_result(opcode: str, args: Sequence[Facts], dtype: DType) -> Facts:
    """The facts of an opcode's result. For `select`, `args` are those of the two choices."""
    a, b = args[0], args[-1]
    either = a.bits | b.bits
    aligned = -(either & -either)
    natural = a.low >= 0 and b.low >= 0
    match opcode:
        case "add":
            bits = aligned if a.bits & b.bits else either
            return bounded(dtype, a.low + b.low, a.high + b.high, bits)
        case "sub":
            return bounded(dtype, a.low - b.high, a.high - b.low, aligned)
        case "neg":
            return bounded(dtype, -a.high, -a.low, aligned)
        case "mul":
            ends = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            is_shift = natural and b.low == b.high == b.multiple_of
            bits = a.bits * b.low if is_shift else -a.multiple_of * b.multiple_of
            return bounded(dtype, min(ends), max(ends), bits)
        case "min":
            return bounded(dtype, min(a.low, b.low), min(a.high, b.high), either)
        case "max":
            return bounded(dtype, max(a.low, b.low), max(a.high, b.high), either)
        case "select":
            return bounded(dtype, min(a.low, b.low), max(a.high, b.high), either)
        case "and" if a.low >= 0 or b.low >= 0:
            return bounded(dtype, 0, min(x.high for x in args if x.low >= 0), a.bits & b.bits)
        case "or" | "xor" if natural:
            return bounded(dtype, 0, either, either)
        case "shr" if b.low == b.high >= 0:
            return bounded(dtype, a.low >> b.low, a.high >> b.low, a.bits >> b.low)
        case "quot" if natural and b.low:
            return bounded(dtype, a.low // b.high, a.high // b.low)
        case "rem" if natural:
            return bounded(dtype, 0, min(a.high, max(b.high - 1, 0)))
        case "convert":
            return bounded(dtype, *a)
    return anything(dtype)

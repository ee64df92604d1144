"""The XOR swizzle that spreads the rows of a shared tile over the memory banks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from coopmat.layout import picture

_CHUNK_BYTES = 16  # the widest access of one lane
_BANK_BYTES = 128  # 32 banks of 4 bytes


@dataclass(frozen=True)
class Swizzle:
    """Moves an element offset to `offset ^ ((offset >> shift) & mask)`.

    With rows of 128 bytes, chunk c of row r lands where chunk c ^ (r % 8) would be:

        row 0   0 1 2 3 4 5 6 7
        row 1   1 0 3 2 5 4 7 6
        row 2   2 3 0 1 6 7 4 5

    so the same chunk of eight rows lies in eight different groups of banks.
    """

    shift: int
    mask: int
    more: tuple[Swizzle, ...] = ()  # further terms to XOR in, each from the offset as it was

    @staticmethod
    def for_rows(length: int, itemsize: int) -> Swizzle | None:
        """The swizzle for rows of `length` elements, or None if they need or allow none."""
        row_bytes, chunk = length * itemsize, _CHUNK_BYTES // itemsize
        if row_bytes <= _CHUNK_BYTES or length & length - 1:
            return None
        chunks = min(row_bytes, _BANK_BYTES) // _CHUNK_BYTES
        shift = (max(row_bytes, _BANK_BYTES) // _CHUNK_BYTES).bit_length() - 1
        return Swizzle(shift, (chunks - 1) * chunk)

    @staticmethod
    def spreading(distances: Iterable[int], itemsize: int) -> Swizzle | None:
        """One that puts in different banks the elements whose offsets differ by sums of these.

        Each is a power of two. One that comes round to the same bank takes a step that is free.
        """
        steps = sorted({distance * itemsize for distance in distances})
        free = [step for step in (16, 32, 64) if step not in steps]
        masks: dict[int, int] = {}
        for far, near in zip((step for step in steps if step >= _BANK_BYTES), free):
            shift = far.bit_length() - near.bit_length()
            masks[shift] = masks.get(shift, 0) | near // itemsize
        terms = [Swizzle(shift, mask) for shift, mask in masks.items()]
        return Swizzle(terms[0].shift, terms[0].mask, tuple(terms[1:])) if terms else None

    @property
    def chunk(self) -> int:
        """How many neighbouring elements stay together."""
        return min(term.mask & -term.mask for term in (self, *self.more))

    @property
    def period(self) -> int:
        """The pattern repeats after this many elements."""
        return max(1 << term.mask.bit_length() + term.shift for term in (self, *self.more))

    def _repr_svg_(self) -> str:
        """What Jupyter shows."""
        return picture.svg([picture.of_swizzle(self)])

    def __call__(self, offset: Any) -> Any:
        moved = offset
        for term in (self, *self.more):
            moved = moved ^ ((offset >> term.shift) & term.mask)
        return moved

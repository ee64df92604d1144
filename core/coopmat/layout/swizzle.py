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
        if length & length - 1:
            return None
        return Swizzle.spreading([length, 2 * length, 4 * length], itemsize)

    @staticmethod
    def spreading(
        distances: Iterable[int], itemsize: int, run: int = _CHUNK_BYTES, others: Iterable[int] = ()
    ) -> Swizzle | None:
        """One that puts in different banks the elements whose offsets differ by sums of these.

        Each is a power of two. One that comes round to the same bank takes a step that is free, if
        it can one that is free among the `others` too. Runs of `run` bytes stay together.
        """
        steps, also = ({x * itemsize for x in xs} for xs in (distances, others))
        wrapping = sorted((x for x in steps if x >= _BANK_BYTES), key=lambda x: (x not in also, x))
        free = [x for x in (4, 8, 16, 32, 64) if x >= run and x not in steps]
        masks: dict[int, int] = {}
        for far, near in zip(wrapping, sorted(free, key=lambda x: x in also)):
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

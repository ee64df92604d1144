"""Finds a swizzle under which shared memory serves given accesses without bank conflicts.

A warp's access is served in phases, and a phase is free of conflicts if its lanes' bytes all lie
in different banks. The lanes of each phase differ by the XORs of a few numbers: on CDNA3, 1, 2 and
20 give lanes 0-3 and 20-23. Offsets are linear over bits too, so it is enough that no XOR of the
corresponding offsets lands in bank 0.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from coopmat.sdk import Phases, Swizzle
from coopmat_amdgpu_llvm.chips import Chip

CHUNK_BYTES = 16  # the widest access of one lane

# Of 16-byte accesses. The reads are from published measurements; CDNA2's are taken to be CDNA3's.
WRITES = Phases((1, 2, 4), 128)
_READS = {"RDNA4": WRITES, "CDNA4": Phases((1, 2, 12, 20), 256)}


def reads(chip: Chip) -> Phases:
    return _READS.get(chip.family, Phases((1, 2, 20), 128))


def _selected(number: int, bases: Sequence[int]) -> int:
    return functools.reduce(operator.xor, (x for i, x in enumerate(bases) if number >> i & 1), 0)


@functools.cache
def swizzle_for(itemsize: int, *accesses: tuple[Phases, tuple[int, ...]]) -> Swizzle | None:
    """An access is its phases, and the bytes by which each bit of the lane moves it.

    None if no swizzle is needed, or none will do.
    """
    differences = {
        (offset, phases.bank_bytes)
        for phases, by_lane in accesses
        for lanes in range(1 << len(phases.lanes))
        if (offset := _selected(_selected(lanes, phases.lanes), by_lane))
    }
    bits = max((offset.bit_length() for offset, _ in differences), default=0)
    widest = max(phases.bank_bytes for phases, _ in accesses)

    def extend(images: list[int]) -> list[int] | None:
        """Chooses, from the lowest up, which lower bits each bit of an offset flips."""
        bit = len(images)
        if bit == bits:
            return images
        decided = [(x, banks) for x, banks in differences if x.bit_length() == bit + 1]
        for flips in range(0, min(1 << bit, widest) if decided else 1, CHUNK_BYTES):
            tried = [*images, 1 << bit | flips]
            if all(_selected(x, tried) % banks for x, banks in decided) and (
                whole := extend(tried)
            ):
                return whole
        return None

    masks: dict[int, int] = {}  # by how far their bits come down
    for bit, image in enumerate(extend([]) or ()):
        for lower in range(bit):
            if image >> lower & 1:
                masks[bit - lower] = masks.get(bit - lower, 0) | (1 << lower) // itemsize
    if not masks:
        return None
    first, *more = (Swizzle(*term) for term in masks.items())
    return Swizzle(first.shift, first.mask, tuple(more))

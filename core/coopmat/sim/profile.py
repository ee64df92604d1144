"""Counts what each line of a kernel does to memory and to the matrix unit."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import numpy as np

from coopmat.capability.target import Phases, Target
from coopmat.errors import Location
from coopmat.sim.memory import Array

_ALL_BANKS_BYTES, _BANK_BYTES, _SECTOR_BYTES = 128, 4, 32
_HEADS = [
    ["global", "global", "extra", "shared", "shared", "bank", "matrix", "", ""],
    ["read", "written", "sectors", "read", "written", "conflicts", "instr.", "emulated", ""],
]


@dataclasses.dataclass
class Counts:
    """The totals of one line, over all the warps that ran it."""

    global_read: int = 0  # bytes
    global_written: int = 0
    uncoalesced: int = 0  # 32-byte sectors beyond the fewest that would hold a warp's bytes
    shared_read: int = 0  # bytes
    shared_written: int = 0
    bank_conflicts: int = 0  # passes through the banks beyond the first
    matrix_instructions: int = 0
    emulated: int = 0  # products that no matrix unit does in one step

    def add_global(self, kind: str, warps: Array, addresses: Array, size: int) -> None:
        """Takes one entry for each thread that makes the access."""
        read, written = _moved(kind, len(addresses) * size)
        self.global_read += read
        self.global_written += written
        self.uncoalesced += _extra_sectors(warps, addresses, size)

    def add_shared(
        self,
        kind: str,
        warps: Array,
        lanes: Array,
        addresses: Array,
        size: int,
        target: Target | None,
    ) -> None:
        read, written = _moved(kind, len(addresses) * size)
        self.shared_read += read
        self.shared_written += written
        own = target.wide_reads if target and (kind, size) == ("read", 16) else None
        self.bank_conflicts += _bank_conflicts(
            own or _in_order(size), warps, lanes, addresses, size
        )


def _moved(kind: str, size: int) -> tuple[int, int]:
    return size * (kind in ("read", "atomic")), size * (kind != "read")


def _touched(groups: Array, addresses: Array, size: int, unit: int) -> tuple[Array, Array]:
    """The distinct pairs of a group of lanes and a unit of memory that it touches."""
    units = (addresses[:, None] + np.append(np.arange(0, size, unit), size - 1)) // unit
    span = int(units.max()) + 1
    return np.divmod(np.unique(groups[:, None] * span + units), span)


def _in_order(size: int) -> Phases:
    """As many neighbouring lanes as fill the banks once."""
    together = max(_ALL_BANKS_BYTES // max(size, _BANK_BYTES), 1)
    return Phases(tuple(1 << bit for bit in range(together.bit_length() - 1)), _ALL_BANKS_BYTES)


def _bank_conflicts(served: Phases, warps: Array, lanes: Array, addresses: Array, size: int) -> int:
    """Lanes that want the same word share it."""
    first = np.arange(64)  # of each lane's phase
    for step in served.lanes:
        first = np.minimum(first, first[np.arange(64) ^ step])
    phases = np.unique(warps * 64 + first[lanes], return_inverse=True)[1]
    phases, words = _touched(phases, addresses, size, _BANK_BYTES)
    banks = served.bank_bytes // _BANK_BYTES
    wanted = np.bincount(phases * banks + words % banks, minlength=(phases[-1] + 1) * banks)
    return int((wanted.reshape(-1, banks).max(1) - 1).sum())


def _extra_sectors(warps: Array, addresses: Array, size: int) -> int:
    addresses = addresses - addresses.min() // _SECTOR_BYTES * _SECTOR_BYTES
    distinct = np.bincount(_touched(warps, addresses, 1, 1)[0])
    fewest = int((-(-distinct * size // _SECTOR_BYTES)).sum())
    return max(len(_touched(warps, addresses, size, _SECTOR_BYTES)[0]) - fewest, 0)


class Profile:
    """`lines` has the `Counts` of each `Location`. Printing it gives a table."""

    def __init__(self) -> None:
        self.lines: dict[Location, Counts] = collections.defaultdict(Counts)

    @property
    def total(self) -> Counts:
        return Counts(*map(sum, zip(*map(dataclasses.astuple, self.lines.values()))))

    def __str__(self) -> str:
        ordered = sorted(self.lines.items(), key=lambda item: (item[0].file, item[0].line))
        rows = _HEADS + [
            [*(f"{n:,}" if n else "-" for n in dataclasses.astuple(counts)), str(line)]
            for line, counts in [*ordered, ("total", self.total)]
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)
        return "\n".join(line.rstrip() for line in lines)

    __repr__ = __str__


ACTIVE: contextvars.ContextVar[Profile | None] = contextvars.ContextVar("profile", default=None)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Counts, by source line, what the launches inside it do on `sim:` and `emu:` devices."""
    counted = Profile()
    token = ACTIVE.set(counted)
    try:
        yield counted
    finally:
        ACTIVE.reset(token)

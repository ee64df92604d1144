"""What all the batches of one launch share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from coopmat.capability import Target
from coopmat.errors import Location
from coopmat.ir import Memory
from coopmat.sim.clock import Clock
from coopmat.sim.memory import Region, cell_name
from coopmat.sim.races import GlobalShadow, Shadow


@dataclass(frozen=True, slots=True)
class Emitted(Location):
    """A line of the user's kernel, and the line of emitted text that came from it."""

    text: Location

    def __str__(self) -> str:
        return f"{Location(self.file, self.line)}\n  {self.text}"


def origins(
    text: str, lines: Sequence[str], ends: Sequence[tuple[int, Location | None]]
) -> dict[int, Location]:
    """The user's line for each line of `text`, whose body is `lines`.

    `ends` has, for each op in the order that it was finished, how many of those were then written.
    """
    first, start = text.count("\n", 0, text.rindex("\n".join(lines))) + 1, 0
    found: dict[int, Location] = {}
    for end, location in ends:
        if location:
            found |= dict.fromkeys(range(first + start, first + end), location)
        start = end
    return found


def shared_cell(offsets: Mapping[Memory, int], byte: int) -> str:
    """What the user calls the cell at a byte of shared memory that has buffers at `offsets`."""
    memory = max((x for x in offsets if offsets[x] <= byte), key=offsets.__getitem__)
    strides = [math.prod(memory.shape[axis + 1 :]) for axis in range(len(memory.shape))]
    element = (byte - offsets[memory]) // memory.dtype.itemsize
    return cell_name(memory.name, element, memory.shape, strides)


@dataclass
class Launch:
    """What an engine needs to know of a launch, beside the code and the grid."""

    arrays: Sequence[Region] = ()
    target: Target | None = None  # whose table describes the matrix instructions
    bit_exact: bool = False
    # For an emulator: the user's line that a line of emitted text came from, and for each of its
    # shared regions, what the user calls the cell at a byte.
    origin: Callable[[Location], Location] = lambda line: line
    cell_names: Mapping[str, Callable[[int], str]] = field(default_factory=dict)

    def shadows(self, clock: Clock) -> dict[Region, Shadow]:
        """Arrays that overlap share a history. Where none of them is written, none is kept."""
        groups: list[list[Region]] = []
        end = -1
        for array in sorted(self.arrays, key=lambda array: array.address):
            if array.address >= end:
                groups.append([])
            groups[-1].append(array)
            end = max(end, array.address + array.size)
        found: dict[Region, Shadow] = {}
        for group in groups:
            if any(array.written for array in group):
                found |= dict.fromkeys(group, GlobalShadow(clock))
        return found

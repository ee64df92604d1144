"""Byte-addressed memory for many threads at once, with bounds and alignment checked."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Fault(Exception):
    """What one thread did wrong. The engine adds the thread's name and the user's line."""

    def __init__(self, cause: str, access: int, hint: str, rival: int = 0) -> None:
        self.cause = cause
        self.access = access  # its position in the arrays that were passed
        self.hint = hint
        self.rival = rival  # the visit that it clashes with, if any


def cell_name(name: str, element: int, shape: Sequence[int], strides: Sequence[int]) -> str:
    """Such as `a[3, 5]`, for an element that is counted from the lowest address."""
    index, rest = [0] * len(shape), element
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        if shape[axis] > 1 and strides[axis]:
            steps, rest = divmod(rest, abs(strides[axis]))
            index[axis] = steps if strides[axis] > 0 else shape[axis] - 1 - steps
    if rest or not shape:
        return f"element {element} of {name}"
    return f"{name}[{', '.join(map(str, index))}]"


class Region:
    """A run of bytes. Methods take one entry for each access that really happens."""

    def __init__(self, name: str, data: Array, address: int = 0) -> None:
        self.name = name
        self.data = data
        self.address = address  # for its alignment, and to find arrays that overlap
        self.size = data.size
        self.written = False  # whether the launch may write to it, so that it can have races
        self.cell_at: Callable[[int], str] = lambda byte: f"byte {byte} of {name}"

    def describe(self, start: int) -> str:
        """What the user calls the cell at a position that `locate` gave."""
        return self.cell_at(start)

    @staticmethod
    def at(name: str, address: int, size: int) -> Region:
        """The host's own memory at `address`, which the caller keeps alive."""
        data: Any = (ctypes.c_uint8 * size).from_address(address)
        return Region(name, np.frombuffer(data, np.uint8), address)

    def locate(self, blocks: Array, offsets: Array, size: int, align: int) -> Array:
        """Where in `data` accesses of `size` bytes by those blocks begin."""
        outside = (offsets < 0) | (offsets > self.size - size)
        if outside.any():
            first = int(outside.argmax())
            cause = f"byte {offsets[first]} of {self.name} is out of bounds (it has {self.size})"
            raise Fault(cause, first, "Check the offset and the stride against the array's size.")
        misaligned = (offsets + self.address % align) & align - 1
        if misaligned.any():
            first = int(misaligned.argmax())
            cause = f"{self.cell_at(int(offsets[first]))} is misaligned for a {align}-byte access"
            raise Fault(cause, first, f"Start it at a multiple of {align} bytes.")
        return offsets

    def gather(self, starts: Array, size: int) -> Array:
        """`size` bytes from each start, as `[access, byte]`."""
        if size.bit_count() == 1 and not np.bitwise_or.reduce(starts) & size - 1:  # much quicker
            items = self.data[: self.data.size // size * size].view(f"V{size}")
            return items.take(starts >> size.bit_length() - 1).view(np.uint8).reshape(-1, size)
        return self._windows(size)[starts].view(np.uint8).reshape(-1, size)

    def scatter(self, starts: Array, values: Array) -> None:
        size = values.shape[1]
        self._windows(size)[starts] = np.ascontiguousarray(values).view(f"V{size}")[:, 0]

    def _windows(self, size: int) -> Array:
        # One opaque item starting at every byte, so that an access of any size is one index.
        return np.ndarray((self.data.size - size + 1,), f"V{size}", self.data, strides=(1,))


class SharedRegion(Region):
    """Shared memory: each block of a batch has a copy of its own."""

    def __init__(self, name: str, size: int, blocks: int) -> None:
        self.pitch = -(-size // 128) * 128
        # All ones is NaN in every float that has one, so stale data shows in a result.
        super().__init__(name, np.full(self.pitch * blocks, 0xFF, np.uint8))
        self.size = size

    def describe(self, start: int) -> str:
        return self.cell_at(start % self.pitch)

    def locate(self, blocks: Array, offsets: Array, size: int, align: int) -> Array:
        return np.asarray(super().locate(blocks, offsets, size, align) + blocks * self.pitch)

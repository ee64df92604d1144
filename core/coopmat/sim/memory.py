"""Byte-addressed memory for many threads at once, with bounds and alignment checked."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Fault(Exception):
    """What one thread did wrong. The engine adds the thread's name and the user's line."""

    def __init__(self, cause: str, access: int, hint: str | None = None) -> None:
        self.cause = cause
        self.access = access  # its position in the arrays that were passed
        self.hint = hint


class Region:
    """A run of bytes. Methods take one entry for each access that really happens."""

    def __init__(self, name: str, data: Array, address: int = 0) -> None:
        self.name = name
        self.data = data
        self.address = address  # only its alignment matters
        self.size = data.size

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
            raise Fault(cause, first)
        misaligned = (offsets + self.address % align) & align - 1
        if misaligned.any():
            first = int(misaligned.argmax())
            cause = f"byte {offsets[first]} of {self.name} is misaligned for a {align}-byte access"
            raise Fault(cause, first)
        return offsets

    def gather(self, starts: Array, size: int) -> Array:
        """`size` bytes from each start, as `[access, byte]`."""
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

    def locate(self, blocks: Array, offsets: Array, size: int, align: int) -> Array:
        return np.asarray(super().locate(blocks, offsets, size, align) + blocks * self.pitch)

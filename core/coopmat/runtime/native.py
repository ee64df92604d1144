"""What the bindings of all drivers need: names, packed arguments and resources."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from coopmat import ir
from coopmat.dtypes import DType, f32, f64, i32, i64, u32, u64
from coopmat.errors import DeviceError

T = TypeVar("T")

_CODES = {i32: "i", u32: "I", i64: "q", u64: "Q", f32: "f", f64: "d"}


class Numbers:
    """Lays out numbers as a C struct. Each takes at least `slot` bytes."""

    def __init__(self, types: Sequence[DType], slot: int = 0) -> None:
        self._types = types
        # Each is aligned to its own size, and nothing pads the last.
        codes, self.offsets = "", []
        for dtype in types:
            codes += _CODES[dtype]
            self.offsets.append(struct.calcsize(codes) - dtype.itemsize)
            codes += "x" * (slot - dtype.itemsize)
        self._pack = struct.Struct(codes).pack
        self.size = struct.calcsize(codes)

    def pack_numbers(self, values: Sequence[Any]) -> bytes:
        try:
            return self._pack(*values)
        except (struct.error, OverflowError, TypeError):
            # `struct` refuses NumPy's bool, and numbers that a cast would wrap or make infinite.
            with np.errstate(over="ignore"):
                casts = [np.array(x).astype(t.numpy).item() for x, t in zip(values, self._types)]
            return self._pack(*casts)


class Parameters(Numbers):
    """Lays out a launch's arguments as a C struct: the kernel's params, then `extra` scalars."""

    def __init__(self, kernel: ir.Kernel, extra: Sequence[DType] = ()) -> None:
        params = kernel.params
        self._arrays = [i for i, param in enumerate(params) if isinstance(param, ir.Memory)]
        self.types = [None if isinstance(p, ir.Memory) else p.value.dtype for p in params]
        super().__init__([*(dtype or u64 for dtype in self.types), *extra])

    def pack(self, arguments: Sequence[Any]) -> bytes:
        values = list(arguments)
        for position in self._arrays:
            values[position] = values[position].base
        return self.pack_numbers(values)

    def only(self, indices: Sequence[int]) -> Numbers:
        """A struct of just those, for the values that a bound program is given."""
        return Numbers([self._types[i] for i in indices])


class Owner:
    """Calls `release(*resource)` when it is collected."""

    def __init__(self, release: Callable[..., object], *resource: Any) -> None:
        # Not at exit: the user's exit handlers may still read it, and the driver frees it anyway.
        weakref.finalize(self, _release, os.getpid(), release, *resource).atexit = False


def _release(process: int, release: Callable[..., object], *resource: Any) -> None:
    if os.getpid() == process:  # a forked child shares the open device, and would free the parent's
        release(*resource)


def with_room(allocate: Callable[[], T]) -> T:
    """Tries again after a `DeviceError`, as dead arrays in reference cycles may hold the memory."""
    with contextlib.suppress(DeviceError):
        return allocate()
    gc.collect()
    return allocate()


def device_index(name: str, count: int, hint: str) -> int:
    """The number in a name like "gpu:1", which is 0 if it is left out and must be below `count`."""
    kind, colon, number = name.partition(":")
    if colon and not re.fullmatch("[0-9]{1,9}", number):
        raise DeviceError(f"there is no device {name!r}", hint=f"Name one by number: {kind}:0.")
    if (index := int(number or 0)) >= count:
        shown = f"{count} GPU{'s' * (count != 1)}"
        raise DeviceError(f"there is no {kind}:{index}: the driver shows {shown}", hint=hint)
    return index

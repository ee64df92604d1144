"""What the bindings of all drivers need: packed arguments, and resources that free themselves."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coopmat import ir
from coopmat.dtypes import DType, f32, f64, i32, i64, u32, u64

_CODES = {i32: "i", u32: "I", i64: "q", u64: "Q", f32: "f", f64: "d"}


class Numbers:
    """Lays out numbers as a C struct."""

    def __init__(self, types: Sequence[DType]) -> None:
        self._types = types
        # Each is aligned to its own size, and nothing pads the last.
        codes = "".join(_CODES[dtype] for dtype in self._types)
        self._pack = struct.Struct(codes).pack
        self.size = struct.calcsize(codes)
        self.offsets = [
            struct.calcsize(codes[: i + 1]) - dtype.itemsize for i, dtype in enumerate(self._types)
        ]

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
        types = [u64 if isinstance(p, ir.Memory) else p.value.dtype for p in params]
        super().__init__([*types, *extra])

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
        weakref.finalize(self, release, *resource).atexit = False

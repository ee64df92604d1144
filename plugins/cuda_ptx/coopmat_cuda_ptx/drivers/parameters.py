"""Lays out a launch's arguments as the kernel's `.param` list declares them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir

_CODES = {cm.i32: "i", cm.u32: "I", cm.i64: "q", cm.u64: "Q", cm.f32: "f", cm.f64: "d"}


class Parameters:
    def __init__(self, kernel: ir.Kernel) -> None:
        params = kernel.params
        self._arrays = [i for i, param in enumerate(params) if isinstance(param, ir.Memory)]
        self._types = [cm.u64 if isinstance(p, ir.Memory) else p.value.dtype for p in params]
        # PTX aligns each to its own size, as `struct` does. Neither pads after the last.
        codes = "".join(_CODES[dtype] for dtype in self._types)
        self._pack = struct.Struct(codes).pack
        self.size = struct.calcsize(codes)
        self.offsets = [
            struct.calcsize(codes[: i + 1]) - dtype.itemsize for i, dtype in enumerate(self._types)
        ]

    def pack(self, arguments: Sequence[Any]) -> bytes:
        values = list(arguments)
        for position in self._arrays:
            values[position] = values[position].base
        try:
            return self._pack(*values)
        except (struct.error, OverflowError, TypeError):
            # `struct` refuses NumPy's bool, and numbers that a cast would wrap or make infinite.
            with np.errstate(over="ignore"):
                casts = [np.array(x).astype(t.numpy).item() for x, t in zip(values, self._types)]
            return self._pack(*casts)

"""Arrays in the middle of larger ones, so that a read or a write past an edge shows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

import coopmat as cm

Values = NDArray[Any]

ALIGNED = 256  # bytes: as well as any allocator aligns
_CANARY = 0x5B  # as each byte of any type, a finite number that no case expects


@dataclass(frozen=True)
class Place:
    """How an array lies in memory."""

    order: Literal["row", "col"] = "row"
    stride: Literal["tight", "padded", "odd", "spread", "backwards"] = "tight"
    start: Literal["aligned", "offset"] = "aligned"
    packed: bool = False  # 4-bit types lie two to a byte

    def __str__(self) -> str:
        return f"{self.order}-{self.stride}-{self.start}" + "-packed" * self.packed

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axes = list(range(len(shape)))[::-1]
        if self.order == "col":
            axes[:2] = axes[:2][::-1]
        strides, step = [0] * len(shape), 2 if self.stride == "spread" else 1
        for axis in axes:
            strides[axis] = -step if self.stride == "backwards" else step
            step *= max(shape[axis], 1)
            step = {"padded": step + 32 - step % -32, "odd": step + 1 | 1}.get(self.stride, step)
        return tuple(strides)


PLAIN = Place()


def stored(dtype: cm.DType) -> cm.DType:
    """The type of an array that holds such values."""
    return cm.f32 if dtype is cm.tf32 else dtype


def canary(dtype: cm.DType) -> Values:
    byte = _CANARY & (1 << min(dtype.bits, 8)) - 1
    return np.full(dtype.itemsize, byte, np.uint8).view(dtype.numpy)


def has_nan(dtype: cm.DType) -> bool:
    return dtype.is_float and dtype.specials != "none"


def poison(dtype: cm.DType) -> Values:
    """What spoils any result that it gets into: NaN, or failing that the largest value."""
    return np.array([math.nan if has_nan(dtype) else dtype.max]).astype(dtype.numpy)


class Buffer:
    """`array` is what a kernel is given. All of its surroundings are on the device with it."""

    def __init__(
        self, values: Values, dtype: cm.DType, place: Place, output: bool, device: cm.Device | None
    ) -> None:
        self.dtype, self.shape, self.output = dtype, values.shape, output
        self.strides = place.strides(self.shape)
        self._packed = place.packed and dtype.bits == 4
        reach = sum(max(n - 1, 0) * abs(step) for n, step in zip(self.shape, self.strides))
        # Room for a whole fragment to overrun, so that a broken store is seen and does no harm.
        margin = cm.cdiv(64 * max(map(abs, self.strides[-2:])) + 1, 2 * ALIGNED) * 2 * ALIGNED
        self._first = margin + (place.start == "offset") * (1 + self._packed)
        self._first += reach * (place.stride == "backwards")

        filler = canary(dtype) if output else poison(dtype)
        self._before = np.repeat(filler, 2 * margin + 2 * cm.cdiv(reach + 3, 2))
        self._window(self._before)[...] = values
        host = self._before
        if self._packed:
            host = host.view(np.uint8)[::2] & 15 | host.view(np.uint8)[1::2] << 4
        self._whole = cm.Array.of(_aligned(host))
        if device and not (moved := device.array(host)).on_host:
            self._whole = moved
        if self._packed:
            self._whole = cm.packed(self._whole, dtype)
        self.array: Any = self._whole.viewed(self.shape, self.strides, self._first)

    def _window(self, flat: Values) -> Values:
        bits = flat.view(f"u{flat.itemsize}")[self._first :]
        return as_strided(bits, self.shape, [s * flat.itemsize for s in self.strides]).view(
            flat.dtype
        )

    def read(self) -> Values:
        return self._window(self._whole.numpy()).copy()

    def strays(self) -> list[tuple[int, int]]:
        """The cells that changed and must not have, as (line, place in it) from the corner."""
        bits = f"u{self.dtype.itemsize}"
        changed = self._whole.numpy().view(bits) != self._before.view(bits)
        if self.output:
            self._window(changed)[...] = False
        pitch = max(*map(abs, self.strides[-2:]), 1)
        return [divmod(int(at) - self._first, pitch) for at in np.flatnonzero(changed)]


def _aligned(values: Values) -> Values:
    raw = np.empty(values.nbytes + ALIGNED, np.uint8)
    copy = raw[-raw.ctypes.data % ALIGNED :][: values.nbytes].view(values.dtype)
    copy[...] = values
    return copy

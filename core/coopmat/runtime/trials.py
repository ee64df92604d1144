"""Runs, checks and times one candidate of a tuning, on copies of all that it would write."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coopmat.dtypes import u8
from coopmat.language.signature import ALIGNMENT
from coopmat.runtime import staging
from coopmat.runtime.array import Array
from coopmat.runtime.device import Accelerator, Device
from coopmat.runtime.step import Step

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 100, 0.05


class _Copy:
    """One copy of all the bytes that some overlapping arrays span, so that they still overlap."""

    def __init__(self, arrays: Sequence[Array], device: Device) -> None:
        self.start = min(array.base for array in arrays)
        size = max(array.base + array.span_bytes for array in arrays) - self.start
        span = replace(arrays[0], address=self.start, shape=(size,), strides=(1,), packed=False)
        self.before = replace(span, dtype=u8).numpy()
        self.memory = device.empty(size + 2 * ALIGNMENT, u8)
        self.skip = (self.start - self.memory.address) % ALIGNMENT
        self.device = device

    def restore(self) -> None:
        place = self.memory[self.skip : self.skip + self.before.size]
        if isinstance(self.device, Accelerator):
            self.device.upload(place.address, self.before.ctypes.data, place.size)
        else:
            np.copyto(place.numpy(), self.before)

    def of(self, array: Array) -> Array:
        address = self.memory.address + self.skip + array.address - self.start
        view = replace(self.memory, address=address, shape=array.shape, strides=array.strides)
        return replace(view, dtype=array.dtype, packed=array.packed, writable=array.writable)


class Trial:
    def __init__(self, steps: Sequence[Step], outputs: Mapping[str, Array], device: Device) -> None:
        self.device = device
        targets = [x for step in steps for x in step.variant.written(step.arguments).values()]
        given = [*outputs.values(), *(x for step in steps for x in step.arguments)]
        arrays = [x for x in given if isinstance(x, Array) and x.size]
        written = set(map(id, targets))
        self._copies: list[_Copy] = []
        self._moved: dict[int, Array] = {}
        for on_host in (True, False):
            placed = {i: x for i, x in enumerate(arrays) if x.on_host is on_host}
            for positions in staging.overlapping(placed):
                group = [arrays[i] for i in positions]
                # Host arrays are moved to a GPU once, so that the copying is not what is timed.
                far = on_host and isinstance(device, Accelerator)
                if far or any(id(x) in written for x in group):
                    copy = _Copy(group, device)
                    copy.restore()
                    self._moved |= {id(x): copy.of(x) for x in group}
                    self._copies += [copy] if any(id(x) in written for x in group) else []
        self._steps = [
            step._replace(
                given=dict(zip(step.given, self._on_copies(step.given.values()))),
                captured=self._on_copies(step.captured),
            )
            for step in steps
        ]

    def _on_copies(self, arguments: Iterable[Any]) -> list[Any]:
        return [self._moved.get(id(x), x) for x in arguments]

    def run(self) -> float:
        """Seconds for one run, from the arrays as the caller gave them."""
        for copy in self._copies:
            copy.restore()
        self.device.synchronize()
        start = time.perf_counter()
        for step in self._steps:
            step.run(self.device, None)
        self.device.synchronize()
        return time.perf_counter() - start

    def best_time(self) -> float:
        start, times = time.perf_counter(), [self.run() for _ in range(_LEAST_RUNS)]
        while len(times) < _MOST_RUNS and time.perf_counter() - start < _SECONDS:
            times.append(self.run())
        return min(times)

    def values(self, array: Array) -> NDArray[Any]:
        """What the last run left in one of the steps' arrays."""
        return self._moved.get(id(array), array).numpy().copy()

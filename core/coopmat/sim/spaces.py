"""Address spaces, as spans of addresses over the engine's regions, for the emulators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from coopmat.sim.engine import Engine
from coopmat.sim.memory import Array, Region

_HINT = "Check the offset and the stride against the array's size."


class Span(NamedTuple):
    """The addresses that one region takes up in an address space."""

    space: str
    start: int
    size: int
    region: Region
    own: Array | int = 0  # where each thread's copy of private memory begins


class Spaces:
    """All that a batch of blocks can address. A space of None means generic addresses."""

    def __init__(self, engine: Engine, spans: Mapping[str | None, Sequence[Span]]) -> None:
        self.engine = engine
        self._spans = spans

    def parts(
        self, space: str | None, addresses: Array, size: int, mask: Array
    ) -> Iterator[tuple[Region, Array, Array]]:
        """Each region that is accessed, with the offsets into it and the threads that go there."""
        for span in self._spans[space]:
            offsets = addresses - span.start
            inside = mask & (offsets >= 0) & (offsets <= span.size - size)
            if inside.any():
                yield span.region, offsets + span.own, inside
                mask = mask & ~inside
                if not mask.any():
                    return
        if mask.any():
            addresses, mask = np.broadcast_arrays(addresses, mask)
            self.engine.fail(self._outside(space, int(addresses[mask][0]), size), mask, _HINT)

    def holder(self, space: str, addresses: Array, size: int, mask: Array) -> tuple[Region, Array]:
        """The one region with all of an agent's accesses, and the offsets. `mask` is to blame."""
        low, high = int(addresses.min()), int(addresses.max())
        spans = [span for span in self._spans[space] if 0 <= low - span.start <= span.size - size]
        if not (span := next((x for x in spans if high - x.start <= x.size - size), None)):
            self.engine.fail(self._outside(space, high if spans else low, size), mask, _HINT)
        return span.region, addresses - span.start

    def _outside(self, space: str | None, address: int, size: int) -> str:
        cause = f"an access of {size} bytes at {space or 'generic'} address {address:#x}"
        if not (spans := self._spans[space]):
            return f"{cause} is out of bounds: the kernel has no such memory"
        near = min(spans, key=lambda w: max(w.start - address, address - w.start - w.size))
        place = f"byte {address - near.start} of {near.region.name}, which has {near.size}"
        return f"{cause} is out of bounds: that is {place}"

    def load(
        self, space: str | None, addresses: Array, dtype: Any, width: int, mask: Array, align: int
    ) -> Array:
        """`[block, thread, width]`. Threads that are masked off get zeros."""
        size, out = np.dtype(dtype).itemsize * width, None
        for region, offsets, threads in self.parts(space, addresses, size, mask):
            loaded = self.engine.load(region, offsets, dtype, width, threads, align)
            out = loaded if out is None else np.where(threads[..., None], loaded, out)
        return np.zeros((*self.engine.shape, width), dtype) if out is None else out

    def store(
        self, space: str | None, addresses: Array, values: Array, mask: Array, align: int
    ) -> None:
        size = values.itemsize * values.shape[-1]
        for region, offsets, threads in self.parts(space, addresses, size, mask):
            self.engine.store(region, offsets, values, threads, align)

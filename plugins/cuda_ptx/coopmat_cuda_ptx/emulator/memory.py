"""PTX's state spaces, as windows of addresses onto the engine's regions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from coopmat.sdk import Engine, Region
from coopmat_cuda_ptx.emulator.parser import Variable
from coopmat_cuda_ptx.emulator.scalars import Array

# Where each space lies among generic addresses: above all of the host's, which are the global ones.
GENERIC = {"global": 0, "shared": 1 << 60, "local": 1 << 61}


def aligned(offset: int, align: int) -> int:
    return -(-offset // align) * align


class Placement:
    """Gives each variable that a kernel names an address in its space."""

    def __init__(self) -> None:
        self.addresses: dict[Variable, int] = {}
        self.globals: list[Region] = []
        self._end = 0

    def address(self, variable: Variable) -> int:
        if variable in self.addresses:
            return self.addresses[variable]
        if variable.size is None:  # every dynamic array is the same memory, after the static ones
            address = 1 << 24
        elif variable.space == "global":
            buffer = np.zeros(variable.size + variable.align, np.uint8)
            address = aligned(buffer.ctypes.data, variable.align)
            data = buffer[address - buffer.ctypes.data :][: variable.size]
            data[: len(variable.initial)] = list(variable.initial)
            self.globals.append(Region(variable.name, data, address))
        else:  # with a gap before it, and no more alignment than was asked for
            address = aligned(self._end + 1024, 2 * variable.align) + variable.align
            self._end = address + variable.size
        self.addresses[variable] = address
        return address

    def static_shared_bytes(self) -> int:
        return sum(v.size or 0 for v in self.addresses if v.space == "shared")


class Window(NamedTuple):
    space: str
    start: int
    size: int
    region: Region
    own: Array | int = 0  # where each thread's copy of a local variable begins


class Memory:
    """All that a batch of blocks can address. A space of None means generic addresses."""

    def __init__(
        self, engine: Engine, placement: Placement, arguments: Iterable[Region], dynamic_bytes: int
    ) -> None:
        self.engine = engine
        windows = [Window("global", r.address, r.size, r) for r in (*arguments, *placement.globals)]
        threads = np.arange(np.prod(engine.shape)).reshape(engine.shape)
        for variable, start in placement.addresses.items():
            size = dynamic_bytes if variable.size is None else variable.size
            if variable.space == "shared":
                if all(window.start != start for window in windows):
                    shared = engine.shared(variable.name, size)
                    shared.address = start
                    windows.append(Window("shared", start, size, shared))
            elif variable.space != "global":  # the parameters of a call are local too
                pitch = aligned(size, 16)
                local = Region(variable.name, np.full(threads.size * pitch, 0xFF, np.uint8), start)
                windows.append(Window("local", start, size, local, threads * pitch))
        self._windows: dict[str | None, Sequence[Window]] = {
            space: [window for window in windows if window.space == space] for space in GENERIC
        }
        self._windows[None] = [w._replace(start=w.start + GENERIC[w.space]) for w in windows]

    def parts(
        self, space: str | None, addresses: Array, size: int, mask: Array
    ) -> Iterator[tuple[Region, Array, Array]]:
        """Each region that is accessed, with the offsets into it and the threads that go there."""
        for window in self._windows[space]:
            offsets = addresses - window.start
            inside = mask & (offsets >= 0) & (offsets <= window.size - size)
            if inside.any():
                yield window.region, offsets + window.own, inside
                mask = mask & ~inside
                if not mask.any():
                    return
        if mask.any():
            addresses, mask = np.broadcast_arrays(addresses, mask)
            self.engine.fail(self._outside(space, int(addresses[mask][0]), size), mask)

    def _outside(self, space: str | None, address: int, size: int) -> str:
        cause = f"an access of {size} bytes at {space or 'generic'} address {address:#x}"
        if not (windows := self._windows[space]):
            return f"{cause} is out of bounds: the kernel has no such memory"
        near = min(windows, key=lambda w: max(w.start - address, address - w.start - w.size))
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

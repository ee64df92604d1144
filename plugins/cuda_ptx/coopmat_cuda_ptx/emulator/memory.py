"""PTX's state spaces, as windows of addresses onto the engine's regions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from coopmat.sdk import Engine, Region, Spaces, Span
from coopmat_cuda_ptx.emulator.parser import Variable
from coopmat_cuda_ptx.emulator.scalars import Array

# Where each space lies among generic addresses: above all of the host's, which are the global ones.
GENERIC = {"global": 0, "shared": 1 << 60, "local": 1 << 61, "param": 1 << 62}
PARAMETERS = 0x1000  # where a kernel's own begin in their space
# A shared address has the block's rank in its cluster from this bit up, as on the chip.
RANK_BIT = 24


def aligned(offset: int, align: int) -> int:
    return -(-offset // align) * align


class Placement:
    """Gives each variable that a kernel names an address in its space."""

    def __init__(self, shared: Iterable[Variable]) -> None:
        self.addresses: dict[Variable, int] = {}
        self.globals: list[Region] = []
        self._end = 0
        for variable in shared:
            if variable.size is not None:
                self.address(variable)
        self._dynamic = aligned(self._end, 1024) + 1024

    def address(self, variable: Variable) -> int:
        if variable in self.addresses:
            return self.addresses[variable]
        if variable.size is None:  # every dynamic array is the same memory, after the static ones
            address = self._dynamic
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


class Memory(Spaces):
    """All that a batch of blocks can address. A space of None means generic addresses."""

    def __init__(
        self,
        engine: Engine,
        placement: Placement,
        arguments: Iterable[Region],
        dynamic_bytes: int,
        ranks: Array,
    ) -> None:
        self.home = ranks << RANK_BIT  # what each block's own shared addresses have added
        windows = [Span("global", r.address, r.size, r) for r in (*arguments, *placement.globals)]
        threads = np.arange(np.prod(engine.shape)).reshape(engine.shape)
        for variable, start in placement.addresses.items():
            size = dynamic_bytes if variable.size is None else variable.size
            if variable.space == "shared":
                if all(window[:2] != ("shared", start) for window in windows):
                    shared = engine.shared(variable.name, size)
                    shared.address = start
                    windows.append(Span("shared", start, size, shared))
            elif variable.space != "global":  # the parameters of a call are local too
                pitch = aligned(size, 16)
                local = Region(variable.name, np.full(threads.size * pitch, 0xFF, np.uint8), start)
                windows.append(Span("local", start, size, local, threads * pitch))
        spans: dict[str | None, Sequence[Span]] = {
            space: [window for window in windows if window.space == space] for space in GENERIC
        }
        spans[None] = [w._replace(start=w.start + GENERIC[w.space]) for w in windows]
        super().__init__(engine, spans)

    def parts(
        self, space: str | None, addresses: Array, size: int, mask: Array
    ) -> Iterator[tuple[Region, Array, Array]]:
        if space in ("shared", None) and self.home.any():
            home = self.home + (0 if space else GENERIC["shared"])
            own = addresses >> RANK_BIT == home >> RANK_BIT
            addresses = addresses - own * self.home
        return super().parts(space, addresses, size, mask)

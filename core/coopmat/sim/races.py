"""Finds accesses to shared memory that no barrier or wait puts in order.

The engine runs all threads in lock step, which would hide every race. So each piece of shared
memory remembers its last write and the reads since, and each access is checked against them.
"""

from __future__ import annotations

import math

import numpy as np

from coopmat.errors import Location
from coopmat.sim.memory import Array, Fault, SharedRegion

_NEVER = 0
_IN_FLIGHT = np.iinfo(np.int32).max


class Clock:
    """Numbers the accesses of a batch of blocks, and knows when each warp last synchronised."""

    def __init__(self, blocks: int, warps: int, lanes: int) -> None:
        self.lanes = lanes
        self.locations: list[Location | None] = [None]  # by time
        self.block_synced = np.zeros(blocks, np.int32)
        self.warp_synced = np.zeros((blocks, warps), np.int32)

    def tick(self, location: Location | None) -> int:
        self.locations.append(location)
        return len(self.locations) - 1

    def unordered(self, time: Array, other: Array, blocks: Array, threads: Array) -> Array:
        """Whether what thread `other` did at `time` may still be going on for these threads."""
        recent = (time > self.block_synced[blocks]) & (other != threads)
        if not recent.any():
            return recent
        warps = threads // self.lanes
        return recent & ((other // self.lanes != warps) | (time > self.warp_synced[blocks, warps]))


class Shadow:
    """The history of one shared region, kept for pieces as small as its smallest access."""

    def __init__(self, region: SharedRegion, clock: Clock) -> None:
        self.region = region
        self.clock = clock
        self.piece = 16
        pieces = region.data.size // self.piece
        self.write_time, self.read_time = np.zeros((2, pieces), np.int32)
        # Readers since the last block barrier, as a range: if its two ends are in order with a
        # later writer then they are in its warp, and so is every reader between them.
        self.writer, self.first_reader, self.last_reader = np.zeros((3, pieces), np.int16)

    def read(self, starts: Array, size: int, blocks: Array, threads: Array, time: int) -> None:
        pieces, blocks, threads = self._pieces(starts, size), blocks[:, None], threads[:, None]
        written = self.write_time[pieces]
        self._refuse(written == _NEVER, "is read before anything was written to it", pieces)
        self._after_write(pieces, written, blocks, threads, "read")
        fresh = self.read_time[pieces] <= self.clock.block_synced[blocks]
        first = np.where(fresh, threads, np.minimum(self.first_reader[pieces], threads))
        last = np.where(fresh, threads, np.maximum(self.last_reader[pieces], threads))
        # Accesses come in order of thread, and of equal indices the last assignment stays.
        self.first_reader[pieces[::-1].ravel()] = first[::-1].ravel()
        self.last_reader[pieces.ravel()] = last.ravel()
        self.read_time[pieces] = time

    def write(
        self, starts: Array, size: int, blocks: Array, threads: Array, time: int, *, later: bool
    ) -> None:
        """Records a write. With `later` it is an asynchronous one, which `land` completes."""
        pieces, blocks, threads = self._pieces(starts, size), blocks[:, None], threads[:, None]
        self._after_write(pieces, self.write_time[pieces], blocks, threads, "written")
        read = self.read_time[pieces]
        for reader in (self.first_reader[pieces], self.last_reader[pieces]):
            racing = self.clock.unordered(read, reader, blocks, threads)
            self._race(racing, pieces, "written", "read", reader, read)
        self.writer[pieces] = threads
        self.write_time[pieces] = _IN_FLIGHT if later else time
        rival = self.writer[pieces]
        self._race(rival != threads, pieces, "written", "written", rival, np.full_like(read, time))

    def land(self, starts: Array, size: int, time: int) -> None:
        pieces = self._pieces(starts, size)
        self.write_time[pieces] = time

    def _after_write(
        self, pieces: Array, written: Array, blocks: Array, threads: Array, verb: str
    ) -> None:
        early = f"is {verb} before the asynchronous copy into it was waited for"
        self._refuse(written == _IN_FLIGHT, early, pieces)
        writer = self.writer[pieces]
        racing = self.clock.unordered(written, writer, blocks, threads)
        self._race(racing, pieces, verb, "written", writer, written)

    def _race(
        self, racing: Array, pieces: Array, verb: str, past: str, other: Array, time: Array
    ) -> None:
        if racing.any():
            at = np.unravel_index(racing.argmax(), racing.shape)
            warp, lane = divmod(int(other[at]), self.clock.lanes)
            where = self.clock.locations[time[at]]
            self._refuse(
                racing,
                f"is in a race: it is {verb} here and was {past} by warp {warp}, lane {lane}",
                pieces,
                f"The other access:\n  {where}\nPut cm.barrier() between the two.",
            )

    def _refuse(self, wrong: Array, what: str, pieces: Array, hint: str | None = None) -> None:
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            byte = int(pieces[at]) * self.piece % self.region.pitch
            raise Fault(f"byte {byte} of {self.region.name} {what}", int(at[0]), hint)

    def _pieces(self, starts: Array, size: int) -> Array:
        finer = math.gcd(self.piece, size, int(np.bitwise_or.reduce(starts)))
        if finer < self.piece:
            for name in ("write_time", "read_time", "writer", "first_reader", "last_reader"):
                setattr(self, name, np.repeat(getattr(self, name), self.piece // finer))
            self.piece = finer
        return starts[:, None] // self.piece + np.arange(size // self.piece)

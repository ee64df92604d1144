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
        warps = threads // self.lanes
        apart = (other // self.lanes != warps) | (time > self.warp_synced[blocks, warps])
        return np.asarray(recent & apart)


class _Visits:
    """For each piece, when it was last visited in one way, and by whom since a block barrier.

    The visitors are kept as a range. If its two ends are in order with a later access then they
    are in that one's warp, and so is every visitor between them.
    """

    def __init__(self, past: str, pieces: int) -> None:
        self.past = past  # what the visitors did, for a message
        self.time: Array = np.zeros(pieces, np.int32)
        self.first: Array = np.zeros(pieces, np.int16)
        self.last: Array = np.zeros(pieces, np.int16)

    def add(self, pieces: Array, threads: Array, time: int, fresh: Array | bool) -> None:
        first = np.where(fresh, threads, np.minimum(self.first[pieces], threads))
        last = np.where(fresh, threads, np.maximum(self.last[pieces], threads))
        # Accesses come in order of thread, and of equal indices the last assignment stays.
        self.first[pieces[::-1].ravel()] = first[::-1].ravel()
        self.last[pieces.ravel()] = last.ravel()
        self.time[pieces] = time

    def split(self, parts: int) -> None:
        self.time, self.first, self.last = (
            np.repeat(x, parts) for x in (self.time, self.first, self.last)
        )


class Shadow:
    """The history of one shared region, kept for pieces as small as its smallest access."""

    def __init__(self, region: SharedRegion, clock: Clock) -> None:
        self.region = region
        self.clock = clock
        self.piece = 16
        count = region.data.size // self.piece
        self.visits = {"read": _Visits("read", count), "write": _Visits("written", count)}

    def access(
        self, kind: str, starts: Array, size: int, blocks: Array, threads: Array, time: int
    ) -> None:
        """Checks and records a "read", "write" or "atomic", or a write that `land`s "later"."""
        pieces, blocks, threads = self._pieces(starts, size), blocks[:, None], threads[:, None]
        verb, writes = "read" if kind == "read" else "written", self.visits["write"]
        written = writes.time[pieces]
        early = f"is {verb} before the asynchronous copy into it was waited for"
        self._refuse(written == _IN_FLIGHT, early, pieces)
        if kind in ("read", "atomic"):
            self._refuse(written == _NEVER, "is read before anything was written to it", pieces)
        # Reads do not race with each other, and nor do atomics.
        for other, visits in self.visits.items():
            if other != kind or kind == "write":
                self._check(visits, verb, pieces, blocks, threads)
        if kind in ("write", "later"):
            writes.add(pieces, threads, time, True)
            self._check(writes, verb, pieces, blocks, threads)  # two threads in this one access
            if kind == "later":
                writes.time[pieces] = _IN_FLIGHT
            return
        if kind not in self.visits:
            self.visits[kind] = _Visits("written", len(writes.time))
        visits = self.visits[kind]
        visits.add(pieces, threads, time, visits.time[pieces] <= self.clock.block_synced[blocks])

    def land(self, starts: Array, size: int, time: int) -> None:
        pieces = self._pieces(starts, size)
        self.visits["write"].time[pieces] = time

    def _check(
        self, visits: _Visits, verb: str, pieces: Array, blocks: Array, threads: Array
    ) -> None:
        time = visits.time[pieces]
        if not (time > self.clock.block_synced[blocks]).any():
            return
        for other in (visits.first[pieces], visits.last[pieces]):
            racing = self.clock.unordered(time, other, blocks, threads)
            if racing.any():
                at = np.unravel_index(racing.argmax(), racing.shape)
                warp, lane = divmod(int(other[at]), self.clock.lanes)
                rival = f"{visits.past} by warp {warp}, lane {lane}"
                what = f"is in a race: it is {verb} here and was {rival}"
                where = self.clock.locations[time[at]]
                self._refuse(
                    racing,
                    what,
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
            for visits in self.visits.values():
                visits.split(self.piece // finer)
            self.piece = finer
        return np.asarray(starts[:, None] // self.piece + np.arange(size // self.piece))

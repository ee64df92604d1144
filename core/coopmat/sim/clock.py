"""Which accesses are in order with which.

A visit is a thread's number in the whole grid and the time of its access, in one integer.
"""

from __future__ import annotations

import numpy as np

from coopmat.errors import Location
from coopmat.sim.memory import Array

NEVER = 0
TIME = (1 << 32) - 1  # the bits of a visit that hold its time


class Clock:
    """Numbers the accesses of a launch, and knows when the running warps last synchronised."""

    def __init__(self, warps: int, lanes: int) -> None:
        self.warps = warps
        self.lanes = lanes
        self.threads = warps * lanes
        self.locations: list[Location | None] = [None]  # by time
        self.start(0, 0)

    def start(self, first: int, count: int) -> None:
        """Moves on to a batch of `count` blocks."""
        self.first = first
        self.block_synced = np.zeros(count, np.int64)
        self.warp_synced = np.zeros((count, self.warps), np.int64)
        self.warp_met = np.zeros((count, self.warps), np.int64)  # in any warp-wide operation

    @property
    def now(self) -> int:
        return len(self.locations) - 1

    def tick(self, location: Location | None) -> int:
        self.locations.append(location)
        return self.now

    def visits(self, blocks: Array, threads: Array, time: int) -> Array:
        return np.asarray(((blocks + self.first) * self.threads + threads) << 32 | time)

    def recent(self, visits: Array, blocks: Array, one_block: bool) -> Array:
        """Whether no barrier of those blocks has come since. Nothing orders two blocks."""
        since = visits & TIME > self.block_synced[blocks]
        if not one_block:
            since |= (visits != NEVER) & ((visits >> 32) // self.threads != blocks + self.first)
        return np.asarray(since)

    def apart(self, visits: Array, blocks: Array, threads: Array, synced: Array) -> Array:
        """Whether those were by other threads, and not by this warp before it was `synced`."""
        other, warps = (visits >> 32) - (blocks + self.first) * self.threads, threads // self.lanes
        unsynced = (other // self.lanes != warps) | (visits & TIME > synced[blocks, warps])
        return np.asarray((other != threads) & unsynced)

"""Leads diverging threads through code that has jumps, for the emulators of emitted text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from coopmat.sim.engine import Engine
from coopmat.sim.memory import Array


def meeting_points(jumps: Sequence[tuple[int, int]]) -> list[float]:
    """For each `(position, target)`, where all others must get before those who took it go on.

    Threads that `continue` early wait for the rest at the loop's last jump back.
    """
    last = {target: position for position, target in sorted(jumps)}
    return [target if target > position else last[target] + 0.5 for position, target in jumps]


class Scheduler:
    """Always runs the threads that are furthest behind, so those that parted meet again."""

    def __init__(self, engine: Engine, mask: Array, end: int) -> None:
        self.engine = engine
        self.end = end  # threads that are sent here have exited
        self.waiting: dict[tuple[float, int], Array] = {(0, 0): mask}

    def __iter__(self) -> Iterator[tuple[Array, int]]:
        """The next threads to run, and their position. The caller sends them on."""
        while self.waiting:
            key = min(self.waiting)
            yield self.waiting.pop(key), key[1]

    def send(self, threads: Array, meets_at: float, position: int) -> None:
        if position == self.end:
            self.engine.exited |= threads
        elif threads.any():
            key = meets_at, position
            threads = self.waiting[key] | threads if key in self.waiting else threads
            # A mask of all threads is a single entry, which keeps uniform values uniform.
            self.waiting[key] = np.ones((1, 1), bool) if threads.all() else threads

"""Leads diverging threads through code that has jumps, for the emulators of emitted text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from coopmat.sim.engine import Engine
from coopmat.sim.memory import Array


def meeting_points(jumps: Sequence[tuple[int, int]]) -> list[float]:
    """For each `(position, target)`, where all others must get before those who took it go on.

    Threads that `continue` early wait for the rest at the loop's last jump back.
    """
    last = {target: position for position, target in sorted(jumps)}
    return [target if target > position else last[target] + 0.5 for position, target in jumps]


class Watchdog:
    """Reports a loop that has come round with nothing changed, as it then will for ever.

    It looks at one turn each time that the count of turns doubles, so it costs next to nothing.
    """

    def __init__(self, engine: Engine, state: Callable[[], Iterable[Array]]) -> None:
        self._engine = engine
        self._state = state  # all that the threads hold
        self._turns = self._stores = 0
        self._before: tuple[object, list[Array]] | None = None

    def visit(self, place: object, mask: Array) -> None:
        self._turns += 1
        if self._turns >= 64 and self._turns.bit_count() == 1:
            self._before = place, [mask, *self._state()]
            self._stores = self._engine.watch_memory()
        elif self._before and self._before[0] == place:
            before, now, self._before = self._before[1], [mask, *self._state()], None
            same = (x is y or x.tobytes() == y.tobytes() for x, y in zip(before, now))
            if self._stores == self._engine.changes and len(before) == len(now) and all(same):
                self._engine.fail(
                    "deadlock: this loop waits for something that no running thread changes",
                    mask,
                    "Wait for other warps with cm.barrier(), and for other blocks with a second "
                    "launch: a thread that waits in a loop may keep them from running.",
                )


class Scheduler:
    """Always runs the threads that are furthest behind, so those that parted meet again."""

    def __init__(
        self,
        engine: Engine,
        mask: Array,
        end: int,
        state: Callable[[], Iterable[Array]] | None = None,
    ) -> None:
        """With `state`, which gives all the registers, a deadlock is reported."""
        self._watchdog = state and Watchdog(engine, state)
        self.engine = engine
        self.end = end  # threads that are sent here have exited
        self.waiting: dict[tuple[float, int], Array] = {(0, 0): mask}

    def __iter__(self) -> Iterator[tuple[Array, int]]:
        """The next threads to run, and their position. The caller sends them on."""
        while self.waiting:
            key = min(self.waiting)
            mask = self.waiting.pop(key)
            if self._watchdog:
                self._watchdog.visit(key, mask)
            yield mask, key[1]

    def send(self, threads: Array, meets_at: float, position: int) -> None:
        if position == self.end:
            self.engine.exited |= threads
        elif threads.any():
            key = meets_at, position
            threads = self.waiting[key] | threads if key in self.waiting else threads
            # A mask of all threads is a single entry, which keeps uniform values uniform.
            self.waiting[key] = np.ones((1, 1), bool) if threads.all() else threads

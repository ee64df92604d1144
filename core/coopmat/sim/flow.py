"""Leads diverging threads through code that has jumps, for the emulators of emitted text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from coopmat.errors import Location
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


class Hold(NamedTuple):
    """Threads that cannot pass an instruction yet, and what the one at `[block, thread]` lacks."""

    threads: Array
    reason: Callable[[int, int], str]
    patience: int = 1  # how often the wait may time out, with nothing else going on


class Scheduler:
    """Always runs the threads that are furthest behind, so those that parted meet again.

    A warp with a parked thread sleeps until no other can run. Then all try again.
    """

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
        self.parked: dict[int, tuple[Hold, Location | None]] = {}
        self.timed_out = False  # whether those now running have waited, and nothing else can run
        self._woken: set[tuple[float, int]] = set()
        self._changes, self._idle_rounds = -1, 0

    def __iter__(self) -> Iterator[tuple[Array, int]]:
        """The next threads to run, and their position. The caller sends them on."""
        while self.waiting or self.parked:
            key, mask = self._next()
            self.timed_out = key in self._woken and self._idle_rounds > 0
            if key in self._woken:
                self._woken.remove(key)
            elif self._watchdog:
                self._watchdog.visit(key, mask)
            yield mask, key[1]

    def _next(self) -> tuple[tuple[float, int], Array]:
        if self.parked:
            held = functools.reduce(np.logical_or, (x.threads for x, _ in self.parked.values()))
            asleep = self._warps_with(held)
            for key in sorted(self.waiting):
                if (awake := self.waiting[key] & ~asleep).any():
                    self.send(self.waiting.pop(key) & asleep, *key)
                    return key, awake
            self._wake()
        key = min(self.waiting)
        return key, self.waiting.pop(key)

    def _warps_with(self, threads: Array) -> Array:
        some = self.engine.by_warp(threads[..., None]).any((2, 3))
        return np.repeat(some, self.engine.lanes, 1)

    def _wake(self) -> None:
        """After a round that changed nothing, waits time out. In the end it is a deadlock."""
        self._idle_rounds = self._idle_rounds + 1 if self._changes == self.engine.changes else 0
        self._changes = self.engine.changes
        if self._idle_rounds > max(hold.patience for hold, _ in self.parked.values()):
            self._deadlock()
        for position, (hold, _) in self.parked.items():
            self.send(hold.threads, position, position)
            self._woken.add((position, position))
        self.parked.clear()

    def _deadlock(self) -> None:
        engine, waits = self.engine, []
        for _, (hold, where) in sorted(self.parked.items()):
            block, thread = map(int, np.argwhere(hold.threads)[0])
            who = f"Warp {thread // engine.lanes} of block {engine.block_name(block)}"
            place = where and engine.launch.origin(where)
            waits.append(f"{who} waits for {hold.reason(block, thread)}:\n  {place}")
        hold, engine.location = self.parked[min(self.parked)]
        engine.fail("deadlock: every warp that is left is waiting", hold.threads, "\n".join(waits))

    def rejoin(self, threads: Array, position: int) -> Array:
        """These threads, with those that were parked at the position where they now are."""
        found = self.parked.pop(position, None)
        return np.asarray(threads | found[0].threads) if found else threads

    def park(self, threads: Array, hold: Hold, position: int) -> Array:
        """Keeps back those of `threads` that are in a warp with one held. Returns the others."""
        kept = threads & self._warps_with(hold.threads)
        self.parked[position] = hold._replace(threads=kept), self.engine.location
        return np.asarray(threads & ~kept)

    def send(self, threads: Array, meets_at: float, position: int) -> None:
        if position == self.end:
            self.engine.exited |= threads
            self.engine.changes += bool(threads.any())
        elif threads.any():
            key = meets_at, position
            threads = self.waiting[key] | threads if key in self.waiting else threads
            # A mask of all threads is a single entry, which keeps uniform values uniform.
            self.waiting[key] = np.ones((1, 1), bool) if threads.all() else threads

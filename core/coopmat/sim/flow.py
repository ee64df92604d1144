"""Leads diverging threads through code that has jumps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from coopmat.errors import Location
from coopmat.sim.engine import Engine
from coopmat.sim.memory import Array
from coopmat.sim.spinning import Watchdog

_FEW_POLLS = 16  # after which other warps get a turn
_MOST_POLLS = 1 << 14  # after which a wait is taken to be endless
_NOBODY = np.zeros((1, 1), bool)


def meeting_points(jumps: Sequence[tuple[int, int]]) -> list[float]:
    """For each `(position, target)`, where all others must get before those who took it go on.

    Threads that `continue` early wait for the rest at the loop's last jump back.
    """
    last = {target: position for position, target in sorted(jumps)}
    return [target if target > position else last[target] + 0.5 for position, target in jumps]


class Hold(NamedTuple):
    """Threads that cannot pass an instruction yet, and what the one at `[block, thread]` lacks."""

    threads: Array
    reason: Callable[[int, int], str]
    patience: int = 1  # how often the wait may time out, with nothing else going on


def barrier_hold(engine: Engine, mask: Array) -> Hold | None:
    """Those that must wait at a block's barrier for warps that have fallen behind in a loop."""
    if not engine.apart or not (late := engine.missing(mask).any(1, keepdims=True)).any():
        return None
    return Hold(mask & late, lambda *_: "the rest of its block to reach a barrier")


class Scheduler:
    """Always runs the threads that are furthest behind, so those that parted meet again.

    A warp with a thread that is parked, or that spins in a loop, sleeps until no other can run.
    Then all try again.
    """

    def __init__(
        self,
        engine: Engine,
        mask: Array,
        end: int,
        state: Callable[[], Iterable[Array]] | None = None,
        overtakes: bool = False,
    ) -> None:
        """With `state`, which gives all the registers, a deadlock is reported.

        A caller that parks threads as `barrier_hold` says may let warps overtake those that spin.
        """
        self._watchdog = state and Watchdog(state, engine.watch_memory)
        self._overtakes = overtakes
        self.engine = engine
        self.end = end  # threads that are sent here have exited
        self.waiting: dict[tuple[float, int], Array] = {(0, 0): mask}
        self.parked: dict[int, tuple[Hold, Location | None]] = {}
        self.timed_out = False  # whether those now running have waited, and nothing else can run
        self._woken: set[tuple[float, int]] = set()
        self._changes, self._idle_rounds = -1, 0
        self._polling: Array = _NOBODY
        self._stuck: Array = _NOBODY  # only a change of memory can get these out
        self._stuck_at: Location | None = None

    def __iter__(self) -> Iterator[tuple[Array, int]]:
        """The next threads to run, and their position. The caller sends them on."""
        position, polls = -1, self.engine.polls
        while self.waiting or self.parked:
            key, mask = self._next()
            comes_round, position = key[1] <= position, key[1]
            self.timed_out = key in self._woken and self._idle_rounds > 0
            if key in self._woken:
                self._woken.remove(key)
            elif comes_round and self._watchdog and self._watchdog.is_stuck(key, mask):
                self._stuck, self._stuck_at = self._stuck | mask, self.engine.location
                if not self._overtakes:
                    self._endless(mask, self._stuck_at)
                self.send(mask, *key)
                continue
            before = polls.count
            yield mask, position
            if polls.count > _MOST_POLLS:
                self._endless(polls.threads, polls.location)
            if self._overtakes and polls.count > max(before, _FEW_POLLS):
                self._polling = self._polling | polls.threads

    def _next(self) -> tuple[tuple[float, int], Array]:
        while self.parked or self._polling is not _NOBODY or self._stuck is not _NOBODY:
            spinning = self._polling | self._stuck
            self.engine.apart |= bool(spinning.any())
            held = (hold.threads for hold, _ in self.parked.values())
            asleep = self._warps_with(functools.reduce(np.logical_or, held, spinning))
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
        changed = self._changes != self.engine.changes
        self._changes = self.engine.watch_memory()
        idle = not changed and self._polling is _NOBODY
        self._idle_rounds = self._idle_rounds + 1 if idle else 0
        if self._idle_rounds > max((hold.patience for hold, _ in self.parked.values()), default=0):
            if self._stuck is not _NOBODY:
                self._endless(self._stuck, self._stuck_at)
            self._deadlock()
        self._polling, self._stuck = _NOBODY, _NOBODY if changed else self._stuck
        for position, (hold, _) in self.parked.items():
            self.send(hold.threads, position, position)
            self._woken.add((position, position))
        self.parked.clear()

    def _endless(self, threads: Array, location: Location | None) -> NoReturn:
        self.engine.location = location
        self.engine.fail(
            "deadlock: this loop waits for something that no running thread changes",
            threads,
            "Wait for other warps with cm.barrier(), and for other blocks with a second "
            "launch: a thread that waits in a loop may keep them from running.",
        )

    def _deadlock(self) -> NoReturn:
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

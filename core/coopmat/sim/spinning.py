"""Notices threads that wait in a loop, so that others can run, or a deadlock be reported."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from coopmat.errors import Location
from coopmat.sim.memory import Array

_MOST_REMEMBERED = 256


class Polls:
    """Counts the atomic operations since the last access that was not a repeat of an earlier one.

    This finds a wait whose registers do change, as when it counts its turns.
    """

    def __init__(self) -> None:
        self.count = 0
        self.threads: Array = np.zeros((1, 1), bool)  # that made the last, and where
        self.location: Location | None = None
        self._seen: set[int] = set()  # empty until there is an atomic, which keeps the rest quick

    def atomic(self, threads: Array, location: Location | None, *arrays: Array) -> None:
        self.threads, self.location = threads, location
        self.count = self.count + 1 if self._repeats(arrays) else 0

    def access(self, *arrays: Array) -> None:
        if self._seen and not self._repeats(arrays):
            self.count = 0

    def _repeats(self, arrays: Iterable[Array]) -> bool:
        key = hash(tuple(array.tobytes() for array in arrays))
        if key in self._seen:
            return True
        self._seen.add(key)
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        return False


class Watchdog:
    """Finds a loop that has come round with nothing changed, as it will until memory changes.

    It keeps the state of one turn, and takes a new one each time that the count of turns doubles.
    """

    def __init__(self, state: Callable[[], Iterable[Array]], changes: Callable[[], int]) -> None:
        self._state = state  # all that the threads hold
        self._changes = changes
        self._turns = 0
        self._when: tuple[Hashable, int] | None = None
        self._before: list[Array] = []
        self._moving = 0  # the array that differed last time, as it most likely will again

    def is_stuck(self, place: Hashable, mask: Array) -> bool:
        self._turns += 1
        if self._turns >= 64 and self._turns.bit_count() == 1:
            self._when, self._before = (place, self._changes()), [mask, *self._state()]
            self._moving = 0
        elif self._when and self._when == (place, self._changes()) and self._is_as_before(mask):
            self._turns, self._when = 0, None
            return True
        return False

    def _is_as_before(self, mask: Array) -> bool:
        before, now = self._before, [mask, *self._state()]
        if len(before) != len(now):
            return False
        for i in (self._moving, *range(len(now))):
            if before[i] is not now[i] and before[i].tobytes() != now[i].tobytes():
                self._moving = i
                return False
        return True

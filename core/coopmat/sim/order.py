"""The order of accesses where warps wait for each other in any pattern, and for hardware agents.

An actor is a warp, or an agent: a unit that reads or writes shared memory while the warps go on.
Each warp has a view: for every actor of its cluster, the time up to which all that the actor did
is known to be over. A wait merges into it the views of those that it waited for.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from coopmat.errors import UnsupportedError
from coopmat.sim.clock import NEVER, TIME, Clock
from coopmat.sim.memory import Array, Fault, SharedRegion
from coopmat.sim.races import Access, SharedShadow

# A view is `[part, rank, actor]`. Agents see only those writes of warps that a fence has followed.
OVER, FENCED = 0, 1
_ACTORS = 160


class Agent(NamedTuple):
    """What accesses memory while a block's threads run on, such as a copy engine."""

    name: str  # of what it does, such as "a bulk copy"
    key: Hashable  # which one of the block's it is
    hint: str  # how to wait for it


class Unordered(Fault):
    """An access that is not known to come after the one at `time`."""

    def __init__(self, cause: str, access: int, hint: str, time: int) -> None:
        super().__init__(cause, access, hint)
        self.time = time


class VectorClock(Clock):
    """The `size` blocks of a cluster are neighbours in the batch, in order of rank."""

    def __init__(self, warps: int, lanes: int, size: int) -> None:
        self.size = size
        self.agents: dict[Agent, int] = {}
        super().__init__(warps, lanes)

    def start(self, first: int, count: int) -> None:
        super().start(first, count)
        self.views = np.zeros((count, self.warps, 2, self.size, _ACTORS), np.int32)

    def actor(self, agent: Agent) -> int:
        if agent not in self.agents and self.warps + len(self.agents) == _ACTORS:
            raise UnsupportedError(f"a block has over {_ACTORS} warps, barriers and queues")
        return self.agents.setdefault(agent, self.warps + len(self.agents))

    def agent(self, actor: int) -> Agent:
        if actor < self.warps:
            return Agent(f"warp {actor}", actor, "Make that warp signal it, and wait for that.")
        return list(self.agents)[actor - self.warps]

    def nothing(self) -> Array:
        return np.zeros(self.views.shape[2:], np.int32)

    def present(self, block: int, warps: Sequence[int] | Array) -> Array:
        """The views of those warps, each of which knows all its own past."""
        self.views[block, warps, OVER, block % self.size, warps] = self.now
        return np.asarray(self.views[block, warps])

    def learn(self, block: int, warps: Sequence[int] | Array, view: Array) -> None:
        self.views[block, warps] = np.maximum(self.views[block, warps], view)

    def ended(self, block: int, agent: Agent, time: int) -> Array:
        """The view that knows only that what the agent began by `time` is over."""
        view = self.nothing()
        view[OVER, block % self.size, self.actor(agent)] = time
        return view

    def fence(self, block: int, warps: Array) -> None:
        self.views[block, warps, FENCED] = self.present(block, warps)[:, OVER]

    def apart(self, visits: Array, blocks: Array, threads: Array, synced: Array) -> Array:
        other, thread = np.divmod(visits >> 32, self.threads)
        other, mine, theirs = other - self.first, threads // self.lanes, thread // self.lanes
        known = self.views[blocks, mine, OVER, other % self.size, theirs] >= visits & TIME
        known &= (other // self.size == blocks // self.size) & (
            (other != blocks) | (mine != theirs)
        )
        return np.asarray(super().apart(visits, blocks, threads, synced) & ~known)


class OrderedShadow(SharedShadow):
    """It also knows when each actor last read a piece, and which agent last filled it."""

    clock: VectorClock

    def __init__(self, clock: VectorClock, region: SharedRegion) -> None:
        super().__init__(clock, region)
        self._region = region
        count = self.size // self.piece
        self._readers = list(range(clock.warps))
        self._read_by: Array = np.zeros((clock.warps, count), np.int32)
        self._filled_by: Array = np.zeros(count, np.int16)
        self._filled_at: Array = np.zeros(count, np.int32)

    def agent_access(
        self, writes: bool, agent: Agent, starts: Array, size: int, view: Array
    ) -> None:
        """Checks and records what an agent does for warps that know `view[part, actor]`."""
        clock, actor, pieces = self.clock, self.clock.actor(agent), self._pieces(starts, size)
        verb = f"{'overwritten' if writes else 'read'} by {agent.name}"
        nobody = np.zeros((1, 1), np.int64)
        kind = "write" if writes else "read"
        it = Access(kind, self._region, starts, nobody, nobody, pieces, clock.now)
        if writes:
            self._check_read(it, verb, view[OVER, self._readers][:, None, None])
        self._check_filled(it, verb, view[OVER, self._filled_by[pieces]])
        self._check_state(it)
        for visits in (end for kind in self.visits.keys() - {"read"} for end in self.visits[kind]):
            if (found := visits[pieces]).any():
                self._check_fenced(it, verb, found, view)
                if writes:
                    visits[pieces] = NEVER
        if writes:
            self._filled_by[pieces], self._filled_at[pieces] = actor, it.time
            self._state[pieces] = 0
            return
        if actor not in self._readers:
            self._readers.append(actor)
            self._read_by = np.pad(self._read_by, [(0, 1), (0, 0)])
        self._read_by[self._readers.index(actor), pieces] = it.time

    def _check_ready(self, it: Access) -> None:
        clock = self.clock
        warps, ranks = it.threads // clock.lanes, it.blocks % clock.size
        views, verb = clock.views[:, :, OVER], "read" if it.kind == "read" else "overwritten"
        self._check_filled(it, verb, views[it.blocks, warps, ranks, self._filled_by[it.pieces]])
        super()._check_ready(it)
        if it.kind == "read":
            self._read_by[warps, it.pieces] = it.time
            return
        readers = np.array(self._readers)[:, None, None]
        # The order among the lanes of one warp is for the base class to judge.
        known = np.where(readers == warps, it.time, views[it.blocks, warps, ranks, readers])
        self._check_read(it, verb, known)

    def _check_filled(self, it: Access, verb: str, known: Array) -> None:
        if (early := (times := self._filled_at[it.pieces]) > known).any():
            agent = self.clock.agent(int(self._filled_by[it.pieces][early][0]))
            what = f"is {verb} while {agent.name} may still be filling it"
            self._unordered(it, early, what, agent.hint, times)

    def _check_read(self, it: Access, verb: str, known: Array) -> None:
        if (early := (times := self._read_by[:, it.pieces]) > known).any():
            row = int(early.any((1, 2)).argmax())
            agent = self.clock.agent(self._readers[row])
            what = f"is {verb} while {agent.name} may still read it"
            self._unordered(it, early[row], what, agent.hint, times[row])

    def _check_fenced(self, it: Access, verb: str, visits: Array, view: Array) -> None:
        warps, times = (visits >> 32) % self.clock.threads // self.clock.lanes, visits & TIME
        if (early := times > view[OVER, warps]).any():
            agent = self.clock.agent(int(warps[early][0]))
            what = f"is in a race: it is {verb} here and was written by {agent.name}"
            self._unordered(it, early, what, agent.hint, times)
        if (early := times > view[FENCED, warps]).any():
            what = f"is {verb} with no proxy fence since a thread wrote it"
            hint = "Fence after the write and before the barrier, or after both."
            self._unordered(it, early, what, hint, times)

    def _unordered(self, it: Access, wrong: Array, what: str, hint: str, times: Array) -> None:
        access, cell = self._first(it, wrong)
        raise Unordered(f"{cell} {what}", access, hint, int(times[wrong][0]))

    def _resize(self, change: Callable[[Array], Array]) -> None:
        super()._resize(change)
        self._read_by = np.stack([change(row) for row in self._read_by])
        self._filled_by, self._filled_at = change(self._filled_by), change(self._filled_at)

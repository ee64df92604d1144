"""Finds accesses to memory that no barrier or wait puts in order.

The engine runs all threads in lock step, which would hide every race. So each piece of memory
remembers who wrote it last and who has read it, and each access is checked against them.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from coopmat.sim.clock import NEVER, TIME, Clock
from coopmat.sim.memory import Array, Fault, Region, SharedRegion

_PAGE = 512  # bytes of global memory that get their history together
_BLANK, _IN_FLIGHT = 1, 2  # states of a piece of shared memory that cannot be read
_MOST_LISTED = 64
_VERBS = {"read": "read", "write": "written", "later": "written", "atomic": "updated atomically"}


class Accesses(NamedTuple):
    blocks: Array
    threads: Array
    starts: Array


class Access(NamedTuple):
    """One operation. Its arrays are `[access, piece]`, or broadcast to that."""

    kind: str
    region: Region
    starts: Array
    blocks: Array
    threads: Array
    pieces: Array
    time: int


class Shadow:
    """The history of some memory, kept for pieces as small as its smallest access.

    A piece's visitors of each kind are kept as a range: the lowest and the highest. If both are in
    order with a later access then they are in that one's warp, and so is every visitor between.
    """

    one_block: bool  # whether each piece belongs to a single block

    def __init__(self, clock: Clock, size: int) -> None:
        self.clock = clock
        self.size = size
        self.piece = 16
        self.visits: dict[str, list[Array]] = {}

    def access(self, kind: str, region: Region, at: Accesses, size: int, data: Array) -> None:
        """Checks and records a "read", "write" or "atomic", or a write that lands "later"."""
        pieces = self._pieces(self._place(region, at.starts), size)
        blocks, threads = at.blocks[:, None], at.threads[:, None]
        it = Access(kind, region, at.starts, blocks, threads, pieces, self.clock.now)
        self._check_ready(it)
        writes = kind in ("write", "later")
        # Reads do not race with each other, and nor do atomics.
        for other in sorted(self.visits.keys() - {"write" if writes else kind}):
            if rivals := self._rivals(it, other):
                self._check(it, other, rivals)
        if writes:
            self._write(it, data.reshape(*pieces.shape, -1))
        else:
            self._join(it)

    def _join(self, it: Access) -> None:
        rivals = self._rivals(it, it.kind)
        self._record(it, it.kind, rivals[0] | rivals[1] if rivals else None)

    def _place(self, region: Region, starts: Array) -> Array:
        return starts

    def _check_ready(self, it: Access) -> None:
        pass

    def _ends(self, kind: str) -> list[Array]:
        if kind not in self.visits:
            self.visits[kind] = [np.zeros(self.size // self.piece, np.int64) for _ in range(2)]
        return self.visits[kind]

    def _rivals(self, it: Access, kind: str) -> list[Array] | None:
        """For each end of the range of those visitors, where it is not in order with `it`."""
        clock, found = self.clock, []
        # A warp has what it read from global memory by the time of its next warp-wide operation.
        synced = clock.warp_met if kind == "read" and not self.one_block else clock.warp_synced
        for end in self._ends(kind):
            visits = end[it.pieces]
            racing = clock.recent(visits, it.blocks, self.one_block)
            if racing.any():
                racing &= clock.apart(visits, it.blocks, it.threads, synced)
            found.append(racing)
        return found if found[0].any() or found[1].any() else None

    def _check(self, it: Access, kind: str, rivals: list[Array]) -> None:
        ends = [end[it.pieces] for end in self.visits[kind]]
        if (it.kind, kind) == ("read", "write"):
            # Where several threads wrote one value, it is enough to be one of them, or after one.
            me = self.clock.visits(it.blocks, it.threads, it.time)
            rivals = [rivals[0] & rivals[1] & ((me < ends[0]) | (me > ends[1]))]
        for racing, visits in zip(rivals, ends):
            if racing.any():
                self._race(it, racing, visits, kind)

    def _write(self, it: Access, data: Array) -> None:
        rivals, before = self._rivals(it, "write"), []
        joins = None
        if rivals:
            before = [end[it.pieces] for end in self.visits["write"]]
            held = it.region.gather(it.starts, data[0].size).reshape(data.shape)
            joins = (rivals[0] | rivals[1]) & (held == data).all(2) & (it.kind == "write")
        self._record(it, "write", joins)
        after = [end[it.pieces] for end in self.visits["write"]]
        if rivals and joins is not None:
            # If the same threads all write again, the last value is theirs in any order.
            again = (before[0] ^ after[0] <= TIME) & (before[1] ^ after[1] <= TIME)
            for racing, visits in zip(rivals, before):
                if (wrong := racing & ~joins & ~again).any():
                    self._race(it, wrong, visits, "write")
        if (after[0] != after[1]).any():
            self._check_agreement(it, data)

    def _check_agreement(self, it: Access, data: Array) -> None:
        """Threads that write one piece in one operation must write the same."""
        _, first, group = np.unique(it.pieces, return_index=True, return_inverse=True)
        leader = first[group].reshape(it.pieces.shape)
        if (wrong := (data != data.reshape(-1, self.piece)[leader]).any(2)).any():
            visits = self.clock.visits(it.blocks, it.threads, it.time)
            self._race(it, wrong, visits.take(leader // wrong.shape[1]), "write")

    def _record(self, it: Access, kind: str, joins: Array | None) -> None:
        """Adds these threads to the visitors where `joins`, and replaces those elsewhere."""
        (lowest, highest), pieces = self._ends(kind), it.pieces
        first = last = np.broadcast_to(
            self.clock.visits(it.blocks, it.threads, it.time), pieces.shape
        )
        if joins is not None:
            first = np.where(joins, np.minimum(lowest[pieces], first), first)
            last = np.where(joins, np.maximum(highest[pieces], last), last)
        # Accesses come in order of thread, and of equal indices the last assignment stays.
        lowest[pieces[::-1].ravel()] = first[::-1].ravel()
        highest[pieces.ravel()] = last.ravel()

    def _race(self, it: Access, wrong: Array, visits: Array, kind: str) -> NoReturn:
        clock, at = self.clock, np.unravel_index(wrong.argmax(), wrong.shape)
        rival = int(visits[at])
        if (rival >> 32) // clock.threads != it.blocks[at[0], 0] + clock.first:
            hint = "No barrier orders blocks: give each its own cells, use atomics or launch twice."
        elif kind == "write" and it.kind == "write" and rival & TIME == clock.now:
            hint = "Let one thread write it, or use an atomic operation."
        elif (rival >> 32) % clock.threads // clock.lanes == it.threads[at[0], 0] // clock.lanes:
            hint = "Put cm.barrier() between the two, or cm.warp_barrier() if one warp does both."
        else:
            hint = "Put cm.barrier() between the two."
        what = f"is in a race: it is {_VERBS[it.kind]} here and was {_VERBS[kind]}"
        self._refuse(it, wrong, what, hint, rival)

    def _refuse(
        self, it: Access, wrong: Array, what: str, hint: str, rival: int = NEVER
    ) -> NoReturn:
        access, cell = self._first(it, wrong)
        raise Fault(f"{cell} {what}", access, hint, rival)

    def _first(self, it: Access, wrong: Array) -> tuple[int, str]:
        """The first access that is wrong, and the name of its cell."""
        access, piece = divmod(int(wrong.argmax()), wrong.shape[1])
        return access, it.region.describe(int(it.starts[access]) + piece * self.piece)

    def _pieces(self, starts: Array, size: int) -> Array:
        finer = math.gcd(self.piece, size, int(np.bitwise_or.reduce(starts, None)))
        if finer < self.piece:
            self._resize(lambda history: np.repeat(history, self.piece // finer))
            self.piece = finer
        first = starts[:, None] >> self.piece.bit_length() - 1
        return np.asarray(first if size == self.piece else first + np.arange(size // self.piece))

    def _resize(self, change: Callable[[Array], Array]) -> None:
        self.visits = {kind: list(map(change, ends)) for kind, ends in self.visits.items()}


class SharedShadow(Shadow):
    """It also knows what has not been written, and what an asynchronous copy has yet to fill.

    Most reads are followed by a barrier before anything is written over them. So they are only
    listed, and join the history when a write comes near.
    """

    one_block = True

    def __init__(self, clock: Clock, region: SharedRegion) -> None:
        super().__init__(clock, region.data.size)
        self._state: Array = np.full(self.size // self.piece, _BLANK, np.uint8)
        self._read_at: Array = np.zeros(self.size // self.piece, np.int32)
        self._reads: collections.deque[Access] = collections.deque()
        self._latest: dict[str, int] = {}  # when each kind of visit was last recorded

    def _check_state(self, it: Access) -> None:
        state = self._state.take(it.pieces)
        if state.any():
            if (early := state == _IN_FLIGHT).any():
                what = f"is {_VERBS[it.kind]} before the asynchronous copy into it was waited for"
                copier = int(self.visits["write"][1][it.pieces][early][0])
                self._refuse(it, early, what, "Wait for the copy, then pass a barrier.", copier)
            if it.kind in ("read", "atomic"):
                hint = "Shared memory starts uninitialised: fill it, then pass cm.barrier()."
                self._refuse(it, state != 0, "is read before anything was written to it", hint)

    def _check_ready(self, it: Access) -> None:
        self._check_state(it)
        if it.kind != "read":
            self._state[it.pieces] = _IN_FLIGHT if it.kind == "later" else 0
            if (self._read_at[it.pieces] > self.clock.block_synced[it.blocks]).any():
                self._settle_reads()

    def _join(self, it: Access) -> None:
        if it.kind != "read":
            super()._join(it)
            return
        self._read_at[it.pieces] = it.time
        self._reads.append(it)
        while self._reads[0].time <= self.clock.block_synced.min():
            self._reads.popleft()
        if len(self._reads) > _MOST_LISTED:
            self._settle_reads()

    def _settle_reads(self) -> None:
        while self._reads:
            super()._join(self._reads.popleft())

    def _rivals(self, it: Access, kind: str) -> list[Array] | None:
        quiet = self._latest.get(kind, NEVER) <= self.clock.block_synced.min()
        return None if quiet else super()._rivals(it, kind)

    def _record(self, it: Access, kind: str, joins: Array | None) -> None:
        super()._record(it, kind, joins)
        if it.kind != "later":  # until it lands, its state keeps all others out
            self._latest[kind] = it.time

    def land(self, at: Accesses, size: int) -> None:
        """Ends copies. They count as written now."""
        pieces, now = self._pieces(at.starts, size), self.clock.now
        self._state[pieces], self._latest["write"] = 0, now
        visits = self.clock.visits(at.blocks, at.threads, now)[:, None]
        for end in self._ends("write"):
            end[pieces] = visits

    def _resize(self, change: Callable[[Array], Array]) -> None:
        self._settle_reads()
        super()._resize(change)
        self._state, self._read_at = change(self._state), change(self._read_at)


class GlobalShadow(Shadow):
    """For arrays that overlap, by address. Only the pages that are touched have a history."""

    one_block = False

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock, 0)
        self._pages = np.array([np.iinfo(np.int64).max])  # sorted, with one past all others
        self._slots = np.array([0])  # where each one's history is

    def _pieces(self, starts: Array, size: int) -> Array:
        pages, within = np.divmod(super()._pieces(starts, size), _PAGE // self.piece)
        found = np.searchsorted(self._pages, pages)
        if (missing := self._pages[found] != pages).any():
            self._add(np.unique(pages[missing]))
            found = np.searchsorted(self._pages, pages)
        return np.asarray(self._slots[found] * (_PAGE // self.piece) + within)

    def _place(self, region: Region, starts: Array) -> Array:
        return starts + region.address

    def _add(self, pages: Array) -> None:
        used, places = len(self._pages) - 1, np.searchsorted(self._pages, pages)
        self._pages = np.insert(self._pages, places, pages)
        self._slots = np.insert(self._slots, places, used + np.arange(len(pages)))
        if (needed := (used + len(pages)) * _PAGE) > self.size:
            more = max(needed - self.size, self.size // _PAGE // 2 * _PAGE)
            self._resize(lambda history: np.pad(history, (0, more // self.piece)))
            self.size += more

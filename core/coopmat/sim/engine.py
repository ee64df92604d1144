"""A batch of blocks in lock step: memory, masks, barriers and checks, with no notion of IR.

Arrays of one entry for each thread have the shape `[block, thread]`, or one that broadcasts
to it. Data has a further axis for the elements of a vector.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from coopmat.errors import Location, SimulationError
from coopmat.sim.memory import Array, Fault, Region, SharedRegion
from coopmat.sim.races import Clock, Shadow

Grid = tuple[int, int, int]

# A batch is as large as these allow: NumPy is quick on long arrays, and memory stays bounded.
_BATCH_THREADS = 1 << 14
_BATCH_SHARED_BYTES = 1 << 24


class _Accesses(NamedTuple):
    blocks: Array
    threads: Array
    starts: Array


class _Copy(NamedTuple):
    region: SharedRegion
    to: _Accesses
    data: Array
    group: Array


def batches(grid: Grid, warps: int, lanes: int, shared_bytes: int) -> Iterator[Engine]:
    """An engine for each batch of the grid's blocks."""
    size = max(min(_BATCH_THREADS // (warps * lanes), _BATCH_SHARED_BYTES // (shared_bytes + 1)), 1)
    total = math.prod(grid)
    for first in range(0, total, size):
        yield Engine(grid, np.arange(first, min(first + size, total)), warps, lanes)


class Engine:
    """Runs accesses and barriers for the threads whose `mask` is true."""

    def __init__(self, grid: Grid, blocks: Array, warps: int, lanes: int) -> None:
        self.grid = grid
        self.warps = warps
        self.lanes = lanes
        self.shape = (len(blocks), warps * lanes)
        self.thread_id = np.arange(warps * lanes)[None, :]
        self.block_id = [axis[:, None] for axis in np.unravel_index(blocks, grid, order="F")]
        self.location: Location | None = None  # of the op that is running
        self.exited = np.zeros(self.shape, bool)
        self._clock = Clock(len(blocks), warps, lanes)
        self._shadows: dict[Region, Shadow] = {}
        self._copies: collections.deque[_Copy] = collections.deque()
        self._groups = np.zeros(self.shape, np.int64)  # how many each thread has committed

    def shared(self, name: str, size: int) -> SharedRegion:
        region = SharedRegion(name, size, self.shape[0])
        self._shadows[region] = Shadow(region, self._clock)
        return region

    def fail(self, cause: str, wrong: Array, hint: str | None = None) -> NoReturn:
        """Raises for the first thread where `wrong` is true."""
        block, thread = np.argwhere(np.broadcast_to(wrong, self.shape))[0]
        raise self._error(cause, block, thread, hint)

    def load(
        self, region: Region, offsets: Array, dtype: Any, width: int, mask: Array, align: int
    ) -> Array:
        """`[block, thread, width]` from byte offsets. Threads that are masked off get zeros."""
        size = np.dtype(dtype).itemsize * width
        out: Array = np.zeros((*self.shape, size), np.uint8)
        if at := self._access(region, offsets, size, mask, align, "read"):
            out[at.blocks, at.threads] = region.gather(at.starts, size)
        return np.asarray(out.view(dtype))

    def store(self, region: Region, offsets: Array, values: Array, mask: Array, align: int) -> None:
        size = values.itemsize * values.shape[-1]
        if at := self._access(region, offsets, size, mask, align, "write"):
            region.scatter(at.starts, self._bytes_of(values, at))

    def atomic(
        self,
        region: Region,
        offsets: Array,
        update: Callable[..., Array],
        operands: list[Array],
        mask: Array,
    ) -> Array:
        """Replaces scalars by `update(old, *operands)`, thread by thread. Returns the old ones."""
        dtype = operands[0].dtype
        out = np.zeros((*self.shape, 1), dtype)
        at = self._access(region, offsets, dtype.itemsize, mask, dtype.itemsize, "atomic")
        if not at:
            return out
        given = [self._bytes_of(operand, at).view(dtype) for operand in operands]
        # The n-th access to each address goes in round n, so a round has no two alike.
        order = np.argsort(at.starts, kind="stable")
        rounds = np.arange(len(order)) - np.searchsorted(at.starts[order], at.starts[order])
        order = order[np.argsort(rounds, kind="stable")]
        for turn in np.split(order, np.cumsum(np.bincount(rounds))[:-1]):
            old = region.gather(at.starts[turn], dtype.itemsize).view(dtype)
            new = update(old, *(operand[turn] for operand in given)).astype(dtype)
            region.scatter(at.starts[turn], new.view(np.uint8))
            out[at.blocks[turn], at.threads[turn]] = old
        return out

    def copy_async(self, region: SharedRegion, offsets: Array, values: Array, mask: Array) -> None:
        """A store that does not land until `wait` says that its group has."""
        size = values.itemsize * values.shape[-1]
        if at := self._access(region, offsets, size, mask, size, "later"):
            group = self._groups[at.blocks, at.threads]
            self._copies.append(_Copy(region, at, self._bytes_of(values, at), group))

    def commit(self, mask: Array) -> None:
        self._groups += mask

    def wait(self, pending: int, mask: Array) -> None:
        """Lands the copies in all but each thread's newest `pending` groups."""
        done = np.where(mask, self._groups - pending, 0)
        time = self._clock.tick(self.location)
        for _ in range(len(self._copies)):
            region, at, data, group = self._copies.popleft()
            lands = group < done[at.blocks, at.threads]
            if lands.any():
                region.scatter(at.starts[lands], data[lands])
                self._shadows[region].land(at.starts[lands], data.shape[1], time)
            if not lands.all():
                rest = _Accesses(*(column[~lands] for column in at))
                self._copies.append(_Copy(region, rest, data[~lands], group[~lands]))

    def barrier(self, mask: Array) -> None:
        """Every thread of a block must arrive, apart from those that have exited."""
        arrived = np.asarray(np.broadcast_to(mask, self.shape).any(1))
        missing = arrived[:, None] & ~(mask | self.exited)
        if missing.any():
            hint = "Move it out of the branch or loop that only some threads take."
            self.fail("a barrier is reached by only part of the block", missing, hint)
        self._clock.block_synced[arrived] = self._clock.tick(self.location)

    def warp_barrier(self, mask: Array) -> None:
        arrived = self.whole_warps(mask, "a warp barrier")
        self._clock.warp_synced[arrived] = self._clock.tick(self.location)

    def whole_warps(self, mask: Array, operation: str) -> Array:
        """Which `[block, warp]` take part in a warp-wide operation. None may do so in part."""
        lanes = self.by_warp(mask[..., None])[..., 0]
        some = np.asarray(lanes.any(2))
        missing = some[..., None] & ~lanes
        if missing.any():
            hint = "Branch on a value that is the same in every lane, such as cm.warp_id()."
            cause = f"{operation} needs every lane of the warp, but the lanes have diverged"
            self.fail(cause, missing.reshape(self.shape), hint)
        return some

    def by_warp(self, values: Array) -> Array:
        """`[block, thread, element]` as `[block, warp, lane, element]`."""
        whole = np.broadcast_to(values, (*self.shape, values.shape[-1]))
        return whole.reshape(self.shape[0], self.warps, self.lanes, -1)

    def shuffle(self, values: Array, lanes: Array, mask: Array) -> Array:
        """Each thread's `values` from the lane that it names."""
        self.whole_warps(mask, "a shuffle")
        source = self.by_warp(lanes[..., None] % self.lanes).astype(np.intp)
        return np.take_along_axis(self.by_warp(values), source, 2).reshape(*self.shape, -1)

    def _access(
        self, region: Region, offsets: Array, size: int, mask: Array, align: int, kind: str
    ) -> _Accesses | None:
        blocks, threads = np.nonzero(np.broadcast_to(mask, self.shape))
        if not len(blocks):
            return None
        chosen = np.broadcast_to(offsets, self.shape)[blocks, threads].astype(np.int64)
        try:
            starts = region.locate(blocks, chosen, size, align)
            if shadow := self._shadows.get(region):
                shadow.access(kind, starts, size, blocks, threads, self._clock.tick(self.location))
        except Fault as fault:
            block, thread = blocks[fault.access], threads[fault.access]
            raise self._error(fault.cause, block, thread, fault.hint) from None
        return _Accesses(blocks, threads, starts)

    def _bytes_of(self, values: Array, at: _Accesses) -> Array:
        whole = np.broadcast_to(values, (*self.shape, values.shape[-1]))
        return np.ascontiguousarray(whole[at.blocks, at.threads]).view(np.uint8)

    def _error(self, cause: str, block: int, thread: int, hint: str | None) -> SimulationError:
        position = [int(axis[block, 0]) for axis in self.block_id]
        name = position[0] if self.grid[1:] == (1, 1) else tuple(position)
        warp, lane = divmod(int(thread), self.lanes)
        return SimulationError(
            f"{cause} (block {name}, warp {warp}, lane {lane})", self.location, hint
        )

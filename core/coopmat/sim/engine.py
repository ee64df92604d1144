"""A batch of blocks in lock step: memory, masks, barriers and checks, with no notion of IR.

Arrays of one entry for each thread have the shape `[block, thread]`, or one that broadcasts
to it. Data has a further axis for the elements of a vector.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from coopmat.capability import MmaSpec
from coopmat.errors import Location, SimulationError
from coopmat.layout import Grid
from coopmat.sim import profile, rounding
from coopmat.sim.clock import TIME, Clock
from coopmat.sim.launch import Launch
from coopmat.sim.memory import Array, Fault, Region, SharedRegion
from coopmat.sim.races import Accesses, Shadow, SharedShadow
from coopmat.sim.spinning import Polls

# A batch is as large as these allow: NumPy is quick on long arrays, and memory stays bounded.
_BATCH_THREADS = 1 << 14
_BATCH_SHARED_BYTES = 1 << 24


_NO_DATA = np.zeros(0, np.uint8)


class _Copy(NamedTuple):
    region: SharedRegion
    to: Accesses
    data: Array
    group: Array
    location: Location | None

    def part(self, chosen: Array) -> _Copy:
        to = Accesses(*(column[chosen] for column in self.to))
        return self._replace(to=to, data=self.data[chosen], group=self.group[chosen])


def batch_size(threads: int, shared_bytes: int) -> int:
    return max(min(_BATCH_THREADS // threads, _BATCH_SHARED_BYTES // (shared_bytes + 1)), 1)


def batches(
    grid: Grid, warps: int, lanes: int, shared_bytes: int, launch: Launch | None = None
) -> Iterator[Engine]:
    """An engine for each batch of the grid's blocks."""
    size = batch_size(warps * lanes, shared_bytes)
    total, launch, clock = math.prod(grid), launch or Launch(), Clock(warps, lanes)
    shadows = launch.shadows(clock)
    for first in range(0, total, size):
        yield Engine(grid, np.arange(first, min(first + size, total)), launch, clock, shadows)


class Engine:
    """Runs accesses and barriers for the threads whose `mask` is true."""

    def __init__(
        self, grid: Grid, blocks: Array, launch: Launch, clock: Clock, shadows: dict[Region, Shadow]
    ) -> None:
        warps, lanes = clock.warps, clock.lanes
        clock.start(int(blocks[0]), len(blocks))
        self.launch = launch
        self.grid = grid
        self.warps = warps
        self.lanes = lanes
        self.shape = (len(blocks), warps * lanes)
        self.thread_id = np.arange(warps * lanes)[None, :]
        self.block_id = [axis[:, None] for axis in self.position(blocks)]
        self.location: Location | None = None  # of the op that is running
        self.exited = np.zeros(self.shape, bool)
        self._everyone = np.nonzero(~self.exited)
        self._clock = clock
        self._shadows = dict(shadows)
        self._profile = profile.ACTIVE.get()
        self.changes = 0  # see `watch_memory`
        self._watching = False
        self.polls = Polls()
        self.apart = False  # whether warps have been let past others that wait in a loop
        self._copies: collections.deque[_Copy] = collections.deque()
        self._groups = np.zeros(self.shape, np.int64)  # how many each thread has committed

    def position(self, blocks: Array | int) -> Sequence[Array]:
        """Where in the grid the blocks with those numbers are, axis by axis."""
        return list(map(np.asarray, np.unravel_index(blocks, self.grid, order="F")))

    def _shadow(self, region: SharedRegion) -> Shadow:
        return SharedShadow(self._clock, region)

    def shared(self, name: str, size: int) -> SharedRegion:
        region = SharedRegion(name, size, self.shape[0])
        self._shadows[region] = self._shadow(region)
        region.cell_at = self.launch.cell_names.get(name, region.cell_at)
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
        if at := self._access(region, offsets, size, mask, align, "read"):
            self._check("read", region, at, size)
            self.polls.access(at.starts)
            if self._is_everyone(at):
                return np.asarray(
                    region.gather(at.starts, size).view(dtype).reshape(*self.shape, -1)
                )
        out: Array = np.zeros((*self.shape, size), np.uint8)
        if at:
            out[at.blocks, at.threads] = region.gather(at.starts, size)
        return np.asarray(out.view(dtype))

    def store(self, region: Region, offsets: Array, values: Array, mask: Array, align: int) -> None:
        size = values.itemsize * values.shape[-1]
        if at := self._access(region, offsets, size, mask, align, "write"):
            data = self._bytes_of(values, at)
            self._check("write", region, at, size, data)
            self.polls.access(at.starts, data)
            self._scatter(region, at.starts, data)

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
        self._check("atomic", region, at, dtype.itemsize)
        given = [self._bytes_of(operand, at).view(dtype) for operand in operands]
        # The n-th access to each address goes in round n, so a round has no two alike.
        order = np.argsort(at.starts, kind="stable")
        rounds = np.arange(len(order)) - np.searchsorted(at.starts[order], at.starts[order])
        order = order[np.argsort(rounds, kind="stable")]
        for turn in np.split(order, np.cumsum(np.bincount(rounds))[:-1]):
            old = region.gather(at.starts[turn], dtype.itemsize).view(dtype)
            new = update(old, *(operand[turn] for operand in given)).astype(dtype)
            self._scatter(region, at.starts[turn], new.view(np.uint8))
            out[at.blocks[turn], at.threads[turn]] = old
        self.polls.atomic(mask, self.location, at.starts, out, *given)
        return out

    def copy_async(self, region: SharedRegion, offsets: Array, values: Array, mask: Array) -> None:
        """A store that does not land until `wait` says that its group has."""
        size = values.itemsize * values.shape[-1]
        if at := self._access(region, offsets, size, mask, size, "later"):
            data, group = self._bytes_of(values, at), self._groups[at.blocks, at.threads]
            self._check("later", region, at, size, data)
            self._copies.append(_Copy(region, at, data, group, self.location))

    def watch_memory(self) -> int:
        """`changes`, which will have grown once a store has changed a byte."""
        self._watching = True
        return self.changes

    def commit(self, mask: Array) -> None:
        self._groups += mask

    def wait(self, pending: int, mask: Array) -> None:
        """Lands the copies in all but each thread's newest `pending` groups."""
        done = np.where(mask, self._groups - pending, 0)
        for _ in range(len(self._copies)):
            copy = self._copies.popleft()
            lands = copy.group < done[copy.to.blocks, copy.to.threads]
            if not lands.all():
                self._copies.append(copy.part(~lands) if lands.any() else copy)
            if lands.any():
                landed, shadow = (
                    copy if lands.all() else copy.part(lands),
                    self._shadows[copy.region],
                )
                assert isinstance(shadow, SharedShadow)
                self._scatter(copy.region, landed.to.starts, landed.data)
                self._clock.tick(copy.location)
                shadow.land(landed.to, landed.data.shape[1])

    def barrier(self, mask: Array) -> None:
        """Every thread of a block must arrive, apart from those that have exited."""
        arrived = np.asarray(np.broadcast_to(mask, self.shape).any(1))
        if (missing := self.missing(mask)).any():
            hint = "Move it out of the branch or loop that only some threads take."
            self.fail(
                "a barrier is reached by only part of the block, which may deadlock", missing, hint
            )
        self._clock.block_synced[arrived] = self._clock.tick(self.location)

    def missing(self, mask: Array) -> Array:
        """The threads that a barrier would still wait for, in the blocks that `mask` is in."""
        return np.asarray(mask.any(1, keepdims=True) & ~(mask | self.exited))

    def warp_barrier(self, mask: Array) -> None:
        arrived = self.whole_warps(mask, "a warp barrier")
        self._clock.warp_synced[arrived] = self._clock.tick(self.location)

    def whole_warps(self, mask: Array, operation: str) -> Array:
        """Which `[block, warp]` take part in a warp-wide operation. None may do so in part."""
        if mask.all():
            self._clock.warp_met[:] = self._clock.now
            return np.ones(self._clock.warp_met.shape, bool)
        lanes = self.by_warp(mask[..., None])[..., 0]
        some = np.asarray(lanes.any(2))
        missing = some[..., None] & ~lanes
        if missing.any():
            hint = "Branch on a value that is the same in every lane, such as cm.warp_id()."
            cause = f"{operation} needs every lane of the warp, but the lanes have diverged"
            self.fail(cause, missing.reshape(self.shape), hint)
        self._clock.warp_met[some] = self._clock.now
        return some

    def multiply_add(
        self, row: MmaSpec | Callable[[MmaSpec], bool], a: Array, b: Array, acc: Array, mask: Array
    ) -> Array:
        """`acc + a @ b` in f64 or i64, for one instruction: a row, or a test that finds its row."""
        target, exact = self.launch.target, self.launch.bit_exact
        if target and (exact or self._profile):
            spec = row if isinstance(row, MmaSpec) else next(filter(row, target.mma))
            self.count_products(1, spec.native, mask)
            if exact and spec.acc.is_float:
                return rounding.multiply_add(spec, a, b, acc)
        total = a @ b
        total += acc
        return np.asarray(total)

    def count_products(self, count: int, native: bool, mask: Array) -> None:
        if counts := self._counts():
            count *= int(self.by_warp(mask[..., None]).any(2).sum())
            counts.matrix_instructions += count * native
            counts.emulated += count * (not native)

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
    ) -> Accesses | None:
        blocks, threads = (
            self._everyone if mask.all() else np.nonzero(np.broadcast_to(mask, self.shape))
        )
        if not len(blocks):
            return None
        chosen = self._of(offsets[..., None], Accesses(blocks, threads, _NO_DATA))[:, 0]
        chosen = chosen.astype(np.int64, copy=False)
        try:
            starts = region.locate(blocks, chosen, size, align)
        except Fault as fault:
            raise self._report(fault, blocks, threads) from None
        if counts := self._counts():
            warps, lanes = np.divmod(blocks * self.shape[1] + threads, self.lanes)
            if isinstance(region, SharedRegion):
                counts.add_shared(kind, warps, lanes, chosen, size, self.launch.target)
            else:  # an array counts as aligned to a sector, as a device would allocate it
                counts.add_global(kind, warps, chosen, size)
        return Accesses(blocks, threads, starts)

    def _check(
        self, kind: str, region: Region, at: Accesses, size: int, data: Array = _NO_DATA
    ) -> None:
        if shadow := self._shadows.get(region):
            self._clock.tick(self.location)
            try:
                shadow.access(kind, region, at, size, data)
            except Fault as fault:
                raise self._report(fault, at.blocks, at.threads) from None

    def _scatter(self, region: Region, starts: Array, data: Array) -> None:
        if self._watching and (region.gather(starts, data.shape[1]) != data).any():
            self.changes, self._watching = self.changes + 1, False
        region.scatter(starts, data)

    def _counts(self) -> profile.Counts | None:
        if not self._profile or not self.location:
            return None
        line = self.launch.origin(self.location)
        return self._profile.lines[Location(line.file, line.line)]

    def _bytes_of(self, values: Array, at: Accesses) -> Array:
        return np.ascontiguousarray(self._of(values, at)).view(np.uint8)

    def _of(self, values: Array, at: Accesses) -> Array:
        """`[block, thread, element]` as `[access, element]`."""
        whole = np.broadcast_to(values, (*self.shape, values.shape[-1]))
        if self._is_everyone(at):
            return whole.reshape(-1, values.shape[-1])
        return np.asarray(whole[at.blocks, at.threads])

    def _is_everyone(self, at: Accesses) -> bool:
        return len(at.blocks) == self.exited.size

    def block_name(self, block: int) -> str:
        """The position in the grid of a block of this batch, or of one before it if negative."""
        position = self.position(block + self._clock.first)
        return str(position[0] if self.grid[1:] == (1, 1) else tuple(map(int, position)))

    def _report(self, fault: Fault, blocks: Array, threads: Array) -> SimulationError:
        cause, hint, block = fault.cause, fault.hint, blocks[fault.access]
        if fault.rival:
            other, thread = divmod(fault.rival >> 32, self.shape[1])
            other -= self._clock.first
            who = "warp {}, lane {}".format(*divmod(thread, self.lanes))
            cause += (
                f" by {who}" if other == block else f" by block {self.block_name(other)}, {who}"
            )
            hint = self._other_access(fault.rival & TIME, hint)
        return self._error(cause, block, threads[fault.access], hint)

    def _other_access(self, time: int, hint: str) -> str:
        where = self._clock.locations[time]
        return f"The other access:\n  {where and self.launch.origin(where)}\n{hint}"

    def _error(self, cause: str, block: int, thread: int, hint: str | None) -> SimulationError:
        warp, lane = divmod(int(thread), self.lanes)
        where = self.location and self.launch.origin(self.location)
        return SimulationError(
            f"{cause} (block {self.block_name(block)}, warp {warp}, lane {lane})", where, hint
        )

"""The engine for clusters of blocks whose warps run apart, with agents at work beside them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from coopmat.errors import SimulationError
from coopmat.layout import Grid
from coopmat.sim.engine import Engine, batch_size
from coopmat.sim.launch import Launch
from coopmat.sim.memory import Array, Fault, Region, SharedRegion
from coopmat.sim.order import OVER, Agent, OrderedShadow, Unordered, VectorClock
from coopmat.sim.races import Accesses, Shadow

_HISTORY = 4  # how many times the usual history a byte of shared memory has here


class Issuer(NamedTuple):
    """Who set an agent to work. It comes after only what all these warps know to be over."""

    block: int
    thread: int
    warps: Sequence[int]


def cluster_batches(
    grid: Grid, cluster: Grid, warps: int, lanes: int, shared_bytes: int, launch: Launch | None
) -> Iterator[ConcurrentEngine]:
    """An engine for each batch of whole clusters."""
    size, total, launch = math.prod(cluster), math.prod(grid), launch or Launch()
    step = max(batch_size(warps * lanes, _HISTORY * shared_bytes) // size, 1) * size
    clock = VectorClock(warps, lanes, size)
    shadows = launch.shadows(clock)
    for first in range(0, total, step):
        blocks = np.arange(first, min(first + step, total))
        yield ConcurrentEngine(grid, cluster, blocks, launch, clock, shadows)


class ConcurrentEngine(Engine):
    """An agent's work is done at once. It is the accesses around it that are checked."""

    def __init__(
        self,
        grid: Grid,
        cluster: Grid,
        blocks: Array,
        launch: Launch,
        clock: VectorClock,
        shadows: dict[Region, Shadow],
    ) -> None:
        self.cluster = cluster
        self.clock = clock
        super().__init__(grid, blocks, launch, clock, shadows)
        # `[block, rank, actor]`: when each last reached into the block, and what it stayed for.
        self._reached = np.zeros_like(clock.views[:, 0, OVER])
        self.outlasted = np.zeros_like(self._reached)

    def position(self, blocks: Array | int) -> Sequence[Array]:
        counts = [extent // size for extent, size in zip(self.grid, self.cluster)]
        axes = np.unravel_index(blocks, (*self.cluster, *counts), order="F")
        return [axes[3 + axis] * self.cluster[axis] + axes[axis] for axis in range(3)]

    def _shadow(self, region: SharedRegion) -> Shadow:
        return OrderedShadow(self.clock, region)

    def only(self, block: int, thread: int) -> Array:
        """The mask of one thread."""
        mask = np.zeros(self.shape, bool)
        mask[block, thread] = True
        return mask

    def warps_of(self, mask: Array) -> Iterator[tuple[int, Array]]:
        """Each block that has some of these threads, and the warps that they are in."""
        some = np.asarray(self.by_warp(mask[..., None]).any((2, 3)))
        for block in np.flatnonzero(some.any(1)).tolist():
            yield block, np.flatnonzero(some[block])

    def transfer(
        self, region: Region, by: Issuer, offsets: Array, size: int, data: Array | None = None
    ) -> None:
        """Checks and counts one thread's reads of many runs of global memory, or its writes."""
        at = Accesses(np.full(len(offsets), by.block), np.full(len(offsets), by.thread), offsets)
        if data is None:
            self._check("read", region, at, size)
        else:
            self._check("write", region, at, size, data)
        if counts := self._counts():
            counts.global_read += len(offsets) * size * (data is None)
            counts.global_written += len(offsets) * size * (data is not None)

    def agent_read(
        self, agent: Agent, by: Issuer, region: SharedRegion, offsets: Array, size: int
    ) -> Array:
        """`[offset, byte]` from the shared memory of the issuer's block."""
        starts = self._agent_access(False, agent, by, by.block, region, offsets, size)
        return region.gather(starts, size)

    def agent_write(
        self,
        agent: Agent,
        by: Issuer,
        block: int,
        region: SharedRegion,
        offsets: Array,
        data: Array,
    ) -> None:
        """Fills shared memory of any block of the issuer's cluster."""
        starts = self._agent_access(True, agent, by, block, region, offsets, data.shape[1])
        self._scatter(region, starts, data)

    def _agent_access(
        self,
        writes: bool,
        agent: Agent,
        by: Issuer,
        block: int,
        region: SharedRegion,
        offsets: Array,
        size: int,
    ) -> Array:
        clock, shadow = self.clock, self._shadows[region]
        assert isinstance(shadow, OrderedShadow)
        starts = np.asarray(offsets + block * region.pitch)
        clock.tick(self.location)
        view = clock.present(by.block, by.warps).min(0)[:, block % clock.size]
        try:
            shadow.agent_access(writes, agent, starts, size, view)
        except Fault as fault:
            if block != by.block:
                fault.cause = f"in block {self.block_name(block)}, {fault.cause}"
            fault.access = 0
            raise self._report(fault, np.array([by.block]), np.array([by.thread])) from None
        self.reach(block, block, clock.actor(agent))
        if counts := self._counts():
            counts.shared_read += len(offsets) * size * (not writes)
            counts.shared_written += len(offsets) * size * writes
        return starts

    def reach(self, block: int, source: int, actor: int) -> None:
        """Notes that `block` must outlast what an actor of `source` does now."""
        self._reached[block, source % self.clock.size, actor] = self.clock.now

    def finish(self) -> None:
        """Checks, once all have exited, that none could have gone with its memory still in use."""
        clock = self.clock
        known = np.maximum(clock.views[:, :, OVER].max(1), self.outlasted)
        for block, rank, actor in np.argwhere(self._reached > known)[:1].tolist():
            agent, source = clock.agent(actor), block - block % clock.size + rank
            who, hint = agent.name, agent.hint
            if source != block:
                who += f" of block {self.block_name(source)}"
                hint = "Wait for it, or end with a barrier of the whole cluster."
            where = clock.locations[self._reached[block, rank, actor]]
            cause = f"block {self.block_name(block)} may exit while {who} still reaches"
            raise SimulationError(
                f"{cause} its shared memory", where and self.launch.origin(where), hint
            )

    def _report(self, fault: Fault, blocks: Array, threads: Array) -> SimulationError:
        if isinstance(fault, Unordered):
            fault.hint = self._other_access(fault.time, fault.hint)
        return super()._report(fault, blocks, threads)

"""Barriers that warps reach from different places: named ones and the cluster's. Also fences."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from coopmat.sdk import Hold
from coopmat_cuda_ptx.emulator.decoder import LANES, Action, Decoder, Instruction, Machine, State
from coopmat_cuda_ptx.emulator.scalars import Array


@dataclass
class _Meeting:
    """One use of a barrier."""

    name: str
    blocks: range
    count: int | None  # of warps; None for all that have not exited
    view: Array
    arrived: Array  # when each `[block, warp]` did; 0 if it has not
    over: bool = False


class Barriers(State):
    def __init__(self, m: Machine) -> None:
        self.m, self.engine, self.clock = m, m.concurrent, m.concurrent.clock
        self.open: dict[tuple[int, str], _Meeting] = {}
        # The meeting that each warp has yet to wait for, by whether it is the cluster's.
        self.tickets: dict[tuple[bool, int, int], _Meeting] = {}
        self.fenced: dict[tuple[int, int], Array] = {}  # each warp's view at its last fence

    def arrive(self, block: int, warp: int, name: str, count: int | None, view: Array) -> _Meeting:
        size = self.clock.size if name == _CLUSTER else 1
        blocks = range(block - block % size, block - block % size + size)
        if not (meeting := self.open.get((blocks[0], name))):
            arrived = np.zeros((size, self.engine.warps), np.int32)
            meeting = _Meeting(name, blocks, count, self.clock.nothing(), arrived)
            self.open[blocks[0], name] = meeting
        if meeting.count != count or meeting.arrived[block % size, warp]:
            cause = "with another count than the others" if meeting.count != count else "twice"
            self.engine.fail(
                f"a warp arrives at {name} {cause}", self.engine.only(block, warp * LANES)
            )
        meeting.arrived[block % size, warp] = self.clock.now
        np.maximum(meeting.view, view, out=meeting.view)
        self.engine.changes += 1
        if count:
            self.is_over(meeting)
        return meeting

    def missing(self, meeting: _Meeting) -> int:
        if meeting.count:
            return meeting.count - int(np.count_nonzero(meeting.arrived))
        exited = self.engine.exited[meeting.blocks.start : meeting.blocks.stop]
        gone = exited.reshape(*meeting.arrived.shape, LANES).all(2)
        return int(np.count_nonzero(~gone & (meeting.arrived == 0)))

    def is_over(self, meeting: _Meeting) -> bool:
        if not meeting.over and not self.missing(meeting):
            meeting.over = True
            del self.open[meeting.blocks[0], meeting.name]
        return meeting.over

    def wait(self, of_cluster: bool) -> Hold | None:
        """Lets pass the running warps whose meeting is over."""
        engine, held = self.engine, np.zeros((self.engine.shape[0], self.engine.warps), bool)
        for block, warps in engine.warps_of(self.m.mask):
            for warp in warps.tolist():
                if not (meeting := self.tickets.get((of_cluster, block, warp))):
                    cause = "a warp waits at the cluster's barrier without having arrived"
                    engine.fail(cause, engine.only(block, warp * LANES))
                if not self.is_over(meeting):
                    held[block, warp] = True
                    continue
                del self.tickets[of_cluster, block, warp]
                self.clock.learn(block, [warp], meeting.view)
                self.clock.warp_synced[block, warp] = self.clock.now
                if of_cluster:
                    stayed = engine.outlasted[block, :, : engine.warps]
                    np.maximum(stayed, meeting.arrived, out=stayed)
                elif not meeting.count:
                    self.clock.block_synced[block] = meeting.arrived.max()

        def reason(block: int, thread: int) -> str:
            meeting = self.tickets[of_cluster, block, thread // LANES]
            return f"{meeting.name}, which lacks {self.missing(meeting)} of its warps"

        return Hold(np.repeat(held, LANES, 1), reason) if held.any() else None

    def arriving(self) -> list[tuple[int, int]]:
        """The running warps. Each must have all the lanes that have not exited."""
        engine, mask = self.engine, self.m.mask
        found = [(block, warp) for block, x in engine.warps_of(mask) for warp in x.tolist()]
        some = np.repeat(engine.by_warp(mask[..., None]).any((2, 3)), LANES, 1)
        engine.whole_warps(mask | some & engine.exited, "a barrier")
        self.clock.tick(engine.location)
        return found


_CLUSTER = "the cluster's barrier"


def named(it: Instruction) -> Action:
    """`bar.sync` and `bar.arrive` in a kernel whose warps may run apart."""
    waits = it.need("sync", "arrive") == "sync"
    readers = [it.source(text, "u32") for text in (it.operands(1, 2) if waits else it.operands(2))]

    def arrive(m: Machine) -> None:
        state, engine = m.state(Barriers), m.concurrent
        given = [np.broadcast_to(read(m), engine.shape) for read in readers]
        for block, warp in state.arriving():
            if (False, block, warp) in state.tickets:
                continue  # it has been here, and is trying again
            number, *threads = (int(x[block, warp * LANES]) for x in given)
            if number > 15 or any(n % LANES or not 0 < n <= engine.shape[1] for n in threads):
                cause = "a barrier has a number up to 15, and counts whole warps of the block"
                engine.fail(cause, engine.only(block, warp * LANES))
            count, (view,) = (
                threads[0] // LANES if threads else None,
                engine.clock.present(block, [warp]),
            )
            meeting = state.arrive(block, warp, f"barrier {number}", count, view)
            if waits:
                state.tickets[False, block, warp] = meeting

    def gate(m: Machine) -> Hold | None:
        arrive(m)
        return m.state(Barriers).wait(of_cluster=False)

    return it.waits(gate) if waits else arrive


def of_cluster(it: Instruction) -> Action:
    it.operands(0)
    if it.need("arrive", "wait") == "wait":
        it.take("acquire")
        return it.waits(lambda m: m.state(Barriers).wait(of_cluster=True))
    relaxed = it.take("release", "relaxed") == "relaxed"

    def arrive(m: Machine) -> None:
        state, clock = m.state(Barriers), m.concurrent.clock
        for block, warp in state.arriving():
            (view,) = clock.present(block, [warp])
            if relaxed:
                view = state.fenced.get((block, warp), clock.nothing())
            state.tickets[True, block, warp] = state.arrive(block, warp, _CLUSTER, None, view)

    return arrive


def _fence(it: Instruction) -> Action:
    it.operands(0)
    if proxy := it.take("proxy"):
        it.need("async")
        shared = it.take("global", "shared::cta", "shared::cluster") != "global"
    elif it.take("mbarrier_init"):
        it.need("release")
        shared = bool(it.need("cluster"))
    else:
        it.take("sc", "acq_rel", "release")
        shared = it.need("cta", "cluster", "gpu", "sys") != "cta"

    def fence(m: Machine) -> None:
        clock = m.concurrent.clock
        for block, warps in m.concurrent.warps_of(m.mask):
            if proxy:
                clock.fence(block, warps)
            else:  # what a relaxed arrival will pass on
                for warp, view in zip(warps.tolist(), clock.present(block, warps)):
                    m.state(Barriers).fenced[block, warp] = view

    return fence if shared and it.frame.concurrent else lambda m: None


DECODERS: dict[str, Decoder] = {"fence": _fence}

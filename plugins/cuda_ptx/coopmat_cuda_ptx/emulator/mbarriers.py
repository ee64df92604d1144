"""`mbarrier`: a barrier in shared memory that counts arrivals and bytes, phase by phase."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn, cast

import numpy as np

from coopmat.sdk import OVER, Agent, Hold, SharedRegion
from coopmat_cuda_ptx.emulator.decoder import (
    LANES,
    Action,
    Decoder,
    Instruction,
    Machine,
    Reader,
    State,
)
from coopmat_cuda_ptx.emulator.scalars import Array

_MOST = (1 << 20) - 1  # of any count
_MARK = np.frombuffer(b"mbarrier", np.uint8)  # in its memory, so that overwriting one shows
_POLLS = 4096  # how often `test_wait` may fail with nothing else going on
_HINT = "Wait for the phase of its mbarrier, and check the parity and the bytes that it expects."


@dataclass
class MBarrier:
    name: str
    block: int
    agent: Agent  # the copies that signal it
    memory: Array
    made: tuple[int, int]  # by which warp, and when
    count: int
    pending: int
    gathered: Array  # the views of all that have arrived
    published: Array  # the same, when its last phase ended
    bytes: int = 0  # expected, less those that have come
    phase: int = 0


class MBarriers(State):
    def __init__(self, m: Machine) -> None:
        self.m, self.engine, self.clock = m, m.concurrent, m.concurrent.clock
        self.live: dict[tuple[int, int], MBarrier] = {}

    def fail(self, cause: str, who: tuple[int, int], hint: str | None = None) -> NoReturn:
        self.engine.fail(cause, self.engine.only(*who), hint)

    def create(self, who: tuple[int, int], address: int, count: int) -> None:
        (block, thread), clock = who, self.clock
        region, (offset,) = self.m.memory.holder(
            "shared", np.array([address]), 8, self.engine.only(*who)
        )
        name = f"the mbarrier at byte {offset} of {region.name}"
        if address % 8 or not 0 < count <= _MOST:
            self.fail(f"{name} must be aligned to 8 bytes, with a count from 1 to {_MOST}", who)
        if (block, address) in self.live:
            self.fail(f"{name} is initialised twice", who, "Let one thread do it, or use inval.")
        memory = region.data[block * cast(SharedRegion, region).pitch + offset :][:8]
        memory[:] = _MARK
        agent, made = Agent("a bulk copy", address, _HINT), (thread // LANES, clock.now)
        self.live[block, address] = MBarrier(
            name, block, agent, memory, made, count, count, clock.nothing(), clock.nothing()
        )

    def find(self, who: tuple[int, int], block: int, address: int) -> MBarrier:
        """The one at that address of `block`, if this thread can know that it has been made."""
        clock, warp = self.clock, who[1] // LANES
        hint = "Initialise it, then pass a barrier of the block, or for a peer's, of the cluster."
        if not (found := self.live.get((block, address))):
            where = f"shared address {address:#x} of block {self.engine.block_name(block)}"
            self.fail(f"no mbarrier has been initialised at {where}", who, hint)
        maker, time = found.made
        if (block, maker) != (who[0], warp) and (
            clock.views[who[0], warp, OVER, block % clock.size, maker] < time
        ):
            self.fail(f"{found.name} is used before it is known to be initialised", who, hint)
        if found.memory.tobytes() != _MARK.tobytes():
            self.fail(f"{found.name} has been overwritten", who)
        return found

    def signal(self, who: tuple[int, int], it: MBarrier, arrivals: int, bytes_: int) -> None:
        it.pending, it.bytes = it.pending - arrivals, it.bytes + bytes_
        if it.pending < 0:
            self.fail(f"{it.name} has more than its {it.count} arrivals in one phase", who)
        if abs(it.bytes) > _MOST:
            self.fail(f"{it.name} cannot count {abs(it.bytes)} bytes", who)
        self.engine.changes += 1
        if not it.pending and not it.bytes:
            it.phase, it.pending = it.phase + 1, it.count
            it.published = np.maximum(
                it.gathered, self.clock.ended(it.block, it.agent, self.clock.now)
            )


def _requests(m: Machine, *values: Array) -> Iterator[tuple[tuple[int, int], int, list[int]]]:
    """Each run of lanes with equal values: its first thread, its length and the values."""
    shape = m.engine.shape
    blocks, threads = np.nonzero(np.broadcast_to(m.mask, shape))
    columns = [np.broadcast_to(x, shape)[blocks, threads].astype(np.int64) for x in values]
    rows = np.stack([blocks, threads // LANES, *columns], 1)
    firsts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(1)])
    counts = np.diff(firsts, append=len(rows)).tolist()
    for thread, count, (block, _, *given) in zip(
        threads[firsts].tolist(), counts, rows[firsts].tolist()
    ):
        yield (block, thread), count, given


def _place(it: Instruction, text: str, *, remote: bool) -> Reader:
    """Reads an address in the cluster's shared memory. Only with `remote` may it be a peer's."""
    space = it.take("shared", "shared::cta", *(["shared::cluster"] if remote else []))
    return it.cluster_address(text, space)


def _init(it: Instruction) -> Action:
    place, count = it.operands(2)
    address, read = _place(it, place, remote=False), it.source(count, "u32")

    def init(m: Machine) -> None:
        m.concurrent.clock.tick(m.engine.location)
        for who, _, (at, count) in _requests(m, address(m), read(m)):
            m.state(MBarriers).create(who, m.split(who, at)[1], count)

    return init


def _invalidate(it: Instruction) -> Action:
    address = _place(it, *it.operands(1), remote=False)

    def invalidate(m: Machine) -> None:
        state = m.state(MBarriers)
        for who, _, (at,) in _requests(m, address(m)):
            state.find(who, *m.split(who, at))
            del state.live[m.split(who, at)]

    return invalidate


def signal(m: Machine, addresses: Array, arrivals: Array, bytes_: Array) -> Array:
    """Each running thread expects bytes and then arrives. Returns the phase that its warp found."""
    state, engine = m.state(MBarriers), m.concurrent
    phases = np.zeros((engine.shape[0], engine.warps), np.uint64)
    engine.clock.tick(engine.location)
    for who, threads, (at, count, size) in _requests(m, addresses, arrivals, bytes_):
        found, block, warp = state.find(who, *m.split(who, at)), who[0], who[1] // LANES
        if count:
            np.maximum(found.gathered, engine.clock.present(block, [warp])[0], out=found.gathered)
        if found.block != block:
            engine.reach(found.block, block, warp)
        phases[block, warp] = found.phase
        if threads * count <= found.pending:
            state.signal(who, found, threads * count, threads * size)
        else:  # a phase ends among them
            for _ in range(threads):
                state.signal(who, found, count, size)
    return np.repeat(phases, LANES, 1)


def _signal(it: Instruction, arrives: bool) -> Action:
    expects = not arrives or it.take("expect_tx")
    it.take("release", "relaxed")
    it.take("cta", "cluster")
    operands = it.operands(*((2,) if not arrives else (3,) if expects else (2, 3)))
    out, place, *rest = operands if arrives else ["_", *operands]
    if out != "_" and "shared::cluster" in it.modifiers:
        it.wrong("an arrival in the cluster's shared memory gives no result")
    address, write = _place(it, place, remote=True), it.destination(out, "b64")
    count = it.source(rest[0] if rest and not expects else str(int(arrives)), "u32")
    size = it.source(rest[0] if expects else "0", "u32")
    return lambda m: write(m, signal(m, address(m), count(m), size(m)))


def _wait(it: Instruction, polls: bool) -> Action:
    """A thread waits here for as long as others can run, as the ISA allows. Then it gets false."""
    by_parity = it.take("parity")
    it.take("acquire")
    it.take("cta", "cluster")
    out, place, given, *_ = it.operands(3) if polls else it.operands(3, 4)
    address, write = _place(it, place, remote=False), it.destination(out, "pred")
    phase = it.source(given, "u32" if by_parity else "b64")

    def gate(m: Machine) -> Hold | None:
        state, clock = m.state(MBarriers), m.concurrent.clock
        early, reasons = np.zeros(m.engine.shape, bool), {}
        addresses, parities = address(m), phase(m) & 1
        for who, threads, (at, parity) in _requests(m, addresses, parities):
            found, (block, first) = state.find(who, *m.split(who, at)), who
            if found.phase & 1 != parity:
                clock.learn(block, [first // LANES], found.published)
                continue
            running = np.flatnonzero(np.broadcast_to(m.mask, m.engine.shape)[block, first:])
            early[block, first + running[:threads]] = True
            reasons[block, first // LANES] = found
        write(m, ~early)
        if m.timed_out or not reasons:
            return None
        return Hold(
            early, lambda b, thread: _lack(reasons[b, thread // LANES]), _POLLS if polls else 1
        )

    return it.waits(gate)


def _lack(it: MBarrier) -> str:
    size = f"{it.bytes} bytes" if it.bytes >= 0 else f"has {-it.bytes} bytes more than it expects"
    lack = f"lacks {it.pending} of {it.count} arrivals and {size}"
    return f"phase {it.phase} (parity {it.phase & 1}) of {it.name}, which {lack}"


def _mbarrier(it: Instruction) -> Action:
    it.need("b64")
    form = it.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    if form in ("init", "inval"):
        return _init(it) if form == "init" else _invalidate(it)
    if form in ("arrive", "expect_tx"):
        return _signal(it, arrives=form == "arrive")
    return _wait(it, polls=form == "test_wait")


DECODERS: dict[str, Decoder] = {"mbarrier": _mbarrier}

"""`cp.async.bulk.tensor`: the tensor memory accelerator's copies of a box, and their groups."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np

from coopmat import UnsupportedError
from coopmat.sdk import Agent, Issuer, Region, SharedRegion
from coopmat_cuda_ptx.emulator import tensor_maps
from coopmat_cuda_ptx.emulator.decoder import (
    LANES,
    Action,
    Decoder,
    Instruction,
    Machine,
    State,
)
from coopmat_cuda_ptx.emulator.layouts import CHUNK, swizzled
from coopmat_cuda_ptx.emulator.mbarriers import MBarriers
from coopmat_cuda_ptx.emulator.memory import GENERIC, PARAMETERS
from coopmat_cuda_ptx.emulator.scalars import Array
from coopmat_cuda_ptx.emulator.tensor_maps import TensorMap

_HINT = "Commit it and wait for its group, in the thread that began it."


class _Box:
    """One thread's copy, as 16-byte chunks in the order that they have before the swizzle."""

    def __init__(
        self, m: Machine, who: tuple[int, int], map_: TensorMap, corner: list[int], shared: int
    ) -> None:
        self.m, self.map, self.mask = m, map_, m.concurrent.only(*who)
        self.by = Issuer(*who, [who[1] // LANES])
        if len(corner) != len(map_.box):
            self.fail(f"the tensor map has {len(map_.box)} axes, not {len(corner)}")
        itemsize = map_.strides[0]
        first, row = corner[0] * itemsize, map_.box[0] * itemsize
        if map_.interleaved or "ftz" in map_.type or map_.swizzle not in (0, row):
            cause = "tensor maps that interleave, flush, or have rows shorter than their swizzle"
            raise UnsupportedError(f"the emulator does not know {cause}", m.engine.location)
        if first % CHUNK:
            self.fail(f"a box must begin at a multiple of 16 bytes along its rows, not at {first}")
        if shared % 128:
            self.fail(f"a box in shared memory must be aligned to 128 bytes, not at {shared:#x}")
        offsets = np.arange(first, first + row, CHUNK)
        # How many bytes of each chunk are inside the tensor.
        sizes = np.clip(map_.extents[0] * itemsize - offsets, 0, CHUNK) * (offsets >= 0)
        for axis in range(1, len(corner)):
            at = corner[axis] + np.arange(0, map_.box[axis], map_.steps[axis])[:, None]
            offsets = (at * map_.strides[axis] + offsets).ravel()
            sizes = (((at >= 0) & (at < map_.extents[axis])) * sizes).ravel()
        self.addresses, self.sizes = offsets + map_.address, sizes
        places = swizzled(shared + CHUNK * np.arange(len(sizes)), map_.swizzle)
        region, self.offsets = m.memory.holder("shared", places, CHUNK, self.mask)
        self.region = cast(SharedRegion, region)

    def fail(self, cause: str) -> None:
        self.m.engine.fail(cause, self.mask)

    def runs(self) -> Iterator[tuple[Array, int, Region, Array]]:
        """The chunks that have some size inside the tensor, that size, and where they are."""
        for size in np.unique(self.sizes[self.sizes > 0]).tolist():
            chosen = self.sizes == size
            where = self.m.memory.holder("global", self.addresses[chosen], size, self.mask)
            yield chosen, size, *where

    def fetch(self) -> Array:
        data = np.full((len(self.sizes), CHUNK), 0xFF * self.map.fills_nan, np.uint8)
        for chosen, size, region, offsets in self.runs():
            self.m.concurrent.transfer(region, self.by, offsets, size)
            data[chosen, :size] = region.gather(offsets, size)
        if self.map.type == "tfloat32":  # finite values are rounded to nearest even
            words = data.view(np.uint32)
            rounded = (words + 0xFFF + (words >> 13 & 1)) & 0xFFFFE000
            words[...] = np.where(np.isfinite(words.view(np.float32)), rounded, words)
        return data


class _Store(NamedTuple):
    group: int
    time: int
    region: Region
    offsets: Array
    data: Array


class Stores(State):
    """A store reaches global memory only when it is waited for in full, or at the end."""

    def __init__(self, m: Machine) -> None:
        self.m = m
        self.groups: collections.Counter[tuple[int, int]] = collections.Counter()
        self.queues: dict[tuple[int, int], list[_Store]] = collections.defaultdict(list)

    def begin(self, box: _Box) -> None:
        engine, who = self.m.concurrent, (box.by.block, box.by.thread)
        for chosen, size, region, offsets in box.runs():
            data = engine.agent_read(_agent(who), box.by, box.region, box.offsets[chosen], size)
            store = _Store(self.groups[who], engine.clock.now, region, offsets, data)
            engine.transfer(region, box.by, offsets, size, data)
            self.queues[who].append(store)

    def wait(self, who: tuple[int, int], pending: int, lands: bool) -> None:
        queue, clock = self.queues[who], self.m.concurrent.clock
        if over := [store for store in queue if store.group < self.groups[who] - pending]:
            clock.learn(who[0], [who[1] // LANES], clock.ended(who[0], _agent(who), over[-1].time))
        if lands:
            _land(over)
            del queue[: len(over)]

    def finish(self) -> None:
        _land(sorted((x for queue in self.queues.values() for x in queue), key=lambda x: x.time))


def _land(stores: list[_Store]) -> None:
    for store in stores:
        store.region.scatter(store.offsets, store.data)


def _agent(who: tuple[int, int]) -> Agent:
    return Agent("a bulk store", who[1], _HINT)


def _threads(m: Machine, *values: Array) -> Iterator[tuple[tuple[int, int], list[int]]]:
    """Each running thread, with its entry of each of the values."""
    whole = [np.broadcast_to(x, m.engine.shape) for x in values]
    for block, thread in np.argwhere(np.broadcast_to(m.mask, m.engine.shape)).tolist():
        yield (block, thread), [int(x[block, thread]) for x in whole]


def _map_at(m: Machine, who: tuple[int, int], address: int) -> TensorMap:
    offset = address - GENERIC["param"] - PARAMETERS
    inside = offset >= 0 and offset % 64 == 0
    if not (found := inside and tensor_maps.decode(m.parameters[offset:][: tensor_maps.SIZE])):
        cause = f"{address:#x} is not the generic address of a tensor map among the parameters"
        hint = "Align the parameter to 64 bytes, and fill it with encode_tensor_map."
        m.engine.fail(cause, m.concurrent.only(*who), hint)
    return found


def _tensor(it: Instruction, text: str, rank: int) -> Callable[[Machine], list[Array]]:
    """Reads `[map, {coordinates}]`."""
    name, _, corner = text[1:-1].partition(",")
    if text[0] != "[" or not corner.startswith("{"):
        it.wrong(f"{text} is not a tensor map with coordinates")
    readers = [it.address(f"[{name}]", None)]
    readers += [it.source(item, "s32") for item in it.items(corner, [rank])]
    return lambda m: [read(m) for read in readers]


def _load(it: Instruction, rank: int, space: str, hinted: bool) -> Action:
    it.need("global")
    it.need("mbarrier::complete_tx::bytes")
    multicast = space == "shared::cluster" and bool(it.take("multicast::cluster"))
    operands = it.operands(3 + multicast + hinted)
    to, barrier = (it.cluster_address(operands[n], space) for n in (0, 2))
    tensor = _tensor(it, operands[1], rank)
    peers = it.source(operands[3] if multicast else "0", "b16")

    def load(m: Machine) -> None:
        engine, barriers, size = m.concurrent, m.state(MBarriers), m.concurrent.clock.size
        for who, (place, signal, ranks, map_, *corner) in _threads(
            m, to(m), barrier(m), peers(m), *tensor(m)
        ):
            (block, shared), (owner, signal) = m.split(who, place), m.split(who, signal)
            box, blocks = _Box(m, who, _map_at(m, who, map_), corner, shared), [block]
            if multicast:
                if not 0 < ranks < 1 << size:
                    box.fail(f"the mask {ranks:#b} does not name blocks of a cluster of {size}")
                blocks = [block - block % size + n for n in range(size) if ranks >> n & 1]
            elif owner != block:
                box.fail("a copy's mbarrier must be in the block that it copies to")
            data = box.fetch()
            for block in blocks:
                found = barriers.find(who, block, signal)
                engine.agent_write(found.agent, box.by, block, box.region, box.offsets, data)
                barriers.signal(who, found, 0, -data.size)

    return load


def _store(it: Instruction, rank: int, hinted: bool) -> Action:
    it.need("bulk_group")
    operands = it.operands(2 + hinted)
    tensor = _tensor(it, operands[0], rank)
    source = it.cluster_address(operands[1], it.need("shared::cta"))

    def store(m: Machine) -> None:
        for who, (place, map_, *corner) in _threads(m, source(m), *tensor(m)):
            box = _Box(m, who, _map_at(m, who, map_), corner, m.split(who, place)[1])
            if min(corner) < 0:
                box.fail(f"a store cannot begin at negative coordinates: {corner}")
            m.state(Stores).begin(box)

    return store


def copy(it: Instruction) -> Action:
    """What follows `cp.async.bulk`."""
    form = it.need("tensor", "commit_group", "wait_group")
    if form == "tensor":
        rank, hinted = int(it.need("1d", "2d", "3d", "4d", "5d")[0]), it.take("L2::cache_hint")
        it.take("tile")
        to = it.need("global", "shared::cta", "shared::cluster")
        return (
            _store(it, rank, bool(hinted)) if to == "global" else _load(it, rank, to, bool(hinted))
        )
    commits = form == "commit_group"
    pending = [it.number(text) for text in it.operands(not commits)]
    lands = commits or not it.take("read")

    def group(m: Machine) -> None:
        stores, mask = m.state(Stores), np.broadcast_to(m.mask, m.engine.shape)
        for who in [who for who in stores.queues if mask[who]]:  # to others it makes no difference
            if commits:
                stores.groups[who] += 1
            else:
                stores.wait(who, pending[0], lands)

    return group


def _prefetch(it: Instruction) -> Action:
    it.need("tensormap")
    space = it.take("param")
    address = it.address(it.operands(1)[0], space)

    def prefetch(m: Machine) -> None:
        for who, (at,) in _threads(m, address(m)):
            _map_at(m, who, at + (GENERIC[space] if space else 0))

    return prefetch


DECODERS: dict[str, Decoder] = {"prefetch": _prefetch}

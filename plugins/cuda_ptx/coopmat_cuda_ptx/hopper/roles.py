"""A kernel as two roles. The user's warps consume; one more warpgroup, after them, produces.

The producer runs its own copy of whatever leads to a pipeline, so it needs no word from the
consumers, and fetches the next tile's operands while they store this one's result.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops, walk
from coopmat.sdk import Lowering, blocks
from coopmat_cuda_ptx.hopper import loads, ptx, rows, steps, stores, survey
from coopmat_cuda_ptx.hopper.launch import Recipe
from coopmat_cuda_ptx.hopper.maps import Declined, Maps, param_position
from coopmat_cuda_ptx.hopper.panels import ALIGNMENT
from coopmat_cuda_ptx.hopper.products import Product
from coopmat_cuda_ptx.hopper.ring import Cluster, Operand, Ring

_DEFAULT_STAGES = 4
_GROUP_ROWS = 16  # of 128x256 tiles, the 132 that run at once then cover a square


class Registers(NamedTuple):
    """Of one thread. The roles trade them in one pool, so they average no more than `at_start`."""

    at_start: int | None
    consumer: int
    producer: int


# By the user's warps. The first that leaves a consumer ample room is taken, or else the last.
_REGISTERS = {
    4: [Registers(None, 255, 255)],
    8: [Registers(168, 224, 56), Registers(168, 232, 40)],
    12: [Registers(128, 152, 56), Registers(128, 160, 32)],
}
_LEAST_SPARE, _AMPLE_SPARE = 24, 80  # beside a product's, for all else that a consumer holds


def lower(b: Lowering, kernel: ir.Kernel) -> bool | str | None:
    """As the hook `coopmat_kernel`."""
    if not any(isinstance(op, ops.Pipeline) for op in walk.walk(kernel.body)):
        return None
    try:
        if b.checks:
            raise Declined("the simulator runs neither; emu:sm_90a does")
        _Roles(b, _Plan(b, kernel)).lower()
    except Declined as reason:
        return f"without wgmma and TMA: {reason}"
    return True


class _Plan:
    """All that is decided before anything is written."""

    def __init__(self, b: Lowering, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.pipelines = [op for op in walk.walk(kernel.body) if isinstance(op, ops.Pipeline)]
        self.operands = {  # by the id of a stage's memory
            stage.memory.id: Operand.of(b, stage, advances)
            for op in self.pipelines
            for stage, advances in ((op.a, 1), (op.b, 0))
        }
        if b.warps not in _REGISTERS:
            raise Declined(f"they need 4, 8 or 12 warps, not {b.warps}")
        self.products = self._find_products(b)  # by the `id` of the op
        room = b.target.shared_bytes - kernel.shared_layout()[1] - ALIGNMENT * len(self.pipelines)
        step = sum(x.panels.bytes for x in self.operands.values())
        self.stages = b.stages or max(min(_DEFAULT_STAGES, room // step), 1)
        self.room = self._park(room - self.stages * step)
        needed = max(product.registers(b.warps) for product in self.products.values())
        choices = _REGISTERS[b.warps]
        self.registers = next(
            (x for x in choices if x.consumer >= needed + _AMPLE_SPARE), choices[-1]
        )
        if self.registers.consumer < needed + _LEAST_SPARE:
            raise Declined(f"a product would hold {needed} registers in each thread")

        self.part = survey.producer_part(kernel)
        tiles = survey.only_tiles(kernel)
        self.persistent = tiles is not None and survey.is_even(self.part, tiles)
        self.pairs, self.shared = self._sharing(tiles) if tiles and self.persistent else (None, [])

    def _find_products(self, b: Lowering) -> dict[int, Product]:
        found, unread = {}, set(self.operands)
        for op in walk.walk(self.kernel.body):
            if used := [x for x in walk.uses(op) if type(x) is ir.Memory and x.id in self.operands]:
                if not isinstance(op, ops.BlockMma):
                    raise Declined(f"something other than cm.block_mma reads {used[0].name}")
                found[id(op)] = Product.of(b, op, self.operands)
                unread -= {x.id for x in used}
        if unread:
            raise Declined("a pipeline's tile meets no cm.block_mma")
        return found

    def _park(self, room: int) -> int:
        """Gives shared memory to each fragment that is the same A in all steps, while it lasts."""
        for pipeline in self.pipelines:
            changed = {x.id for op in walk.walk(pipeline.body) for x in walk.writes(op)}
            for key in filter(self.products.__contains__, map(id, pipeline.body)):
                left, parked = self.products[key].op.a, self.products[key].parked()
                steady = isinstance(left, ir.Fragment) and left.id not in changed
                if steady and parked.a and parked.a.panels.bytes <= room:
                    self.products[key], room = parked, room - parked.a.panels.bytes
        return room

    def _sharing(self, tiles: ops.Tiles) -> tuple[tuple[int, int] | None, list[int]]:
        """`Recipe.pairs`, and the stages that are the same for a tile and the one below it."""
        extent = param_position(self.kernel, tiles.shape[-2]) if len(tiles.shape) > 1 else None
        if extent is None:
            return None, []
        varying = survey.dependents(self.part, [tiles.corner[-2]])
        same = [i for i, x in self.operands.items() if survey.is_steady(x.stage.source, varying)]
        return (extent, tiles.tile[-2]) if same else None, same

    def rings(self, op: ops.Pipeline) -> list[tuple[Operand, ...]]:
        """Tiles that are read at different times come and go apart, in the order of their use."""
        first, second = sorted((op.a, op.b), key=lambda stage: steps.users(op, [stage]))
        pair = self.operands[first.memory.id], self.operands[second.memory.id]
        apart = steps.users(op, [first])[-1] < steps.users(op, [second])[0]
        return [pair[:1], pair[1:]] if apart else [pair]


class _Roles:
    def __init__(self, b: Lowering, plan: _Plan) -> None:
        self.b, self.plan, self.maps = b, plan, Maps(plan.kernel)
        b.place_for_groups(plan.kernel, {key: x.parts[0] for key, x in plan.products.items()})
        # A shuffle tells ptxas that this is the same in all lanes, as descriptors must be.
        self.warp = b.assume(b.shuffle(ptx.get(b, cm.i32, "mov.u32 {0}, %tid.x") >> 5, 0), 0, 31)
        self.cluster = Cluster(b.expr(1, cm.i32), b.expr(0, cm.i32))
        if plan.pairs:
            size = ptx.get(b, cm.i32, "mov.u32 {0}, %cluster_nctarank")
            rank = ptx.get(b, cm.i32, "mov.u32 {0}, %cluster_ctarank")
            self.cluster = Cluster(b.assume(size, 1, 2), b.assume(rank, 0, 1))
        # By the id of the memory of a pipeline's first stage, which the producer's copy has too.
        self.rings = {
            op.a.memory.id: [Ring(b, x, plan.stages, self.cluster) for x in plan.rings(op)]
            for op in plan.pipelines
        }
        self.feeds = {
            ring: [
                loads.Feed(ring, which, self.maps, x.stage.memory.id in plan.shared)
                for which, x in enumerate(ring.operands)
            ]
            for rings in self.rings.values()
            for ring in rings
        }
        self.steps = steps.Steps(b, plan.products, self.warp)
        self.stores = stores.Stores(b, self.maps, self.warp, plan.room)

    def lower(self) -> None:
        b, plan = self.b, self.plan
        b.branch(self.warp == b.warps, lambda: ptx.by_one_lane(b, self._initialise))
        b.branch(
            self.cluster.size > 1,
            lambda: ptx.do(b, "barrier.cluster.arrive.relaxed; barrier.cluster.wait"),
            lambda: ptx.do(b, "bar.sync 0"),
        )
        b.branch(self.warp < b.warps, self._consume, self._produce)

        needed = dataclasses.replace(plan.kernel, body=tuple(b.ops)).shared_layout()[1]
        if needed > b.target.shared_bytes:
            raise Declined(f"they would need {needed:,} bytes of shared memory")
        block = 32 * (b.warps + rows.WARPS), plan.registers.at_start
        ptx.do(b, str(Recipe(*block, self.maps.recipes, plan.persistent, plan.pairs)))
        note = f"with wgmma and TMA: {plan.stages} stage{'s' * (plan.stages > 1)}, a producer warp"
        note += ", a persistent grid" * plan.persistent
        b.notes[note + ", multicast if the rows of tiles are even" * bool(plan.pairs)] = None

    def _initialise(self) -> None:
        for ring, feeds in self.feeds.items():
            for feed in feeds:
                ptx.do(self.b, "prefetch.tensormap [{0}]", feed.map)
            ring.initialise()
        ptx.do(self.b, "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta")

    def _consume(self) -> None:
        b, registers = self.b, self.plan.registers
        if registers.at_start:
            ptx.do(b, f"setmaxnreg.inc.sync.aligned.u32 {registers.consumer}")
        with b.offering(self._consumer_takes):
            b.lower(self.plan.kernel.body)
        self.stores.finish()

    def _produce(self) -> None:
        b, registers = self.b, self.plan.registers
        if registers.at_start:
            ptx.do(b, f"setmaxnreg.dec.sync.aligned.u32 {registers.producer}")
        b.branch(self.warp == b.warps, self._fetch)

    def _fetch(self) -> None:
        with self.b.offering(self._producer_takes):
            self.b.lower(self.plan.part)
        for ring in self.feeds:
            self.b.branch(self.cluster.size > 1, ring.drain)

    def _producer_takes(self, op: ops.AnyOp) -> bool:
        if isinstance(op, ops.Pipeline):
            loads.produce(self.b, op, [self.feeds[ring] for ring in self.rings[op.a.memory.id]])
        else:
            assert isinstance(op, ops.Tiles)
            self._tiles(op)
        return True

    def _consumer_takes(self, op: ops.AnyOp) -> bool:
        match op:
            case ops.Tiles():
                self._tiles(op)
            case ops.Pipeline():
                self.steps.consume(op, self.rings[op.a.memory.id])
            case ops.BlockMma() if id(op) in self.plan.products:
                self.steps.multiplier(op).run()
            case ops.FragmentStore():
                return self.stores.take(op)
            case _:
                return False
        return True

    def _tiles(self, op: ops.Tiles) -> None:
        # Where tiles differ the later ones are mostly the longer, as under a causal mask.
        blocks.tiles(self.b, op, _GROUP_ROWS, backwards=not self.plan.persistent)

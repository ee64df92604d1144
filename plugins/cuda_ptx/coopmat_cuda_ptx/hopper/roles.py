"""A kernel as two roles. The user's warps consume; one more warpgroup, after them, produces.

The producer runs its own copy of whatever leads to a pipeline, so it needs no word from the
consumers, and fetches the next tile's operands while they store this one's result.
"""

from __future__ import annotations

import dataclasses

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops, walk
from coopmat.sdk import Lowering, blocks
from coopmat_cuda_ptx.hopper import loads, products, ptx, rows, stores, survey
from coopmat_cuda_ptx.hopper.launch import Recipe
from coopmat_cuda_ptx.hopper.maps import Declined, Maps, param_position
from coopmat_cuda_ptx.hopper.panels import ALIGNMENT
from coopmat_cuda_ptx.hopper.products import Multiplier, Product
from coopmat_cuda_ptx.hopper.ring import Cluster, Operand, Ring

_DEFAULT_STAGES = 4
_GROUP_ROWS = 16  # of 128x256 tiles, the 132 that run at once then cover a square

# By the user's warps: a thread's registers at the start, then a consumer's and a producer's.
# They come from one pool, so the last two average no more than the first.
_REGISTERS = {4: (255, 255, 255), 8: (168, 232, 40), 12: (128, 160, 32)}
_SPARE_REGISTERS = 24  # for a consumer's addresses and counters


def lower(b: Lowering, kernel: ir.Kernel) -> bool | str | None:
    """As the hook `coopmat_kernel`."""
    if not any(isinstance(op, ops.Pipeline) for op in walk.walk(kernel.body)):
        return None
    try:
        if b.checks:
            raise Declined("the simulator runs neither; emu:sm_90a does")
        _Kernel(b, kernel).lower()
    except Declined as reason:
        return f"without wgmma and TMA: {reason}"
    return True


class _Kernel:
    def __init__(self, b: Lowering, kernel: ir.Kernel) -> None:
        self.b, self.kernel, self.maps = b, kernel, Maps(kernel)
        everything = list(walk.walk(kernel.body))
        self.pipelines = [op for op in everything if isinstance(op, ops.Pipeline)]
        # By the id of a stage's memory, as are all that follow.
        self.operands = {
            stage.memory.id: Operand.of(b, stage, advances)
            for op in self.pipelines
            for stage, advances in ((op.a, 1), (op.b, 0))
        }
        self.rings: dict[int, Ring] = {}
        self.feeds: dict[int, loads.Feed] = {}
        self.tiles: dict[int, ir.Expr] = {}  # where this step's are, as a descriptor says it
        self.products = self._find_products(everything)
        self.part = survey.producer_part(kernel)
        tiles = survey.only_tiles(kernel)
        self.persistent = tiles is not None and survey.is_even(self.part, tiles)
        self.pairs, self.shared = self._sharing(tiles) if tiles and self.persistent else (None, [])

    def _find_products(self, everything: list[ops.AnyOp]) -> dict[int, Product]:
        b, found = self.b, {}
        for op in everything:
            if used := [x for x in walk.uses(op) if x.id in self.operands]:
                if not isinstance(op, ops.BlockMma):
                    raise Declined(f"something other than cm.block_mma reads {_name(used[0])}")
                found[id(op)] = Product.of(b, op, self.operands)
        if not found:
            raise Declined("no cm.block_mma takes the pipeline's tiles")
        if b.warps not in _REGISTERS:
            raise Declined(f"they need 4, 8 or 12 warps, not {b.warps}")
        needed = max(product.registers(b.warps) for product in found.values())
        if needed > _REGISTERS[b.warps][1] - _SPARE_REGISTERS:
            raise Declined(f"a product would hold {needed} registers in each thread")
        return found

    def _sharing(self, tiles: ops.Tiles) -> tuple[tuple[int, int] | None, list[int]]:
        """`Recipe.pairs`, and the stages that are the same for a tile and the one below it."""
        extent = param_position(self.kernel, tiles.shape[-2]) if len(tiles.shape) > 1 else None
        if extent is None:
            return None, []
        varying = survey.dependents(self.part, [tiles.corner[-2]])
        same = [i for i, x in self.operands.items() if survey.is_steady(x.stage.source, varying)]
        return (extent, tiles.tile[-2]) if same else None, same

    def lower(self) -> None:
        b, kernel = self.b, self.kernel
        b.place_for_groups(kernel, {key: x.parts[0] for key, x in self.products.items()})
        # A shuffle tells ptxas that this is the same in all lanes, as descriptors must be.
        self.warp = b.assume(b.shuffle(ptx.get(b, cm.i32, "mov.u32 {0}, %tid.x") >> 5, 0), 0, 31)
        self.cluster = Cluster(b.expr(1, cm.i32), b.expr(0, cm.i32))
        if self.pairs:
            size, rank = (
                ptx.get(b, cm.i32, f"mov.u32 {{0}}, %cluster_{x}ctarank") for x in ("n", "")
            )
            self.cluster = Cluster(b.assume(size, 1, 2), b.assume(rank, 0, 1))
        room = b.target.shared_bytes - kernel.shared_layout()[1] - ALIGNMENT * len(self.pipelines)
        step = sum(x.panels.bytes for x in self.operands.values())
        stages = b.stages or max(min(_DEFAULT_STAGES, room // step), 1)
        self.stores = stores.Stores(b, self.maps, self.warp, room - stages * step)
        self._set_up(stages)
        b.branch(self.warp < b.warps, self._consume, self._produce)

        needed = dataclasses.replace(kernel, body=tuple(b.ops)).shared_layout()[1]
        if needed > b.target.shared_bytes:
            raise Declined(f"they would need {needed:,} bytes of shared memory")
        registers = _REGISTERS[b.warps][0] if self._trades_registers else None
        threads = 32 * (b.warps + rows.WARPS)
        recipe = Recipe(threads, registers, self.maps.recipes, self.persistent, self.pairs)
        ptx.do(b, str(recipe))
        note = f"with wgmma and TMA: {stages} stages, a producer warp"
        note += ", a persistent grid" * self.persistent
        b.notes[note + ", multicast in clusters of 2" * bool(self.pairs)] = None

    @property
    def _trades_registers(self) -> bool:
        return len(set(_REGISTERS[self.b.warps])) > 1

    def _set_up(self, stages: int) -> None:
        b, rings = self.b, []
        rounded = {
            staged.operand.stage.memory.id
            for product in self.products.values()
            for staged in (product.a, product.b)
            if staged and staged.operand.panels.dtype is cm.f32
        }
        for op in self.pipelines:
            keys = op.a.memory.id, op.b.memory.id
            rings.append(Ring(b, tuple(self.operands[key] for key in keys), stages, self.cluster))
            for which, key in enumerate(keys):
                self.rings[key] = rings[-1]
                options = key in self.shared, key in rounded
                self.feeds[key] = loads.Feed(rings[-1], which, self.maps, *options)

        def initialise() -> None:
            for feed in self.feeds.values():
                ptx.do(b, "prefetch.tensormap [{0}]", feed.map)
            for ring in rings:
                ring.initialise()
            ptx.do(b, "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta")

        b.branch(self.warp == b.warps, lambda: ptx.by_one_lane(b, initialise))
        b.branch(
            self.cluster.size > 1,
            lambda: ptx.do(b, "barrier.cluster.arrive.relaxed; barrier.cluster.wait"),
            lambda: ptx.do(b, "bar.sync 0"),
        )

    def _consume(self) -> None:
        b = self.b
        if self._trades_registers:
            ptx.do(b, f"setmaxnreg.inc.sync.aligned.u32 {_REGISTERS[b.warps][1]}")
        with b.offering(self._consumer_takes):
            b.lower(self.kernel.body)
        self.stores.finish()

    def _produce(self) -> None:
        b = self.b
        if self._trades_registers:
            ptx.do(b, f"setmaxnreg.dec.sync.aligned.u32 {_REGISTERS[b.warps][2]}")
        b.branch(self.warp == b.warps, self._fetch)

    def _fetch(self) -> None:
        with self.b.offering(self._producer_takes):
            self.b.lower(self.part)
        for op in self.pipelines:
            self.b.branch(self.cluster.size > 1, self.rings[op.a.memory.id].drain)

    def _producer_takes(self, op: ops.AnyOp) -> bool:
        if isinstance(op, ops.Pipeline):
            feeds = [self.feeds[stage.memory.id] for stage in (op.a, op.b)]
            loads.produce(self.b, op, self.rings[op.a.memory.id], feeds)
        else:
            assert isinstance(op, ops.Tiles)
            self._tiles(op)
        return True

    def _consumer_takes(self, op: ops.AnyOp) -> bool:
        match op:
            case ops.Tiles():
                self._tiles(op)
            case ops.Pipeline():
                self._pipeline(op)
            case ops.BlockMma() if id(op) in self.products:
                self._multiplier(op).run()
            case ops.FragmentStore():
                return self.stores.take(op)
            case _:
                return False
        return True

    def _tiles(self, op: ops.Tiles) -> None:
        # Where tiles differ the later ones are mostly the longer, as under a causal mask.
        blocks.tiles(self.b, op, _GROUP_ROWS, backwards=not self.persistent)

    def _multiplier(self, op: ops.AnyOp) -> Multiplier:
        return Multiplier(self.b, self.products[id(op)], self.tiles, self.warp)

    def _overlapped(self, op: ops.Pipeline, ring: Ring) -> Product | None:
        """The loop's product, if it may run on into the next step: nothing else there can tell."""
        others = [x for x in op.body if not x.traits.lowered or x.traits.regions]
        product = self.products.get(id(others[0])) if len(others) == 1 else None
        fits = product and product.a and not product.promoted and ring.stages > 1
        return product if fits else None

    def _pipeline(self, op: ops.Pipeline) -> None:
        b, ring = self.b, self.rings[op.a.memory.id]
        overlapped, depth = self._overlapped(op, ring), blocks.pipeline_depth(b, op)
        with b.loop(0, depth, op.a.cols) as k:
            for operand, memory, address in zip(ring.operands, ring.memories, ring.addresses):
                stage, start = operand.stage, (address & 0x3FFFF) >> 4  # without the block's rank
                b.bind_stage(stage, ir.Window.of(b, memory, (0, 0), (0, 0)))  # only wgmma reads it
                self.tiles[stage.memory.id] = start + ring.slot * (operand.panels.bytes // 16)
            ring.wait_until_full()
            if overlapped:
                with b.offering(lambda inner: self._multiplier(inner).start() is None):  # type: ignore[func-returns-value]
                    b.lower(op.body)
                products.wait(b, 1)
                ring.release(ring.previous, k > 0)
            else:
                b.lower(op.body)
                ring.release(ring.slot)
            ring.advance()
        if overlapped:
            products.wait(b, 0, list(self._multiplier(overlapped.op).acc.atoms.values()))
            ring.release(ring.previous, depth > 0)


def _name(entity: walk.Entity) -> str:
    assert isinstance(entity, ir.Memory)
    return entity.name

"""The consumer warps' side of a pipeline.

A loop that only multiplies leaves each step's product running while it starts the next. One that
computes between two products, as attention does, has its warpgroups take turns at the tensor
cores, so that one's arithmetic lies under another's products.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops, walk
from coopmat.sdk import Lowering, blocks
from coopmat_cuda_ptx.hopper import products, ptx, rows
from coopmat_cuda_ptx.hopper.products import Multiplier, Product
from coopmat_cuda_ptx.hopper.ring import Ring

# Named barriers, one of each for a warpgroup. 0 is the whole block's, and 1 the user's.
_TURN, _OWN = 2, 6
_GROUP_THREADS = 32 * rows.WARPS


def users(op: ops.Pipeline, stages: Sequence[ops.Stage]) -> list[int]:
    """The positions in the loop's body of the ops that read any of those tiles."""
    memories = {stage.memory.id for stage in stages}
    return [
        position
        for position, outer in enumerate(op.body)
        if any(x.id in memories for inner in walk.walk([outer]) for x in walk.uses(inner))
    ]


def _is_quiet(op: ops.AnyOp) -> bool:
    """It waits for no other warp, and reads no fragment."""
    return isinstance(op, ops.FragmentFill | ops.CheckIndex) or (
        op.traits.removable and not op.traits.regions
    )


class Steps:
    def __init__(self, b: Lowering, found: dict[int, Product], warp: ir.Expr) -> None:
        self.b, self.products, self.warp = b, found, warp
        self.group, self.groups = warp // rows.WARPS, b.warps // rows.WARPS
        self.tiles: dict[int, ir.Expr] = {}  # where this step's are, by `Staged.key`

    def multiplier(self, op: ops.AnyOp) -> Multiplier:
        return Multiplier(self.b, self.products[id(op)], self.tiles, self.warp)

    def consume(self, op: ops.Pipeline, rings: list[Ring]) -> None:
        for inner in op.body:
            if (product := self.products.get(id(inner))) and product.parks:
                self._park(product)
        others = [x for x in op.body if not x.traits.lowered or x.traits.regions]
        alone = self.products.get(id(others[0])) if len(others) == 1 else None
        if alone and alone.a and not alone.promoted and len(rings) == 1 and rings[0].stages > 1:
            self._overlapping(op, rings[0], alone)
        else:
            self._one_by_one(op, rings)

    def _park(self, product: Product) -> None:
        """Puts an A that the loop does not change in shared memory, which frees its registers."""
        b, staged = self.b, product.a
        assert staged
        memory, held = staged.panels.reserve(b, "left_operand", 1), products.left_atoms(b, product)
        top = self.warp.to(b.index) * held.tiling.warp_shape[0]
        for (row, k), variable in held.atoms.items():
            staged.panels.store(b, memory, b.expr(0), (top + row, k), b.read(variable))
        ptx.publish(b)
        ptx.do(b, f"bar.sync {{0}}, {_GROUP_THREADS}", self.group + _OWN)
        self.tiles[staged.key] = products.in_descriptor(ptx.address(b, memory))

    @contextlib.contextmanager
    def _loop(self, op: ops.Pipeline, rings: list[Ring]) -> Iterator[ir.Expr]:
        b = self.b
        with b.loop(0, blocks.pipeline_depth(b, op), op.a.cols) as k:
            for ring in rings:
                for operand, memory, address in zip(ring.operands, ring.memories, ring.addresses):
                    b.bind_stage(operand.stage, ir.Window.of(b, memory, (0, 0), (0, 0)))  # unread
                    start, size = products.in_descriptor(address), operand.panels.bytes // 16
                    self.tiles[operand.stage.memory.id] = start + ring.slot * size
            yield k
            for ring in rings:
                ring.advance()

    def _overlapping(self, op: ops.Pipeline, ring: Ring, product: Product) -> None:
        b = self.b

        def start(inner: ops.AnyOp) -> bool:
            self.multiplier(inner).start()
            return True

        with self._loop(op, [ring]) as k, b.offering(start):
            ring.wait_until_full()
            b.lower(op.body)
            products.wait(b, 1)
            ring.release(ring.previous, k > 0)
        self.multiplier(product.op).finish()
        ring.release(ring.previous, blocks.pipeline_depth(b, op) > 0)

    def _one_by_one(self, op: ops.Pipeline, rings: list[Ring]) -> None:
        """Each ring is held from the first op that reads it to the last."""
        b, spans = self.b, [users(op, [x.stage for x in ring.operands]) for ring in rings]
        turns = self._turns(op) if len(rings) > 1 else None
        if turns:
            b.branch(self.group == self.groups - 1, self._pass_turn)
            self._await_turn()
        with self._loop(op, rings):
            for position, inner in enumerate(op.body):
                b.location = inner.location
                # Made first, so that converting its A comes before all waiting.
                multiplier = self.multiplier(inner) if id(inner) in self.products else None
                for ring in (x for x, span in zip(rings, spans) if position == span[0]):
                    ring.wait_until_full()
                if multiplier is None:
                    b.lower((inner,))
                elif turns:
                    self._on_turn(multiplier, is_first=position == turns[0])
                else:
                    multiplier.run()
                for ring in (x for x, span in zip(rings, spans) if position == span[-1]):
                    ring.release(ring.slot)
        if turns:
            b.branch(self.group < self.groups - 1, self._pass_turn)

    def _turns(self, op: ops.Pipeline) -> list[int] | None:
        """The positions of two products, if a turn can last from the second to the next first."""
        places = [i for i, x in enumerate(op.body) if isinstance(x, ops.BlockMma)]
        pair = [self.products.get(id(op.body[i])) for i in places]
        if self.groups == 1 or len(pair) != 2 or not all(x and not x.promoted for x in pair):
            return None
        if any(isinstance(inner, ops.Pipeline) for inner in walk.walk(op.body)):
            return None  # it might take turns of its own, on the same barriers
        # Whoever has the turn must not wait for the others, as moving a fragment might.
        between = op.body[places[1] + 1 :] + op.body[: places[0]]
        return places if pair[0] and pair[0].a and all(map(_is_quiet, between)) else None

    def _on_turn(self, multiplier: Multiplier, is_first: bool) -> None:
        if not is_first:
            self._await_turn()
        multiplier.start()
        if is_first:
            self._pass_turn()
        multiplier.finish()

    def _await_turn(self) -> None:
        ptx.do(self.b, f"bar.sync {{0}}, {2 * _GROUP_THREADS}", self.group + _TURN)

    def _pass_turn(self) -> None:
        following = self.b.select(self.group == self.groups - 1, 0, self.group + 1)
        ptx.do(self.b, f"bar.arrive {{0}}, {2 * _GROUP_THREADS}", following.to(cm.i32) + _TURN)

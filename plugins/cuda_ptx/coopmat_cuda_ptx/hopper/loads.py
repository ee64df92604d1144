"""The producer warp's side of a pipeline."""

from __future__ import annotations

import functools

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import Lowering, blocks
from coopmat_cuda_ptx.hopper import ptx
from coopmat_cuda_ptx.hopper.maps import Declined, Maps
from coopmat_cuda_ptx.hopper.ring import Ring

_LONGEST_BOX = 256
_BOTH_BLOCKS = 0b11


class Feed:
    """Fills the stages of one operand. If it is `shared`, each block of a pair fetches half."""

    def __init__(self, ring: Ring, which: int, maps: Maps, shared: bool) -> None:
        self.b, self.ring, self.operand = ring.b, ring, ring.operands[which]
        self.memory, self.address = ring.memories[which], ring.addresses[which]
        panels, mapped = self.operand.panels, self.operand.mapped
        rounds = panels.dtype is cm.f32  # to tf32, where `wgmma` would only cut it short
        if rounds and not all(mapped.origin.to_edge):
            raise Declined("only TMA rounds f32 to tf32, and it cannot stop at a slice's end")
        self.shared = shared and (panels.count % 2 == 0 or panels.lines % 16 == 0)
        halves = 2 if self.shared and panels.count % 2 else 1
        self.box_lines = max(
            n for n in range(8, _LONGEST_BOX + 1, 8) if panels.lines // halves % n == 0
        )
        self.map = maps.address(self.b, mapped, (panels.width, self.box_lines), rounds)

    def is_cut(self, k: ir.Expr) -> ir.Expr:
        """Whether the view ends inside this step's tile, and the array does not end with it."""
        b, stage, origin = self.b, self.operand.stage, self.operand.mapped.origin
        view, cut = b.window(stage.source), b.expr(False)
        for axis, size in enumerate((stage.rows, stage.cols)):
            if not origin.to_edge[axis]:
                first, extent = (b.get(x[origin.axes[axis]]) for x in (origin.corner, origin.shape))
                left = view.shape[axis] - k if axis == self.operand.advances else view.shape[axis]
                cut |= (left < size) & (first + view.shape[axis] < extent)
        return cut & view.holds(0, 0)

    def copy(self, k: ir.Expr) -> None:
        """Copies the tile lane by lane, since TMA gives zeros only past the array's edges."""
        b, operand, panels = self.b, self.operand, self.operand.panels
        source = b.window(operand.stage.source).shifted(*((0, k) if operand.advances else (k, 0)))
        source = source if operand.mapped.inner else source.T
        width = 16 // panels.dtype.itemsize
        start = self.ring.slot.to(b.index) * panels.size
        with b.loop(b.lane_id * width, panels.size, 32 * width) as cell:
            b.stop_hoisting()
            row, to = cell // panels.width, b.physical(self.memory, start + cell)
            line, panel = row % panels.lines, row // panels.lines
            along = panel * panels.width + cell % panels.width
            masks = b.masks(source.holds(line, None), source.shape[1] - along, width)
            at = source.at(line, along)
            b.emit(ops.CopyAsync, self.memory, to, source.memory, at, width, *masks)
        b.emit(ops.CopyCommit)
        b.emit(ops.CopyWait, 0)
        ptx.publish(b)

    def fetch(self, corner: list[ir.Expr], k: ir.Expr) -> None:
        b, operand, panels, cluster = self.b, self.operand, self.operand.panels, self.ring.cluster
        parts, slot = panels.lines // self.box_lines, self.ring.slot
        boxes, corner = parts * panels.count, corner.copy()
        corner[0 if operand.advances == operand.mapped.inner else 1] += k.to(cm.i32)

        def box(number: ir.Expr, to_both: bool) -> None:
            line, along = number % parts * self.box_lines, number // parts * panels.width
            to = self.address + slot * panels.bytes + number * (panels.bytes // boxes)
            text = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global"
            text += ".mbarrier::complete_tx::bytes" + ".multicast::cluster" * to_both
            text += f" [{{0}}], [{{1}}, {ptx.vector(4, len(corner))}], [{{2}}]" + ", {3}" * to_both
            at = corner[0] + along, corner[1] + line, *corner[2:]
            given = to, self.map, self.ring.full(slot), b.expr(_BOTH_BLOCKS), *at
            ptx.do(b, text, *given, changes=[self.memory])

        def half() -> None:
            for number in range(boxes // 2):
                box(cluster.rank * (boxes // 2) + number, True)

        def whole() -> None:
            for number in range(boxes):
                box(b.expr(number, cm.i32), False)

        b.branch((cluster.size > 1) & self.shared, half, whole)


def produce(b: Lowering, op: ops.Pipeline, rings: list[list[Feed]]) -> None:
    """`rings` has the feeds of each."""
    corners = {feed: feed.operand.mapped.corner(b) for feeds in rings for feed in feeds}
    with b.loop(0, blocks.pipeline_depth(b, op), op.a.cols) as k:
        b.stop_hoisting()  # the producer has time to spare, but few registers
        for feeds in rings:
            _fill_stage(feeds[0].ring, {feed: corners[feed] for feed in feeds}, k)
        b.lower(op.body)


def _fill_stage(ring: Ring, corners: dict[Feed, list[ir.Expr]], k: ir.Expr) -> None:
    b, cuts = ring.b, {feed: feed.is_cut(k) for feed in corners}

    def start() -> None:
        sizes = (b.select(cut, 0, feed.operand.panels.bytes) for feed, cut in cuts.items())
        expect = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{0}], {1}"
        ptx.do(b, expect, ring.full(ring.slot), b.expr(sum(sizes), cm.i32))
        for feed, cut in cuts.items():
            b.branch(~cut, functools.partial(feed.fetch, corners[feed], k))

    ring.wait_until_empty()
    for feed, cut in cuts.items():
        b.branch(cut, functools.partial(feed.copy, k))
    ptx.by_one_lane(b, start)
    ring.advance()

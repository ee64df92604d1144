"""The producer warp's side of a pipeline."""

from __future__ import annotations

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

    def __init__(self, ring: Ring, which: int, maps: Maps, shared: bool, rounds: bool) -> None:
        self.b, self.ring, self.operand = ring.b, ring, ring.operands[which]
        self.memory, self.address = ring.memories[which], ring.addresses[which]
        panels, mapped = self.operand.panels, self.operand.mapped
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
        with b.loop(b.lane_id, panels.size // width, 32) as piece:
            b.stop_hoisting()  # the producer has few registers
            line, along = (
                piece // (panels.length // width),
                piece % (panels.length // width) * width,
            )
            to = b.physical(self.memory, start + panels.offset(line, along))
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
        corner[operand.advances != operand.mapped.inner] += k.to(cm.i32)

        def box(number: ir.Expr, to_both: bool) -> None:
            line, along = number % parts * self.box_lines, number // parts * panels.width
            to = self.address + slot * panels.bytes + number * (panels.bytes // boxes)
            text = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global"
            text += ".mbarrier::complete_tx::bytes" + ".multicast::cluster" * to_both
            text += f" [{{0}}], [{{1}}, {ptx.vector(4, len(corner))}], [{{2}}]" + ", {3}" * to_both
            at = corner[0] + along, corner[1] + line, *corner[2:]
            given = to, self.map, self.ring.full(slot), _BOTH_BLOCKS, *at
            ptx.do(b, text, *given, changes=[self.memory])

        def half() -> None:
            for number in range(boxes // 2):
                box(cluster.rank * (boxes // 2) + number, True)

        def whole() -> None:
            for number in range(boxes):
                box(b.expr(number, cm.i32), False)

        b.branch((cluster.size > 1) & self.shared, half, whole)


def produce(b: Lowering, op: ops.Pipeline, ring: Ring, feeds: list[Feed]) -> None:
    corners = [feed.operand.mapped.corner(b) for feed in feeds]
    with b.loop(0, blocks.pipeline_depth(b, op), op.a.cols) as k:
        ring.wait_until_empty()
        cuts = [feed.is_cut(k) for feed in feeds]
        for feed, cut in zip(feeds, cuts):
            b.branch(cut, lambda feed=feed: feed.copy(k))  # type: ignore[misc]

        def start() -> None:
            sizes = [b.select(cut, 0, x.operand.panels.bytes) for x, cut in zip(feeds, cuts)]
            expect = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{0}], {1}"
            ptx.do(b, expect, ring.full(ring.slot), (sizes[0] + sizes[1]).to(cm.i32))
            for feed, corner, cut in zip(feeds, corners, cuts):
                b.branch(~cut, lambda x=feed, at=corner: x.fetch(at, k))  # type: ignore[misc]

        ptx.by_one_lane(b, start)
        b.lower(op.body)
        ring.advance()

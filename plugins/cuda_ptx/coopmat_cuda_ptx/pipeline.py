"""`cm.pipeline` as a ring of stages in shared memory, which `cp.async` fills ahead of their use."""

from __future__ import annotations

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import Lowering, blocks

_DEFAULT_STAGES = 3


def stage_count(b: Lowering, op: ops.Pipeline) -> int:
    """What the user asked for, or as many as fit in half of shared memory, up to the default."""
    size = sum(stage.rows * stage.cols * stage.memory.dtype.itemsize for stage in (op.a, op.b))
    return b.stages or min(_DEFAULT_STAGES, max(b.target.shared_bytes // 2 // size, 1))


def multi_stage(b: Lowering, op: ops.Pipeline, stages: int) -> None:
    step, depth = op.a.cols, blocks.pipeline_depth(b, op)
    with blocks.Staging.reserve(b, op, stages) as pair:

        def fetch(k: ir.Scalar, slot: ir.Scalar) -> None:
            # Past the end it copies only zeros. That is cheaper than a branch, and keeps the
            # number of groups in flight the same on every trip.
            for staging in pair:
                _copy(b, staging, k, slot)
            b.emit(ops.CopyCommit)

        for slot in range(stages - 1):
            fetch(slot * step, slot)
        ring = b.variable("stage", b.index)
        b.write(ring, 0)
        with b.loop(0, depth, step) as k:
            # One barrier serves twice: everyone's share of this stage has landed, and everyone
            # has finished with the stage before it, which is the one to refill.
            b.emit(ops.CopyWait, stages - 2)
            b.barrier()
            current = b.assume(b.read(ring), 0, stages - 1)
            for staging in pair:
                b.bind_stage(staging.stage, staging.tile(b, current))
            b.lower(op.body)
            previous = b.assume(b.select(current == 0, stages - 1, current - 1), 0)
            fetch(k + (stages - 1) * step, previous)
            b.write(ring, b.select(current == stages - 1, 0, current + 1))
        b.emit(ops.CopyWait, 0)
        b.barrier()


def _copy(b: Lowering, staging: blocks.Staging, k: ir.Scalar, slot: ir.Scalar) -> None:
    source, memory = staging.source.memory, staging.memory
    pieces = list(staging.pieces(b, k, slot))
    # cp.async moves 4, 8 or 16 aligned bytes from global memory, and changes none of them.
    narrow = pieces[0].width * source.dtype.itemsize < 4
    if narrow or source.space != "global" or source.packed or source.dtype is cm.boolean:
        staging.copy(b, k, slot)
        return
    for piece in pieces:
        masks = b.masks(piece.guard, piece.valid, piece.width)
        fields = memory, b.physical(memory, piece.to), source, piece.source, piece.width, *masks
        b.branch(piece.mine, lambda fields=fields: b.emit(ops.CopyAsync, *fields))  # type: ignore[misc]

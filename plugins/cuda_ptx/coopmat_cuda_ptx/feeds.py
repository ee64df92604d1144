"""The two ways from an operand of a pipeline to its tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import BlockScales, Lowering, blocks
from coopmat_cuda_ptx.intrinsics import rows_down
from coopmat_cuda_ptx.widening import Widening


def can_copy(b: Lowering, stage: ops.Stage, view: ir.Window) -> bool:
    """`cp.async` moves 4, 8 or 16 aligned bytes from global memory, and changes none of them."""
    source = view.memory
    plain = source.space == "global" and not source.packed and source.dtype is not cm.boolean
    return plain and blocks.access_width(b, stage, view) * source.dtype.itemsize >= 4


def copy(b: Lowering, staging: blocks.Staging, k: ir.Scalar, slot: ir.Scalar) -> None:
    source, memory = staging.source.memory, staging.memory
    for piece in staging.pieces(b, k, slot, down=rows_down):
        masks = b.masks(piece.guard, piece.valid, piece.width)
        fields = memory, b.physical(memory, piece.to), source, piece.source, piece.width, *masks
        b.branch(piece.mine, lambda fields=fields: b.emit(ops.CopyAsync, *fields))  # type: ignore[misc]


def in_whole_bytes(b: Lowering, view: ir.Window) -> bool:
    """Whether it is packed e2m1 whose every row begins and ends with a byte."""
    axis = view.contiguous_axis
    if not view.memory.packed or view.memory.dtype is not cm.e2m1 or axis is None:
        return False
    numbers = view.offset, view.shape[axis], view.strides[1 - axis]
    return all(b.facts(x).multiple_of > 1 for x in numbers)


@dataclass(frozen=True)
class Relay:
    """Through registers, for any alignment. Cells may be widened on the way, once for all warps."""

    staging: blocks.Staging
    scale_block: int | None = None

    def _width(self, b: Lowering) -> int:
        """Enough for a whole word, or after widening for 16 bytes, of the tile."""
        staging, size = self.staging, self.staging.memory.dtype.itemsize
        stage, axis = staging.stage, staging.source.contiguous_axis
        if axis is None:
            return 1
        length = (stage.rows, stage.cols)[axis]
        width = max(blocks.access_width(b, stage, staging.source), 4 // size)
        if size > stage.memory.dtype.itemsize:
            # A thread's two stores miss its neighbours' banks only in short rows for ldmatrix.
            suits = length * size <= 128 and "load_matrix" in b.target.features
            enough = stage.rows * stage.cols >= 16 * b.warps * b.target.lanes
            width = 16 if width == 16 and enough and suits else 8
        return math.gcd(length, width, self.scale_block or 0)

    def load(
        self, b: Lowering, k: ir.Scalar, slot: ir.Scalar, scales: BlockScales | None
    ) -> Callable[[], None]:
        """Starts the loads of a tile. Returns what stores it, for when they have had their time."""
        staging, width, loaded = self.staging, self._width(b), []
        source, dtype = staging.source.memory, staging.memory.dtype
        widens = dtype is not source.dtype
        in_pairs = widens and width % 8 == 0 and in_whole_bytes(b, staging.source)
        part = min(width, blocks.access_width(b, staging.stage, staging.source))
        for piece in staging.pieces(b, k, slot, width, rows_down):
            at, guard, valid = piece.source, piece.guard, piece.valid
            if in_pairs:
                run = [b.load(*b.unpacked(source, at), width // 2, guard, 0, valid >> 1)]
            else:  # joining the parts would wait for them, so that is left until later
                run = [
                    b.load(source, at + i, part, guard, 0, valid - i) for i in range(0, width, part)
                ]
            line, depth = piece.cell[:: 1 if staging.advances else -1]
            scale = scales.stored(b, line, depth // scales.block) if scales else None
            loaded.append((piece, run, scale))

        def store() -> None:
            for piece, run, scale in loaded:
                cells = Widening(dtype, in_pairs)(b, b.pick(run), scale) if widens else b.pick(run)
                b.store(staging.memory, piece.to, cells, piece.mine)

        return store

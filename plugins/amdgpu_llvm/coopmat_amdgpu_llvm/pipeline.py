"""`cm.pipeline` with the next tiles on their way into registers while these are multiplied."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import coopmat as cm
from coopmat import Role, ir
from coopmat.ir import ops, walk
from coopmat.sdk import Lowering, blocks
from coopmat_amdgpu_llvm import banks, products
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emitter import KEEP_ORDER

_Number = TypeVar("_Number", int, ir.Expr)


@dataclass(frozen=True, eq=False)
class DeepStaging:
    """Shared tiles whose rows run along k, as the lanes of both operands want them.

    A line is a row of A or a column of B. A thread copies pieces of 16 bytes of k in `width`
    neighbouring lines. If the source is contiguous across the lines, it transposes them itself.
    """

    stage: ops.Stage
    role: Role
    source: ir.Window  # as lines by k
    lines: int
    depth: int
    width: int
    memory: ir.Memory
    types: tuple[cm.DType, cm.DType]  # that values pass through on their way in

    @staticmethod
    @contextlib.contextmanager
    def reserve(
        b: Lowering,
        chip: Chip,
        stage: ops.Stage,
        role: Role,
        read: cm.Layout,
        types: tuple[cm.DType, cm.DType],
        slots: int,
    ) -> Iterator[DeepStaging]:
        source, dtype = b.window(stage.source), types[1]
        lines, depth, by_lane = stage.rows, stage.cols, read.lane_bases
        if role is Role.B:
            source, lines, depth, by_lane = source.T, depth, lines, tuple(x[::-1] for x in by_lane)
        run, width = banks.CHUNK_BYTES // dtype.itemsize, 1
        if source.contiguous_axis == 0:
            share = lines * depth // run // (b.warps * chip.lanes)
            width = max(min(share, run, lines), 1)

        def offsets(cells: Sequence[tuple[int, int]]) -> tuple[int, ...]:
            return tuple((line * depth + k) * dtype.itemsize for line, k in cells)

        written = [_corner(source, lines, depth, run, width, lane) for lane in (1, 2, 4)]
        accesses = (banks.reads(chip), offsets(by_lane)), (banks.WRITES, offsets(written))
        swizzle = banks.swizzle_for(dtype.itemsize, *accesses)
        with b.scratch(f"{role}_tiles", dtype, lines * depth * slots, swizzle) as memory:
            yield DeepStaging(stage, role, source, lines, depth, width, memory, types)

    def _tile(self, b: Lowering, slot: ir.Scalar) -> ir.Window:
        shape, size = (self.lines, self.depth), self.lines * self.depth
        return ir.Window.of(b, self.memory, shape, (self.depth, 1), slot * size)

    def tile(self, b: Lowering, slot: ir.Scalar) -> ir.Window:
        return self._tile(b, slot) if self.role is Role.A else self._tile(b, slot).T

    def fetch(self, b: Lowering, k: ir.Scalar, slot: ir.Scalar) -> Iterator[blocks.Fetched]:
        """Starts the loads. What waits for them is not written until the result is iterated."""
        source, tile, width = self.source.shifted(0, k), self._tile(b, slot), self.width
        run, pieces = banks.CHUNK_BYTES // self.memory.dtype.itemsize, []
        sizes = source, self.lines, self.depth, run, width
        count = self.lines * self.depth // (run * width)
        for first in range(0, count, b.warps * b.target.lanes):
            # Threads are a power of two, so the pieces of one thread differ by a constant.
            line, at = (x + y for x, y in zip(_corner(*sizes, b.thread_id), _corner(*sizes, first)))
            mine, ahead = b.thread_id + first < count, source.shape[1] - at
            if source.contiguous_axis == 1:
                inside = mine & source.holds(line, None)
                loaded = [b.load(source.memory, source.at(line, at), run, inside, 0, ahead)]
            else:
                # Where k ends on a whole piece, one test serves all of its loads.
                inside, ragged = b.masks(mine & source.guard, ahead, run)
                loaded = [
                    b.load(
                        source.memory,
                        source.at(line, at + i),
                        width,
                        inside if ragged is None else inside & (ragged > i),
                        count=source.shape[0] - line,
                    )
                    for i in range(run)
                ]
            pieces.append((line, at, loaded, mine))
        return (
            (tile.at(line + i, at), row.to(self.types[0]).to(self.types[1]), mine)
            for line, at, loaded, mine in pieces
            for i, row in enumerate(_transposed(b, loaded, width))
        )


def _transposed(b: Lowering, rows: list[ir.Expr], width: int) -> list[ir.Expr]:
    dtype = rows[0].dtype
    if dtype.bits != 8 or width < 4:
        count = len(rows) * rows[0].width
        return [b.pick(rows, range(i, count, width)) for i in range(width)]
    # LLVM would move bytes one by one. Joined in pairs first, they take one `v_perm` a word twice.
    words, low = [row.bitcast(cm.u32) for row in rows], 0x00FF_00FF
    pairs = list(zip(words[::2], words[1::2]))
    even = [(x & low | (y & low) << 8).bitcast(cm.u16) for x, y in pairs]
    odd = [(x >> 8 & low | y & low << 8).bitcast(cm.u16) for x, y in pairs]
    halves = zip(_transposed(b, even, width // 2), _transposed(b, odd, width // 2))
    return [line.bitcast(dtype) for pair in halves for line in pair]


def _corner(
    source: ir.Window, lines: int, depth: int, run: int, width: int, piece: _Number
) -> tuple[_Number, _Number]:
    """The line and k at which a piece begins. Neighbouring pieces are neighbours in the source."""
    if source.contiguous_axis == 1:
        return piece // (depth // run), piece % (depth // run) * run
    return piece % (lines // width) * width, piece // (lines // width) * run


@contextlib.contextmanager
def _stagings(
    b: Lowering, chip: Chip, op: ops.Pipeline, slots: int
) -> Iterator[Sequence[DeepStaging | blocks.Staging]]:
    """Ours if an instruction will read the tiles and their sizes allow. Otherwise core's."""
    product = next((x for x in walk.walk(op.body) if isinstance(x, ops.BlockMma)), None)
    sizes = op.a.rows, op.a.cols, op.b.cols, b.warps
    regular = all(size.bit_count() == 1 for size in sizes) and all(
        op.a.cols * stage.memory.dtype.itemsize >= banks.CHUNK_BYTES for stage in (op.a, op.b)
    )
    # Ours are laid out for the two operands of one product.
    usual = product and isinstance(product.a, ir.View)
    if product is None or b.spec(product).is_emulated or not regular or not usual:
        with blocks.Staging.reserve(b, op, slots) as pair:
            yield pair
        return
    spec = products.for_block(b.target, b.spec(product), product.depth)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                DeepStaging.reserve(b, chip, stage, role, spec.layout(role), types, slots)
            )
            for stage, role, types in zip(
                (op.a, op.b), Role, _staged_types(b, op, product, spec, slots)
            )
        ]


def _staged_types(
    b: Lowering, op: ops.Pipeline, product: ops.BlockMma, spec: cm.MmaSpec, slots: int
) -> list[tuple[cm.DType, cm.DType]]:
    """Tiles that only `product` reads are converted for it once, and not by every warp."""
    stages, converted = (op.a, op.b), list(zip(product.dtypes, (spec.a, spec.b)))
    others = [used for x in walk.walk(op.body) if x is not product for used in walk.uses(x)]
    private = all(
        isinstance(view, ir.View)
        and stage.is_whole(view)
        and stage.memory not in others
        and stage.memory.dtype.bits <= to.bits
        for stage, view, (_, to) in zip(stages, (product.a, product.b), converted)
    )
    size = sum(x.rows * x.cols * to.itemsize for x, (_, to) in zip(stages, converted)) * slots
    if private and not spec.scales and size <= b.target.shared_bytes // 2:
        return converted
    return [(stage.memory.dtype, stage.memory.dtype) for stage in stages]


def prefetching(b: Lowering, chip: Chip, op: ops.Pipeline) -> None:
    """With one stage, a step has two barriers. With more, two buffers take turns and it has one."""
    step, slots = op.a.cols, min(b.stages or 1, 2)
    with _stagings(b, chip, op, slots) as pair:

        def put(fetched: Sequence[Iterable[blocks.Fetched]]) -> None:
            for staging, pieces in zip(pair, fetched):
                for to, value, mine in pieces:
                    b.store(staging.memory, to, value, mine)
            b.barrier()

        put([staging.fetch(b, 0, 0) for staging in pair])
        with b.loop(0, blocks.pipeline_depth(b, op), step) as k:
            # Past the end it fetches only zeros, which is cheaper than a branch.
            slot = k // step % slots
            fetched = [staging.fetch(b, k + step, slots - 1 - slot) for staging in pair]
            b.emit(ops.Intrinsic, (), KEEP_ORDER, ())
            for staging in pair:
                b.bind_stage(staging.stage, staging.tile(b, slot))
            b.lower(op.body)
            b.emit(ops.Intrinsic, (), KEEP_ORDER, ())
            if slots == 1:
                b.barrier()
            put(fetched)

"""Tiles, warps and stages for `cm.matmul` and `cm.attention`.

They follow from the chips' limits and from counts of instructions, not from timings.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import coopmat as cm
from coopmat.sdk import AttentionProblem, MatmulProblem, Schedule
from coopmat_cuda_ptx import few_rows

_USUAL_MULTIPROCESSORS = 108
_MOST_STAGES = 4

# Rows, columns and warps, largest first. With matrix units a warp takes at most 64x64 cells, which
# is half of its registers. Plain multiply-adds need more for their operands, as does f64.
_SMALL_TILES = [(64, 64, 4), (32, 64, 2), (32, 32, 2), (16, 16, 1), (16, 8, 1)]
_TILES = [(128, 256, 8), (128, 128, 4), (64, 128, 4), *_SMALL_TILES]
_SMALL_WARP_TILES = [(128, 128, 8), *_SMALL_TILES]
_F64_TILES = [(64, 64, 4), (32, 32, 2), (16, 8, 1)]

# For a thin product. A few steps of this size in flight on each multiprocessor keep memory busy.
_STREAMED_BYTES = 16 << 10


def _power_of_two(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


def _instruction(target: cm.Target, problem: MatmulProblem) -> cm.MmaSpec | None:
    """The one that it will use, if `ldmatrix` can feed that."""
    spec = target.choose_mma(*problem.operands, problem.acc, cm.Shape(64, 64, 64))
    known = spec and not spec.layout(cm.Role.A).opaque and "load_matrix" in target.features
    return spec if known else None


def thin_schedule(target: cm.Target, problem: MatmulProblem) -> Schedule | None:
    """For a few rows or columns times a large matrix, which is bound by the reading of that."""
    spec, order = _instruction(target, problem), 1 if problem.m <= problem.n else -1
    (few, many), (of_few, of_many) = (
        (problem.m, problem.n)[::order],
        (problem.a, problem.b)[::order],
    )
    if of_many.itemsize == 1:
        spec = few_rows.f16_instruction(target, *problem.operands[::order]) or spec
    if not (spec and problem.aligned and few <= few_rows.MOST_ROWS and many * problem.k >= 1 << 18):
        return None
    if spec.a is problem.a and spec.b is problem.b:
        side = max(_power_of_two(few), 16)
        shapes = [(lines, min(lines // 8, 8)) for lines in (32, 64, 128)]
        shapes = shapes if problem.k_strides[order == 1] == 1 else shapes[1:]  # whole cache lines
    elif spec.a is of_few and of_few.bits == 16 and of_many.itemsize == 1 and problem.along_k:
        if problem.k % 16:
            return None
        side, shapes = _power_of_two(few), [(lines, 8) for lines in (16, 32, 64, 128)]
    else:
        return None
    bits, workers = 4 if of_many.bits == 4 else 8 * of_many.itemsize, _workers(problem)

    def options() -> Iterator[tuple[float, Schedule]]:
        for (lines, warps), size in itertools.product(
            shapes, (_STREAMED_BYTES, _STREAMED_BYTES // 2)
        ):
            depth = size * 8 // bits // lines
            step = size + side * depth * of_few.itemsize
            room = target.shared_bytes - few_rows.sums_bytes(side, lines, warps)
            if (stages := min(room // step, _MOST_STAGES)) >= 3 and depth >= 64:
                # The busiest multiprocessor's bytes. The rows come from the cache, for half.
                turns = cm.cdiv(problem.batch * cm.cdiv(many, lines), workers)
                work = size + few * depth * of_few.itemsize / 2 + _STREAMED_BYTES / 8
                rows, cols = (side, lines)[::order]
                tile = cm.Shape(rows, cols, depth)
                yield turns * cm.cdiv(problem.k, depth) * work, Schedule(tile, warps, stages)

    return min(options(), key=lambda option: option[0], default=(0, None))[1]


def _workers(problem: MatmulProblem) -> int:
    return problem.workers or _USUAL_MULTIPROCESSORS


def matmul_schedule(target: cm.Target, problem: MatmulProblem, asynchronous: bool) -> Schedule:
    any_spec = target.choose_mma(*problem.operands, problem.acc, cm.Shape(64, 64, 64))
    spec, stored = _instruction(target, problem), (problem.a, problem.b)
    wide = spec.a if spec and spec.a.bits == 16 else None
    widened = [bool(wide) and x.itemsize == 1 for x in stored]
    # The largest tiles leave few registers, and none for converting or promoting in each warp.
    direct = spec and (spec.a, spec.b) == stored and (wide or spec.a.is_integer)
    # With two quantised operands, the chip may have an instruction that takes them as they are.
    both_scaled = all(x.bits <= 8 < y.bits for x, y in zip(stored, problem.operands))
    roomy = direct or (any(widened) and not both_scaled)
    tiles = _TILES if roomy and problem.aligned and asynchronous else _SMALL_WARP_TILES
    if problem.acc.bits == 64:
        tiles = _F64_TILES
    elif not problem.aligned:  # each cell on its way in takes a register
        tiles = [(128, 256, 8)] * bool(direct and wide and asynchronous) + tiles[not spec :]

    def cost(tile: tuple[int, int, int]) -> int:
        """Waves of blocks, times the work of one: its products, and the operands that it loads."""
        rows, cols, _ = tile
        blocks = problem.batch * cm.cdiv(problem.m, rows) * cm.cdiv(problem.n, cols)
        loading = (96 if problem.aligned else 768) * (rows + cols)
        return int(cm.cdiv(blocks, _workers(problem)) * (rows * cols + loading))

    rows, cols, warps = min(tiles, key=cost)
    itemsize = 2 if any(widened) else max(x.itemsize for x in stored)
    # Rows of 128 bytes, if three stages of them fit beside what other blocks need.
    room = target.shared_bytes // (1 if warps == 8 else 2)
    deep = (roomy or both_scaled or (spec and itemsize == 1)) and problem.aligned and asynchronous
    row_bytes = 128 if deep and 3 * (rows + cols) * 128 <= room else 64
    shallow = any_spec.k if any_spec else 4
    if problem.k <= shallow:  # one instruction deep: nothing to fetch ahead
        return Schedule(cm.Shape(rows, cols, shallow), warps, 1)
    depth = max(min(row_bytes // itemsize, _power_of_two(problem.k)), shallow)
    # No more stages than there are steps, so that many small products can run side by side.
    stages = min(room // ((rows + cols) * row_bytes), _MOST_STAGES, cm.cdiv(problem.k, depth) + 1)
    return Schedule(cm.Shape(rows, cols, depth), warps, stages if asynchronous else 2)


def attention_schedule(problem: AttentionProblem) -> Schedule | None:
    """For 16-bit operands that `cp.async` can fetch. Core's own suits the rest."""
    if problem.dtype.bits != 16 or not problem.aligned:
        return None
    sizes = problem.size + problem.value_size
    # A thread holds its rows' queries, sums and scores at once, in at most 255 registers.
    keys = 32 if sizes > 256 or problem.masked else 64
    warps = min(_power_of_two(cm.cdiv(problem.queries, 16)), 4)
    rows = 16 * warps
    if problem.queries > 64 and not problem.masked:
        rows, warps = 128, 8
        keys = 128 if sizes <= 128 and problem.keys > 64 else keys
    if warps < 4:  # each thread has more of a tile to copy
        keys = 32 if sizes <= 256 else 16
    return Schedule(cm.Shape(rows, keys, problem.size), warps, stages=2)

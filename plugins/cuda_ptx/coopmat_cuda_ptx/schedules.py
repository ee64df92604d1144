"""Tiles, warps and stages for `cm.matmul` and `cm.attention`.

They follow from the chips' limits and from counts of instructions, not from timings.
"""

from __future__ import annotations

import coopmat as cm
from coopmat.sdk import AttentionProblem, MatmulProblem, Schedule

_USUAL_MULTIPROCESSORS = 108

# Rows, columns and warps, largest first. With matrix units a warp takes at most 64x64 cells, which
# is half of its registers. Plain multiply-adds need more for their operands, as does f64.
_TILES = [
    (128, 256, 8),
    (128, 128, 4),
    (64, 128, 4),
    (64, 64, 4),
    (32, 64, 2),
    (32, 32, 2),
    (16, 8, 1),
]
_SMALL_WARP_TILES = [(128, 128, 8), (64, 64, 4), (32, 64, 2), (32, 32, 2), (16, 8, 1)]
_F64_TILES = [(64, 64, 4), (32, 32, 2), (16, 8, 1)]


def matmul_schedule(target: cm.Target, problem: MatmulProblem, asynchronous: bool) -> Schedule:
    spec = target.choose_mma(*problem.operands, problem.acc, cm.Shape(64, 64, 64))
    # Operands that are converted, or that pass through registers on their way in, need room too.
    direct = spec and asynchronous and problem.aligned and not spec.layout(cm.Role.A).opaque
    direct = direct and spec and spec.a is problem.a and spec.b is problem.b and spec.a.bits == 16
    tiles = _F64_TILES if problem.acc.bits == 64 else _TILES if direct else _SMALL_WARP_TILES
    if not problem.aligned:
        tiles = tiles[1:]
    workers = problem.workers or _USUAL_MULTIPROCESSORS

    def cost(tile: tuple[int, int, int]) -> int:
        """Waves of blocks, times the work of one: its products, and the operands that it loads."""
        rows, cols, _ = tile
        blocks = problem.batch * cm.cdiv(problem.m, rows) * cm.cdiv(problem.n, cols)
        return int(cm.cdiv(blocks, workers) * (rows * cols + 96 * (rows + cols)))

    rows, cols, warps = min(tiles, key=cost)
    itemsize = max(problem.a.itemsize, problem.b.itemsize)
    # Rows of 128 bytes, if three stages of them fit beside what other blocks need.
    room = target.shared_bytes // (1 if warps == 8 else 2)
    row_bytes = 128 if direct and 3 * (rows + cols) * 128 <= room else 64
    stages = min(room // ((rows + cols) * row_bytes), 4) if asynchronous and problem.aligned else 1
    depth = max(row_bytes // itemsize, spec.k if spec else 1)
    if problem.k <= (
        shallow := spec.k if spec else 4
    ):  # one instruction deep: nothing to fetch ahead
        depth, stages = shallow, 1
    return Schedule(cm.Shape(rows, cols, depth), warps, stages)


def attention_schedule(problem: AttentionProblem) -> Schedule | None:
    """For 16-bit operands that `cp.async` can fetch. Core's own suits the rest."""
    if problem.dtype.bits != 16 or not problem.aligned:
        return None
    sizes = problem.size + problem.value_size
    # A thread holds its rows' queries, sums and scores at once, in at most 255 registers.
    keys = 32 if sizes > 256 or problem.masked else 64
    warps = min(1 << (cm.cdiv(max(problem.queries, 1), 16) - 1).bit_length(), 4)
    rows = 16 * warps
    if problem.queries > 64 and not problem.masked:
        rows, warps = 128, 8
        keys = 128 if sizes <= 128 and problem.keys > 64 else keys
    if warps < 4:  # each thread has more of a tile to copy
        keys = 32 if sizes <= 256 else 16
    return Schedule(cm.Shape(rows, keys, problem.size), warps, stages=2)

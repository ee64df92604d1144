"""Tiles, warps and stages for `cm.matmul` and `cm.attention` on this path, or None to leave it.

They follow from the chip's published rates and limits, not from timings.
"""

from __future__ import annotations

import coopmat as cm
from coopmat.sdk import AttentionProblem, MatmulProblem, Schedule
from coopmat_cuda_ptx.hopper import stores
from coopmat_cuda_ptx.hopper.panels import ALIGNMENT

_USUAL_MULTIPROCESSORS = 132
_STEP_BYTES = 128  # along k: one swizzled row
_MOST_STAGES = 10
_MOST_SPLITS = 16
_MEMORY_RATE, _L2_RATE = 1700, 3500  # bytes in a cycle, for the whole chip
_LAUNCH_CYCLES = 4000

Tile = tuple[int, int, int]  # rows, columns and warps

TILES = [(128, 256, 8), (128, 192, 8), (128, 128, 8), (64, 128, 4), (64, 64, 4), (64, 32, 4)]


def _stages(
    target: cm.Target, step_bytes: int, warps: int, blocks: int = 1, others: int = 0
) -> int:
    """As many as leave room for the result's way out, with `blocks` on a multiprocessor."""
    room = target.shared_bytes // blocks - stores.room_needed(warps) - ALIGNMENT - others
    return min(room // step_bytes, _MOST_STAGES)


def _workers(problem: MatmulProblem) -> int:
    return problem.workers or _USUAL_MULTIPROCESSORS


def _count(problem: MatmulProblem, tile: Tile) -> int:
    return int(problem.batch * cm.cdiv(problem.m, tile[0]) * cm.cdiv(problem.n, tile[1]))


def _splits(problem: MatmulProblem, tile: Tile, depth: int) -> list[int]:
    """None along k, the most in equal shares, and the most, each share with at least 8 steps."""
    idle = (problem.workers or 1) // max(_count(problem, tile), 1)
    most = max(min(idle, problem.k // (8 * depth), _MOST_SPLITS), 1)
    return [
        1,
        max((n for n in range(2, most + 1) if problem.k % (n * depth) == 0), default=1),
        most,
    ]


def _cycles(problem: MatmulProblem, tile: Tile, splits: int) -> float:
    """A step takes as long as its products or its bytes from L2. Then the result is stored."""
    (rows, cols, _), line = tile, problem.k * problem.a.itemsize
    waves = cm.cdiv(_count(problem, tile) * splits, _workers(problem))
    steps = waves * cm.cdiv(line, _STEP_BYTES * splits) * max(rows * cols / 32, 2.5 * (rows + cols))
    reading = (problem.m + problem.n) * line / _MEMORY_RATE
    joining = _LAUNCH_CYCLES + 8 * splits * problem.batch * problem.m * problem.n / _L2_RATE
    if splits > 1 and line % (_STEP_BYTES * splits):  # the last share has a launch of its own
        steps, joining = 2 * steps, joining + _LAUNCH_CYCLES
    # Where memory sets the pace, a quicker plan still starts and ends sooner.
    busy = max(steps, reading) + min(steps, reading) / 16
    return float(busy + waves * (rows * cols / 16 + 500) + joining * (splits > 1))


def matmul_schedule(target: cm.Target, problem: MatmulProblem) -> Schedule | None:
    stored = [cm.tf32 if x is cm.f32 else x for x in (problem.a, problem.b)]
    depth = _STEP_BYTES // problem.a.itemsize
    if not (problem.aligned and target.group_rows(*problem.operands, problem.acc)):
        return None
    if tuple(stored) != problem.operands or not (problem.along_k or problem.a.bits == 16):
        return None
    # Small products would fill little of the least tile. Few rows are bound by memory anyway.
    if problem.k < depth or problem.n < 32 or (problem.m <= 32 and problem.n * problem.k < 1 << 18):
        return None
    plans = [(tile, splits) for tile in TILES for splits in _splits(problem, tile, depth)]
    (rows, cols, warps), splits = min(plans, key=lambda plan: _cycles(problem, *plan))
    # A lone warpgroup leaves the tensor cores idle as it stores, unless a second block is there.
    # With no tile to spare, a deeper ring keeps two blocks off one multiprocessor.
    spare = _count(problem, (rows, cols, warps)) * splits > _workers(problem)
    stages = _stages(target, (rows + cols) * _STEP_BYTES, warps, 8 // warps if spare else 1)
    return Schedule(cm.Shape(rows, cols, depth), warps, stages, splits=splits)


def attention_schedule(target: cm.Target, problem: AttentionProblem) -> Schedule | None:
    if problem.dtype.bits != 16 or not problem.aligned or problem.queries <= 32:
        return None
    # A thread holds its rows' sums and scores at once, and the addresses of a mask's cells.
    # A lone warpgroup has more registers for them.
    alone = problem.queries <= 64 or (problem.masked and problem.value_size > 128)
    rows, warps = (64, 4) if alone else (128, 8)
    most = 128 if problem.value_size <= 128 and problem.keys > 64 else 64
    if problem.masked:
        most = 32 if problem.value_size <= 192 else 16
    for keys in (128, 64, 32, 16):
        step = keys * (problem.size + problem.value_size) * 2
        stages = _stages(target, step, warps, others=rows * problem.size * 2)  # the queries
        if stages >= 2 and keys <= most:
            return Schedule(cm.Shape(rows, keys, problem.size), warps, min(stages, 3))
    return None

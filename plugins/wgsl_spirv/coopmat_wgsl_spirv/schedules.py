"""Tiles and warps for `cm.matmul`. They follow from the devices' limits, not from timings."""

from __future__ import annotations

import coopmat as cm
from coopmat.sdk import MatmulProblem, Schedule

_MOST_THREADS = 256
_WANTED_BLOCKS = 64  # a large tile is not worth leaving most of a GPU idle for


def matmul_schedule(target: cm.Target, problem: MatmulProblem) -> Schedule:
    spec = target.choose_mma(*problem.operands, problem.acc, cm.Shape(64, 64, 64))
    threads = min(target.max_threads, _MOST_THREADS)
    depth = max(spec.k, 32 if target.lanes > 8 else 16) if spec else 16
    # Each thread holds 16 sums, or with matrices that load directly, 64.
    direct = spec and problem.aligned and (spec.a, spec.b) == (problem.a, problem.b)
    for side in (128, 64, 32, 16):
        cells = 64 if direct and side > 64 else 32 if direct else 16
        needed = max(side * side // cells, target.lanes)
        warps = needed // target.lanes
        blocks = problem.batch * cm.cdiv(problem.m, side) * cm.cdiv(problem.n, side)
        fits = needed <= threads and (
            _shared_bytes(problem, spec, side, depth, warps) <= target.shared_bytes
        )
        if fits and (side <= 32 or blocks >= _WANTED_BLOCKS):
            break
    return Schedule(cm.Shape(side, side, depth), warps)


def _shared_bytes(
    problem: MatmulProblem, spec: cm.MmaSpec | None, side: int, depth: int, warps: int
) -> int:
    """At most: two tiles with padded rows, and each warp's scratch atom of each type."""
    sizes = problem.a.itemsize, problem.b.itemsize
    if spec is None:
        return side * depth * sum(sizes)
    tiles = sum(max(side, depth) * (min(side, depth) * size + 16) for size in sizes)
    atoms = spec.m * spec.k * spec.a.itemsize + spec.k * spec.n * spec.b.itemsize
    return tiles + warps * (atoms + spec.m * spec.n * spec.acc.itemsize) + 256

"""Tiles and warps for `cm.matmul`. They follow from the devices' limits, not from timings."""

from __future__ import annotations

import coopmat as cm
from coopmat.sdk import MatmulProblem, Schedule

_MOST_THREADS = 256
_USUAL_WORKERS = 64  # where no device is open
_LEAST = cm.Shape(8, 8, 8)  # without a matrix instruction


def matmul_schedule(target: cm.Target, problem: MatmulProblem) -> Schedule:
    spec = target.choose_mma(*problem.operands, problem.acc, cm.Shape(64, 64, 64))
    most_threads = min(target.max_threads, _MOST_THREADS)
    workers = problem.workers or _USUAL_WORKERS
    depth = 32 if spec and target.lanes > 8 else 16
    # Each thread holds 16 sums, or with matrices that load directly, 64.
    direct = spec and problem.aligned and (spec.a, spec.b) == (problem.a, problem.b)
    for side in (128, 64, 32, 16):
        cells = 64 if direct and side > 64 else 32 if direct else 16
        threads = side * side // cells
        # Few rows or a small product get a smaller tile, and no warp without a part of it.
        tile = problem.trimmed(cm.Shape(side, side, depth), spec.shape if spec else _LEAST)
        parts = tile.m * tile.n // (spec.m * spec.n if spec else 2 * target.lanes)
        warps = max(min(threads // target.lanes, parts), 1)
        fits = threads <= most_threads and (
            _shared_bytes(problem, spec, tile, warps) <= target.shared_bytes
        )
        # A large tile is not worth leaving much of the device idle for.
        fills = side in (tile.m, tile.n) and problem.tiles(tile) >= workers
        if fits and (side <= 32 or fills):
            break
    return Schedule(tile, warps)


def _shared_bytes(
    problem: MatmulProblem, spec: cm.MmaSpec | None, tile: cm.Shape, warps: int
) -> int:
    """At most: two tiles with padded rows, and each warp's scratch atom of each type."""
    operands = (tile.m, problem.a.itemsize), (tile.n, problem.b.itemsize)
    if spec is None:
        return sum(lines * tile.k * size for lines, size in operands)
    tiles = sum(lines * tile.k * size + 16 * max(lines, tile.k) for lines, size in operands)
    atoms = spec.m * spec.k * spec.a.itemsize + spec.k * spec.n * spec.b.itemsize
    return tiles + warps * (atoms + spec.m * spec.n * spec.acc.itemsize) + 256

"""How a call of `cm.attention` is cut into tiles, and its keys into shares."""

from __future__ import annotations

import functools

from coopmat import plugin
from coopmat.capability import AttentionProblem, Schedule, Target
from coopmat.dtypes import f32
from coopmat.layout import Role, Shape, cdiv

_USUAL_WORKERS = 64  # for a device that does not say
_LEAST_SHARE = 256  # keys: fewer are not worth a block and a second launch


def padded_size(size: int) -> int:
    """The size that a head is computed at. Each is a kernel to compile, so there are few."""
    return 16 if size <= 16 else int(cdiv(size, 32) * 32)


@functools.lru_cache(maxsize=1024)
def schedule(target: Target, problem: AttentionProblem) -> Schedule:
    found: Schedule | None = plugin.backend(target).hooks.coopmat_attention_schedule(
        target=target, problem=problem
    )
    return found or _fitting(target, problem)


def shares(problem: AttentionProblem, tile: Shape) -> int:
    """Among how many blocks the keys are split, if the queries alone would leave most idle."""
    if problem.queries > min(tile.m, 16) or not problem.batch:
        return 1
    workers = problem.workers or _USUAL_WORKERS
    return max(min(workers // problem.batch, problem.keys // max(_LEAST_SHARE, tile.n)), 1)


def _fitting(target: Target, problem: AttentionProblem) -> Schedule:
    """A modest schedule that fits any target."""
    dtype, size = problem.dtype, problem.size
    spec = target.choose_mma(dtype, dtype, f32, Shape(16, 16, 16))
    most_warps = min(target.max_threads, 256) // target.lanes
    choices = []
    if spec:  # each warp has its own rows
        least = max(spec.n, spec.k)
        for warps in (4, 2, 1):
            if warps == 1 or (warps <= most_warps and spec.m * warps < 2 * problem.queries):
                counts = [n for n in (64, 32, 16) if least < n <= 2 * target.lanes]
                choices += [(spec.m * warps, keys, warps) for keys in (*counts, least)]
    else:
        for rows, keys in ((32, 32), (16, 32), (16, 16), (8, 16), (8, 8), (4, 8), (4, 4), (2, 4)):
            if rows <= max(2 * problem.queries, 4):
                threads = rows * (1 << (problem.value_size - 1).bit_length()) // 16
                choices.append((rows, keys, min(max(threads // target.lanes, 1), most_warps)))

    def shared_bytes(rows: int, keys: int, warps: int) -> int:
        """At most: the two tiles, Q and the weights on their way to a product, and scratch."""
        pad = 16 // dtype.itemsize
        if not spec:
            cells = keys * (size + problem.value_size) + rows * (size + keys + 2 * pad)
            return cells * dtype.itemsize + 4 * rows * (2 * warps + 4) + 512
        cells = (keys + pad) * (size + problem.value_size + 2 * pad)
        if spec.layout(Role.A).opaque or size % spec.k:
            cells += rows * (size + keys + 2 * pad)
        atoms = 4 * max(spec.m, spec.n, spec.k) ** 2
        return cells * dtype.itemsize + 2 * warps * atoms + 512

    fitting = (choice for choice in choices if shared_bytes(*choice) <= target.shared_bytes)
    rows, keys, warps = next(fitting, choices[-1])
    return Schedule(Shape(rows, keys, size), warps, stages=1)

"""The schedule for a matmul: the back end's, or a modest one that fits any target."""

import functools

from coopmat import plugin
from coopmat.capability import MatmulProblem, Schedule, Target
from coopmat.layout import Shape


@functools.lru_cache(maxsize=1024)
def matmul_schedule(target: Target, problem: MatmulProblem) -> Schedule:
    found: Schedule | None = plugin.backend(target).hooks.coopmat_matmul_schedule(
        target=target, problem=problem
    )
    if found:
        return found
    # About 32 cells of the result in each thread.
    side = 64 if target.lanes >= 16 and min(problem.m, problem.n) > 32 else 32
    warps = min(max(side * side // (32 * target.lanes), 1), 4)
    return Schedule(Shape(side, side, 64 // max(problem.a.itemsize, problem.b.itemsize, 2)), warps)

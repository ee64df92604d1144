"""What follows from the shapes, strides and types of a matmul. It is worked out once for each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from coopmat import plugin
from coopmat.capability import MatmulProblem, Schedule, Target
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.language.loops import tile_count
from coopmat.language.signature import ALIGNMENT
from coopmat.layout import Shape, cdiv
from coopmat.ops import epilogues, kernels
from coopmat.ops.call import Setting
from coopmat.ops.matmul_shapes import Sizes, Views, kernel_views
from coopmat.ops.matmul_types import Types
from coopmat.runtime.arguments import most_blocks
from coopmat.runtime.array import Array
from coopmat.runtime.kernel import Kernel
from coopmat.runtime.step import Step

_NAMES = Views._fields[:-1]
_SWAPPED = {"a": "b", "b": "a", "a_scales": "b_scales", "b_scales": "a_scales"}

# A share of k must pay for its sums going to memory and back, and for a second launch.
_LEAST_STEPS, _LEAST_SHARE, _MOST_SPLITS = 4, 256, 32
_WHOLE = 32  # cells along k that keep a share aligned, and hold whole blocks of scales

_MOST_PLANS = 4096
_plans: dict[Hashable, Plan] = {}


def plan(arrays: Mapping[str, Array], types: Types, setting: Setting) -> Plan:
    layouts = [(name, *array.kind()[:4], array.packed) for name, array in arrays.items()]
    key = *layouts, types, setting.target.name, setting.workers, setting.schedule
    found = _plans.get(key)
    if found is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        found = _plans[key] = Plan(arrays, types, setting)
    return found


class Plan:
    def __init__(self, arrays: Mapping[str, Array], types: Types, setting: Setting) -> None:
        given: list[Any] = [
            (arrays[name].shape, arrays[name].strides) if name in arrays else None
            for name in _NAMES
        ]
        self.views = kernel_views(*given, not types.arity)  # type: ignore[call-arg]
        self.types = types.swapped() if self.views.swapped else types
        self.target = setting.target
        a, b, out = self._viewed(arrays)[:3]
        *batch, m, n = out.shape
        sizes = math.prod(batch), m, n, a.shape[-1]
        aligned, operands = is_aligned(a) and is_aligned(b), self.types.operands
        k_strides = a.strides[-1], b.strides[-2]
        problem = MatmulProblem(
            *sizes, a.dtype, b.dtype, operands, types.acc, aligned, setting.workers, k_strides
        )
        schedule = setting.schedule or _schedule(self.target, problem)
        tile = schedule.tile
        if any(block and tile.k % block and block % tile.k for block in types.scale_blocks):
            # A step must lie in one block of scales, or begin at one.
            tile = Shape(tile.m, tile.n, 1 << tile.k.bit_length() - 1)
        # Where nothing says how the device is filled, one kernel does the whole job.
        asked = schedule.splits if setting.schedule or setting.workers else 1
        self.share = _share(problem, tile, asked or _splits(problem, tile))
        splits = cdiv(problem.k, self.share) if self.share else 1
        self.schedule = dataclasses.replace(schedule, tile=tile, splits=splits)

    def steps(
        self,
        arrays: Mapping[str, Array],
        alpha: Any,
        beta: Any,
        epilogue: Any,
        scratch: Callable[[Sizes, DType], Array],
    ) -> list[Step]:
        a, b, out, c, of_a, of_b, factors = self._viewed(arrays)
        types = self.types
        ending = {"out": out, "c": c, "alpha": _factor("alpha", alpha, types.scaled)}
        ending |= {"beta": _factor("beta", beta, types.scaled), "types": types}
        ending |= {"epilogue": epilogue, "factors": factors, "wanted": arrays.get("wanted")}
        if not self.share:
            operands = {"a": a, "b": b, "a_scales": of_a, "b_scales": of_b}
            steps = [self._product(operands | ending, self.schedule.grid)]
        else:
            parts = scratch((self.schedule.splits or 1, *out.shape), types.acc)
            steps = self._shares(a, b, of_a, of_b, parts)
            tile = Shape(1, 128, 1) if out.shape[-2] < 4 else Shape(4, 32, 1)
            joining = {"parts": parts, "count": len(parts), "tile": tile}
            steps.append(self._step(kernels.join, joining | ending, 1, None, None))
        if epilogue is not None:
            epilogues.check_extents(steps[-1].variant, steps[-1].arguments, *out.shape[-2:])
        return steps

    def _shares(
        self, a: Array, b: Array, of_a: Array | None, of_b: Array | None, parts: Array
    ) -> list[Step]:
        """The shares of k as one more batch axis, and then a shorter one if any is left."""
        types = self.types._replace(scaled=self.types.acc, out=self.types.acc, arity=0)
        blocks = self.types.scale_blocks
        cut = {"a": (a, -1, 1), "b": (b, -2, 1)}
        cut |= {"a_scales": (of_a, -1, blocks[0]), "b_scales": (of_b, -2, blocks[1])}  # type: ignore[dict-item]
        whole, steps = a.shape[-1] // self.share, []
        for first, count in ((0, whole), (whole, len(parts) - whole)):
            if count:
                operands = {
                    name: None if x is None else _stacked(x, axis, self.share // per, first, count)
                    for name, (x, axis, per) in cut.items()
                }
                out = parts.viewed(
                    (count, *parts.shape[1:]), parts.strides, first * parts.strides[0]
                )
                plain = dict.fromkeys(("c", "factors", "wanted", "alpha", "beta", "epilogue"))
                steps.append(self._product(operands | plain | {"out": out, "types": types}))
        return steps

    def _product(self, arguments: dict[str, Any], grid: Any = None) -> Step:
        schedule = self.schedule
        arguments["tile"] = schedule.tile
        return self._step(kernels.matmul, arguments, schedule.warps, schedule.stages, grid)

    def _step(
        self, kernel: Kernel, arguments: dict[str, Any], warps: int, stages: int | None, grid: Any
    ) -> Step:
        blocks = tile_count(arguments["out"].shape, arguments["tile"])
        grid = grid or min(blocks, most_blocks(self.target))
        step = kernel.step((), arguments, self.target, grid, warps, stages)
        if blocks and 0 in step.grid:
            raise ArgumentError(f"the schedule's grid {grid} has no block to write the result")
        return step

    def _viewed(self, arrays: Mapping[str, Array]) -> list[Any]:
        names = [_SWAPPED.get(name, name) for name in _NAMES] if self.views.swapped else _NAMES
        return [view and arrays[name].viewed(*view) for name, view in zip(names, self.views[:-1])]


def _schedule(target: Target, problem: MatmulProblem) -> Schedule:
    """The back end's, or a modest one that fits any target."""
    found: Schedule | None = plugin.backend(target).hooks.coopmat_matmul_schedule(
        target=target, problem=problem
    )
    if found:
        return found
    shorter = min(problem.m, problem.n)
    side = 64 if target.lanes >= 16 and shorter > 32 else 32 if shorter > 16 else 16
    warps = min(max(side * side // (32 * target.lanes), 1), 4)  # about 32 cells in each thread
    depth = 64 // max(problem.a.itemsize, problem.b.itemsize, 2)
    return Schedule(Shape(side, side, depth if problem.k > 4 else 4), warps)


def _splits(problem: MatmulProblem, tile: Shape) -> int:
    """As many as give work to the workers that the result's tiles would leave idle."""
    tiles = problem.tiles(tile)
    deep_enough = problem.k // max(_LEAST_STEPS * tile.k, _LEAST_SHARE)
    return max(min((problem.workers or 1) // max(tiles, 1), deep_enough, _MOST_SPLITS), 1)


def _share(problem: MatmulProblem, tile: Shape, splits: int) -> int:
    """The depth of each share of k, or 0 if k is not split."""
    unit = math.lcm(tile.k, _WHOLE)
    if splits == 1 or problem.k <= unit or not problem.batch * problem.m * problem.n:
        return 0
    # Equal shares save a launch, which is worth having a few less.
    for count in range(splits, max(splits // 2, 1), -1):
        if problem.k % (count * unit) == 0:
            return problem.k // count
    return int(cdiv(problem.k, splits * unit) * unit)


def _stacked(array: Array, axis: int, share: int, first: int, count: int) -> Array:
    """`count` pieces of `array` along `axis`, from the `first` on, along a new leading axis."""
    shape, step = list(array.shape), share * array.strides[axis]
    shape[axis] = min(share, shape[axis] - first * share)
    return array.viewed((count, *shape), (step, *array.strides), first * step)


def is_aligned(array: Array) -> bool:
    strides = [stride for n, stride in zip(array.shape, array.strides) if n != 1]
    starts = [array.address, *(stride * array.bits // 8 for stride in strides if stride != 1)]
    return 1 in strides[-2:] and all(start % ALIGNMENT == 0 for start in starts)


def _factor(name: str, value: Any, dtype: DType) -> Any:
    if value is None:
        return None
    if math.isfinite(value) and not dtype.min <= float(value) <= dtype.max:
        raise ArgumentError(
            f"{name}={value} is out of the range of {dtype}, which it is applied in"
        )
    return dtype.numpy.type(value)

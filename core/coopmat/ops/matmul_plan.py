"""What follows from the shapes, strides and types of a matmul. It is worked out once for each."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from coopmat import plugin
from coopmat.capability import MatmulProblem, Schedule, Target
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.language.loops import tile_count
from coopmat.language.signature import ALIGNMENT, NARROW_LIMIT
from coopmat.layout import Shape
from coopmat.ops import epilogues, kernels
from coopmat.ops.matmul_shapes import kernel_views
from coopmat.ops.matmul_types import Types
from coopmat.runtime.array import Array
from coopmat.runtime.device import Device
from coopmat.runtime.variant import Repeat, Variant


class Operands(NamedTuple):
    """In the order of the kernel's parameters. None stands for no c, and for a factor of 1."""

    a: Array
    b: Array
    out: Array
    c: Array | None
    a_scales: Array | None
    b_scales: Array | None
    alpha: Any
    beta: Any


class Plan:
    def __init__(self, given: Operands, types: Types, target: Target, workers: int | None) -> None:
        a, b, out = given[:3]
        first, second, result = ((x.shape, x.strides) for x in (a, b, out))
        added, of_a, of_b = (None if x is None else (x.shape, x.strides) for x in given[3:6])
        views = kernel_views(first, second, result, added, of_a, of_b, not types.arity)
        if views.swapped:
            a, b, types = b, a, types.swapped()
        self.views, self.types, self.target = views, types, target
        *batch, m, n = views.out[0]
        sizes = math.prod(batch), m, n, views.a[0][-1]
        aligned = is_aligned(a.viewed(*views.a)) and is_aligned(b.viewed(*views.b))
        along_k = views.a[1][-1] == views.b[1][-2] == 1
        k_strides = views.a[1][-1], views.b[1][-2]
        problem = MatmulProblem(
            *sizes,
            a.dtype,
            b.dtype,
            types.operands,
            types.acc,
            aligned,
            workers,
            along_k,
            k_strides,
        )
        self.schedule = _schedule(target, problem)
        depth = self.schedule.tile.k
        if any(block and depth % block and block % depth for block in types.scale_blocks):
            # A step must lie in one block of scales, or begin at one.
            tile = Shape(self.schedule.tile.m, self.schedule.tile.n, 1 << depth.bit_length() - 1)
            self.schedule = dataclasses.replace(self.schedule, tile=tile)
        blocks = tile_count(views.out[0], self.schedule.tile)
        self.grid = self.schedule.grid or (min(blocks, target.max_grid[0], NARROW_LIMIT - 1), 1, 1)
        self._repeat: Repeat | None = None

    def specialise(self, given: Operands, epilogue: Any) -> tuple[Variant, list[Any]]:
        """The kernel, and its arguments: the arrays that the epilogue reads come last."""
        values: list[Any] = self._ordered(given)
        for position, view in enumerate(self.views[:6]):
            values[position] = view and values[position].viewed(*view)
        named = dict(zip(Operands._fields, values))
        arguments = {name: value for name, value in named.items() if value is not None}
        constants = {name: None for name, value in named.items() if value is None}
        schedule = self.schedule
        more = {"tile": schedule.tile, "types": self.types, "epilogue": epilogue}
        variant, captured = kernels.matmul.specialise(
            arguments, constants | more, self.target, schedule.warps, schedule.stages
        )
        return variant, [*arguments.values(), *captured]

    def run(
        self, device: Device, given: Operands, epilogue: Any, stream: Any, *, shared: bool
    ) -> bool:
        """Launches, unless `out` is `shared` with the caller and overlaps what is read."""
        if self._repeat:
            if shared and _is_read(given, []):
                return False
            self._repeat([x for x in self._ordered(given) if x is not None], stream)
            return True
        variant, arguments = self.specialise(given, epilogue)
        if shared and _is_read(given, arguments[sum(x is not None for x in given) :]):
            return False
        if epilogue is not None:
            epilogues.check_extents(variant, arguments, *self.views.out[0][-2:])
        variant.run(device, arguments, self.grid, stream)
        if epilogue is None:  # what an epilogue sees can change between calls
            self._repeat = variant.repeater(device, arguments, self.grid)
        return True

    def _ordered(self, given: Operands) -> list[Any]:
        a, b, out, c, of_a, of_b, alpha, beta = given
        if alpha is not None or beta is not None:
            alpha, beta = (
                _factor(name, x, self.types.scaled)
                for name, x in (("alpha", alpha), ("beta", beta))
            )
        if self.views.swapped:
            return [b, a, out, c, of_b, of_a, alpha, beta]
        return [a, b, out, c, of_a, of_b, alpha, beta]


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


def _is_read(given: Operands, captured: list[Array]) -> bool:
    """Whether writing `out` could change what the kernel has yet to read."""
    a, b, out, c, of_a, of_b, _, _ = given
    if of_a is not None or of_b is not None:
        captured = [*captured, *(x for x in (of_a, of_b) if x is not None)]
    # A cell of c is read just before the same cell of out is written, so c may be out itself.
    apart = c is None or (c.address == out.address and c.kind()[:3] == out.kind()[:3])
    return any(map(out.overlaps, [a, b, *captured] if apart or c is None else [a, b, c, *captured]))

"""Views as TMA sees them: a tensor map of the whole array, and coordinates in it."""

from __future__ import annotations

from dataclasses import dataclass

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering
from coopmat_cuda_ptx.hopper import launch, ptx

_MOST_AXES = 5
_ALIGNMENT = 16  # of the array, its strides and the start of each box, in bytes


class Declined(Exception):
    """The kernel or view cannot take this path. The text says why."""


def _is_one(operand: ir.Operand) -> bool:
    return isinstance(operand, ir.Const) and operand.number == 1


def param_position(kernel: ir.Kernel, item: ir.Operand | ir.Memory) -> int | None:
    held = (getattr(param, "value", param) for param in kernel.params)
    return next((i for i, x in enumerate(held) if x == item), None)


@dataclass(frozen=True)
class Mapped:
    """A two-dimensional view that TMA can take."""

    view: ir.View
    origin: ir.Origin
    inner: int  # the view's axis that is contiguous
    order: tuple[int, ...]  # the array's axes, as the map has them

    @staticmethod
    def of(b: Lowering, view: ir.View) -> Mapped:
        memory, origin = view.memory, view.origin
        if origin is None:
            raise Declined(f"the view of {memory.name} is not a plain slice of an argument")
        if memory.packed or memory.dtype.itemsize > 4 or memory.dtype is cm.boolean:
            raise Declined(f"{memory.name} holds {memory.dtype}")
        inner = next((i for i in (1, 0) if _is_one(origin.strides[origin.axes[i]])), None)
        if inner is None:
            raise Declined(f"neither axis of {memory.name} is contiguous")
        outer = [i for i, n in enumerate(origin.shape) if i not in origin.axes and not _is_one(n)]
        order = origin.axes[inner], origin.axes[1 - inner], *outer[::-1]
        if len(order) > _MOST_AXES:
            raise Declined(f"{memory.name} has more than {_MOST_AXES} axes")
        mapped = Mapped(view, origin, inner, order)
        if memory.align < _ALIGNMENT or not all(
            mapped.is_aligned(b, origin.strides[axis]) for axis in order[1:]
        ):
            raise Declined(f"the rows of {memory.name} are not aligned to {_ALIGNMENT} bytes")
        return mapped

    def is_aligned(self, b: Lowering, cells: ir.Operand) -> bool:
        return b.facts(b.get(cells)).multiple_of * self.view.memory.dtype.itemsize >= _ALIGNMENT

    def recipe(self, kernel: ir.Kernel, box: tuple[int, int], rounds: bool) -> launch.MapRecipe:
        memory, origin = self.view.memory, self.origin
        array, itemsize = param_position(kernel, memory), memory.dtype.itemsize
        assert array is not None
        return launch.MapRecipe(
            array,
            launch.ROUNDED_TO_TF32 if rounds else launch.UNSIGNED[itemsize],
            itemsize,
            [param_position(kernel, origin.shape[axis]) for axis in self.order],
            [param_position(kernel, origin.strides[axis]) for axis in self.order[1:]],
            box,
        )

    def corner(self, b: Lowering) -> list[ir.Expr]:
        """The view's first cell. That of an empty view is past the array's last line."""
        origin, name = self.origin, self.view.memory.name
        if not self.is_aligned(b, origin.corner[self.order[0]]):
            raise Declined(f"the view of {name} may start off a multiple of {_ALIGNMENT} bytes")
        holds, found = b.window(self.view).holds(0, 0), []
        for position, axis in enumerate(self.order):
            moves = holds & (b.get(origin.strides[axis]) != 0) if position > 1 else holds
            instead = b.get(origin.shape[axis]) if position == 1 else 0
            found.append(b.select(moves, b.get(origin.corner[axis]), instead).to(cm.i32))
        return found


class Maps:
    """The tensor maps of one kernel, which are its last params."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.recipes: list[launch.MapRecipe] = []

    def address(
        self, b: Lowering, mapped: Mapped, box: tuple[int, int], rounds: bool = False
    ) -> ir.Expr:
        recipe = mapped.recipe(self.kernel, box, rounds)
        if recipe not in self.recipes:
            self.recipes.append(recipe)
        name = f"map{self.recipes.index(recipe)}"
        return ptx.get(b, cm.u64, f"mov.b64 {{0}}, {name}; cvta.param.u64 {{0}}, {{0}}")

"""Where a fragment lives once it is lowered."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from coopmat.ir import Expr, Fragment, Variable
from coopmat.layout import Cell, Layout, Tiling

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


@dataclass(frozen=True, eq=False)
class Home:
    """The base of all homes. A back end may derive its own."""

    fragment: Fragment


@dataclass(frozen=True, eq=False)
class Registers(Home):
    """A vector variable in each lane for each atom, by the atom's first cell."""

    tiling: Tiling
    atoms: dict[Cell, Variable]

    @staticmethod
    def declare(b: Lowering, fragment: Fragment, tiling: Tiling) -> Registers:
        width = tiling.atom.elements_per_lane
        atoms = {at: b.variable(fragment.name, fragment.dtype, width) for at in tiling.corners()}
        return Registers(fragment, tiling, atoms)


def warp_corner(b: Lowering, tiling: Tiling) -> tuple[Expr, Expr]:
    """The first cell of this warp's share."""
    (down, across), (rows, cols) = tiling.warps, tiling.warp_shape
    warp = b.warp_id if down * across > 1 else b.expr(0)
    return warp // across * rows, warp % across * cols


def lane_step(b: Lowering, bases: tuple[Cell, ...]) -> tuple[Expr, Expr]:
    """The XOR of the bases that this lane's bits select."""
    position = []
    for axis in (0, 1):
        # Lane bits that all move by the same distance go in one mask and one shift.
        masks: dict[int, int] = {}
        for bit, basis in enumerate(bases):
            for to in range(basis[axis].bit_length()):
                if basis[axis] >> to & 1:
                    masks[to - bit] = masks.get(to - bit, 0) | 1 << bit
        total = b.expr(0)
        for shift, mask in masks.items():
            total ^= (b.lane_id & mask) << shift if shift >= 0 else (b.lane_id & mask) >> -shift
        position.append(total)
    return position[0], position[1]


class Positions:
    """The row and column, within the whole fragment, of the cells that this thread holds."""

    def __init__(self, b: Lowering, tiling: Tiling) -> None:
        self.atom: Layout = tiling.atom
        self._warp = warp_corner(b, tiling)
        self._lane = lane_step(b, tiling.atom.lane_bases)
        self._known: dict[tuple[int, int, int], Expr] = {}

    def of(self, corner: Cell, element: int) -> tuple[Expr, Expr]:
        cell = self.atom.element_cells[element] or (0, 0)
        return self._along(0, corner[0], cell[0]), self._along(1, corner[1], cell[1])

    def _along(self, axis: int, corner: int, step: int) -> Expr:
        key = axis, corner, step
        if key not in self._known:
            self._known[key] = self._warp[axis] + (self._lane[axis] ^ step) + corner
        return self._known[key]

"""A fragment of any extent, as a grid of atoms shared out among warps."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from coopmat.dtypes import DType
from coopmat.layout.linear import Cell, Layout
from coopmat.layout.shape import cdiv


@dataclass(frozen=True)
class Tiling:
    """Each of `warps` warps, in row-major order, holds a `grid` of atoms.

    The atoms may cover more than the fragment. Cells past its extent are padding.
    """

    atom: Layout
    grid: Cell
    warps: Cell = (1, 1)

    @staticmethod
    def covering(atom: Layout, rows: int, cols: int, warps: Cell = (1, 1)) -> Tiling:
        height, width = atom.shape
        return Tiling(atom, (cdiv(rows, height * warps[0]), cdiv(cols, width * warps[1])), warps)

    @staticmethod
    def over_block(atom: Layout, rows: int, cols: int, warps: int) -> Tiling:
        """Shares a matrix among `warps` so that each has little to multiply and to load."""
        splits = [(down, warps // down) for down in range(1, warps + 1) if warps % down == 0]
        return min(
            (Tiling.covering(atom, rows, cols, split) for split in splits),
            key=lambda tiling: (tiling.grid[0] * tiling.grid[1], sum(tiling.warp_shape)),
        )

    @property
    def warp_shape(self) -> Cell:
        """The rows and columns that one warp covers."""
        return self.grid[0] * self.atom.shape[0], self.grid[1] * self.atom.shape[1]

    def revealed(self) -> Tiling:
        """Itself, or if its layout is opaque, the same atoms in one that is known."""
        if not (opaque := self.atom.opaque):
            return self
        return Tiling(
            Layout.plain(*self.atom.shape, self.atom.lanes, opaque.axes[-1]), self.grid, self.warps
        )

    def separable(self) -> Tiling:
        """Itself, or the same atoms in a known layout whose every step is along one axis."""
        atom = (known := self.revealed()).atom
        if any(basis and all(basis) for basis in atom.lane_bases + atom.element_bases):
            return Tiling(Layout.plain(*atom.shape, atom.lanes), self.grid, self.warps)
        return known

    def collapsed(self, axis: int) -> Tiling:
        """For one value of each row (axis 1) or column: in every lane that has a cell of it."""
        atom = self.separable().atom
        line = Layout(
            lane_bases=tuple((0, 0) if basis[axis] else basis for basis in atom.lane_bases),
            element_bases=tuple(basis for basis in atom.element_bases if basis and basis[1 - axis]),
        )
        return Tiling(line, (self.grid[0], 1) if axis else (1, self.grid[1]), self.warps)

    @property
    def T(self) -> Tiling:
        """The same registers as the transposed matrix, if the warps form one row or column."""
        atom = Layout(
            lane_bases=tuple(basis[::-1] for basis in self.atom.lane_bases),
            element_bases=tuple(basis and basis[::-1] for basis in self.atom.element_bases),
        )
        return Tiling(atom, self.grid[::-1], self.warps[::-1])

    def holding(self, dtype: DType) -> Tiling:
        """Itself, unless it is an opaque one for another type."""
        return self.revealed() if self.atom.opaque and self.atom.opaque.dtype is not dtype else self

    def corners(self) -> list[Cell]:
        """The first cell of each of a warp's atoms, in row-major order."""
        (rows, cols), (height, width) = self.warp_shape, self.atom.shape
        return list(itertools.product(range(0, rows, height), range(0, cols, width)))

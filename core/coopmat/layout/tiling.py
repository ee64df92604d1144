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

    def holding(self, dtype: DType) -> Tiling:
        """Itself, unless it is an opaque one for another type."""
        return self.revealed() if self.atom.opaque and self.atom.opaque.dtype is not dtype else self

    def corners(self) -> list[Cell]:
        """The first cell of each of a warp's atoms, in row-major order."""
        (rows, cols), (height, width) = self.warp_shape, self.atom.shape
        return list(itertools.product(range(0, rows, height), range(0, cols, width)))

"""Layouts that are linear over bits."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, model_validator

Cell = tuple[int, int]


class Layout(BaseModel):
    """Which (row, column) each element of each lane holds.

    Each set bit of the lane and of the element picks a step, and steps combine by XOR. With
    lane bases [(0, 2), (1, 0)] and element bases [(0, 1)], as lane:element:

        col      0     1     2     3
        row 0   0:0   0:1   1:0   1:1
        row 1   2:0   2:1   3:0   3:1

    A basis of (0, 0) duplicates data, and the copy with that bit clear is the one that is
    stored. An element basis of None is padding: elements with that bit set hold nothing.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    lane_bases: tuple[Cell, ...]
    element_bases: tuple[Cell | None, ...]

    @model_validator(mode="after")
    def _covers_its_matrix(self) -> Layout:
        rows, cols = self.shape
        steps = [basis for basis in self.lane_bases + self.element_bases if basis and any(basis)]
        if len(steps) != (rows * cols).bit_length() - 1 or len(set(_span(steps))) != rows * cols:
            raise ValueError(f"these bases do not reach each cell of a {rows}x{cols} matrix once")
        return self

    @property
    def lanes(self) -> int:
        return 1 << len(self.lane_bases)

    @property
    def elements_per_lane(self) -> int:
        return 1 << len(self.element_bases)

    @functools.cached_property
    def shape(self) -> Cell:
        steps = [(0, 0), *(basis for basis in self.lane_bases + self.element_bases if basis)]
        rows, cols = (1 << max(axis).bit_length() for axis in zip(*steps))
        return rows, cols

    @functools.cached_property
    def element_cells(self) -> list[Cell | None]:
        """The cells of lane 0. Those of another lane differ by that lane's step."""
        return _span(self.element_bases)

    @property
    def duplicate_lanes(self) -> int:
        """The lane bits that do not move the cell."""
        return sum(1 << bit for bit, basis in enumerate(self.lane_bases) if basis == (0, 0))

    def cell(self, lane: int, element: int) -> Cell | None:
        cell = self.element_cells[element]
        for bit, basis in enumerate(self.lane_bases):
            if lane >> bit & 1:
                cell = _step(cell, basis)
        return cell

    def cells(self) -> list[list[Cell | None]]:
        """`[lane][element] = (row, column)`, or None for padding."""
        return [
            [_step(cell, lane) for cell in self.element_cells] for lane in _span(self.lane_bases)
        ]

    def runs(self, axis: int) -> list[list[int]]:
        """A lane's elements, grouped into the longest runs of neighbours along `axis`.

        Padding is left out, and so is the second copy of a duplicated element.
        """
        first = {cell: self.element_cells.index(cell) for cell in self.element_cells if cell}
        length = 1
        while along(axis, length) in first and not any(b[axis] & length for b in self.lane_bases):
            length *= 2
        return [
            [first[cell[0] + i * (1 - axis), cell[1] + i * axis] for i in range(length)]
            for cell in first
            if cell[axis] % length == 0
        ]

    def grown(self, rows: int, cols: int) -> Layout:
        """This layout repeated over a larger matrix, with the copies in row-major order."""
        return _grown(self, rows, cols)


def along(axis: int, distance: int) -> Cell:
    """The step that moves `distance` along `axis`."""
    return (0, distance) if axis else (distance, 0)


def steps(axis: int, start: int, stop: int) -> tuple[Cell, ...]:
    """The bases that move start, 2 * start, ... along `axis`, up to but not including `stop`."""
    return tuple(along(axis, 1 << i) for i in range(start.bit_length() - 1, stop.bit_length() - 1))


@functools.cache
def _grown(layout: Layout, rows: int, cols: int) -> Layout:
    more = steps(1, layout.shape[1], cols) + steps(0, layout.shape[0], rows)
    return Layout(lane_bases=layout.lane_bases, element_bases=layout.element_bases + more)


def _step(cell: Cell | None, basis: Cell | None) -> Cell | None:
    return cell and basis and (cell[0] ^ basis[0], cell[1] ^ basis[1])


def _span(bases: Sequence[Cell | None]) -> list[Cell | None]:
    cells: list[Cell | None] = [(0, 0)]
    for basis in bases:
        cells += [_step(cell, basis) for cell in cells]
    return cells

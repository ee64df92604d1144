"""Layouts that are linear over bits."""

from __future__ import annotations

import functools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, model_validator

from coopmat.errors import UnsupportedError
from coopmat.layout import picture
from coopmat.layout.opaque import Opaque

Cell = tuple[int, int]  # A row and a column, or a step between two cells.


class Matrices(NamedTuple):
    """A layout seen as one matrix of `ops.LoadMatrix` for each 32 bits of a lane."""

    row_bases: tuple[Cell, ...]  # from a matrix's first row of 16 bytes to its other seven
    corners: list[Cell]
    transposed: bool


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
    opaque: Opaque | None = None  # if set, the bases are only a stand-in for the simulator

    @staticmethod
    @functools.cache
    def plain(rows: int, cols: int, lanes: int, axis: int = 1) -> Layout:
        """Each lane holds one stretch of the matrix, read along `axis`."""
        bases = steps(axis, 1, (rows, cols)[axis]) + steps(1 - axis, 1, (cols, rows)[axis])
        lane_bits = lanes.bit_length() - 1
        own = max(len(bases) - lane_bits, 0)
        return Layout(
            lane_bases=(bases[own:] + ((0, 0),) * lane_bits)[:lane_bits], element_bases=bases[:own]
        )

    @staticmethod
    def hidden(opaque: Opaque, lanes: int, elements: int) -> Layout:
        """A layout that the vendor hides. It is scrambled, so that relying on it fails."""
        rows, cols = opaque.shape.of(opaque.role)
        bases = [*steps(0, 1, rows), *steps(1, 1, cols)]
        random.Random(repr(opaque)).shuffle(bases)
        bases += [(0, 0)] * ((lanes * elements).bit_length() - 1 - len(bases))
        lane_bits = lanes.bit_length() - 1
        return Layout(
            lane_bases=tuple(bases[:lane_bits]),
            element_bases=tuple(bases[lane_bits:]),
            opaque=opaque,
        )

    @model_validator(mode="after")
    def _covers_its_matrix(self) -> Layout:
        rows, cols = self.shape
        steps = [basis for basis in self.lane_bases + self.element_bases if basis and any(basis)]
        if len(steps) != (rows * cols).bit_length() - 1 or not _independent(steps, cols):
            raise ValueError(f"these bases do not reach each cell of a {rows}x{cols} matrix once")
        return self

    @property
    def lanes(self) -> int:
        """How many lanes it covers."""
        return 1 << len(self.lane_bases)

    @property
    def elements_per_lane(self) -> int:
        """The length of a lane's list, which counts duplicates and padding."""
        return 1 << len(self.element_bases)

    @functools.cached_property
    def shape(self) -> Cell:
        """The rows and columns of its matrix."""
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
        return self.element_cells[element] and self.position(lane, element)

    def position(self, lane: Any, element: Any) -> tuple[Any, Any]:
        """The row and column, also for run-time numbers. Padding poses as its neighbour."""
        self.require_known()
        row, col = 0, 0
        for number, bases in ((lane, self.lane_bases), (element, self.element_bases)):
            for bit, basis in enumerate(bases):
                if basis:
                    row, col = (
                        row ^ (number >> bit & 1) * basis[0],
                        col ^ (number >> bit & 1) * basis[1],
                    )
        return row, col

    def cells(self) -> list[list[Cell | None]]:
        """`[lane][element] = (row, column)`, or None for padding."""
        self.require_known()
        return [
            [_step(cell, lane) for cell in self.element_cells] for lane in _span(self.lane_bases)
        ]

    def _repr_svg_(self) -> str | None:
        """What Jupyter shows."""
        return None if self.opaque else picture.svg([picture.of_layout(self)])

    def require_known(self) -> None:
        if self.opaque:
            raise UnsupportedError(
                "this instruction's vendor does not say which lane holds which cell",
                hint="Use fragments, or an instruction whose layout is known.",
            )

    def as_matrices(self, axis: int, itemsize: int) -> Matrices | None:
        """How `ops.LoadMatrix` gives this layout from memory that is contiguous along `axis`."""
        lanes, elements = self.lane_bases, self.element_bases
        if self.opaque or len(lanes) != 5 or itemsize > 4 or None in elements:
            return None
        per_word = 4 // itemsize
        in_word = elements[: per_word.bit_length() - 1]
        corners = [cell for cell in self.element_cells[::per_word] if cell]
        for transposed, row, others in (
            (False, in_word + lanes[:2], lanes[2:]),
            (True, lanes[2:], in_word + lanes[:2]),
        ):
            row_bases = tuple(basis for basis in others if basis)
            starts_rows = all(cell[axis] % (4 * per_word) == 0 for cell in (*row_bases, *corners))
            # Corners are added to rows, where bases are XORed: they must have no bit in common.
            apart = not any(c[i] & r[i] for c in corners for r in row_bases for i in (0, 1))
            if (
                row == steps(axis, 1, 4 * per_word)
                and len(row_bases) == 3
                and starts_rows
                and apart
            ):
                return Matrices(row_bases, corners, transposed)
        return None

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


def _independent(bases: Sequence[Cell], cols: int) -> bool:
    """Whether none is the XOR of some of the others."""
    reduced: list[int] = []
    for row, col in bases:
        rest = row * cols + col
        for earlier in reduced:
            rest = min(rest, rest ^ earlier)
        reduced.append(rest)
    return all(reduced)


def _span(bases: Sequence[Cell | None]) -> list[Cell | None]:
    cells: list[Cell | None] = [(0, 0)]
    for basis in bases:
        cells += [_step(cell, basis) for cell in cells]
    return cells

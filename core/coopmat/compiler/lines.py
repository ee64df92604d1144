"""Along rows and columns: reductions, broadcasts and transposes, derived from the layout.

A line is a fragment of one column or one row. In the tiling that `Tiling.collapsed` gives it, each
lane holds the values of just those rows (or columns) of which it holds cells. So a broadcast moves
nothing, and a reduction folds within each lane and then shuffles along the collapsed lane bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from coopmat.compiler.cells import CellFunction
from coopmat.compiler.homes import Home, Positions, Registers
from coopmat.compiler.relayout import read_atoms, write_atoms
from coopmat.compiler.transfer import Atoms, load_atoms, store_atoms
from coopmat.dtypes import DType
from coopmat.ir import Expr, Window
from coopmat.layout import Cell, Tiling
from coopmat.layout.linear import along

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def _on_line(cell: Cell, axis: int) -> Cell:
    return along(1 - axis, cell[1 - axis])


@contextlib.contextmanager
def _exchange(b: Lowering, shape: Cell, dtype: DType, scope: str) -> Iterator[Window]:
    """A matrix in shared memory for the block, or for each warp. It ends with their barrier."""
    size = shape[0] * shape[1]
    copies, mine = (b.warps, b.warp_id) if scope == "warp" else (1, 0)
    with b.scratch(f"{scope}_exchange", dtype, size * copies) as memory:
        strides = (1, shape[0]) if shape[0] > shape[1] > 1 else (shape[1], 1)  # lines stay whole
        yield Window.of(b, memory, shape, strides, mine * size)
        b.barrier(scope)


def _stretched(b: Lowering, view: Window, shape: Cell) -> Window:
    """`view` with each axis of length 1 repeated to fill `shape`."""
    strides = [0 if n.constant == 1 else stride for n, stride in zip(view.shape, view.strides)]
    return Window.of(b, view.memory, shape, strides, view.offset, view.guard)


def broadcast(b: Lowering, line: Registers, tiling: Tiling, shape: Cell) -> Atoms:
    """The atoms, in `tiling`, of `line` repeated to fill `shape`."""
    own, dtype = (line.fragment.rows, line.fragment.cols), line.fragment.dtype
    axis = int(own[1] != shape[1])
    at_hand = tiling == tiling.separable() and line.tiling == tiling.collapsed(axis)
    if at_hand and tiling.warps[axis] == 1 and own[1 - axis] == shape[1 - axis]:
        held = line.tiling.atom.element_cells
        picks = [held.index(_on_line(cell or (0, 0), axis)) for cell in tiling.atom.element_cells]
        return {
            corner: b.pick([b.read(line.atoms[_on_line(corner, axis)])], picks)
            for corner in tiling.corners()
        }
    b.notes[f"broadcast of {line.fragment.name} through shared memory"] = None
    known, scope = line.tiling.revealed(), "warp" if tiling.warps == (1, 1) else "block"
    with _exchange(b, own, dtype, scope) as view:
        store_atoms(b, known, view, read_atoms(b, line, known))
        b.barrier(scope)
        return load_atoms(b, tiling, _stretched(b, view, shape), b.expr(0, dtype))


def reduce(
    b: Lowering,
    fragment: Registers,
    source: Registers,
    axis: int,
    function: CellFunction,
    identity: Expr,
) -> None:
    tiling, dtype = source.tiling.separable(), fragment.fragment.dtype
    line, length = tiling.collapsed(axis), (source.fragment.rows, source.fragment.cols)[axis]
    positions, cells = Positions(b, tiling), tiling.atom.element_cells
    # By the corner of the line's atom, and the cell within that.
    totals: dict[tuple[Cell, Cell | None], Expr] = {}
    for corner, atom in read_atoms(b, source, tiling).items():
        for cell in dict.fromkeys(filter(None, cells)):
            element, key = cells.index(cell), (_on_line(corner, axis), _on_line(cell, axis))
            inside = positions.of(corner, element)[axis] < length
            value = b.select(inside, atom[element].to(dtype), identity)
            totals[key] = function.joined(totals[key], value) if key in totals else value
    atoms = {
        corner: b.pick([totals[corner, cell] for cell in line.atom.element_cells])
        for corner in line.corners()
    }
    for bit, basis in enumerate(tiling.atom.lane_bases):
        if basis[axis]:
            for corner, atom in atoms.items():
                atoms[corner] = function.joined(atom, b.shuffle(atom, b.lane_id ^ 1 << bit))
    if line.warps[axis] > 1:
        b.notes[f"reduction of {source.fragment.name} through shared memory"] = None
        atoms = _across_warps(b, atoms, line, axis, function)
    write_atoms(b, fragment, atoms, line)


def _across_warps(
    b: Lowering, atoms: Atoms, line: Tiling, axis: int, function: CellFunction
) -> Atoms:
    """Each warp's share of the line lies beside the next one's, so they are stored as a matrix."""
    shape = line.warp_shape[0] * line.warps[0], line.warp_shape[1] * line.warps[1]
    dtype = atoms[0, 0].dtype
    with _exchange(b, shape, dtype, "block") as view:
        store_atoms(b, line, view, atoms)
        b.barrier()
        for share in range(line.warps[axis]):
            one = view.shifted(*along(axis, share)).cut(*((shape[0], 1) if axis else (1, shape[1])))
            part = load_atoms(b, line, _stretched(b, one, shape), b.expr(0, dtype))
            atoms = {at: function.joined(atoms[at], x) if share else x for at, x in part.items()}
    return atoms


def transpose(b: Lowering, fragment: Home, source: Home, block_wide: bool) -> None:
    # Warps are numbered by rows, so only a single row or column of them can be turned.
    if (
        isinstance(fragment, Registers)
        and isinstance(source, Registers)
        and 1 in source.tiling.warps
    ):
        known = source.tiling.revealed()
        atoms = {(col, row): atom for (row, col), atom in read_atoms(b, source, known).items()}
        write_atoms(b, fragment, atoms, known.T)
        return
    shape, dtype = (source.fragment.rows, source.fragment.cols), source.fragment.dtype
    scope = "block" if block_wide else "warp"
    with _exchange(b, shape, dtype, scope) as view:
        b.store_fragment(source, view)
        b.barrier(scope)
        b.load_fragment(fragment, view.T, b.expr(0, dtype))

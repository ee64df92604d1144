"""Better ways between layouts, and in and out of registers, than core's defaults."""

from __future__ import annotations

import dataclasses

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering, Registers, Tiling, fragments, steps


def tiling_for_columns(home: Registers, view: ir.Window) -> Tiling | None:
    """A tiling in which each lane holds neighbouring rows, if a column-major view calls for it.

    RDNA3's accumulators, and f64 ones, deal out rows to lanes in turn. Each cell would then be an
    access of its own, far from the next lane's. Trading among the lanes first makes them wide.
    """
    atom = home.tiling.atom
    if view.memory.space != "global" or view.contiguous_axis != 0 or atom.lane_bases[4] != (1, 0):
        return None
    own = atom.shape[0] * 16 // atom.lanes
    if atom.lane_bases[:4] != steps(1, 1, 16) or atom.shape != (16, 16):
        return None
    layout = cm.Layout(
        lane_bases=atom.lane_bases[:4] + steps(0, own, 16), element_bases=steps(0, 1, own)
    )
    return dataclasses.replace(home.tiling, atom=layout)


def cast_by_gathering(b: Lowering, fragment: Registers, source: Registers) -> bool:
    """Makes an RDNA3 operand by shuffles, if each of its lanes needs only the lanes 16 apart.

    Core would go through shared memory, since the cells must be duplicated.
    """
    have, want = source.tiling.atom, fragment.tiling.atom
    if (
        dataclasses.replace(source.tiling, atom=want) != fragment.tiling
        or have.shape != want.shape
        or have.lane_bases[:4] != want.lane_bases[:4]
        or have.duplicate_lanes
        or want.duplicate_lanes != want.lanes - 16
    ):
        return False
    # Where each of the first lane's cells will be, among what it receives.
    holders = range(0, have.lanes, 16)
    cells = [cell for lane in holders for cell in have.cells()[lane]]
    if not set(want.element_cells) <= set(cells):
        return False
    picks = [cells.index(cell) for cell in want.element_cells]
    for corner, atom in fragments.read_atoms(b, source).items():
        narrowed = atom.to(fragment.fragment.dtype)
        parts = [b.shuffle(narrowed, b.lane_id % 16 + lane) for lane in holders]
        b.write(fragment.atoms[corner], b.pick(parts, picks))
    b.notes[f"relayout of {source.fragment.name} by shuffles"] = None
    return True

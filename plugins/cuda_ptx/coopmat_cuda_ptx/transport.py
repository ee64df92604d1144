"""Faster ways in and out of registers than core's defaults: `ldmatrix`, and 16-byte stores."""

from __future__ import annotations

import coopmat as cm
from coopmat import ir
from coopmat.sdk import (
    Cell,
    Lowering,
    Registers,
    Tiling,
    along,
    lane_step,
    matrix_moves,
    steps,
    warp_corner,
)


def load_by_ldmatrix(b: Lowering, home: Registers, view: ir.Window) -> bool:
    """Loads a whole fragment from shared memory, if its layout and the view allow."""
    tiling, memory, axis = home.tiling, view.memory, view.contiguous_axis
    if memory.space != "shared" or axis is None or memory.dtype is cm.boolean:
        return False
    plan = tiling.atom.as_matrices(axis, memory.dtype.itemsize)
    view, (rows, cols) = view.shifted(*warp_corner(b, tiling)), tiling.warp_shape
    if plan is None or not view.holds(rows - 1, cols - 1).constant:
        return False
    lines = (view.at(0, 0), view.at(*along(1 - axis, 1)))
    if any(b.aligned_width(memory, start) * memory.dtype.itemsize < 16 for start in lines):
        return False

    # Each register of each atom is one matrix. An instruction loads up to four of them.
    matrices = [(top + r, left + c) for top, left in tiling.corners() for r, c in plan.corners]
    words, per_word = [], 4 // memory.dtype.itemsize
    while matrices:
        count = next(n for n in (4, 2, 1) if _is_grid(matrices[:n], n))
        (top, left), *_ = group = matrices[:count]
        row, col = lane_step(b, plan.row_bases)
        for bit, (r, c) in enumerate(group[1:3]):
            chosen = b.lane_id >> 3 + bit & 1
            row, col = row + chosen * (r - top), col + chosen * (c - left)
        offset = view.at(row + top, col + left)
        words.append(
            matrix_moves.load_matrix(b, memory, offset, b.expr(True), count, plan.transposed)
        )
        matrices = matrices[count:]
    whole, size = b.pick(words), len(plan.corners) * per_word
    for position, variable in enumerate(home.atoms.values()):
        b.write(variable, whole[position * size : (position + 1) * size])
    return True


def _is_grid(corners: list[Cell], count: int) -> bool:
    """Whether there are `count` corners, and two bits of the lane can choose among them."""
    if len(corners) < count or count < 4:
        return len(corners) == count
    return all(
        corners[0][axis] + corners[3][axis] == corners[1][axis] + corners[2][axis]
        for axis in (0, 1)
    )


def tiling_for_wide_stores(b: Lowering, home: Registers, view: ir.Window) -> Tiling | None:
    """A tiling in which each lane holds 16 neighbouring bytes of a row, if that would help.

    A quad of lanes holds 8 neighbouring cells of each accumulator atom, so stores of 16-bit
    results would each fill only half of a 32-byte sector. Trading among the quad fixes that.
    """
    tiling, memory = home.tiling, view.memory
    if tiling.atom.opaque or memory.space != "global" or view.contiguous_axis != 1:
        return None
    if tiling.atom.lane_bases[:2] != steps(1, 2, 8) or memory.dtype.itemsize >= 4 or memory.packed:
        return None
    if any(basis[1] for basis in tiling.atom.lane_bases[2:]):  # more than a quad shares a row
        return None
    run = min(8, *(b.aligned_width(memory, view.at(row, 0)) for row in (0, 1)))
    while tiling.warp_shape[1] % (4 * run):
        run //= 2
    if run <= 2 or 4 * run < tiling.atom.shape[1]:
        return None
    down = tuple(basis for basis in tiling.atom.element_bases if basis and basis[0])
    layout = cm.Layout(
        lane_bases=steps(1, run, 4 * run) + tiling.atom.lane_bases[2:],
        element_bases=steps(1, 1, run) + down,
    )
    return Tiling(layout, (tiling.grid[0], tiling.warp_shape[1] // (4 * run)), tiling.warps)

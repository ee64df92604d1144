"""Operands that are deeper than their instruction, held so that a lane's cells are one run of k.

A product does not care in which order it meets k, as long as A and B agree. So the bits of k are
renumbered, for both alike, to put first those that stay within a lane. Loads are then wide, and
the registers go to the instruction as they are.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from coopmat.capability import MmaSpec
from coopmat.compiler.homes import Home, Registers
from coopmat.compiler.relayout import read_atoms
from coopmat.ir import Fragment
from coopmat.layout import Cell, Layout, Role, Tiling

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def tiling(spec: MmaSpec, fragment: Fragment) -> Tiling | None:
    """None unless the fragment asks for runs, and its depth and the instruction allow them."""
    axis = int(fragment.role is Role.A)
    depth, atom = fragment.shape[axis], spec.layout(fragment.role)
    if fragment.k_order != "runs" or atom.opaque or depth <= spec.k or depth & depth - 1:
        return None
    of_a = spec.layout(Role.A).grown(spec.m, depth)
    order = [basis[1] for basis in of_a.element_bases + of_a.lane_bases if basis and basis[1]]

    def renumbered(basis: Cell) -> Cell:
        k = sum(1 << new for new, old in enumerate(order) if basis[axis] & old)
        return (basis[0], k) if axis else (k, basis[1])

    deep = atom.grown(*((spec.m, depth) if axis else (depth, spec.n)))
    layout = Layout(
        lane_bases=tuple(map(renumbered, deep.lane_bases)),
        element_bases=tuple(basis and renumbered(basis) for basis in deep.element_bases),
    )
    return Tiling.covering(layout, *fragment.shape)


def in_steps(b: Lowering, spec: MmaSpec, home: Home) -> Home:
    """The registers of an operand in runs, under the names of the instruction's own atoms."""
    fragment = home.fragment
    runs = tiling(spec, fragment)
    if runs is None or not isinstance(home, Registers):
        return home
    atom = spec.layout(fragment.role)
    steps = Registers.declare(b, fragment, Tiling.covering(atom, *fragment.shape))
    size, parts = atom.elements_per_lane, Tiling.covering(atom, *runs.atom.shape).corners()
    for (top, left), cells in read_atoms(b, home, runs).items():
        for i, (row, col) in enumerate(parts):
            b.write(steps.atoms[top + row, left + col], cells[i * size : (i + 1) * size])
    return steps

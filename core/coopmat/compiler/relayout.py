"""Moves a fragment from one tiling to another, by the cheapest means that the bases allow.

In order of cost: picking other elements of the same lane; shuffles within the warp; and a round
trip through shared memory, which always works.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from coopmat.compiler import opaque
from coopmat.compiler.homes import Registers
from coopmat.compiler.transfer import Atoms, load_atoms, store_atoms, swizzle_between
from coopmat.ir import Expr, Fragment, Window
from coopmat.layout import Cell, Layout, Tiling

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def relayout(b: Lowering, fragment: Fragment, atoms: Atoms, old: Tiling, new: Tiling) -> Atoms:
    """`atoms`, which are in `old`, as they would be in `new`."""
    if old == new:
        return atoms
    if old.atom.opaque:
        revealed = {corner: opaque.reveal(b, old.atom, atom) for corner, atom in atoms.items()}
        return relayout(b, fragment, revealed, old.revealed(), new)
    if new.atom.opaque:
        revealed = relayout(b, fragment, atoms, old, new.revealed())
        return {corner: opaque.conceal(b, new.atom, atom) for corner, atom in revealed.items()}
    if old.warps != new.warps or (old.warps != (1, 1) and old.warp_shape != new.warp_shape):
        _note(b, fragment, "through shared memory")
        return _through_shared(b, atoms, old, new, (fragment.rows, fragment.cols), "block")

    # Work on the smallest window that is a whole number of atoms in both.
    rows, cols = map(max, old.atom.shape, new.atom.shape)
    before, after = (Tiling.covering(tiling.atom, rows, cols) for tiling in (old, new))
    source, wanted = old.atom.grown(rows, cols), new.atom.grown(rows, cols)
    padding = next(iter(atoms.values()))
    result: Atoms = {}
    for top, left in Tiling.covering(wanted, *new.warp_shape).corners():
        given = {(r, c): atoms.get((top + r, left + c), padding) for r, c in before.corners()}
        if _is_shuffle(source, wanted):
            same_lanes = source.lane_bases == wanted.lane_bases
            _note(b, fragment, "within each lane" if same_lanes else "by shuffles")
            whole = _shuffled(b, b.pick(list(given.values())), source, wanted)
            size = new.atom.elements_per_lane
            moved = {at: whole[i * size : (i + 1) * size] for i, at in enumerate(after.corners())}
        else:
            _note(b, fragment, "through shared memory")
            moved = _through_shared(b, given, before, after, (rows, cols), "warp")
        result |= {(top + r, left + c): atom for (r, c), atom in moved.items()}
    return {corner: result[corner] for corner in new.corners()}


def read_atoms(b: Lowering, home: Registers, tiling: Tiling | None = None) -> Atoms:
    """The value of each atom, as it would be in `tiling` if that is given."""
    atoms = {corner: b.read(variable) for corner, variable in home.atoms.items()}
    return relayout(b, home.fragment, atoms, home.tiling, tiling or home.tiling)


def write_atoms(b: Lowering, home: Registers, atoms: Atoms, tiling: Tiling | None = None) -> None:
    """Sets each atom, from `atoms` that are in `tiling` if that is given."""
    atoms = relayout(b, home.fragment, atoms, tiling or home.tiling, home.tiling)
    for corner, variable in home.atoms.items():
        b.write(variable, atoms[corner])


def _note(b: Lowering, fragment: Fragment, how: str) -> None:
    b.notes[f"relayout of {fragment.name} {how}"] = None


def _is_shuffle(source: Layout, wanted: Layout) -> bool:
    """Whether the two have the same bases, only dealt out differently to lanes and elements."""
    have, want = ({*x.lane_bases, *x.element_bases} - {None, (0, 0)} for x in (source, wanted))
    needs_room = (0, 0) in source.lane_bases + wanted.lane_bases
    return have == want and (source.lane_bases == wanted.lane_bases or not needs_room)


def _shuffled(b: Lowering, vector: Expr, source: Layout, wanted: Layout) -> Expr:
    lanes: list[Cell | None] = list(source.lane_bases)
    elements = list(source.element_bases)
    # A lane bit trades its basis with an element bit: each pair of lanes swaps half its elements.
    for position, basis in enumerate(wanted.lane_bases):
        if basis in lanes:
            continue
        spare = [bit for bit, held in enumerate(lanes) if held not in wanted.lane_bases]
        lane_bit, element_bit = position if position in spare else spare[0], elements.index(basis)
        halves = [
            [i for i in range(vector.width) if i >> element_bit & 1 == side] for side in (0, 1)
        ]
        low, high = (b.pick([vector], half) for half in halves)
        upper = (b.lane_id & 1 << lane_bit) != 0
        received = b.shuffle(b.select(upper, low, high), b.lane_id ^ 1 << lane_bit)
        joined = [b.select(upper, received, low), b.select(upper, high, received)]
        order = list(itertools.chain(*halves))
        vector = b.pick(joined, [order.index(i) for i in range(vector.width)])
        lanes[lane_bit], elements[element_bit] = basis, lanes[lane_bit]
    if tuple(lanes) != wanted.lane_bases:
        holder = b.expr(0)
        for bit, basis in enumerate(wanted.lane_bases):
            holder += (b.lane_id >> bit & 1) << lanes.index(basis)
        vector = b.shuffle(vector, holder)
    held = Layout(lane_bases=wanted.lane_bases, element_bases=tuple(elements)).element_cells
    return b.pick([vector], [held.index(cell or (0, 0)) for cell in wanted.element_cells])


def _through_shared(
    b: Lowering, atoms: Atoms, old: Tiling, new: Tiling, shape: Cell, scope: str
) -> Atoms:
    # Within a warp the barriers are the warp's own: other warps may be in another branch.
    dtype, size = next(iter(atoms.values())).dtype, shape[0] * shape[1]
    copies, mine = (b.warps, b.warp_id) if scope == "warp" else (1, 0)
    swizzle = None if size % 128 else swizzle_between(old.atom, new.atom, shape[1], dtype.itemsize)
    with b.scratch(f"{scope}_relayout", dtype, size * copies, swizzle) as memory:
        view = Window.of(b, memory, shape, (shape[1], 1), mine * size)
        store_atoms(b, old, view, atoms)
        b.barrier(scope)
        moved = load_atoms(b, new, view, b.expr(0, dtype))
        b.barrier(scope)
    return moved

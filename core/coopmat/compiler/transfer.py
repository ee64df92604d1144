"""Moves atoms between a lane's registers and memory, a run of neighbouring cells at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from coopmat.compiler.homes import Positions
from coopmat.ir import Expr, Window
from coopmat.layout import Cell, Layout, Swizzle, Tiling

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering

Atoms = dict[Cell, Expr]  # a vector for each atom, by the atom's first cell


def load_atoms(b: Lowering, tiling: Tiling, view: Window, fill: Expr) -> Atoms:
    """The cells of `view` in the type of `fill`, which those past its edge become."""
    layout, dtype, stored = tiling.atom, fill.dtype, view.memory.dtype
    # A fill that the stored type may not have is chosen after the conversion.
    early = stored is dtype or (fill.constant == 0 and stored.min <= 0)
    positions, runs, atoms = Positions(b, tiling), _runs(layout, view), {}
    loaded = [layout.element_cells[element] for run in runs for element in run]
    order = [loaded.index(cell or (0, 0)) for cell in layout.element_cells]
    for corner in tiling.corners():
        parts = []
        for run, offset, guard, count in _accesses(positions, corner, runs, view):
            part = b.load(view.memory, offset, len(run), guard, fill if early else 0, count)
            if not early:
                inside = [guard & (count > i) for i in range(len(run))]
                part = b.pick(
                    [b.select(ok, part[i].to(dtype), fill) for i, ok in enumerate(inside)]
                )
            parts.append(part)
        atoms[corner] = b.pick(parts, order).to(dtype)
    return atoms


def store_atoms(b: Lowering, tiling: Tiling, view: Window, atoms: Atoms) -> None:
    positions, runs = Positions(b, tiling), _runs(tiling.atom, view)
    owner = (b.lane_id & tiling.atom.duplicate_lanes) == 0
    for corner, atom in atoms.items():
        for run, offset, guard, count in _accesses(positions, corner, runs, view):
            b.store(view.memory, offset, b.pick([atom], run), owner & guard, count)


def _run_bytes(layout: Layout, axis: int, itemsize: int) -> int:
    return min(max(len(layout.runs(axis)[0]) * itemsize, 4), 16)


def lanes_together(layout: Layout, axis: int, itemsize: int) -> tuple[Cell, ...]:
    """The steps between the lanes that shared memory serves at once, if `axis` is contiguous."""
    return layout.lane_bases[: (128 // _run_bytes(layout, axis, itemsize)).bit_length() - 1]


def swizzle_between(stored: Layout, loaded: Layout, pitch: int, itemsize: int) -> Swizzle | None:
    """For a row-major matrix of a multiple of 128 bytes that passes through shared memory."""
    of_store, of_load = (
        [row * (pitch & -pitch) + col for row, col in lanes_together(layout, 1, itemsize)]
        for layout in (stored, loaded)
    )
    run = max(_run_bytes(layout, 1, itemsize) for layout in (stored, loaded))
    return Swizzle.spreading(of_store, itemsize, run, of_load)


def _runs(layout: Layout, view: Window) -> list[list[int]]:
    axis = view.contiguous_axis
    if axis is None:
        return [[element] for run in layout.runs(1) for element in run]
    return layout.runs(axis)


def _accesses(
    positions: Positions, corner: Cell, runs: list[list[int]], view: Window
) -> Iterator[tuple[list[int], Expr, Expr, Expr]]:
    """Each run of an atom, with its offset, guard and count."""
    axis = 0 if view.contiguous_axis == 0 else 1
    for run in runs:
        at = positions.of(corner, run[0])
        guard = view.holds(at[0], None) if axis else view.holds(None, at[1])
        yield run, view.at(*at), guard, view.shape[axis] - at[axis]

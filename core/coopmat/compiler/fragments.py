"""Core's default for each fragment hook. All of it is derived from the layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from coopmat.capability import MmaSpec
from coopmat.compiler import emulation
from coopmat.compiler.cells import CellFunction
from coopmat.compiler.homes import Positions, Registers
from coopmat.compiler.relayout import relayout
from coopmat.compiler.transfer import Atoms, load_atoms, store_atoms
from coopmat.ir import Expr, Window, ops
from coopmat.layout import Role, Tiling

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def read_atoms(b: Lowering, home: Registers, tiling: Tiling | None = None) -> Atoms:
    """The value of each atom, as it would be in `tiling` if that is given."""
    atoms = {corner: b.read(variable) for corner, variable in home.atoms.items()}
    return relayout(b, home.fragment, atoms, home.tiling, tiling or home.tiling)


def write_atoms(b: Lowering, home: Registers, atoms: Atoms) -> None:
    for corner, variable in home.atoms.items():
        b.write(variable, atoms[corner])


def fill(b: Lowering, fragment: Registers, value: Expr) -> None:
    write_atoms(b, fragment, dict.fromkeys(fragment.atoms, value))


def cast(b: Lowering, fragment: Registers, source: Registers) -> None:
    dtype = fragment.fragment.dtype
    atoms = read_atoms(b, source)
    if dtype.itemsize < source.fragment.dtype.itemsize:  # fewer bytes to move
        atoms = {corner: atom.to(dtype) for corner, atom in atoms.items()}
    write_atoms(b, fragment, relayout(b, source.fragment, atoms, source.tiling, fragment.tiling))


def map_cells(
    b: Lowering, fragment: Registers, sources: Sequence[Registers], function: CellFunction
) -> None:
    given = [read_atoms(b, source, fragment.tiling) for source in sources]
    last = b.expr(fragment.fragment.rows - 1), b.expr(fragment.fragment.cols - 1)
    write_atoms(b, fragment, apply(b, function, fragment.tiling, given, last))


def apply(
    b: Lowering, function: CellFunction, tiling: Tiling, given: list[Atoms], last: Sequence[Expr]
) -> Atoms:
    """`function` of each cell. Cells past `last` pose as it, so that indexing by them is safe."""
    positions, results = Positions(b, tiling), {}
    for corner in tiling.corners():
        cells = []
        for element in range(tiling.atom.elements_per_lane):
            at = positions.of(corner, element)
            row, col = map(b.min, at, last) if function.uses_position else at
            cells.append(function([atoms[corner][element] for atoms in given], row, col))
        results[corner] = b.pick(cells)
    return results


def load(b: Lowering, fragment: Registers, view: Window, fill: Expr) -> None:
    write_atoms(b, fragment, load_atoms(b, fragment.tiling, view, fill))


def store(
    b: Lowering,
    fragment: Registers,
    view: Window,
    function: CellFunction | None,
    tiling: Tiling | None = None,
) -> None:
    """The default store. With `tiling`, the cells move into that one on their way out."""

    def write_out() -> None:
        atoms = read_atoms(b, fragment)
        if function:
            atoms = apply(b, function, fragment.tiling, [atoms], [n - 1 for n in view.shape])
        atoms = {corner: atom.to(view.memory.dtype) for corner, atom in atoms.items()}
        final = tiling or fragment.tiling
        store_atoms(b, final, view, relayout(b, fragment.fragment, atoms, fragment.tiling, final))

    # An empty view has no cell for the function to be given.
    b.branch(view.holds(0, 0) if function and function.uses_position else b.expr(True), write_out)


def execute(b: Lowering, spec: MmaSpec, a: Registers, b_: Registers, acc: Registers) -> None:
    rows, depth, cols = a.fragment.rows, a.fragment.cols, b_.fragment.cols
    lhs = _operand(b, spec, Role.A, a, Tiling.covering(spec.layout(Role.A), rows, depth))
    rhs = _operand(b, spec, Role.B, b_, Tiling.covering(spec.layout(Role.B), depth, cols))
    for k in range(0, depth, spec.k):
        for (row, col), variable in acc.atoms.items():
            if spec.instruction in b.target.by_instruction:
                b.emit(ops.Mma, spec.instruction, lhs[row, k], rhs[k, col], variable)
            else:
                total = emulation.multiply_add(spec, lhs[row, k], rhs[k, col], b.read(variable))
                b.write(variable, total)


def _operand(b: Lowering, spec: MmaSpec, role: Role, home: Registers, tiling: Tiling) -> Atoms:
    """The atoms in the instruction's type, with zeros in the padding along k."""
    axis = 1 if role is Role.A else 0
    depth = (home.fragment.rows, home.fragment.cols)[axis]
    positions, atoms = Positions(b, tiling), {}
    for corner, atom in read_atoms(b, home, tiling).items():
        atom = atom.to(spec.dtype(role))
        if corner[axis] + spec.k > depth:
            zero = b.expr(0, atom.dtype)
            inside = [positions.of(corner, i)[axis] < depth for i in range(atom.width)]
            atom = b.pick([b.select(keep, atom[i], zero) for i, keep in enumerate(inside)])
        atoms[corner] = atom
    return atoms

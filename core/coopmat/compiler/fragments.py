"""Core's default for each fragment hook. All of it is derived from the layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from coopmat.capability import MmaSpec
from coopmat.compiler import lines, opaque
from coopmat.compiler.cells import CellFunction
from coopmat.compiler.homes import Positions, Registers, warp_corner
from coopmat.compiler.relayout import read_atoms as read_atoms
from coopmat.compiler.relayout import relayout
from coopmat.compiler.relayout import write_atoms as write_atoms
from coopmat.compiler.transfer import Atoms, load_atoms, store_atoms
from coopmat.dtypes import f32
from coopmat.ir import Expr, Variable, Window, ops
from coopmat.layout import Role, Tiling

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def fill(b: Lowering, fragment: Registers, value: Expr) -> None:
    write_atoms(b, fragment, dict.fromkeys(fragment.atoms, value))


def cast(b: Lowering, fragment: Registers, source: Registers) -> None:
    dtype = fragment.fragment.dtype
    atoms = read_atoms(b, source)
    # Narrowing first leaves fewer bytes to move.
    if dtype.itemsize < source.fragment.dtype.itemsize and not source.tiling.atom.opaque:
        atoms = {corner: atom.to(dtype) for corner, atom in atoms.items()}
    write_atoms(b, fragment, relayout(b, source.fragment, atoms, source.tiling, fragment.tiling))


def map_cells(
    b: Lowering, fragment: Registers, sources: Sequence[Registers], function: CellFunction
) -> None:
    tiling, shape = fragment.tiling, fragment.fragment.shape
    if hidden := tiling.atom.opaque:
        alike = all(x.tiling == tiling and x.fragment.shape == shape for x in sources)
        blind = alike and not function.uses_position
        tiling = tiling if blind and hidden.access == "elements" else tiling.revealed()
    given = [
        read_atoms(b, source, tiling)
        if source.fragment.shape == shape
        else lines.broadcast(b, source, tiling, shape)
        for source in sources
    ]
    last = b.expr(fragment.fragment.rows - 1), b.expr(fragment.fragment.cols - 1)
    atoms = apply(b, function, tiling, given, last)
    write_atoms(b, fragment, atoms, tiling)


def apply(
    b: Lowering,
    function: CellFunction,
    tiling: Tiling,
    given: list[Atoms],
    last: Sequence[Expr],
    storing: bool = False,
) -> Atoms:
    """`function` of each cell of the atoms given, or of all the tiling's if there are none.

    Cells past `last` pose as it, so that indexing by them is safe.
    """
    positions, results = Positions(b, tiling), {}
    for corner in given[0] if given else tiling.corners():
        cells = []
        for element in range(tiling.atom.elements_per_lane):
            at = positions.of(corner, element)
            # A probe must tell the padding from the cell.
            row, col = (
                map(b.min, at, last) if function.uses_position and not function.probes else at
            )
            inside = (at[0] <= last[0]) & (at[1] <= last[1]) if storing else None
            cells.append(function([atoms[corner][element] for atoms in given], row, col, inside))
        results[corner] = b.pick(cells)
    return results


def load(b: Lowering, fragment: Registers, view: Window, fill: Expr) -> None:
    tiling = fragment.tiling
    if not tiling.atom.opaque:
        write_atoms(b, fragment, load_atoms(b, tiling, view, fill))
        return
    view = view.shifted(*warp_corner(b, tiling))
    for corner, variable in fragment.atoms.items():
        b.write(variable, opaque.load(b, tiling.atom, view.shifted(*corner), fill))


def store(
    b: Lowering,
    fragment: Registers,
    view: Window,
    function: CellFunction | None,
    tiling: Tiling | None = None,
    in_bands: bool = False,
) -> None:
    """The default store. With `tiling`, the cells move into that one on their way out.

    `in_bands` finishes each row of atoms before the next, so what `function` loads for them cannot
    all be in registers at once. The atoms of both tilings must then be equally high.
    """
    own, known = fragment.tiling, fragment.tiling.revealed()
    if own.atom.opaque and not function:
        for corner, atom in read_atoms(b, fragment).items():
            opaque.store(b, own.atom, view.shifted(*warp_corner(b, own)).shifted(*corner), atom)
        return

    def write_out() -> None:
        whole, final = read_atoms(b, fragment, known), tiling or known
        old, new = (replace(x, grid=(1, x.grid[1])) if in_bands else x for x in (known, final))
        for top in range(0, known.warp_shape[0], old.warp_shape[0]):
            atoms = {(top + row, col): whole[top + row, col] for row, col in old.corners()}
            if function:
                atoms = apply(b, function, known, [atoms], [n - 1 for n in view.shape], True)
            atoms = {(r - top, c): atom.to(view.memory.dtype) for (r, c), atom in atoms.items()}
            atoms = relayout(b, fragment.fragment, atoms, old, new)
            store_atoms(b, final, view, {(top + r, c): atom for (r, c), atom in atoms.items()})

    # An empty view has no cell for the function to be given.
    b.branch(view.holds(0, 0) if function and function.uses_position else b.expr(True), write_out)


def execute(
    b: Lowering,
    spec: MmaSpec,
    lhs: Registers,
    rhs: Registers,
    acc: Registers,
    scales: Sequence[Expr],
) -> None:
    left, right = _operand(b, spec, Role.A, lhs), _operand(b, spec, Role.B, rhs)
    # A unit that keeps few bits would swallow small products whole once the sum has grown. So it
    # starts from zero each time, unless the user asked for that very instruction.
    kept = spec.numerics and spec.numerics.fraction_bits
    promote = kept and kept < 22 and spec.acc is f32 and not acc.fragment.instruction
    factors = tuple(scale.operand for scale in scales)
    for k in range(0, lhs.fragment.cols, spec.k):
        for (row, col), variable in acc.atoms.items():
            x, y = left[row, k], right[k, col]
            if spec.is_emulated:
                _multiply_adds(b, spec, x, y, variable)
            elif promote:
                part = b.variable("part", f32, variable.width)
                b.write(part, 0)
                b.emit(ops.Mma, spec.instruction, x, y, part, factors)
                b.write(variable, b.read(variable) + b.read(part))
            else:
                b.emit(ops.Mma, spec.instruction, x, y, variable, factors)


def _operand(b: Lowering, spec: MmaSpec, role: Role, home: Registers) -> Atoms:
    """The atoms in the instruction's layout and type, with zeros in the padding along k."""
    axis, shape = 1 if role is Role.A else 0, (home.fragment.rows, home.fragment.cols)
    wanted, depth = Tiling.covering(spec.layout(role), *shape), shape[axis]
    if home.tiling == wanted and home.fragment.dtype is spec.dtype(role) and depth % spec.k == 0:
        return read_atoms(b, home)
    known = wanted.revealed()
    positions, atoms = Positions(b, known), {}
    for corner, atom in read_atoms(b, home, known).items():
        atom = atom.to(spec.dtype(role))
        if corner[axis] + spec.k > depth:
            zero = b.expr(0, atom.dtype)
            inside = [positions.of(corner, i)[axis] < depth for i in range(atom.width)]
            atom = b.pick([b.select(keep, atom[i], zero) for i, keep in enumerate(inside)])
        atoms[corner] = atom
    return relayout(b, home.fragment, atoms, known, wanted)


def _multiply_adds(b: Lowering, spec: MmaSpec, x: Expr, y: Expr, acc: Variable) -> None:
    x_cells, y_cells, cells = (spec.layout(role).element_cells for role in Role)
    total = b.read(acc).to(spec.a)
    for k in range(spec.k):
        left = b.pick([x], [x_cells.index((cell[0], k)) for cell in cells if cell])
        right = b.pick([y], [y_cells.index((k, cell[1])) for cell in cells if cell])
        total = b.apply("fma", left, right, total) if spec.a.is_float else left * right + total
    b.write(acc, total)

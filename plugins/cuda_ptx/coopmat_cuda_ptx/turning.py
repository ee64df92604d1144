"""8-bit operands that are contiguous across k, such as a row-major B.

`ldmatrix` transposes only 16-bit cells. So a lane gets two neighbouring lines (rows of A, columns
of B), and takes the even one for line g of the instruction and the odd one for line g + 8. The
accumulator's lines are then in that order too, for as long as the pipeline runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import coopmat as cm
from coopmat import Role, ir
from coopmat.sdk import (
    Cell,
    Home,
    Lowering,
    Registers,
    Tiling,
    along,
    fragments,
    matrix_moves,
    steps,
)
from coopmat_cuda_ptx.product import Product

_LINES = 16
_K_STEPS = (1, 4, 8)  # between the rows of a matrix, so that two of them give a lane four in a run


def _k_axis(role: Role) -> int:
    return int(role is Role.A)


def applies(b: Lowering, product: Product, role: Role) -> bool:
    spec, stage, axis = product.spec, product.stage(role), _k_axis(role)
    layout, acc = spec.layout(role), b.home(product.op.acc)
    if not stage.memory.dtype is product.op.dtypes[role is Role.B] is spec.dtype(role):
        return False
    if stage.memory.dtype.bits != 8 or layout.opaque or spec.scales or product.scaling(role):
        return False
    tiling = b.block_tiling(product.op, spec.layout(Role.ACC))
    lines = tiling.warp_shape[1 - axis]
    return (
        b.window(stage.source).contiguous_axis == 1 - axis
        and layout.lane_bases == steps(axis, 4, 16) + steps(1 - axis, 1, 8)
        and isinstance(acc, Registers)
        and acc.tiling == tiling
        and lines % _LINES == product.op.depth % spec.k == 0
        and lines * tiling.warps[1 - axis] == product.op.acc.shape[1 - axis]
    )


def read_together(role: Role) -> list[Cell]:
    return [along(_k_axis(role), step) for step in _K_STEPS]


@contextlib.contextmanager
def interleaved(b: Lowering, product: Product, roles: Sequence[Role]) -> Iterator[None]:
    acc, axes = b.home(product.op.acc), [1 - _k_axis(role) for role in roles]
    if not roles:
        yield
        return
    assert isinstance(acc, Registers)
    shape = [_LINES if axis in axes else n for axis, n in enumerate(acc.tiling.atom.shape)]
    seeming = acc.tiling.atom.grown(*shape)

    def real(basis: Cell) -> Cell:
        row, col = (x % 8 * 2 + x // 8 if axis in axes else x for axis, x in enumerate(basis))
        return row, col

    truly = cm.Layout(
        lane_bases=tuple(map(real, seeming.lane_bases)),
        element_bases=tuple(basis and real(basis) for basis in seeming.element_bases),
    )

    def rename(old: cm.Layout, new: cm.Layout) -> None:
        before, after = (
            Tiling.covering(x, *acc.fragment.shape, acc.tiling.warps) for x in (old, new)
        )
        renamed = Registers.declare(b, acc.fragment, after)
        fragments.write_atoms(b, renamed, fragments.read_atoms(b, acc, before))
        fragments.cast(b, acc, renamed)

    rename(truly, seeming)
    yield
    rename(seeming, truly)


def load(b: Lowering, operand: Home, view: ir.Window) -> None:
    assert isinstance(operand, Registers)
    fragment, axis, lane = operand.fragment, _k_axis(operand.fragment.role), b.lane_id
    layout = cm.Layout(
        lane_bases=operand.tiling.atom.lane_bases,
        element_bases=(*steps(axis, 1, 4), along(1 - axis, 8)),
    )
    held = Registers.declare(b, fragment, Tiling.covering(layout, *fragment.shape))
    k = (lane & 1) + (lane & 6) * 2 + (lane >> 3 & 1) * 2
    corners = list(held.atoms)
    for first in range(0, len(corners), 2):
        pair = corners[first : first + 2]
        row, col = ((lane >> 4) * (end - start) + start for start, end in zip(pair[0], pair[-1]))
        at = view.at(row, col + k) if axis else view.at(row + k, col)
        cells = matrix_moves.load_matrix(b, view.memory, at, b.expr(True), 2 * len(pair), True)
        for i, corner in enumerate(pair):
            order = [8 * i + odd + 2 * n for odd in (0, 1) for n in range(4)]
            b.write(held.atoms[corner], b.pick([cells], order))
    fragments.cast(b, operand, held)

"""Core's defaults for the block-level ops, and the parts that a back end builds its own from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from coopmat.capability import MmaSpec
from coopmat.compiler import scaling
from coopmat.compiler.homes import Home, Registers, warp_corner
from coopmat.compiler.staging import Fetched as Fetched
from coopmat.compiler.staging import Staging as Staging
from coopmat.compiler.staging import access_width as access_width
from coopmat.compiler.tile_order import tile_counts as tile_counts
from coopmat.compiler.tile_order import tiles as tiles
from coopmat.compiler.transfer import swizzle_between
from coopmat.dtypes import DType
from coopmat.ir import Expr, Fragment, Window, ops
from coopmat.layout import Cell, Role, Tiling, cdiv

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def pipeline_depth(b: Lowering, op: ops.Pipeline) -> Expr:
    """How far a pipeline goes: past the end of either operand, all products are zero."""
    return b.min(b.get(op.a.source.shape[1]), b.get(op.b.source.shape[0]))


def pipeline(b: Lowering, op: ops.Pipeline, together: Sequence[Sequence[Cell]] = ((), ())) -> None:
    """For each operand's `together`, see `Staging.single`."""
    with (
        Staging.reserve(b, op, 1, together) as pair,
        b.loop(0, pipeline_depth(b, op), op.a.cols) as k,
    ):
        for staging in pair:
            staging.copy(b, k, 0)
            b.bind_stage(staging.stage, staging.tile(b, 0))
        b.barrier()
        b.lower(op.body)
        b.barrier()


def block_mma(
    b: Lowering,
    op: ops.BlockMma,
    spec: MmaSpec,
    load: Callable[[Home, Window], bool] | None = None,
) -> None:
    """`load` is offered each operand without scales, and says whether it has filled it."""
    home = b.home(op.acc)
    assert isinstance(home, Registers)
    tiling = b.block_tiling(op, spec.layout(Role.ACC))
    with b.retiled(home, tiling) as acc, _left_operand(b, op, spec) as lhs:
        (top, left), (rows, cols) = warp_corner(b, tiling), tiling.warp_shape
        rhs = b.window(op.b).cut(op.depth, op.acc.cols).shifted(0, left)

        of_a, of_b = scaling.BlockScales.of(b, op)
        scales = {Role.A: of_a and of_a.from_line(top), Role.B: of_b and of_b.from_line(left)}

        def loaded(role: Role, dtype: DType, view: Window, k: Any, *shape: int) -> Home:
            wanted = Tiling.covering(spec.layout(role), shape[0], shape[1]).holding(dtype)
            factors = None if spec.scales else scales[role]
            wanted = wanted.revealed() if factors else wanted
            operand = b.temporary(role, shape[0], shape[1], dtype, wanted)
            if factors:
                scaling.load(b, operand, view, factors, k)
            elif not (load and load(operand, view)):
                b.load_fragment(operand, view, b.expr(0, dtype))
            return operand

        types = (spec.a, spec.b) if spec.scales else op.dtypes

        def step(k: Any) -> None:
            if isinstance(lhs, Window):
                x = loaded(Role.A, types[0], lhs.shifted(top, k), k, rows, spec.k)
            else:
                part = Tiling.covering(spec.layout(Role.A), rows, spec.k)
                atoms = {(row, 0): lhs.atoms[row, k] for row, _ in part.corners()}
                x = Registers(replace(lhs.fragment, rows=rows, cols=spec.k), part, atoms)
            y = loaded(Role.B, types[1], rhs.shifted(k, 0), k, spec.k, cols)
            if spec.scales:
                scaling.execute(b, spec, (x, y, acc), list(scales.values()), k)
            else:
                b.execute(spec, x, y, acc)

        # Multiply-adds with scales or a fragment would be too long to write out step by step.
        if spec.is_emulated and (isinstance(op.a, Fragment) or of_a or of_b):
            with b.loop(0, op.depth, spec.k) as k:
                step(b.assume(k, 0, (op.depth - 1) // spec.k * spec.k))
        else:
            for first in range(0, op.depth, spec.k):
                step(first)


@contextlib.contextmanager
def _left_operand(b: Lowering, op: ops.BlockMma, spec: MmaSpec) -> Iterator[Window | Registers]:
    """A fragment stays in registers if the instruction can read it there, with no padding in k."""
    if not isinstance(op.a, Fragment):
        yield b.window(op.a).cut(op.acc.rows, op.depth)
        return
    home, layout = b.home(op.a), spec.layout(Role.A)
    if not (spec.is_emulated or layout.opaque or op.depth % spec.k):
        held = b.converted(home, op.dtypes[0], Tiling.covering(layout, *op.a.shape, (b.warps, 1)))
        assert isinstance(held, Registers)
        yield held
        return
    b.notes[f"relayout of {op.a.name} through shared memory"] = None
    dtype = min(op.a.dtype, op.dtypes[0], key=lambda x: x.itemsize)
    chunk = 16 // dtype.itemsize
    pitch, swizzle = cdiv(op.depth, chunk) * chunk, None
    if spec.is_emulated and isinstance(home, Registers) and op.a.rows * pitch % (8 * chunk) == 0:
        swizzle = swizzle_between(home.tiling.atom, layout, pitch, dtype.itemsize)
    else:
        pitch += chunk  # which spreads the rows over the banks too
    with b.scratch("left_operand", dtype, op.a.rows * pitch, swizzle) as memory:
        view = Window.of(b, memory, op.a.shape, (pitch, 1))
        b.store_fragment(home, view)
        b.barrier()
        yield view
        b.barrier()

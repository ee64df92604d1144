"""`cm.pipeline` as a ring of stages in shared memory, which are filled ahead of their use."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import coopmat as cm
from coopmat import Role, ir
from coopmat.ir import ops, walk
from coopmat.sdk import Cell, Home, Lowering, blocks, lanes_together
from coopmat_cuda_ptx import feeds, turning
from coopmat_cuda_ptx.few_rows import FewRows
from coopmat_cuda_ptx.product import Product, Scales

_DEFAULT_STAGES = 3
_ROLES = (Role.A, Role.B)


def _stage_count(b: Lowering, op: ops.Pipeline) -> int:
    """What the user asked for, or as many as fit in half of shared memory, up to the default."""
    size = sum(stage.rows * stage.cols * stage.memory.dtype.itemsize for stage in (op.a, op.b))
    return b.stages or min(_DEFAULT_STAGES, max(b.target.shared_bytes // 2 // size, 1))


def lower(b: Lowering, op: ops.Pipeline, asynchronous: bool) -> None:
    """An operand that `cp.async` cannot fetch passes through registers, into at most two stages."""
    if (stages := _stage_count(b, op)) == 1:
        blocks.pipeline(b, op, [_read_together(b, op, x, x.memory.dtype) for x in (op.a, op.b)])
        return
    copies = {
        role: asynchronous and feeds.can_copy(b, stage, b.window(stage.source))
        for role, stage in zip(_ROLES, (op.a, op.b))
    }
    product = Product.of(b, op)
    if product and asynchronous and (few := FewRows(b, product)).applies():
        _few_rows(b, few, min(stages, few.most_stages()))
    else:
        _general(b, op, product, stages, copies)


def _ring(
    b: Lowering,
    op: ops.Pipeline,
    copied: Sequence[blocks.Staging],
    stages: int,
    early: Callable[[ir.Expr, ir.Expr], Callable[[], None]],
    use: Callable[[ir.Expr, ir.Expr], None],
) -> None:
    """Calls `use(slot, parity)` for each step, once the `copied` tiles are in that slot.

    `early(k, parity)` is called a step ahead. What it returns is called when that step is next.
    """
    step = op.a.cols

    def fetch(k: ir.Scalar, slot: ir.Scalar) -> None:
        # Past the end it copies only zeros. That is cheaper than a branch, and keeps the
        # number of groups in flight the same on every trip.
        for staging in copied:
            depth = (staging.stage.rows, staging.stage.cols)[staging.advances]
            feeds.copy(b, staging, k // (step // depth), slot)
        if copied:
            b.emit(ops.CopyCommit)

    for slot in range(stages - 1):
        fetch(slot * step, slot)
    early(b.expr(0), b.expr(0))()
    ring = b.variable("stage", b.index)
    b.write(ring, 0)
    with b.loop(0, blocks.pipeline_depth(b, op), step) as k:
        parity = k // step % 2
        finish = early(k + step, 1 - parity)
        # One barrier serves twice: everyone's share of this stage has landed, and everyone
        # has finished with the stage before it, which is the one to refill.
        if copied:
            b.emit(ops.CopyWait, stages - 2)
        b.barrier()
        current = b.assume(b.read(ring), 0, stages - 1)
        previous = b.assume(b.select(current == 0, stages - 1, current - 1), 0)
        # The matrix units get their work first, unless nothing else would be in flight.
        if stages == 2:
            fetch(k + step, previous)
        use(current, parity)
        if stages > 2:
            fetch(k + (stages - 1) * step, previous)
        finish()
        b.write(ring, b.select(current == stages - 1, 0, current + 1))
    if copied:
        b.emit(ops.CopyWait, 0)
    b.barrier()


def _few_rows(b: Lowering, few: FewRows, stages: int) -> None:
    op = few.product.pipeline
    few.note()

    def early(k: ir.Expr, _: ir.Expr) -> Callable[[], None]:
        loaded = few.load_scales(few.product.advance(b, k < blocks.pipeline_depth(b, op)))
        return lambda: few.keep_scales(loaded)

    with few.summing(), few.staging(Role.A, stages) as of_a, few.staging(Role.B, stages) as of_b:
        pair = [of_a, of_b]
        _ring(b, op, pair, stages, early, lambda at, _: few.multiply([x.tile(b, at) for x in pair]))


def _widened(b: Lowering, product: Product, stages: int) -> list[Role] | None:
    """The operands to widen on their way in, or None if the body must be lowered as it is."""
    roles = [role for role in _ROLES if product.widens(b, role)]
    cells = {role: product.stage(role).rows * product.stage(role).cols for role in _ROLES}
    sizes = {
        role: n * product.stage(role).memory.dtype.itemsize * stages for role, n in cells.items()
    }
    needed = sum(4 * cells[role] if role in roles else sizes[role] for role in _ROLES)
    if needed > max(sum(sizes.values()), b.target.shared_bytes * 3 // 4):
        roles = []
    return None if any(product.scaling(x) and x not in roles for x in _ROLES) else roles


def _read_together(b: Lowering, op: ops.Pipeline, stage: ops.Stage, dtype: cm.DType) -> list[Cell]:
    """The steps between the lanes that read a tile at once, unless `ldmatrix` will read it."""
    axis = int(b.window(stage.source).contiguous_axis != 0)
    for product in (x for x in walk.walk(op.body) if isinstance(x, ops.BlockMma)):
        for role, view in zip(_ROLES, (product.a, product.b)):
            if isinstance(view, ir.View) and stage.is_whole(view):
                layout = b.spec(product).layout(role)
                if "load_matrix" in b.target.features and layout.as_matrices(axis, dtype.itemsize):
                    return []
                if not layout.opaque:
                    return list(lanes_together(layout, axis, dtype.itemsize))
    return []


def _general(
    b: Lowering, op: ops.Pipeline, product: Product | None, stages: int, copies: dict[Role, bool]
) -> None:
    widened = _widened(b, product, stages) if product else None
    product = None if widened is None else product
    turned = [role for role in _ROLES if product and turning.applies(b, product, role)]
    stagings: dict[Role, blocks.Staging] = {}
    relays: dict[Role, feeds.Relay] = {}

    def early(k: ir.Expr, parity: ir.Expr) -> Callable[[], None]:
        scales: Scales = None, None
        if product:
            scales = product.advance(b, k < blocks.pipeline_depth(b, op))
        stores = [x.load(b, k, parity, scales[role is Role.B]) for role, x in relays.items()]

        def finish() -> None:
            for store in stores:
                store()

        return finish

    def load(operand: Home, view: ir.Window) -> bool:
        if operand.fragment.role in turned:
            turning.load(b, operand, view)
        return operand.fragment.role in turned

    def use(slot: ir.Expr, parity: ir.Expr) -> None:
        for role, staging in stagings.items():
            b.bind_stage(staging.stage, staging.tile(b, parity if role in relays else slot))
        if not product:
            b.lower(op.body)
            return
        spec, outer = product.spec, b.location
        a, other = (
            spec.dtype(x) if x in (widened or ()) else asked
            for x, asked in zip(_ROLES, product.op.dtypes)
        )
        plain = dataclasses.replace(product.op, dtypes=(a, other), a_scales=None, b_scales=None)
        b.location = plain.location
        blocks.block_mma(b, plain, spec, load)
        b.location = outer

    with contextlib.ExitStack() as stack:
        for role, stage in zip(_ROLES, (op.a, op.b)):
            widens = product and widened and role in widened
            dtype = product.spec.dtype(role) if product and widens else stage.memory.dtype
            together = (
                turning.read_together(role)
                if role in turned
                else _read_together(b, op, stage, dtype)
            )
            slots = stages if copies[role] and not widens else 2
            staging = stack.enter_context(
                blocks.Staging.single(b, op, role, slots, dtype, together)
            )
            stagings[role] = staging
            if widens or not copies[role]:
                scaling = product and product.scaling(role)
                relays[role] = feeds.Relay(staging, scaling.block if scaling else None)
        if product:
            stack.enter_context(turning.interleaved(b, product, turned))
        _ring(b, op, [x for role, x in stagings.items() if role not in relays], stages, early, use)

"""`cm.tiles` and `cm.pipeline`, and a tile that is just one product with its store."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops, walk
from coopmat.sdk import CellFunction, Lowering, blocks
from coopmat_cpu_llvm.fragments import padded
from coopmat_cpu_llvm.panels import STRIP
from coopmat_cpu_llvm.processors import Processor
from coopmat_cpu_llvm.product import Factors, multiply
from coopmat_cpu_llvm.sums import Finished, Sums
from coopmat_cpu_llvm.unit import FEW_ROWS, Unit

THIN = 2 * FEW_ROWS  # a result of no more columns would leave most of a vector idle


def lower(b: Lowering, op: ops.Tiles, processor: Processor) -> None:
    """Each block takes a run of neighbouring tiles.

    A plain product is cut evenly, into at least as many rows and columns of tiles as the grid has
    along y and z. So a schedule can share out any size without another kernel.
    """
    product = _Product.found_in(op) if b.warps == 1 else None
    shape = [b.max(b.get(extent), 0) for extent in op.shape]
    counts = blocks.tile_counts(b, op)
    sizes = [b.expr(size) for size in op.tile]
    for axis in (-2, -1) if product else ():
        if op.tile[axis] > THIN:
            counts[axis] = b.max(counts[axis], b.position("grid_size", axis % 3))
            sizes[axis] = _evened(b, shape[axis], counts[axis], op.tile[axis])
    # Matrices of one tile are taken in an inner loop, out of which the work on their shape moves.
    has_runs = product and len(shape) > 2 and op.tile[-3] == 1
    if has_runs:
        run = _ceiling(b, shape[-3], b.position("grid_size", 0))
        sizes[-3] = b.select(counts[-2] * counts[-1] == 1, b.max(run, 1), 1)
        counts[-3] = _ceiling(b, shape[-3], sizes[-3])
    block, grid, total = b.expr(0), b.expr(1), math.prod(counts, start=b.expr(1))
    for axis in range(3):
        block += b.position("block_id", axis) * grid
        grid *= b.position("grid_size", axis)
    each = b.select(total > grid, _ceiling(b, total, b.select(total > grid, grid, 1)), 1)
    with b.loop(b.assume(block * each, 0), b.min(block * each + each, total)) as number:
        b.stop_hoisting()
        for axis in reversed(range(len(shape))):
            position = number
            if axis:
                number = _quotient(b, number, counts[axis])
                position -= number * counts[axis]
            corner = b.expr(0) if counts[axis].constant == 1 else position * sizes[axis]
            # Even sizes may leave the last tiles empty.
            extent = None if sizes[axis].constant is None else b.get(op.shape[axis])
            b.bind(op.corner[axis], b.assume(corner, 0, below=extent))
        if not product:
            b.lower(op.body)
        elif not has_runs:
            product.lower(b, processor, *sizes[-2:])
        else:
            first = b.get(op.corner[-3])
            with b.loop(first, b.min(first + sizes[-3], shape[-3])) as matrix:
                b.bind(op.corner[-3], matrix)
                product.lower(b, processor, *sizes[-2:])


def _ceiling(b: Lowering, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    return _quotient(b, x + y - 1, y)


def _quotient(b: Lowering, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """Most counts are 1, and a division takes as long as a tiny product."""
    if y.constant == 1:
        return x
    result = b.variable("quotient", x.dtype)
    b.write(result, x)

    def divide() -> None:
        b.write(result, b.apply("quot", x, y))

    b.branch(y > 1, divide)
    return b.assume(b.read(result), 0)


def _evened(b: Lowering, extent: ir.Expr, count: ir.Expr, size: int) -> ir.Expr:
    """A size for that many tiles with which the last is not much smaller than the rest."""
    step = next(step for step in (STRIP // 2, 32, 1) if size % step == 0)
    return b.assume((_ceiling(b, extent, count) + (step - 1)) // step * step, 0, size)


def only_products_read(op: ops.Pipeline) -> bool:
    for inner in walk.walk(op.body):
        operands = (inner.a, inner.b) if isinstance(inner, ops.BlockMma) else ()
        views = [x for x in operands if isinstance(x, ir.View)]
        for stage in (op.a, op.b):
            if walk.uses(inner).count(stage.memory) != sum(map(stage.is_whole, views)):
                return False
    return True


@contextlib.contextmanager
def steps(b: Lowering, op: ops.Pipeline, depth: ir.Expr) -> Iterator[ir.Expr]:
    """The loop of a pipeline whose tiles are windows on their sources."""
    a, b_view = b.window(op.a.source), b.window(op.b.source)
    with b.loop(0, depth, op.a.cols) as k:
        b.stop_hoisting()
        b.bind_stage(op.a, a.shifted(0, k))
        b.bind_stage(op.b, b_view.shifted(k, 0))
        yield k


@dataclass(frozen=True)
class _Product:
    """A tile that clears an accumulator, sums a pipeline in it, and ends with a final store.

    The accumulator is then never cleared, only the cells that the result has are touched, and
    each is stored as soon as it is complete.
    """

    setup: ops.Region
    pipeline: ops.Pipeline
    mma: ops.BlockMma
    store: ops.FragmentStore

    @staticmethod
    def found_in(op: ops.Tiles) -> _Product | None:
        store = op.body[-1] if op.body else None
        if not (isinstance(store, ops.FragmentStore) and store.final):
            return None
        every = list(walk.walk(op.body))
        used = {entity for x in every for entity in walk.uses(x)}
        body = tuple(x for x in op.body[:-1] if not isinstance(x, ops.Read) or x.out in used)
        pipelines = [x for x in body if isinstance(x, ops.Pipeline)]
        match [x for x in every if store.fragment in walk.uses(x)], pipelines:
            case [ops.FragmentFill(_, ir.Const(bits=0)) as fill, ops.BlockMma() as mma, _], [loop]:
                after = body[_place(body, loop) + 1 :]
                if (
                    all(isinstance(x, ops.Compute | ops.CheckIndex) for x in after)
                    and any(x is mma for x in loop.body)
                    and only_products_read(loop)
                    and op.tile[-2:] == mma.acc.shape
                ):
                    setup = tuple(x for x in body if x is not fill and x is not loop)
                    return _Product(setup, loop, mma, store)
        return None

    def lower(self, b: Lowering, processor: Processor, rows: ir.Expr, cols: ir.Expr) -> None:
        b.notes["sums are stored as soon as they are complete"] = None
        b.lower(self.setup)
        acc, body = self.mma.acc, self.pipeline.body
        out = b.window(self.store.view).cut(rows, cols)
        rows, cols = b.select(out.guard, out.shape[0], 0), out.shape[1]
        function = CellFunction(b, self.store.function) if self.store.function else None
        function = None if function and function.is_identity else function
        unit = Unit.of(processor, b.spec(self.mma))
        turned = acc.cols <= THIN < acc.rows and unit.a is unit.b
        is_plain = not function and not turned and out.memory.dtype is unit.sums
        direct = is_plain and out.strides[1].constant == 1 and processor.has_avx512
        depth = blocks.pipeline_depth(b, self.pipeline)
        with steps(b, self.pipeline, b.max(depth, 1)) as k:  # with no depth, zeros are stored
            b.lower(body[: _place(body, self.mma)])
            b.location = self.mma.location
            factors = Factors.of(b, self.mma)
            factors = replace(factors, a=_unguarded(factors.a), b=_unguarded(factors.b))
            sums = Sums(out, rows, cols, k == 0)
            if turned:
                factors, sums = factors.turned(), Sums(out, cols, rows, k == 0)
            if not direct:
                height, length = factors.tile.m, cm.cdiv(factors.tile.n, unit.width) * unit.width
                pitch = padded(length, acc.dtype)
                memory = b.shared(acc.name, acc.dtype, height * pitch)
                sums = Finished(
                    ir.Window.of(b, memory, (height, 1 << 30), (pitch, 1)),
                    sums.rows,
                    sums.cols,
                    sums.fresh,
                    last=k + self.mma.depth >= depth,
                    out=out,
                    function=function,
                    turned=turned,
                    flushed=unit.flushes,
                )
            multiply(b, unit, factors, sums)
            b.lower(body[_place(body, self.mma) + 1 :])


def _unguarded(view: ir.Window) -> ir.Window:
    return replace(view, guard=view.offset.builder.expr(True))


def _place(region: ops.Region, op: ops.AnyOp) -> int:
    return next(i for i, x in enumerate(region) if x is op)

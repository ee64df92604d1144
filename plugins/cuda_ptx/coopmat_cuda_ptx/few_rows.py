"""A few rows times narrow weights, where each weight is used once and so must cost little.

The weights stay as they are in shared memory. A lane reads 16 bytes of them, which share a scale,
and the same k of the rows: a product does not mind in which order it meets k. The weights take the
instruction's side of 16 lines and the rows its side of 8. Warps that are left over when each has
16 lines share out k, and their sums are added in a fixed order at the end.

f16 lacks the range for an MX weight times its scale. So beside f16 rows the scales go to the sums:
the four lanes of a quad each read a quarter of a block, which is summed from zero, scaled in f32,
and added.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import coopmat as cm
from coopmat import Role, ir
from coopmat.ir import ops
from coopmat.sdk import Lowering, Registers, Tiling, blocks, fragments, steps
from coopmat_cuda_ptx import feeds
from coopmat_cuda_ptx.product import Product, Scales
from coopmat_cuda_ptx.widening import Widening

MOST_ROWS = 32
_ROLES = (Role.A, Role.B)
_MX_BLOCK = 32

Runs = dict[tuple[int, int], ir.Expr]  # by how far each is from the lane's first: lines, and k


def _lines(product: Product, role: Role) -> int:
    return product.op.acc.shape[role is Role.B]


def _per_byte(product: Product, role: Role) -> int:
    return 1 + product.stage(role).source.memory.packed


def sums_bytes(rows: int, cols: int, warps: int) -> int:
    """The shared memory through which the warps' sums meet."""
    few, many = sorted((rows, cols))
    return max(warps * 16 // many, 1) * few * (many + 4) * 4


def f16_instruction(target: cm.Target, rows: cm.DType, weights: cm.DType) -> cm.MmaSpec | None:
    """For operands that are asked for in these types, if scaling the sums can spare them tf32."""
    is_mixed = rows is cm.f16 and weights is cm.bf16
    return target.choose_mma(rows, rows, cm.f32, cm.Shape(64, 64, 64)) if is_mixed else None


def _with_scaled_sums(b: Lowering, product: Product, few: Role, many: Role) -> Product | None:
    op, scaling = product.op, product.scaling(many)
    spec = f16_instruction(b.target, *(op.dtypes[role is Role.B] for role in (few, many)))
    if not (spec and scaling) or op.acc.dtype is not spec.acc or op.acc.instruction:
        return None
    if scaling.block != _MX_BLOCK or scaling.view.memory.dtype is not cm.e8m0:
        return None
    if product.scaling(few):
        return None
    return replace(product, op=replace(op, dtypes=(spec.a, spec.b)), spec=spec)


class FewRows:
    def __init__(self, b: Lowering, product: Product) -> None:
        self.few, self.many = sorted(_ROLES, key=lambda role: _lines(product, role))
        changed = _with_scaled_sums(b, product, self.few, self.many)
        self.scales_sums, self._planned = bool(changed), product.spec
        self.b, self.product = b, changed or product
        self.spec = self.product.spec
        self.run = 16 * max(_per_byte(product, role) for role in _ROLES)  # cells along k in a lane
        self.piece = _MX_BLOCK // 4 if changed else self.run  # those of them that are neighbours
        self.groups = max(min(_lines(product, self.many) // 16, b.warps), 1)
        self.slices = b.warps // self.groups
        self._scales: dict[tuple[Role, int, int], ir.Variable] = {}

    def applies(self) -> bool:
        b, product, layout = self.b, self.product, self.spec.layout(Role.A)
        if layout.opaque or layout.lane_bases != steps(1, 2, 8) + steps(0, 1, 8):
            return False
        for role in _ROLES:
            source = b.window(product.stage(role).source)
            as_it_is = source.memory.dtype is self.spec.dtype(role) and not product.scaling(role)
            as_it_is &= product.op.dtypes[role is Role.B] is source.memory.dtype
            if not (product.along_k(b, role) and (as_it_is or product.widens(b, role))):
                return False
            if source.memory.packed and not feeds.in_whole_bytes(b, source):
                return False
        sizes = *product.op.acc.shape, product.op.depth, b.warps
        return (
            product.widens(b, self.many)
            and isinstance(b.home(product.op.acc), Registers)
            and _lines(product, self.few) <= MOST_ROWS
            and _lines(product, self.many) >= 16
            and all(size.bit_count() == 1 for size in sizes)
            and product.op.depth >= 4 * self.run * self.slices
            and self.most_stages() >= 2
            and all(feeds.can_copy(b, *self._stored(role)) for role in _ROLES)
        )

    def most_stages(self) -> int:
        sources = map(self._stored, _ROLES)
        step = sum(x.rows * x.cols * source.memory.dtype.itemsize for x, source in sources)
        rows, cols = self.product.op.acc.shape
        return (self.b.target.shared_bytes - sums_bytes(rows, cols, self.b.warps)) // step

    def _stored(self, role: Role) -> tuple[ops.Stage, ir.Window]:
        """The operand and its source, with packed cells as their bytes."""
        b, stage, axis = self.b, self.product.stage(role), int(role is Role.A)
        source = b.window(stage.source)
        if not source.memory.packed:
            return stage, source
        shape, strides = list(source.shape), list(source.strides)
        shape[axis], strides[1 - axis] = shape[axis] >> 1, strides[1 - axis] >> 1
        memory, offset = b.unpacked(source.memory, source.offset)
        stage = replace(stage, rows=stage.rows >> 1 - axis, cols=stage.cols >> axis)
        return stage, ir.Window.of(b, memory, shape, strides, offset, source.guard)

    @contextlib.contextmanager
    def staging(self, role: Role, slots: int) -> Iterator[blocks.Staging]:
        b, op, axis = self.b, self.product.pipeline, int(role is Role.A)
        (stage, source), piece = self._stored(role), self.piece // _per_byte(self.product, role)
        op = replace(op, a=stage) if role is Role.A else replace(op, b=stage)
        quads = 32 // min(piece * source.memory.dtype.itemsize, 16)  # that read the banks at once
        together = steps(axis, piece, 4 * piece) + steps(1 - axis, 1, quads)
        with blocks.Staging.single(b, op, role, slots, source.memory.dtype, together) as staging:
            yield replace(staging, source=source)

    def _runs(self, role: Role) -> Iterator[tuple[tuple[int, int], ir.Expr, ir.Expr]]:
        """Each run of this lane: how far it is from the first, its line, and the first's k."""
        b, lines = self.b, _lines(self.product, role)
        own, depth = lines // (self.groups if role is self.many else 1), self._depth
        top = b.warp_id % self.groups * own if role is self.many else 0
        left = b.warp_id // self.groups * depth + b.lane_id % 4 * self.piece
        for k in range(0, depth, 4 * self.run):
            for line in range(0, own, 8):  # lines past the tile repeat others, and are not kept
                yield (line, k), top + b.lane_id // 4 % lines + line, left

    @property
    def _depth(self) -> int:
        return self.product.op.depth // self.slices

    def _part(self, role: Role) -> int:
        """How many cells of a run share a scale."""
        scaling = self.product.scaling(role)
        return min(scaling.block, self.piece) if scaling else self.run

    def load_scales(self, scales: Scales) -> dict[tuple[Role, int, int], ir.Expr]:
        loaded = {}
        for role, own in zip(_ROLES, scales):
            for which, line, left in self._runs(role) if own else ():
                assert own
                whole, rest = divmod(which[1], own.block)  # so that the runs share an address
                part = (left + rest) // own.block + whole
                count = self.run // self._part(role)
                loaded[role, *which] = own.stored(self.b, line, part, count)
        return loaded

    def keep_scales(self, loaded: dict[tuple[Role, int, int], ir.Expr]) -> None:
        for key, scale in loaded.items():
            if key not in self._scales:
                self._scales[key] = self.b.variable("scale", scale.dtype, scale.width)
            self.b.write(self._scales[key], scale)

    def _read(self, role: Role, tile: ir.Window) -> Runs:
        """This lane's cells of a tile, in the instruction's type."""
        b, part, dtype = self.b, self._part(role), self.spec.a
        tile, per_byte = tile if role is Role.A else tile.T, _per_byte(self.product, role)
        runs, piece = {}, self.piece // per_byte
        for which, line, left in self._runs(role):
            at = tile.at(line, left // per_byte + which[1] // per_byte)
            starts = range(0, 4 * self.run // per_byte, 4 * piece)
            run = b.pick([b.load(tile.memory, at + start, piece) for start in starts])
            if run.dtype is not dtype:
                held = None if self.scales_sums else self._scales.get((role, *which))
                size = part // per_byte
                parts = [
                    (run[i * size : (i + 1) * size], b.read(held)[i] if held else None)
                    for i in range(self.run // part)
                ]
                run = b.pick([Widening(dtype, per_byte == 2)(b, *x) for x in parts])
            runs[which] = run
        return runs

    def _place(self, k: int) -> tuple[int, int]:
        """The run that serves the instruction at that depth, and its first cell in the run."""
        return k - k % (4 * self.run), k % (4 * self.run) // 4

    def _operand(self, side: Role, runs: Runs, start: int, depth: int) -> Registers:
        b, layout, order = self.b, self.spec.layout(side), 1 if side is Role.A else -1
        rows, cols = (max(runs)[0] + 8, depth)[::order]
        operand = b.temporary(side, rows, cols, self.spec.a, Tiling.covering(layout, rows, cols))
        assert isinstance(operand, Registers)
        cells = [cell[::order] for cell in layout.element_cells if cell]
        ks = sorted({k for _, k in cells})
        for corner, variable in operand.atoms.items():
            top, left = corner[::order]
            chunk, first = self._place(start + left)
            picked = [runs[top + line, chunk][first + ks.index(k)] for line, k in cells]
            b.write(variable, b.pick(picked))
        return operand

    def _zeros(self) -> Registers:
        """For this warp's sums, which have a row for each of its lines of the weights."""
        b, dtype = self.b, self.spec.acc
        shape = _lines(self.product, self.many) // self.groups, _lines(self.product, self.few)
        tiling = Tiling.covering(self.spec.layout(Role.ACC), *shape)
        sums = b.temporary(Role.ACC, *shape, dtype, tiling)
        assert isinstance(sums, Registers)
        fragments.fill(b, sums, b.expr(0, dtype))
        return sums

    @contextlib.contextmanager
    def summing(self) -> Iterator[None]:
        """Gives each warp a sum of its own, and adds those to the accumulator at the end."""
        b, acc = self.b, self.b.home(self.product.op.acc)
        assert isinstance(acc, Registers)
        lines, rows = (_lines(self.product, role) for role in (self.many, self.few))
        own, dtype, self._sums = lines // self.groups, self.spec.acc, self._zeros()
        yield
        pitch = lines + 4  # which spreads the rows over the banks
        with b.scratch("sums", dtype, self.slices * rows * pitch) as memory:

            def view(part: ir.Scalar) -> ir.Window:
                return ir.Window.of(b, memory, (lines, rows), (1, pitch), part * rows * pitch)

            mine = view(b.warp_id // self.groups).shifted(b.warp_id % self.groups * own, 0)
            b.store_fragment(self._sums, mine)
            b.barrier()
            loaded = Registers.declare(b, acc.fragment, acc.tiling)
            for part in range(self.slices):
                b.load_fragment(
                    loaded, view(part) if self.many is Role.A else view(part).T, b.expr(0, dtype)
                )
                for corner, variable in acc.atoms.items():
                    b.write(variable, b.read(variable) + b.read(loaded.atoms[corner]))
            b.barrier()

    def multiply(self, tiles: list[ir.Window]) -> None:
        b = self.b
        weights, rows = (self._read(role, tiles[role is Role.B]) for role in (self.many, self.few))

        def execute(start: int, depth: int, sums: Registers) -> None:
            left = self._operand(Role.A, weights, start, depth)
            b.execute(self.spec, left, self._operand(Role.B, rows, start, depth), sums)

        if not self.scales_sums:
            execute(0, self._depth, self._sums)
            return
        for k in range(0, self._depth, _MX_BLOCK):
            block, (chunk, first) = self._zeros(), self._place(k)
            execute(k, _MX_BLOCK, block)
            for (top, col), variable in self._sums.atoms.items():
                held = (b.read(self._scales[self.many, top + line, chunk]) for line in (0, 8))
                factors = b.pick([x[first // self.piece].to(cm.f32) for x in held], [0, 0, 1, 1])
                terms = b.read(block.atoms[top, col]), factors, b.read(variable)
                b.write(variable, b.apply("fma", *terms))

    def note(self) -> None:
        """Makes the report name the instruction that runs, in place of the one that core chose."""
        notes, op = list(self.b.notes), self.product.op
        old, new = (
            f"{cm.Shape(*op.acc.shape, op.depth)} by {spec.instruction}"
            for spec in (self._planned, self.spec)
        )
        self.b.notes.clear()
        self.b.notes.update(dict.fromkeys(note.replace(old, new) for note in notes))

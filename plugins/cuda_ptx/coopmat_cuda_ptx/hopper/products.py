"""`cm.block_mma` on a pipeline's tiles as `wgmma`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import coopmat as cm
from coopmat import Role, ir
from coopmat.ir import ops
from coopmat.sdk import Lowering, Registers, Tiling
from coopmat_cuda_ptx.hopper import ptx, rows
from coopmat_cuda_ptx.hopper.maps import Declined
from coopmat_cuda_ptx.hopper.panels import Panels
from coopmat_cuda_ptx.hopper.ring import Operand
from coopmat_cuda_ptx.layouts import quad_layout

WARP_ROWS = rows.ROWS // rows.WARPS
# fp8 sums keep 13 bits. So they start from zero for this much of k, and are then added in f32,
# no more than this many columns at a time, which is what the spare registers hold.
_PROMOTED_DEPTH = 128
_PROMOTED_COLUMNS = 128

Pair = tuple[ir.Variable, int]  # two neighbouring cells: an atom, and the first one's element


def accumulator_tiling(fragment: ir.Fragment, warps: int) -> Tiling:
    atom = quad_layout(Role.ACC, cm.Shape(WARP_ROWS, 8, 16), 32)
    return Tiling.covering(atom, *fragment.shape, (warps, 1))


class Staged(NamedTuple):
    """An operand in shared memory."""

    key: int  # the id of a stage's memory, or of a parked fragment
    panels: Panels
    along_k: bool  # its lines run that way

    @staticmethod
    def of(view: ir.View, k_axis: int, operands: dict[int, Operand]) -> Staged:
        if (operand := operands.get(view.memory.id)) is None:
            raise Declined(f"a product mixes a pipeline's tile with {view.memory.name}")
        stage, turned = operand.stage, view.strides != operand.stage.strides
        if view.offset != stage.offset or view.strides[:: -1 if turned else 1] != stage.strides:
            raise Declined(f"a product takes only a part of {view.memory.name}")
        along_k = operand.mapped.inner == k_axis ^ turned
        if not along_k and view.memory.dtype.bits != 16:
            raise Declined(
                f"wgmma transposes only 16-bit types, and {stage.source.memory.name} "
                "is not contiguous along k"
            )
        return Staged(view.memory.id, operand.panels, along_k)


@dataclass(frozen=True)
class Product:
    op: ops.BlockMma
    a: Staged | None  # None for a fragment in registers
    b: Staged
    parts: dict[int, cm.MmaSpec]  # the instructions that lie side by side, by their first column

    @staticmethod
    def of(b: Lowering, op: ops.BlockMma, operands: dict[int, Operand]) -> Product:
        acc, specs = op.acc, b.target.group_rows(*op.dtypes, op.acc.dtype)
        if op.a_scales or op.b_scales:
            raise Declined("wgmma takes no block scales")
        if acc.instruction:
            raise Declined(f"{acc.name} names another instruction")
        if not specs:
            raise Declined("the table has no wgmma for {}*{}+{}".format(*op.dtypes, acc.dtype))
        unit = cm.Shape(WARP_ROWS * b.warps, 8, specs[0].k)
        if acc.rows % unit.m or acc.cols % unit.n or op.depth % unit.k:
            raise Declined(f"with {b.warps} warps a product must be a multiple of {unit}")
        for view, dtype in zip((op.a, op.b), op.dtypes):
            held = view.memory.dtype if isinstance(view, ir.View) else dtype
            if held is not dtype and (held, dtype) != (cm.f32, cm.tf32):
                raise Declined(f"a tile of {held} must be converted to {dtype}")
        left = Staged.of(op.a, 1, operands) if isinstance(op.a, ir.View) else None
        if left and not left.along_k and acc.rows > unit.m:
            raise Declined(f"a column-major A can have only {unit.m} rows with {b.warps} warps")
        widest, parts, first = _PROMOTED_COLUMNS if _keeps_few_bits(specs[0]) else acc.cols, {}, 0
        while first < acc.cols:
            room = min(acc.cols - first, widest)
            parts[first] = max((x for x in specs if x.n <= room), key=lambda x: x.n)
            first += parts[first].n
        return Product(op, left, Staged.of(op.b, 0, operands), parts)

    def parked(self) -> Product:
        """The same, if its fragment were copied to shared memory before the loop."""
        op = self.op
        if not isinstance(op.a, ir.Fragment):
            return self
        return replace(self, a=Staged(op.a.id, Panels(*op.a.shape, op.dtypes[0]), True))

    @property
    def parks(self) -> bool:
        return self.a is not None and isinstance(self.op.a, ir.Fragment)

    @property
    def promoted(self) -> bool:
        return _keeps_few_bits(self.parts[0])

    def registers(self, warps: int) -> int:
        """How many of a thread's must be there at once."""
        op, threads = self.op, 32 * warps
        left = 0 if self.a else op.acc.rows * op.depth * op.dtypes[0].itemsize // 4 // threads
        return op.acc.rows * op.acc.cols // threads + left + self.promoted * self.parts[0].n // 2


def _keeps_few_bits(spec: cm.MmaSpec) -> bool:
    return spec.a.is_float and spec.a.bits == 8


def wait(b: Lowering, pending: int, changes: Sequence[ir.Variable] = ()) -> None:
    ptx.do(b, f"wgmma.wait_group.sync.aligned {pending}", changes=changes)


def in_descriptor(address: ir.Expr) -> ir.Expr:
    """In a cluster, an address also has its block's rank, from bit 24 on."""
    return (address & 0x3FFFF) >> 4


def left_atoms(b: Lowering, product: Product) -> Registers:
    """A fragment in the type and layout of the instruction's A."""
    op, shape = product.op, cm.Shape(WARP_ROWS, 8, product.parts[0].k)
    assert isinstance(op.a, ir.Fragment)
    tiling = Tiling.covering(
        quad_layout(Role.A, shape, op.dtypes[0].bits), *op.a.shape, (b.warps, 1)
    )
    held = b.converted(b.home(op.a), op.dtypes[0], tiling)
    assert isinstance(held, Registers)
    return held


class Multiplier:
    """Writes one product. `tiles` has each operand's address `in_descriptor`, by its key."""

    def __init__(
        self, b: Lowering, product: Product, tiles: dict[int, ir.Expr], warp: ir.Expr
    ) -> None:
        self.b, self.product, self.tiles, self.warp = b, product, tiles, warp
        op, home = product.op, b.home(product.op.acc)
        if not isinstance(home, Registers) or home.tiling != accumulator_tiling(op.acc, b.warps):
            raise Declined(f"another product has given {op.acc.name} its layout")
        self.acc, self.spread, self.step = home, home.tiling.grid[0], product.parts[0].k
        self.left = {} if product.a else left_atoms(b, product).atoms

    def start(self) -> None:
        """Starts one group of instructions. Nothing may touch the accumulator until it ends."""
        b, sums = self.b, [self.b.read(variable).operand for variable in self.acc.atoms.values()]
        is_zero = all(isinstance(x, ir.Const) and not x.bits for x in sums)
        ptx.do(b, "wgmma.fence.sync.aligned")
        for k in range(0, self.product.op.depth, self.step):
            for band, col, spec in self._instructions():
                pairs = self._pairs(band, col, spec.n)
                self._instruction(spec, pairs, band, col, k, adds=k > 0 or not is_zero)
        ptx.do(b, "wgmma.commit_group.sync.aligned")

    def finish(self) -> None:
        wait(self.b, 0, list(self.acc.atoms.values()))

    def run(self) -> None:
        """The whole product, to its end."""
        if not self.product.promoted:
            self.start()
            self.finish()
            return
        depth = self.product.op.depth
        for first in range(0, depth, _PROMOTED_DEPTH):
            for band, col, spec in self._instructions():
                self._promote(spec, band, col, range(first, min(first + _PROMOTED_DEPTH, depth)))

    def _promote(self, spec: cm.MmaSpec, band: int, col: int, depths: range) -> None:
        b, part = self.b, self.b.variable("part", cm.f32, spec.n // 2)
        b.write(part, 0)  # it is not read, but ptxas would keep its registers from the start
        ptx.do(b, "wgmma.fence.sync.aligned")
        for k in depths[:: self.step]:
            pairs = [(part, i) for i in range(0, part.width, 2)]
            self._instruction(spec, pairs, band, col, k, adds=k > depths.start)
        ptx.do(b, "wgmma.commit_group.sync.aligned")
        wait(b, 0, [part])
        for i, (variable, element) in enumerate(self._pairs(band, col, spec.n)):
            halves = [b.read(variable)[:2], b.read(variable)[2:]]
            halves[element // 2] += b.read(part)[2 * i : 2 * i + 2]
            b.write(variable, b.pick(halves))

    def _instructions(self) -> Iterator[tuple[int, int, cm.MmaSpec]]:
        for band in range(self.spread):
            for col, spec in self.product.parts.items():
                yield band, col, spec

    def _runs(self, band: int) -> list[tuple[int, int]]:
        """An instruction's two runs of 8 rows in each warp: the top of an atom, and which half.

        A descriptor spaces a warpgroup's eight runs evenly. So where a warp holds 32 rows, one
        instruction takes its runs 0 and 2, and the other 1 and 3. An A in registers does the same:
        ptxas serialises instructions that group one accumulator's registers in two ways.
        """
        return [(run // 2 * WARP_ROWS, run % 2) for run in (band, band + self.spread)]

    def _pairs(self, band: int, first: int, count: int) -> list[Pair]:
        """An instruction's accumulator, in the order of its registers."""
        return [
            (self.acc.atoms[top, col], 2 * half)
            for col in range(first, first + count, 8)
            for top, half in self._runs(band)
        ]

    def _instruction(
        self, spec: cm.MmaSpec, pairs: list[Pair], band: int, col: int, k: int, adds: bool
    ) -> None:
        b, left, right = self.b, self.product.a, self.product.b
        given, held = [self._descriptor(right, b.expr(col, cm.i32), k), b.expr(adds)], []
        if left:
            top = self.warp // rows.WARPS * (rows.ROWS * self.spread) + 8 * band
            given.append(self._descriptor(left, top, k, self.spread))
        else:  # the variables themselves: ptxas would keep a copy of their value as a copy
            held = [(self.left[y, k], half + i) for i in (0, 2) for y, half in self._runs(band)]
        reads, changes = (list(dict.fromkeys(x for x, _ in some)) for some in (held, pairs))
        fields = {variable: len(given) + i for i, variable in enumerate(reads + changes)}

        def vector(registers: list[tuple[ir.Variable, int]]) -> str:
            return "{{" + ", ".join(f"{{{fields[x]}[{at}]}}" for x, at in registers) + "}}"

        acc = vector([(x, at + i) for x, at in pairs for i in (0, 1)])
        # Floats take a sign for A and B, and 16-bit ones in shared memory say if they are turned.
        flags = [1, 1] * spec.acc.is_float
        flags += [int(not x.along_k) for x in (left, right) if x and spec.a.bits == 16]
        parts = acc, "{2}" if left else vector(held), "{0}, {1}", *map(str, flags)
        ptx.do(b, f"{spec.instruction} {', '.join(parts)}", *given, reads=reads, changes=changes)

    def _descriptor(self, staged: Staged, first: ir.Expr, k: int, spread: int = 1) -> ir.Expr:
        b, panels, depth = self.b, staged.panels, self.b.expr(k, cm.i32)
        offset = panels.offset(first, depth) if staged.along_k else panels.offset(depth, first)
        low, high = panels.descriptor(staged.along_k, spread)
        rest, constant = b.split(offset * panels.dtype.itemsize)
        start = self.tiles[staged.key] + (rest >> 4) + (constant // 16 + low)
        return b.pick([start, b.expr(high, cm.i32)]).bitcast(cm.u64)

"""Picks an instruction for each product, and from those a tiling for each fragment.

A fragment takes the tiling of the first product that it meets. Casts and maps hand tilings on
to their neighbours, so that they move nothing between lanes. Where an op then needs another
tiling than the fragment has, lowering makes a copy in that one.
"""

from __future__ import annotations

import collections
import difflib
from collections.abc import Mapping

from coopmat import dtypes
from coopmat.capability import MmaSpec, Target
from coopmat.capability.emulated import multiply_adds
from coopmat.compiler import lane_runs, scaling
from coopmat.dtypes import DType
from coopmat.errors import KernelError, Location, UnsupportedError
from coopmat.ir import Const, Fragment, Kernel, Operand, ops, walk
from coopmat.layout import Layout, Role, Shape, Tiling, cdiv


class Placement:
    def __init__(
        self, kernel: Kernel, target: Target, group_rows: Mapping[int, MmaSpec] | None = None
    ) -> None:
        self.target = target
        self._group_rows = group_rows or {}  # by the `id` of an op
        self.warps = kernel.warps
        self.tilings: dict[Fragment, Tiling] = {}
        self.block_wide: set[Fragment] = set()
        # For the values of rows or columns: the matrix that they belong to, and the axis they lack.
        self.lines: dict[Fragment, tuple[Fragment, int]] = {}
        self.notes: dict[str, None] = {}  # for the report, in order and without repeats
        self._neighbours: dict[Fragment, list[Fragment]] = collections.defaultdict(list)
        # Those that share its owner, a warp or the block, but not its tiling.
        self._partners: dict[Fragment, list[Fragment]] = collections.defaultdict(list)

        self._axes: dict[object, int | None] = {}  # that fragments and stages are contiguous along
        # Those whose cells something other than a product needs.
        self._read_out: set[Fragment] = set()

        everything = [op for op in walk.walk(kernel.body) if not op.traits.lowered]
        for op in everything:
            self._survey(op)
        self._by_rows = self._related(
            [op.source for op in everything if isinstance(op, ops.FragmentReduce) and op.axis]
            + [
                op.acc
                for op in everything
                if isinstance(op, ops.BlockMma)
                and (type(op.a) is Fragment or id(op) in self._group_rows)
            ]
        )
        for op in everything:
            if isinstance(op, ops.BlockMma):
                self._place_accumulator(op)
        for op in everything:
            if isinstance(op, ops.Execute):
                self._place_operands(op)
        self._spread(list(self.tilings))
        for op in everything:
            if isinstance(op, ops.BlockMma) and isinstance(op.a, Fragment):
                self._place_block_operand(op, op.a)
        for op in everything:
            if isinstance(op, ops.FragmentPack | ops.FragmentUnpack):
                fragment = op.fragment if isinstance(op, ops.FragmentPack) else op.source
                self._require_warp_wide(fragment, "the manual level", op)
                self.tilings.setdefault(fragment, Tiling(op.layout, (1, 1)))
                self._spread([fragment])
        for fragment in sorted(self._neighbours, key=lambda x: x.shape.count(1)):  # lines last
            if fragment not in self.tilings:
                layout = self._spec_for_unused(fragment).layout(fragment.role)
                warps = self.warps if fragment in self.block_wide else 1
                self._place(fragment, Tiling.over_block(layout, *fragment.shape, warps))
                self._spread([fragment])

    def spec(self, op: ops.Execute | ops.BlockMma) -> MmaSpec:
        """The instruction that covers a product."""
        acc = op.acc
        if isinstance(op, ops.BlockMma):
            types, depth, pinned = op.dtypes, op.depth, {acc.instruction}
            axes = tuple(
                1 if isinstance(x, Fragment) else self._axis(x.strides) for x in (op.a, op.b)
            )
        else:
            types, depth = (op.a.dtype, op.b.dtype), op.a.cols
            pinned = {op.a.instruction, op.b.instruction, acc.instruction}
            axes = self._axes.get(op.a), self._axes.get(op.b)
        shape = Shape(acc.rows, acc.cols, depth)
        names = sorted(name for name in pinned if name)
        if len(names) > 1:
            raise KernelError(
                f"one product names two instructions: {' and '.join(names)}", op.location
            )
        if not names:
            if isinstance(op, ops.BlockMma) and (scaled := scaling.instruction(self.target, op)):
                return scaled
            return self._choose(*types, acc.dtype, shape, axes)
        spec = self._pinned(names[0], op.location)
        if spec.scales and not getattr(op, "scales", None):
            hint = "Call the spec's own execute(a, b, c, scales=...)."
            raise KernelError(f"{spec.instruction} needs scales", op.location, hint)
        if not (spec.a.holds(types[0]) and spec.b.holds(types[1]) and spec.acc is acc.dtype):
            raise UnsupportedError(
                f"{spec.instruction} computes {spec.a}*{spec.b}+{spec.acc}, "
                f"not {types[0]}*{types[1]}+{acc.dtype}",
                op.location,
                "Give fragments those types with dtype=, or pass a Shape to let coopmat choose.",
            )
        return spec

    def _choose(
        self, a: DType, b: DType, acc: DType, shape: Shape, axes: tuple[int | None, ...] = ()
    ) -> MmaSpec:
        found = self.target.choose_mma(a, b, acc, shape, axes)
        return found or multiply_adds(acc, shape, self.target.lanes)

    def _pinned(self, instruction: str, location: Location | None) -> MmaSpec:
        if instruction not in self.target.by_instruction:
            # The nearest name is the nearest instruction: names spell out shapes and types.
            near = difflib.get_close_matches(instruction, self.target.by_instruction, n=1)
            hint = "".join(
                f"Nearest on {self.target}: {self.target.by_instruction[name]}. " for name in near
            )
            hint += "Pass a Shape to let coopmat choose."
            raise UnsupportedError(f"{self.target} has no {instruction}", location, hint)
        return self.target.by_instruction[instruction]

    def _spec_for_unused(self, fragment: Fragment) -> MmaSpec:
        """An instruction whose layout suits a fragment that meets no product."""
        if fragment.instruction:
            return self._pinned(fragment.instruction, None)
        rows, cols, dtype = fragment.rows, fragment.cols, fragment.dtype
        shape = Shape(rows, cols, cols if fragment.role is Role.A else rows)
        return self._choose(dtype, dtype, dtypes.accumulator(dtype), shape)

    def _survey(self, op: ops.AnyOp) -> None:
        named = [used for used in walk.uses(op) if isinstance(used, Fragment)]
        joined = isinstance(op, ops.FragmentCast | ops.FragmentMap | ops.FragmentReduce)
        partnered = isinstance(op, ops.FragmentTranspose | ops.BlockMma)
        for fragment in named:
            self._neighbours[fragment] += named if joined else []
            self._partners[fragment] += named if partnered else []
        match op:
            case ops.FragmentLoad():
                self._axes[op.fragment] = self._axis(op.view.strides)
            case ops.Pipeline():
                for stage in (op.a, op.b):  # a tile is row-major unless its source is column-major
                    axis = int(self._axis(stage.source.strides) != 0)
                    self._axes |= {stage.strides: axis, stage.strides[::-1]: 1 - axis}
            case (
                ops.FragmentStore(fragment=read)
                | ops.FragmentCast(source=read)
                | ops.FragmentUnpack(source=read)
                | ops.FragmentReduce(source=read)
                | ops.FragmentTranspose(source=read)
                | ops.BlockMma(a=Fragment() as read)
            ):
                self._read_out.add(read)
            case ops.FragmentMap():
                self._read_out.update(op.sources)

    def _axis(self, strides: tuple[Operand, ...]) -> int | None:
        unit = [
            axis
            for axis, stride in enumerate(strides)
            if isinstance(stride, Const) and stride.number == 1
        ]
        return unit[-1] if unit else self._axes.get(strides)

    def _place(self, fragment: Fragment, tiling: Tiling) -> None:
        """Gives a fragment that tiling unless it has one. It is revealed if it has to be."""
        first = self.tilings.setdefault(fragment, tiling.holding(fragment.dtype))
        hidden = first.atom.opaque
        if hidden and not hidden.storable and (fragment in self._read_out or first != tiling):
            self.tilings[fragment] = first.revealed()

    def _require_warp_wide(self, fragment: Fragment, user: str, op: ops.AnyOp) -> None:
        if fragment in self.block_wide:
            raise KernelError(
                f"{fragment.name} belongs to the whole block, because it meets cm.block_mma; "
                f"{user} takes the fragments of one warp",
                op.location,
                "Store it to shared memory, and load each warp's part from there.",
            )

    def _place_accumulator(self, op: ops.BlockMma) -> None:
        layout = self._note(op, op.depth).layout(Role.ACC)
        tiling = self.block_tiling(op, layout)
        # Each operation along its rows would have to reveal it again.
        self._place(op.acc, tiling.revealed() if op.acc in self._by_rows else tiling)
        self.block_wide |= self._related([op.acc])

    def block_tiling(self, op: ops.BlockMma, layout: Layout) -> Tiling:
        """Whole rows in each warp if it, or what it meets, is reduced or multiplied along them.

        Plain multiply-adds read their operands from shared memory anyway, and gain nothing by it.
        """
        if op.acc in self._by_rows and not self.spec(op).is_emulated:
            return Tiling.covering(layout, *op.acc.shape, (self.warps, 1))
        return Tiling.over_block(layout, *op.acc.shape, self.warps)

    def _place_block_operand(self, op: ops.BlockMma, a: Fragment) -> None:
        spec = self.spec(op)
        if spec.is_emulated or spec.layout(Role.A).opaque:  # it will be stored to shared memory
            tiling = Tiling.over_block(spec.layout(Role.ACC), *a.shape, self.warps).revealed()
        else:
            tiling = Tiling.covering(spec.layout(Role.A), *a.shape, (self.warps, 1))
        self._place(a, tiling)
        self._spread([a])

    def _related(self, reached: list[Fragment]) -> set[Fragment]:
        """These, and all that any chain of ops joins them to."""
        found = set()
        for fragment in reached:
            if fragment not in found:
                found.add(fragment)
                reached += self._neighbours[fragment] + self._partners[fragment]
        return found

    def _place_operands(self, op: ops.Execute) -> None:
        spec = self._note(op, op.a.cols)
        for fragment in (op.a, op.b, op.acc):
            self._require_warp_wide(fragment, "cm.execute", op)
            if fragment is not op.acc and op.a.cols % spec.k:  # its padding must be zeroed
                self._read_out.add(fragment)
            in_steps = Tiling.covering(spec.layout(fragment.role), *fragment.shape)
            self._place(fragment, lane_runs.tiling(spec, fragment) or in_steps)

    def _spread(self, reached: list[Fragment]) -> None:
        for fragment in reached:
            for neighbour in self._neighbours[fragment]:
                if neighbour in self.tilings:
                    continue
                tiling = self.tilings[fragment]
                if neighbour.shape == fragment.shape:
                    tiling = tiling if neighbour.role is fragment.role else tiling.revealed()
                    if fragment in self.lines:
                        self.lines[neighbour] = self.lines[fragment]
                elif neighbour.shape in ((fragment.rows, 1), (1, fragment.cols)):
                    axis = int(neighbour.rows == fragment.rows)
                    tiling, self.lines[neighbour] = tiling.collapsed(axis), (fragment, axis)
                else:
                    continue
                self._place(neighbour, tiling)
                reached.append(neighbour)

    def _note(self, op: ops.Execute | ops.BlockMma, depth: int) -> MmaSpec:
        of_warps = self.spec(op)
        spec = self._group_rows.get(id(op), of_warps)
        asked = (op.acc.rows, op.acc.cols, depth)
        padded = Shape(*(cdiv(x, y) * y for x, y in zip(asked, (spec.m, spec.n, spec.k))))
        note = f"{Shape(*asked)} by {spec.instruction}"
        note += f", padded to {padded}" if padded != Shape(*asked) else ""
        self.notes[note + ("" if spec.native else ", not native")] = None
        return of_warps

"""Lowering: one pass that replays a kernel through the optimising builder.

Scalar ops are written again, by `replay`. Fragment and block ops go to the back
end's hooks, or to core's defaults where those decline.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from coopmat import ir
from coopmat.capability import MmaSpec, Target
from coopmat.compiler import blocks, fragments, lane_runs, lines
from coopmat.compiler.cells import CellFunction
from coopmat.compiler.dead_code import remove_dead_code
from coopmat.compiler.homes import Home, Registers
from coopmat.compiler.legalizer import Legalizer
from coopmat.compiler.placement import Placement
from coopmat.compiler.replay import replay
from coopmat.dtypes import DType
from coopmat.errors import CoopmatError, UnsupportedError
from coopmat.ir import Expr, Memory, Operand, Value, Window, ops, walk
from coopmat.layout import Layout, Role, Swizzle, Tiling, cdiv
from coopmat.plugin import Backend


@dataclasses.dataclass(frozen=True)
class Lowered:
    kernel: ir.Kernel
    notes: tuple[str, ...]  # instructions, padding, emulation and relayouts, for the report
    swizzles: dict[int, Swizzle] = dataclasses.field(default_factory=dict)  # by memory


def lower(
    kernel: ir.Kernel, backend: Backend, stages: int | None = None, *, checks: bool = False
) -> Lowered:
    """`kernel` without fragment or block ops. With `checks`, it keeps those for the simulator."""
    b = Lowering(kernel, backend, stages, checks)
    try:
        answer = backend.hooks.coopmat_kernel(lowering=b, kernel=kernel)
        if isinstance(answer, str):
            b = Lowering(kernel, backend, stages, checks)
            b.notes[answer] = None
        if answer is not True:
            b.lower(kernel.body)
    except CoopmatError as error:
        error.location = error.location or b.location
        raise
    body = remove_dead_code(tuple(b.ops))
    result = dataclasses.replace(kernel, params=tuple(b.params), body=body, names=b.names)
    needed, target = result.shared_layout()[1], backend.target
    if needed > target.shared_bytes:
        raise UnsupportedError(
            f"{kernel.name} needs {needed:,} bytes of shared memory, "
            f"and a block on {target} has {target.shared_bytes:,}",
            hint="Use smaller tiles or fewer stages.",
        )
    if target.missing_types:
        _refuse_missing_types(result, target)
    return Lowered(result, tuple(b.notes), b.swizzles)


def _refuse_missing_types(kernel: ir.Kernel, target: Target) -> None:
    params = [param if isinstance(param, Memory) else param.value for param in kernel.params]
    places = [(op.location, walk.results(op) + walk.uses(op)) for op in walk.walk(kernel.body)]
    places.append((None, [*params]))
    for location, entities in places:
        for entity in entities:
            if entity.dtype in target.missing_types:
                raise UnsupportedError(
                    f"{kernel.name} needs {entity.dtype}, which {target} lacks",
                    location,
                    "Use 32-bit types. Arithmetic that mixes i32 with u32 needs i64, "
                    "and so does an array of 2**30 elements or more.",
                )


class Lowering(Legalizer):
    """The builder that hooks are given."""

    def __init__(
        self, kernel: ir.Kernel, backend: Backend, stages: int | None, checks: bool
    ) -> None:
        super().__init__(backend.target, kernel.index)
        self.warps = kernel.warps
        self.stages = stages  # what the user asked of pipelines; None leaves it to the back end
        self.checks = checks
        self._hooks = backend.hooks
        self._source_names = kernel.names
        self._placement = Placement(kernel, self.target)
        self.notes = self._placement.notes
        self._bound: dict[int, Any] = {}  # what each thing in the source has become, by id
        self._tiles: dict[int, tuple[ops.Stage, Window]] = {}
        self._free_scratch: dict[Hashable, list[Memory]] = {}
        self._takes: Callable[[ops.AnyOp], bool] | None = None

        self.params = [self._parameter(param) for param in kernel.params]
        self.extents: dict[Operand, ir.Parameter] = {
            x.value: x for x in self.params if isinstance(x, ir.Parameter) and x.extent_of
        }
        thread = super().position("thread_id")
        self.thread_id = self.assume(thread, 0, kernel.threads - 1)
        self.lane_id = self.thread_id % kernel.lanes
        self.warp_id = self.thread_id // kernel.lanes
        self._positions = {("thread_id", 0): self.thread_id}
        for axis, most in enumerate(self.target.max_grid):
            block, size = (
                Legalizer.position(self, name, axis) for name in ("block_id", "grid_size")
            )
            self._positions["grid_size", axis] = self.assume(size, 1, most)
            self._positions["block_id", axis] = self.assume(block, 0, below=size)

    def _parameter(self, param: Memory | ir.Parameter) -> Memory | ir.Parameter:
        if isinstance(param, Memory):
            return self.unpacked(self.get_storage(param), self.expr(0))[0]
        value = self.value(param.value.dtype)
        known = Expr(self, value)
        if value.dtype.is_integer:
            known = self.assume(known, param.low, param.high, param.multiple_of)
        self.bind(param.value, known)
        return dataclasses.replace(param, value=value)

    def place_for_groups(self, kernel: ir.Kernel, rows: Mapping[int, MmaSpec]) -> None:
        """Says, before anything is lowered, which `BlockMma` ops (by `id`) a row of
        `Target.group_mma` will cover. Each warp then holds whole rows of their accumulators."""
        self._placement = Placement(kernel, self.target, rows)
        self.notes = self._placement.notes

    @contextlib.contextmanager
    def offering(self, takes: Callable[[ops.AnyOp], bool]) -> Iterator[None]:
        """Offers each fragment and block op to `takes`, which says whether it has lowered it."""
        outer, self._takes = self._takes, takes
        yield
        self._takes = outer

    def position(self, coordinate: ops.Coordinate, axis: int = 0) -> Expr:
        return self._positions[coordinate, axis]

    def barrier(self, scope: str = "block") -> None:
        if self.target.lanes * (self.warps if scope == "block" else 1) > 1:
            super().barrier(scope)

    def shuffle(self, item: Expr, lane: ir.Scalar) -> Expr:
        if self.target.lanes == 1 or item.constant is not None:
            return item
        return super().shuffle(item, self.expr(lane, self.index) & self.target.lanes - 1)

    @contextlib.contextmanager
    def scratch(
        self,
        name: str,
        dtype: DType,
        size: int,
        swizzle: Swizzle | None = None,
        packed: bool = False,
    ) -> Iterator[Memory]:
        """Shared memory that a later request just like this one may be given again."""
        free = self._free_scratch.setdefault((name, dtype, size, swizzle, packed), [])
        memory = free.pop() if free else self.shared(name, dtype, size, swizzle, packed)
        yield memory
        free.append(memory)

    def get(self, operand: Operand) -> Expr:
        """What an operand of the source kernel has become."""
        return self._bound[operand.id] if type(operand) is Value else Expr(self, operand)

    def get_storage(self, source: Memory | ir.Variable) -> Any:
        """What memory or a variable of the source kernel has become."""
        if source.id not in self._bound:
            if isinstance(source, Memory) and source.size is not None:
                memory = self.shared(source.name, source.dtype, source.size)
                self._bound[source.id] = dataclasses.replace(memory, shape=source.shape)
            else:
                self._bound[source.id] = dataclasses.replace(source, id=self.new_id())
        return self._bound[source.id]

    def window(self, view: ir.View) -> Window:
        shape, strides = (tuple(map(self.get, items)) for items in (view.shape, view.strides))
        if (staged := self._tiles.get(view.memory.id)) and staged[0].is_whole(view):
            return staged[1].cut(*shape)
        memory, offset = self.get_storage(view.memory), self.get(view.offset)
        return Window(memory, offset, shape, strides, self.get(view.guard))

    def bind(self, value: Value, item: Expr) -> None:
        """Says what a value of the source kernel is from here on."""
        self._bound[value.id] = item
        if value.id in self._source_names and type(item.operand) is Value:
            self.names.setdefault(item.operand.id, self._source_names[value.id])

    def bind_stage(self, stage: ops.Stage, tile: Window) -> None:
        """Says where a pipeline's tile is, for the lowering of its body.

        `tile` may lack the zeros past its source's edge if the body reads it only whole.
        """
        self._tiles[stage.memory.id] = stage, tile
        self._bound[stage.memory.id] = tile.memory
        for value, item in zip((stage.offset, *stage.strides), (tile.offset, *tile.strides)):
            self.bind(value, item)

    def home(self, fragment: ir.Fragment) -> Home:
        """Where a fragment of the source kernel lives."""
        if fragment.id not in self._bound:
            tiling, wide = self._placement.tilings[fragment], fragment in self._placement.block_wide
            # A line follows its matrix, for which the back end may have chosen another tiling.
            if line := self._placement.lines.get(fragment):
                matrix = self.home(line[0])
                tiling = (
                    matrix.tiling.collapsed(line[1]) if isinstance(matrix, Registers) else tiling
                )
            self._bound[fragment.id] = self._declare(fragment, tiling, wide)
        home: Home = self._bound[fragment.id]
        return home

    def temporary(self, role: Role, rows: int, cols: int, dtype: DType, tiling: Tiling) -> Home:
        """A new fragment for a lowering's own use."""
        fragment = ir.Fragment(self.new_id(), role.value, role, rows, cols, dtype)
        return self._declare(fragment, tiling, tiling.warps != (1, 1))

    def _declare(self, fragment: ir.Fragment, tiling: Tiling, block_wide: bool) -> Home:
        home: Home | None = self._hooks.coopmat_declare_fragment(
            lowering=self, fragment=fragment, tiling=tiling, block_wide=block_wide
        )
        return home or Registers.declare(self, fragment, tiling)

    @contextlib.contextmanager
    def retiled(self, home: Home, tiling: Tiling) -> Iterator[Home]:
        """`home` to change in another tiling: a copy that is copied back, if need be."""
        if not isinstance(home, Registers) or home.tiling == tiling:
            yield home
            return
        copy = self._declare(home.fragment, tiling, tiling.warps != (1, 1))
        self._hook("cast", fragments.cast, fragment=copy, source=home)
        yield copy
        self._hook("cast", fragments.cast, fragment=home, source=copy)

    def converted(self, home: Home, dtype: DType, tiling: Tiling) -> Home:
        """`home` to read in that type and tiling: a copy, if need be."""
        if isinstance(home, Registers) and (home.fragment.dtype, home.tiling) == (dtype, tiling):
            return home
        copy = Registers.declare(self, dataclasses.replace(home.fragment, dtype=dtype), tiling)
        self._hook("cast", fragments.cast, fragment=copy, source=home)
        return copy

    def store_fragment(self, fragment: Home, view: Window) -> None:
        self._hook("store", fragments.store, fragment=fragment, view=view, function=None)

    def block_tiling(self, op: ops.BlockMma, layout: Layout) -> Tiling:
        """How the block's warps share out a product's accumulator."""
        return self._placement.block_tiling(op, layout)

    def load_fragment(self, fragment: Home, view: Window, fill: Expr) -> None:
        view = view.cut(fragment.fragment.rows, fragment.fragment.cols)
        self._hook("load", fragments.load, fragment=fragment, view=view, fill=fill)

    def execute(
        self, spec: MmaSpec, a: Home, b: Home, acc: Home, scales: Sequence[Expr] = ()
    ) -> None:
        if self.checks and spec.is_emulated:
            steps = cdiv(acc.fragment.rows, spec.m) * cdiv(acc.fragment.cols, spec.n)
            self.emit(ops.Probe, "emulated", (steps * cdiv(a.fragment.cols, spec.k),))
        self._hook("execute", fragments.execute, spec=spec, a=a, b=b, acc=acc, scales=scales)

    def spec(self, op: ops.Execute | ops.BlockMma) -> MmaSpec:
        """The instruction that was chosen for a product."""
        return self._placement.spec(op)

    def _in_layout(self, fragment: ir.Fragment, layout: Layout) -> Registers:
        return Registers.declare(self, fragment, Tiling(layout, (1, 1)))

    def _hook(self, name: str, default: Callable[..., None], **arguments: Any) -> None:
        if getattr(self._hooks, f"coopmat_{name}")(lowering=self, **arguments) is None:
            default(self, *arguments.values())

    def lower(self, region: ops.Region) -> None:
        """Writes the lowered form of ops of the source kernel."""
        outer = self.location
        for op in region:
            self.location = op.location
            if op.traits.lowered:
                replay(self, op)
            elif not (self._takes and self._takes(op)):
                self._lower_matrix(op)
        self.location = outer

    def _lower_matrix(self, op: ops.AnyOp) -> None:
        home, hook = self.home, self._hook
        match op:
            case ops.FragmentFill():
                hook("fill", fragments.fill, fragment=home(op.fragment), value=self.get(op.value))
            case ops.FragmentLoad(transport="lanes") if isinstance(
                own := home(op.fragment), Registers
            ):
                view = self.window(op.view).cut(*op.fragment.shape)
                fragments.load(self, own, view, self.get(op.fill))
            case ops.FragmentLoad():
                self.load_fragment(home(op.fragment), self.window(op.view), self.get(op.fill))
            case ops.FragmentStore(fragment=fragment):
                view = self.window(op.view).cut(fragment.rows, fragment.cols)
                function = op.function and CellFunction(self, op.function)
                function = None if function and function.is_identity else function
                hook(
                    "store", fragments.store, fragment=home(fragment), view=view, function=function
                )
            case ops.FragmentCast():
                hook("cast", fragments.cast, fragment=home(op.fragment), source=home(op.source))
            case ops.FragmentMap():
                given = {
                    "sources": list(map(home, op.sources)),
                    "function": CellFunction(self, op.function),
                }
                hook("map", fragments.map_cells, fragment=home(op.fragment), **given)
            case ops.FragmentReduce():
                hook(
                    "reduce",
                    lines.reduce,
                    fragment=home(op.fragment),
                    source=home(op.source),
                    axis=op.axis,
                    function=CellFunction(self, op.function),
                    identity=self.get(op.identity),
                )
            case ops.FragmentTranspose():
                wide = op.source in self._placement.block_wide
                lines.transpose(self, home(op.fragment), home(op.source), wide)
            case ops.FragmentPack():
                registers = self._in_layout(op.fragment, op.layout)
                self.write(registers.atoms[0, 0], self.get(op.value))
                hook("cast", fragments.cast, fragment=home(op.fragment), source=registers)
            case ops.FragmentUnpack():
                registers = self._in_layout(op.source, op.layout)
                hook("cast", fragments.cast, fragment=registers, source=home(op.source))
                self.bind(op.out, self.read(registers.atoms[0, 0]))
            case ops.Execute():
                spec = self.spec(op)
                tiling = Tiling.covering(spec.layout(Role.ACC), op.acc.rows, op.acc.cols)
                with self.retiled(home(op.acc), tiling) as acc:
                    a, b = (lane_runs.in_steps(self, spec, home(x)) for x in (op.a, op.b))
                    self.execute(spec, a, b, acc, list(map(self.get, op.scales)))
            case ops.Tiles():
                hook("tiles", blocks.tiles, op=op)
            case ops.Pipeline():
                hook("pipeline", blocks.pipeline, op=op)
            case ops.BlockMma():
                hook("block_mma", blocks.block_mma, op=op, spec=self.spec(op))

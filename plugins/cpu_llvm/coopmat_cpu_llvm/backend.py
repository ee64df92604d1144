"""The hooks for one processor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops, walk
from coopmat.sdk import (
    AttentionProblem,
    Binary,
    BlockScales,
    CellFunction,
    Feature,
    Home,
    Lowering,
    MatmulProblem,
    Registers,
    Schedule,
    blocks,
    hookimpl,
)
from coopmat.sdk import fragments as in_registers
from coopmat_cpu_llvm import emitter, fragments, machine, packing, processors, schedules
from coopmat_cpu_llvm.few_rows import FewRows
from coopmat_cpu_llvm.fragments import InMemory, once
from coopmat_cpu_llvm.nibbles import LOOK_UP, Nibbles
from coopmat_cpu_llvm.product import Product


class Backend:
    def __init__(self, name: str, processor: processors.Processor) -> None:
        self.name = name
        self.processor = processor

    @functools.cached_property
    def target(self) -> cm.Target:
        processor = self.processor
        masks: tuple[Feature, ...] = ("masked_access",) if processor.has_avx512 else ()
        return cm.Target(
            name=self.name,
            description=f"{processor.model}, with {processor.vector_unit}",
            lanes=1,
            mma=tuple(processors.rows(processor)),
            shared_bytes=256 << 20,
            max_grid=(2**31 - 1,) * 3,
            vector_bytes=processor.vector_bytes,
            index=cm.i64,
            conversions=(cm.f16,) if processor.has_avx2 or "neon" in processor.features else (),
            features=("any_alignment", *masks),
        )

    @hookimpl
    def coopmat_table(self) -> cm.Target:
        return self.target

    @hookimpl
    def coopmat_matmul_schedule(self, target: cm.Target, problem: MatmulProblem) -> Schedule:
        spec = target.choose_mma(*problem.operands, problem.acc, cm.Shape(64, 64, 64))
        return schedules.matmul_schedule(problem, spec.k if spec else 1)

    @hookimpl
    def coopmat_attention_schedule(self, problem: AttentionProblem) -> Schedule:
        return schedules.attention_schedule(problem)

    @hookimpl
    def coopmat_declare_fragment(
        self, lowering: Lowering, fragment: ir.Fragment, block_wide: bool
    ) -> Home:
        return InMemory.declare(lowering, fragment, block_wide)

    @hookimpl
    def coopmat_fill(self, lowering: Lowering, fragment: InMemory, value: ir.Expr) -> bool:
        once(lowering, fragment, lambda: fragments.fill(lowering, fragment, value))
        return True

    @hookimpl
    def coopmat_load(
        self, lowering: Lowering, fragment: InMemory, view: ir.Window, fill: ir.Expr
    ) -> bool:
        once(lowering, fragment, lambda: fragments.load(lowering, fragment, view, fill))
        return True

    @hookimpl
    def coopmat_store(
        self, lowering: Lowering, fragment: InMemory, view: ir.Window, function: CellFunction | None
    ) -> bool:
        if function is None:
            once(
                lowering,
                fragment,
                lambda: fragments.copy(lowering, fragment, view, fragment.view, view),
            )
        else:
            once(lowering, fragment, lambda: fragments.apply(lowering, view, [fragment], function))
        return True

    @hookimpl
    def coopmat_cast(
        self, lowering: Lowering, fragment: InMemory | Registers, source: InMemory | Registers
    ) -> bool | None:
        if isinstance(source, Registers):
            assert isinstance(fragment, InMemory)
            in_registers.store(lowering, source, fragment.view, None)
        elif isinstance(fragment, Registers):
            in_registers.load(
                lowering, fragment, source.view, lowering.expr(0, fragment.fragment.dtype)
            )
        else:
            once(
                lowering,
                fragment,
                lambda: fragments.copy(lowering, fragment, fragment.view, source.view, source.view),
            )
        return True

    @hookimpl
    def coopmat_map(
        self,
        lowering: Lowering,
        fragment: InMemory,
        sources: Sequence[InMemory],
        function: CellFunction,
    ) -> bool:
        once(
            lowering, fragment, lambda: fragments.apply(lowering, fragment.view, sources, function)
        )
        return True

    @hookimpl
    def coopmat_reduce(
        self,
        lowering: Lowering,
        fragment: InMemory,
        source: InMemory,
        axis: int,
        function: CellFunction,
        identity: ir.Expr,
    ) -> bool:
        once(
            lowering,
            fragment,
            lambda: fragments.reduce(lowering, fragment, source, axis, function, identity),
        )
        return True

    @hookimpl
    def coopmat_execute(
        self, lowering: Lowering, spec: cm.MmaSpec, a: InMemory, b: InMemory, acc: InMemory
    ) -> bool:
        types = a.fragment.dtype, b.fragment.dtype
        self._multiply(lowering, spec, a.view, b.view, acc, a.fragment.cols, types)
        return True

    def _multiply(
        self,
        lowering: Lowering,
        spec: cm.MmaSpec,
        a: ir.Window,
        b: ir.Window,
        acc: InMemory,
        depth: int,
        types: tuple[cm.DType, ...],
        scales: Sequence[BlockScales | None] = (None, None),
    ) -> None:
        rows = acc.fragment.rows
        if (
            FewRows.suits(rows, a, b, any(scales))
            and not acc.fragment.instruction
            and acc.fragment.dtype.bits >= 32
        ):
            lowering.notes["few rows: by plain multiply-adds, without packing"] = None
            how = lowering, acc.view, rows, types, self.processor.has_fma, scales
            block = scales[1].block if scales[1] else 0
            if Nibbles.applies(lowering, self.processor, b, acc.fragment.dtype, block):
                lowering.notes["4-bit cells: by a table in a register"] = None
                Nibbles(*how).add_deep(a, b, depth)
            else:
                FewRows(*how).add(a, b)
        else:
            Product(lowering, spec, acc, depth, self.processor.registers).add(a, b, types, scales)

    @hookimpl
    def coopmat_pipeline(self, lowering: Lowering, op: ops.Pipeline) -> bool | None:
        """A tile is just a window on its source, as long as only products read it: they pack it."""
        for inner in walk.walk(op.body):
            operands = (inner.a, inner.b) if isinstance(inner, ops.BlockMma) else ()
            views = [x for x in operands if isinstance(x, ir.View)]
            for stage in (op.a, op.b):
                if walk.uses(inner).count(stage.memory) != sum(map(stage.is_whole, views)):
                    return None
        a, b = lowering.window(op.a.source), lowering.window(op.b.source)
        with lowering.loop(0, blocks.pipeline_depth(lowering, op), op.a.cols) as k:
            lowering.bind_stage(op.a, a.shifted(0, k))
            lowering.bind_stage(op.b, b.shifted(k, 0))
            lowering.lower(op.body)
        return True

    @hookimpl
    def coopmat_block_mma(self, lowering: Lowering, op: ops.BlockMma, spec: cm.MmaSpec) -> bool:
        acc = lowering.home(op.acc)
        assert isinstance(acc, InMemory)
        left = lowering.home(op.a) if isinstance(op.a, ir.Fragment) else lowering.window(op.a)
        a, b = left.view if isinstance(left, InMemory) else left, lowering.window(op.b)
        assert isinstance(a, ir.Window)
        how = op.depth, op.dtypes, BlockScales.of(lowering, op)
        once(lowering, acc, lambda: self._multiply(lowering, spec, a, b, acc, *how))
        return True

    @hookimpl
    def coopmat_simulate_intrinsic(self, name: str, args: Sequence[Any]) -> Sequence[Any] | None:
        if name == LOOK_UP:
            table, indices = args
            return [table.ravel()[indices % table.size]]
        return () if name == packing.PREFETCH else None

    @hookimpl
    def coopmat_emit(self, kernel: ir.Kernel) -> str:
        return emitter.emit(kernel, self.processor, self.target)

    @hookimpl
    def coopmat_assembler(self) -> str:
        return machine.identity(self.processor)

    @hookimpl
    def coopmat_assemble(self, source: str) -> Binary:
        return machine.assemble(source, self.processor)

"""The hooks for one processor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import (
    AttentionProblem,
    Binary,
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
from coopmat_cpu_llvm import emitter, fragments, intrinsics, machine, processors, schedules, tiles
from coopmat_cpu_llvm.fragments import InMemory, once
from coopmat_cpu_llvm.product import Factors, multiply
from coopmat_cpu_llvm.sums import Sums
from coopmat_cpu_llvm.unit import Unit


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
        return schedules.matmul_schedule(problem, spec.k if spec else 1, self.processor)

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
        shape = cm.Shape(*acc.fragment.shape, a.fragment.cols)
        sums = Sums.added_to(acc, a.view, b.view)
        factors = Factors(a.view, b.view, types, (None, None), shape)
        multiply(lowering, Unit.of(self.processor, spec), factors, sums)
        return True

    @hookimpl
    def coopmat_tiles(self, lowering: Lowering, op: ops.Tiles) -> bool:
        tiles.lower(lowering, op, self.processor)
        return True

    @hookimpl
    def coopmat_pipeline(self, lowering: Lowering, op: ops.Pipeline) -> bool | None:
        """A tile is just a window on its source, as long as only products read it: they pack it."""
        if not tiles.only_products_read(op):
            return None
        with tiles.steps(lowering, op, blocks.pipeline_depth(lowering, op)):
            lowering.lower(op.body)
        return True

    @hookimpl
    def coopmat_block_mma(self, lowering: Lowering, op: ops.BlockMma, spec: cm.MmaSpec) -> bool:
        acc = lowering.home(op.acc)
        assert isinstance(acc, InMemory)
        factors, unit = Factors.of(lowering, op), Unit.of(self.processor, spec)
        sums = Sums.added_to(acc, factors.a, factors.b)
        once(lowering, acc, lambda: multiply(lowering, unit, factors, sums))
        return True

    @hookimpl
    def coopmat_simulate_intrinsic(self, name: str, args: Sequence[Any]) -> Sequence[Any] | None:
        return intrinsics.simulate(name, args)

    @hookimpl
    def coopmat_emit(self, kernel: ir.Kernel) -> str:
        return emitter.emit(kernel, self.processor, self.target)

    @hookimpl
    def coopmat_assembler(self) -> str:
        return machine.identity(self.processor)

    @hookimpl
    def coopmat_assemble(self, source: str) -> Binary:
        return machine.assemble(source, self.processor)

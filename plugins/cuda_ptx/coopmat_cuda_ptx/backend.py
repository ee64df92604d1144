"""The hooks for one architecture."""

from __future__ import annotations

import functools

import coopmat as cm
from coopmat import ir
from coopmat.sdk import (
    Binary,
    CellFunction,
    Feature,
    Home,
    Lowering,
    MatmulProblem,
    Registers,
    Schedule,
    fragments,
    hookimpl,
)
from coopmat_cuda_ptx import emitter, pipeline, ptxas, schedules, table, transport
from coopmat_cuda_ptx.architectures import Architecture


class Backend:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.has_async_copy = architecture.number >= 80

    @functools.cached_property
    def target(self) -> cm.Target:
        architecture = self.architecture
        first: dict[Feature, int] = {"load_matrix": 75, "store_matrix": 90}
        stand_in = f", with the instructions of {architecture.table}"
        return cm.Target(
            name=architecture.name,
            description=f"NVIDIA {architecture.chip}"
            + stand_in * (architecture.chip != architecture.table),
            lanes=32,
            mma=table.rows(architecture),
            shared_bytes=architecture.shared_bytes,
            conversions=(cm.f16, cm.bf16, cm.tf32) if architecture.number >= 80 else (cm.f16,),
            features=tuple(name for name, number in first.items() if architecture.number >= number),
        )

    @hookimpl
    def coopmat_table(self) -> cm.Target:
        return self.target

    @hookimpl
    def coopmat_matmul_schedule(self, target: cm.Target, problem: MatmulProblem) -> Schedule:
        return schedules.matmul_schedule(target, problem, self.has_async_copy)

    @hookimpl
    def coopmat_load(self, lowering: Lowering, fragment: Home, view: ir.Window) -> bool | None:
        assert isinstance(fragment, Registers)
        if "load_matrix" not in self.target.features:
            return None
        return transport.load_by_ldmatrix(lowering, fragment, view) or None

    @hookimpl
    def coopmat_store(
        self, lowering: Lowering, fragment: Home, view: ir.Window, function: CellFunction | None
    ) -> bool | None:
        assert isinstance(fragment, Registers)
        wide = transport.tiling_for_wide_stores(lowering, fragment, view)
        if wide is None:
            return None
        fragments.store(lowering, fragment, view, function, wide)
        return True

    @hookimpl
    def coopmat_pipeline(self, lowering: Lowering, op: ir.ops.Pipeline) -> bool | None:
        stages = pipeline.stage_count(lowering, op)
        if not self.has_async_copy or stages == 1:
            return None
        pipeline.multi_stage(lowering, op, stages)
        return True

    @hookimpl
    def coopmat_emit(self, kernel: ir.Kernel) -> str:
        return emitter.emit(kernel, self.architecture, self.target)

    @hookimpl
    def coopmat_assembler(self) -> str:
        return ptxas.identity(self.architecture.chip)

    @hookimpl
    def coopmat_assemble(self, source: str) -> Binary:
        return ptxas.assemble(source, self.architecture.chip)

"""The hooks for one architecture."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import coopmat as cm
from coopmat import ir
from coopmat.sdk import (
    AttentionProblem,
    Binary,
    CellFunction,
    Feature,
    Lowering,
    MatmulProblem,
    Registers,
    Schedule,
    Tiling,
    fragments,
    hookimpl,
)
from coopmat_cuda_ptx import (
    emitter,
    intrinsics,
    pipeline,
    ptxas,
    schedules,
    table,
    transport,
    widening,
)
from coopmat_cuda_ptx.architectures import Architecture
from coopmat_cuda_ptx.hopper import roles
from coopmat_cuda_ptx.hopper import rows as hopper_rows
from coopmat_cuda_ptx.hopper import schedules as hopper_schedules

_REGISTERS = 255  # of one thread


class Backend:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.has_async_copy = architecture.number >= 80

    @functools.cached_property
    def target(self) -> cm.Target:
        architecture = self.architecture
        first: dict[Feature, int] = {"exp2": 70, "load_matrix": 75, "store_matrix": 90}
        stand_in = f", with the instructions of {architecture.table}"
        return cm.Target(
            name=architecture.name,
            description=f"NVIDIA {architecture.chip}"
            + stand_in * (architecture.chip != architecture.table),
            lanes=32,
            mma=table.rows(architecture),
            group_mma=hopper_rows.rows() if architecture.has_wgmma else (),
            shared_bytes=architecture.shared_bytes,
            conversions=(cm.f16, cm.bf16, cm.tf32) if architecture.number >= 80 else (cm.f16,),
            features=tuple(name for name, number in first.items() if architecture.number >= number),
        )

    @hookimpl
    def coopmat_table(self) -> cm.Target:
        return self.target

    @hookimpl
    def coopmat_matmul_schedule(self, target: cm.Target, problem: MatmulProblem) -> Schedule:
        own = schedules.thin_schedule(target, problem) if self.has_async_copy else None
        if not own and target.group_mma:
            own = hopper_schedules.matmul_schedule(target, problem)
        return own or schedules.matmul_schedule(target, problem, self.has_async_copy)

    @hookimpl
    def coopmat_attention_schedule(self, problem: AttentionProblem) -> Schedule | None:
        if self.architecture.has_wgmma and (
            own := hopper_schedules.attention_schedule(self.target, problem)
        ):
            return own
        return schedules.attention_schedule(problem) if self.has_async_copy else None

    @hookimpl
    def coopmat_kernel(self, lowering: Lowering, kernel: ir.Kernel) -> bool | str | None:
        return roles.lower(lowering, kernel) if self.architecture.has_wgmma else None

    @hookimpl
    def coopmat_declare_fragment(
        self, lowering: Lowering, fragment: ir.Fragment, tiling: Tiling
    ) -> Registers:
        cells = tiling.grid[0] * tiling.grid[1] * tiling.atom.elements_per_lane
        needed = cells * fragment.dtype.itemsize // 4
        cost = f"{fragment.name} takes {needed:,} registers in each thread, which has {_REGISTERS}"
        if needed > 8 * _REGISTERS:  # ptxas would take minutes over it
            raise cm.UnsupportedError(
                cost, hint="Loop over smaller fragments, or use cm.block_mma with more warps."
            )
        if needed > _REGISTERS:
            lowering.notes[cost] = None
        return Registers.declare(lowering, fragment, tiling)

    @hookimpl
    def coopmat_fill(self, lowering: Lowering, fragment: Registers, value: ir.Expr) -> bool:
        # wmma has no fill, but its fragments are registers too, and every element takes the value.
        fragments.fill(lowering, fragment, value)
        return True

    @hookimpl
    def coopmat_cast(
        self, lowering: Lowering, fragment: Registers, source: Registers
    ) -> bool | None:
        if not widening.applies(source, fragment.fragment.dtype):
            return None
        fragments.cast(lowering, fragment, widening.widened(lowering, source))
        return True

    @hookimpl
    def coopmat_execute(
        self,
        lowering: Lowering,
        spec: cm.MmaSpec,
        a: Registers,
        b: Registers,
        acc: Registers,
        scales: Sequence[ir.Expr],
    ) -> bool:
        a, b = (widening.widened(lowering, x) if widening.applies(x, spec.a) else x for x in (a, b))
        fragments.execute(lowering, spec, a, b, acc, scales)
        return True

    @hookimpl
    def coopmat_simulate_intrinsic(self, name: str, args: Sequence[Any]) -> Sequence[Any] | None:
        return [intrinsics.SIMULATED[name](*args)] if name in intrinsics.SIMULATED else None

    @hookimpl
    def coopmat_load(self, lowering: Lowering, fragment: Registers, view: ir.Window) -> bool | None:
        if "load_matrix" not in self.target.features:
            return None
        return transport.load_by_ldmatrix(lowering, fragment, view) or None

    @hookimpl
    def coopmat_store(
        self,
        lowering: Lowering,
        fragment: Registers,
        view: ir.Window,
        function: CellFunction | None,
    ) -> bool | None:
        wide = transport.tiling_for_wide_stores(lowering, fragment, view)
        if wide is None:
            return None
        in_bands = bool(function and function.loads_for_each_cell)
        fragments.store(lowering, fragment, view, function, wide, in_bands)
        return True

    @hookimpl
    def coopmat_pipeline(self, lowering: Lowering, op: ir.ops.Pipeline) -> bool:
        pipeline.lower(lowering, op, self.has_async_copy)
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

"""The hooks for one chip."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import coopmat as cm
from coopmat import ir
from coopmat.sdk import (
    Binary,
    Home,
    Lowering,
    MatmulProblem,
    Registers,
    Schedule,
    Tiling,
    blocks,
    hookimpl,
)
from coopmat_amdgpu_llvm import emitter, pipeline, products, schedules, table, toolchain
from coopmat_amdgpu_llvm.chips import Chip


class Backend:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    @functools.cached_property
    def target(self) -> cm.Target:
        chip = self.chip
        return cm.Target(
            name=chip.name,
            description=f"AMD {chip.family}, {chip.processor}, with {chip.lanes}-lane warps",
            lanes=chip.lanes,
            mma=table.rows(chip),
            shared_bytes=chip.shared_bytes,
            max_grid=(2**32 // 1024 - 1, 65535, 65535),  # the hardware counts threads in 32 bits
            conversions=(cm.f16, cm.bf16),
        )

    @hookimpl
    def coopmat_table(self) -> cm.Target:
        return self.target

    @hookimpl
    def coopmat_matmul_schedule(self, target: cm.Target, problem: MatmulProblem) -> Schedule:
        return schedules.matmul_schedule(self.chip, target, problem)

    @hookimpl
    def coopmat_declare_fragment(
        self, lowering: Lowering, fragment: ir.Fragment, tiling: Tiling, block_wide: bool
    ) -> Home | None:
        if not block_wide or all(tiling.atom != s.layout(cm.Role.ACC) for s in self.target.mma):
            return None
        turned = dataclasses.replace(tiling, atom=products.block_accumulator(tiling.atom))
        return Registers.declare(lowering, fragment, turned)

    @hookimpl
    def coopmat_execute(
        self, lowering: Lowering, spec: cm.MmaSpec, a: Home, b: Home, acc: Home
    ) -> bool | None:
        if spec.is_emulated or spec == self.target.by_instruction[spec.instruction]:
            return None
        assert isinstance(a, Registers) and isinstance(b, Registers) and isinstance(acc, Registers)
        products.execute(lowering, spec, a, b, acc)
        return True

    @hookimpl
    def coopmat_block_mma(
        self, lowering: Lowering, op: ir.ops.BlockMma, spec: cm.MmaSpec
    ) -> bool | None:
        if spec.is_emulated:
            return None
        blocks.block_mma(lowering, op, products.for_block(self.target, spec, op.depth))
        return True

    @hookimpl
    def coopmat_pipeline(self, lowering: Lowering, op: ir.ops.Pipeline) -> bool:
        pipeline.prefetching(lowering, self.chip, op)
        return True

    @hookimpl
    def coopmat_simulate_intrinsic(self, name: str) -> Sequence[Any] | None:
        return () if name == emitter.KEEP_ORDER else None

    @hookimpl
    def coopmat_emit(self, kernel: ir.Kernel) -> str:
        return emitter.Emitter(kernel, self.chip).module()

    @hookimpl
    def coopmat_assembler(self) -> str:
        return toolchain.identity()

    @hookimpl
    def coopmat_assemble(self, source: str) -> Binary:
        return toolchain.assemble(source, self.chip)

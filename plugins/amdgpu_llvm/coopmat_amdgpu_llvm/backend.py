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
    CellFunction,
    Lowering,
    MatmulProblem,
    Registers,
    Schedule,
    Tiling,
    blocks,
    fragments,
    hookimpl,
)
from coopmat_amdgpu_llvm import (
    banks,
    emitter,
    pipeline,
    products,
    schedules,
    table,
    toolchain,
    transport,
)
from coopmat_amdgpu_llvm.chips import Chip

_MOST_REGISTERS = 2048  # for one fragment: LLVM would take minutes to spill more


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
            features=("exp2",),
            wide_reads=banks.reads(chip),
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
    ) -> Registers:
        cells = len(tiling.corners()) * tiling.atom.elements_per_lane
        if (needed := cells * fragment.dtype.itemsize // 4) > _MOST_REGISTERS:
            raise cm.UnsupportedError(
                f"{fragment.name} takes {needed:,} registers in each thread, which has 256",
                hint="Loop over smaller fragments, or use cm.block_mma with more warps.",
            )
        if block_wide and any(tiling.atom == s.layout(cm.Role.ACC) for s in self.target.mma):
            tiling = dataclasses.replace(tiling, atom=products.block_accumulator(tiling.atom))
        elif block_wide and any(tiling.atom == s.layout(cm.Role.A) for s in self.target.mma):
            deep = products.deepened(tiling.atom, fragment.dtype, fragment.cols)
            tiling = Tiling.covering(deep, *fragment.shape, tiling.warps)
        return Registers.declare(lowering, fragment, tiling)

    @hookimpl
    def coopmat_fill(self, lowering: Lowering, fragment: Registers, value: ir.Expr) -> bool:
        fragments.fill(lowering, fragment, value)  # RDNA3's padding too: no instruction reads it
        return True

    @hookimpl
    def coopmat_load(
        self, lowering: Lowering, fragment: Registers, view: ir.Window, fill: ir.Expr
    ) -> bool | None:
        wide = transport.tiling_for_columns(fragment, view)
        if wide is None:
            return None
        loaded = Registers.declare(lowering, fragment.fragment, wide)
        fragments.load(lowering, loaded, view, fill)
        fragments.cast(lowering, fragment, loaded)
        return True

    @hookimpl
    def coopmat_store(
        self,
        lowering: Lowering,
        fragment: Registers,
        view: ir.Window,
        function: CellFunction | None,
    ) -> bool:
        wide = transport.tiling_for_columns(fragment, view)
        fragments.store(lowering, fragment, view, function, wide)
        return True

    @hookimpl
    def coopmat_cast(
        self, lowering: Lowering, fragment: Registers, source: Registers
    ) -> bool | None:
        return transport.cast_by_gathering(lowering, fragment, source) or None

    @hookimpl
    def coopmat_execute(
        self,
        lowering: Lowering,
        spec: cm.MmaSpec,
        a: Registers,
        b: Registers,
        acc: Registers,
        scales: Sequence[ir.Expr],
    ) -> bool | None:
        if spec.is_emulated or spec == self.target.by_instruction[spec.instruction]:
            return None
        products.execute(lowering, spec, a, b, acc, scales)
        return True

    @hookimpl
    def coopmat_block_mma(
        self, lowering: Lowering, op: ir.ops.BlockMma, spec: cm.MmaSpec
    ) -> bool | None:
        if spec.is_emulated:
            return None
        # A pipeline may have converted a tile already.
        held = [
            (x.memory.dtype, lowering.window(x).memory.dtype)
            if isinstance(x, ir.View)
            else (x.dtype,) * 2
            for x in (op.a, op.b)
        ]
        a, b = (asked if was is now else now for asked, (was, now) in zip(op.dtypes, held))
        op = dataclasses.replace(op, dtypes=(a, b))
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

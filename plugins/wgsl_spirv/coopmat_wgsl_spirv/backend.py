"""The hooks for one profile."""

from __future__ import annotations

import dataclasses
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
    fragments,
    hookimpl,
)
from coopmat_wgsl_spirv import matrices, schedules, table
from coopmat_wgsl_spirv.profiles import Profile
from coopmat_wgsl_spirv.shader.flatten import flatten
from coopmat_wgsl_spirv.shader.interface import Interface
from coopmat_wgsl_spirv.spirv import assembler
from coopmat_wgsl_spirv.spirv import emitter as spirv
from coopmat_wgsl_spirv.wgsl import emitter as wgsl

_USUAL_REGISTERS = 256


class Backend:
    """Every fragment lives in core's `Registers`. An opaque atom there is one matrix."""

    def __init__(self, name: str, profile: Profile) -> None:
        self.profile = profile
        self.target = table.target(name, profile)

    @hookimpl
    def coopmat_table(self) -> cm.Target:
        return self.target

    @hookimpl
    def coopmat_matmul_schedule(self, target: cm.Target, problem: MatmulProblem) -> Schedule:
        return schedules.matmul_schedule(target, problem)

    @hookimpl
    def coopmat_declare_fragment(
        self, lowering: Lowering, fragment: ir.Fragment, tiling: Tiling
    ) -> Registers:
        # No driver tells of spills, so this is all that the report can say of them.
        cells = len(tiling.corners()) * tiling.atom.elements_per_lane
        if cells > _USUAL_REGISTERS:
            note = f"{fragment.name} has {cells:,} cells in each thread: it may spill"
            lowering.notes[note] = None
        return Registers.declare(lowering, fragment, tiling)

    @hookimpl
    def coopmat_fill(self, lowering: Lowering, fragment: Registers, value: ir.Expr) -> bool | None:
        if not fragment.tiling.atom.opaque:
            return None
        matrices.fill(lowering, fragment, value)
        return True

    @hookimpl
    def coopmat_load(
        self, lowering: Lowering, fragment: Registers, view: ir.Window, fill: ir.Expr
    ) -> bool | None:
        if view.memory.space == "shared" or not self._detours_together(lowering, fragment):
            return None
        known = matrices.beside(lowering, fragment, fill.dtype, fragment.tiling.revealed())
        fragments.load(lowering, known, view, fill)
        fragments.cast(lowering, fragment, known)
        return True

    @hookimpl
    def coopmat_store(
        self,
        lowering: Lowering,
        fragment: Registers,
        view: ir.Window,
        function: CellFunction | None,
    ) -> bool | None:
        tiling, dtype = fragment.tiling, view.memory.dtype
        if self._detours_together(lowering, fragment):
            copy = matrices.beside(lowering, fragment, fragment.fragment.dtype, tiling.revealed())
            fragments.cast(lowering, copy, fragment)
        elif not function and (layout := self._converted(tiling.atom, dtype)):
            tiling = dataclasses.replace(tiling, atom=layout)
            copy = matrices.beside(lowering, fragment, dtype, tiling)
            matrices.convert(lowering, copy, fragment)
        else:
            return None
        fragments.store(lowering, copy, view, function)
        return True

    @hookimpl
    def coopmat_cast(
        self, lowering: Lowering, fragment: Registers, source: Registers
    ) -> bool | None:
        layout = self._converted(source.tiling.atom, fragment.fragment.dtype)
        if not layout or fragment.tiling != dataclasses.replace(source.tiling, atom=layout):
            return None
        matrices.convert(lowering, fragment, source)
        return True

    @hookimpl
    def coopmat_map(
        self,
        lowering: Lowering,
        fragment: Registers,
        sources: Sequence[Registers],
        function: CellFunction,
    ) -> bool | None:
        rules = fragment.tiling.atom.opaque
        shape = fragment.fragment.shape
        alike = all(x.tiling == fragment.tiling and x.fragment.shape == shape for x in sources)
        if not (rules and rules.access == "elements" and alike) or function.uses_position:
            return None
        matrices.map_elements(lowering, fragment, sources, function)
        return True

    def _converted(self, layout: cm.Layout, dtype: cm.DType) -> cm.Layout | None:
        """What one instruction makes of a matrix in another type, if it rounds as coopmat does."""
        exact = ("RoundingModeRTE", 16) in self.profile.float_modes
        if exact and layout.opaque and {layout.opaque.dtype, dtype} == {cm.f16, cm.f32}:
            return table.retyped(self.target, layout, dtype)
        return None

    def _detours_together(self, lowering: Lowering, fragment: Registers) -> bool:
        # WGSL has only the block's barrier, so no warp may choose the detour by itself.
        several = self.profile.language == "wgsl" and lowering.warps > 1
        return several and fragment.tiling.atom.opaque is not None

    @hookimpl
    def coopmat_simulate_intrinsic(self, name: str, args: Sequence[Any]) -> list[Any]:
        return [matrices.simulate(self.target, name, args)]

    @hookimpl
    def coopmat_emit(self, kernel: ir.Kernel) -> str:
        emit = spirv.emit if self.profile.language == "spirv" else wgsl.emit
        return emit(flatten(kernel, self.profile, self.target))

    @hookimpl
    def coopmat_assembler(self) -> str | None:
        return "coopmat" if self.profile.language == "spirv" else None

    @hookimpl
    def coopmat_assemble(self, source: str) -> Binary:
        return assembler.assemble(source)

    @hookimpl
    def coopmat_describe(self, compiled: cm.Compiled) -> dict[str, Any]:
        return Interface.of_source(compiled.source).model_dump(mode="json")

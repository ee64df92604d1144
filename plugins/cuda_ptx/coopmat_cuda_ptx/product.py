"""A pipeline whose body only multiplies its two tiles. They can then be held in any form."""

from __future__ import annotations

from dataclasses import dataclass, replace

import coopmat as cm
from coopmat import Role, ir
from coopmat.ir import ops, walk
from coopmat.sdk import BlockScales, Lowering

Scales = tuple[BlockScales | None, BlockScales | None]
_SCALAR = (ops.Compute, ops.Position, ops.Read, ops.Write, ops.CheckIndex)


@dataclass(frozen=True)
class Product:
    pipeline: ops.Pipeline
    op: ops.BlockMma
    spec: cm.MmaSpec

    @staticmethod
    def of(b: Lowering, pipeline: ops.Pipeline) -> Product | None:
        others = [x for x in pipeline.body if not isinstance(x, _SCALAR)]
        op = others[0] if len(others) == 1 else None
        if not isinstance(op, ops.BlockMma) or not isinstance(op.a, ir.View):
            return None
        stages = pipeline.a, pipeline.b
        for stage, view in zip(stages, (op.a, op.b)):
            extents = [x.number if isinstance(x, ir.Const) else None for x in view.shape]
            if not stage.is_whole(view) or extents != [stage.rows, stage.cols]:
                return None
        private = {x for stage in stages for x in (stage.memory, stage.offset, *stage.strides)}
        used = {x for other in pipeline.body if other is not op for x in walk.uses(other)}
        used |= {x.view.memory for x in (op.a_scales, op.b_scales) if x}
        whole = (*op.acc.shape, op.depth) == (pipeline.a.rows, pipeline.b.cols, pipeline.a.cols)
        return Product(pipeline, op, b.spec(op)) if whole and not private & used else None

    def stage(self, role: Role) -> ops.Stage:
        return self.pipeline.a if role is Role.A else self.pipeline.b

    def scaling(self, role: Role) -> ops.Scaling | None:
        return self.op.a_scales if role is Role.A else self.op.b_scales

    def along_k(self, b: Lowering, role: Role) -> bool:
        return b.window(self.stage(role).source).contiguous_axis == int(role is Role.A)

    def widens(self, b: Lowering, role: Role) -> bool:
        """Whether bytes become 16 bits for the instruction, with runs of them sharing any scale."""
        stored, wide = self.stage(role).memory.dtype, self.spec.dtype(role)
        asked = self.op.dtypes[role is Role.B]
        if stored.itemsize != 1 or wide not in (cm.f16, cm.bf16) or not asked.holds(stored):
            return False
        scaling = self.scaling(role)
        return not scaling or (asked is wide and scaling.block >= 8 and self.along_k(b, role))

    def advance(self, b: Lowering, happens: ir.Expr) -> Scales:
        """Does the rest of the body for one step, if there is such a step, and gives its scales.

        Nothing else can see it, so it may be done a step early. The scales are then loaded in time.
        """
        rest = [x for x in self.pipeline.body if isinstance(x, _SCALAR)]
        changed = [b.get_storage(x.variable) for x in rest if isinstance(x, ops.Write)]
        before = {variable: b.read(variable) for variable in changed}
        b.lower(tuple(x for x in rest if not isinstance(x, ops.CheckIndex)))
        if checks := tuple(x for x in rest if isinstance(x, ops.CheckIndex) and b.checks):
            b.branch(happens, lambda: b.lower(checks))
        for variable, old in before.items():
            b.write(variable, b.select(happens, b.read(variable), old))
        of_a, of_b = (
            x and replace(x, view=replace(x.view, guard=x.view.guard & happens))
            for x in BlockScales.of(b, self.op)
        )
        return of_a, of_b

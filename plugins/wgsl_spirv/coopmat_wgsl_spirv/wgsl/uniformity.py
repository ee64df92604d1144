"""WGSL has no barrier for a subgroup. The block's stands in where all warps reach it together."""

from __future__ import annotations

import coopmat as cm
from coopmat.ir import ops, walk
from coopmat_wgsl_spirv.shader.flatten import Shader


def check_warp_barriers(shader: Shader) -> None:
    """Refuses a warp's barrier that some warps of the block might skip."""
    analysis = _Analysis(shader)
    while True:  # a loop carries what varies back to its own beginning
        known = len(analysis.varying)
        analysis.region(shader.body, apart=False)
        if len(analysis.varying) == known:
            return


class _Analysis:
    def __init__(self, shader: Shader) -> None:
        self.shader = shader
        self.varying: set[int] = set()  # values and variables that may differ between threads

    def region(self, region: ops.Region, apart: bool) -> set[str]:
        """`apart` says that only some threads may be here. Returns the jumps that part them."""
        jumps: set[str] = set()
        for op in region:
            parted = apart or bool(jumps)
            varies = any(used.id in self.varying for used in walk.uses(op))
            match op:
                case ops.Barrier(scope="warp") if parted:
                    raise cm.UnsupportedError(
                        "the lanes of a warp must meet here, but other warps may be elsewhere, "
                        "and WGSL has a barrier only for the whole block",
                        op.location,
                        "Launch with warps=1, or let all warps take this branch.",
                    )
                case ops.Jump() if parted:
                    jumps.add(op.kind)
                case ops.If():
                    for side in (op.then, op.otherwise):
                        jumps |= self.region(side, parted or varies)
                case ops.Loop():
                    inner = self.region(op.body, parted)
                    jumps |= (inner and self.region(op.body, True)) & {"return"}
                case ops.Write() if varies or parted:
                    self.varying.add(op.variable.id)
                case _ if varies or self._begins_to_vary(op):
                    self.varying.update(result.id for result in walk.results(op))
        return jumps

    def _begins_to_vary(self, op: ops.AnyOp) -> bool:
        if isinstance(op, ops.Load):
            return self.shader.storages[op.memory.id].written
        if isinstance(op, ops.Position):
            return op.coordinate == "thread_id"
        return isinstance(op, ops.Atomic | ops.Shuffle)

"""Refuses barriers that some warps might skip, since WGSL's waits for every thread of the block.

It stands in for a warp's barrier too, where there is none for a subgroup.
"""

from __future__ import annotations

import coopmat as cm
from coopmat.ir import ops, walk
from coopmat_wgsl_spirv.shader.flatten import Shader

_PROBLEMS = {
    "warp": (
        "the lanes of a warp must meet here, but other warps may be elsewhere, "
        "and WGSL has a barrier only for the whole block",
        "Launch with warps=1, or let all warps take this branch.",
    ),
    "block": (
        "some threads may have returned before this barrier, which WGSL does not allow",
        "Put their work under an `if` in place of the `return`.",
    ),
}


def check_barriers(shader: Shader) -> None:
    if shader.interface.threads == shader.profile.lanes:
        return
    scopes = {op.scope for op in walk.walk(shader.body) if isinstance(op, ops.Barrier)}
    if "subgroup_barrier" in shader.profile.features:
        scopes.discard("warp")
    for scope in sorted(scopes):
        analysis, known = _Analysis(shader, scope), -1
        while known < len(analysis.varying):  # a loop carries what varies back to its beginning
            known = len(analysis.varying)
            analysis.region(shader.body, set())


class _Analysis:
    """A block's barrier in a branch is for the user to get right, as it is on any target."""

    def __init__(self, shader: Shader, scope: str) -> None:
        self.shader, self.scope = shader, scope
        self.varying: set[int] = set()  # values and variables that may differ between threads

    def region(self, region: ops.Region, apart: set[str]) -> set[str]:
        """`apart` has the reasons why only some threads may be here: "if", or a kind of jump.

        Returns the jumps that part them.
        """
        jumps: set[str] = set()
        for op in region:
            parted = apart | jumps
            varies = any(used.id in self.varying for used in walk.uses(op))
            match op:
                case ops.Barrier(scope=self.scope):
                    if "return" in parted or (parted and self.scope == "warp"):
                        cause, hint = _PROBLEMS[self.scope]
                        raise cm.UnsupportedError(cause, op.location, hint)
                case ops.Jump() if parted:
                    jumps.add(op.kind)
                case ops.If():
                    for side in (op.then, op.otherwise):
                        jumps |= self.region(side, parted | {"if"} if varies else parted)
                case ops.Loop():
                    inner = self.region(op.body, parted)
                    jumps |= (inner and self.region(op.body, parted | inner)) & {"return"}
                case ops.Write() if varies or parted:
                    self.varying.add(op.variable.id)
                case _ if varies or self._begins_to_vary(op):
                    self.varying.update(result.id for result in walk.results(op))
        return jumps

    def _begins_to_vary(self, op: ops.AnyOp) -> bool:
        if isinstance(op, ops.Load):  # all may return on a flag that they read at one place
            return self.scope == "warp" and self.shader.storages[op.memory.id].written
        if isinstance(op, ops.Position):
            return op.coordinate == "thread_id"
        return isinstance(op, ops.Atomic | ops.Shuffle)

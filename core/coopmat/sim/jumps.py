"""Structured IR as straight runs of ops with jumps between them, which a `Scheduler` can lead."""

from __future__ import annotations

from dataclasses import dataclass, field

from coopmat.dtypes import boolean
from coopmat.errors import Location
from coopmat.ir import Operand, Value, ops

_GOES_ON = Value(-(1 << 62), boolean)  # an id that nothing else has


@dataclass(eq=False)
class Run:
    body: list[ops.AnyOp] = field(default_factory=list)  # only the first can be a block's barrier
    condition: Operand | None = None
    following: tuple[Run, ...] = ()  # where it holds and where not; none if the threads exit
    location: Location | None = None  # of the jump
    position: int = 0


def straightened(body: ops.Region) -> list[Run]:
    """In the order of the source, so threads that have parted meet where their branch ends."""
    runs = [Run()]

    def jump(op: ops.AnyOp, condition: Operand | None, *following: Run, then: Run) -> None:
        last = runs[-1]
        last.condition, last.following, last.location = condition, following, op.location
        then.position = len(runs)
        runs.append(then)

    def add(region: ops.Region, targets: dict[str, tuple[Run, ...]]) -> None:
        for op in region:
            if isinstance(op, ops.If):
                then, end = Run(), Run()
                otherwise = Run() if op.otherwise else end
                jump(op, op.condition, then, otherwise, then=then)
                add(op.then, targets)
                if op.otherwise:
                    jump(op, None, end, then=otherwise)
                    add(op.otherwise, targets)
                jump(op, None, end, then=end)
            elif isinstance(op, ops.For | ops.Loop):
                top, again, end = Run(), Run(), Run()
                if isinstance(op, ops.For):
                    test = ops.Compute(_GOES_ON, "lt", (op.index, op.stop))
                    runs[-1].body += [ops.Compute(op.index, "pick", (op.start,), (0,)), test]
                    again.body += [ops.Compute(op.index, "add", (op.index, op.step)), test]
                enter = (_GOES_ON, top, end) if isinstance(op, ops.For) else (None, top)
                jump(op, *enter, then=top)
                add(op.body, targets | {"continue": (again,), "break": (end,)})
                jump(op, None, again, then=again)
                jump(op, *enter, then=end)
            elif isinstance(op, ops.Jump):
                jump(op, None, *targets[op.kind], then=Run())
            elif is_block_barrier(op):
                meeting = Run([op])
                jump(op, None, meeting, then=meeting)
            else:
                runs[-1].body.append(op)

    add(body, {"return": ()})
    return runs


def is_block_barrier(op: ops.AnyOp) -> bool:
    return isinstance(op, ops.Barrier) and op.scope == "block"

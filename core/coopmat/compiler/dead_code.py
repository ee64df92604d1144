"""Removes what nothing depends on."""

import dataclasses

from coopmat.ir import Operand, Value, Variable, ops, walk


def remove_dead_code(body: ops.Region, result: Operand | None = None) -> ops.Region:
    """`body` without the ops that neither have an effect nor lead to `result`."""
    # A loop may read a variable before the write that feeds it. So sweeps are repeated until one
    # finds no new variable that is read, and a variable that feeds only itself is never found.
    read: set[int] = set()
    while True:
        sweep = _Sweep(read)
        if isinstance(result, Value):
            sweep.used.add(result.id)
        kept = sweep.region(body)
        if read.isdisjoint(sweep.dropped):
            return kept


class _Sweep:
    """One pass from the last op to the first."""

    def __init__(self, read: set[int]) -> None:
        self.read = read  # variables
        self.used: set[int] = set()
        self.dropped: set[int] = set()  # variables of which a write was removed

    def region(self, region: ops.Region) -> ops.Region:
        kept = []
        for op in reversed(region):
            if names := op.traits.regions:
                inner = {name: self.region(getattr(op, name)) for name in names}
                if op.traits.removable and not any(inner.values()):
                    continue
                op = dataclasses.replace(op, **inner)  # type: ignore[arg-type]
            elif op.traits.removable and not self.is_needed(op):
                continue
            for used in walk.uses(op):
                self.used.add(used.id)
                if isinstance(used, Variable):
                    self.read.add(used.id)
            kept.append(op)
        return tuple(reversed(kept))

    def is_needed(self, op: ops.AnyOp) -> bool:
        if isinstance(op, ops.Write):
            if op.variable.id not in self.read:
                self.dropped.add(op.variable.id)
            return op.variable.id in self.read
        return any(result.id in self.used for result in walk.results(op))

"""Removes what nothing depends on."""

import dataclasses

from coopmat.ir import Operand, Value, Variable, ops, walk


def remove_dead_code(body: ops.Region, result: Operand | None = None) -> ops.Region:
    """`body` without the ops that neither have an effect nor lead to `result`."""
    # A loop may read a variable before the write that feeds it, so the set of variables that are
    # read comes from the sweep before. It only shrinks.
    read: set[int] | None = None
    while True:
        sweep = _Sweep(read)
        if isinstance(result, Value):
            sweep.used.add(result.id)
        body = sweep.region(body)
        if sweep.written <= sweep.read:
            return body
        read = sweep.read


class _Sweep:
    """One pass from the last op to the first."""

    def __init__(self, live_variables: set[int] | None) -> None:
        self.live_variables = live_variables
        self.used: set[int] = set()
        self.read: set[int] = set()
        self.written: set[int] = set()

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
                    (self.written if isinstance(op, ops.Write) else self.read).add(used.id)
            kept.append(op)
        return tuple(reversed(kept))

    def is_needed(self, op: ops.AnyOp) -> bool:
        if isinstance(op, ops.Write):
            return self.live_variables is None or op.variable.id in self.live_variables
        return any(result.id in self.used for result in walk.results(op))

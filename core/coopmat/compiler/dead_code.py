"""Removes what nothing depends on."""

import collections
import dataclasses

from coopmat.ir import Operand, Value, ops, walk


def remove_dead_code(body: ops.Region, result: Operand | None = None) -> ops.Region:
    """`body` without the ops that neither have an effect nor lead to `result`."""
    makers: dict[int, list[ops.AnyOp]] = collections.defaultdict(list)  # of a value or a variable
    owners: dict[int, list[ops.AnyOp]] = collections.defaultdict(list)  # around an op, by its id()
    needed: list[ops.AnyOp] = []

    def survey(region: ops.Region, owner: ops.AnyOp | None) -> None:
        for op in region:
            if owner:
                owners[id(op)].append(owner)
            if not op.traits.removable:
                needed.append(op)
            for made in [op.variable] if type(op) is ops.Write else walk.results(op):
                makers[made.id].append(op)
            for name in op.traits.regions:
                survey(getattr(op, name), op)

    survey(body, None)
    if isinstance(result, Value):
        needed += makers[result.id]
    live: set[int] = set()
    for op in needed:  # which grows meanwhile
        if id(op) not in live:
            live.add(id(op))
            needed += owners.get(id(op), ())
            for used in walk.uses(op):
                needed += makers.pop(used.id, ())
    return _kept(body, live)


def _kept(region: ops.Region, live: set[int]) -> ops.Region:
    kept = []
    for op in region:
        if id(op) in live:
            if names := op.traits.regions:
                inner = {name: _kept(getattr(op, name), live) for name in names}
                op = dataclasses.replace(op, **inner)  # type: ignore[arg-type]
            kept.append(op)
    return tuple(kept)

"""What the producer warp must compute to fetch a kernel's tiles, and what blocks can share."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from coopmat import ir
from coopmat.ir import ops, walk
from coopmat_cuda_ptx.hopper.maps import Declined

_LOOPS = (ops.For, ops.Loop)


def _ids(entities: Iterable[walk.Entity]) -> set[int]:
    return {entity.id for entity in entities}


def _defined(op: ops.AnyOp) -> set[int]:
    bound = [op.index] if isinstance(op, ops.For) else []
    return _ids([*walk.results(op), *walk.writes(op), *bound])


def returns_early(kernel: ir.Kernel) -> bool:
    return any(isinstance(op, ops.Jump) and op.kind == "return" for op in walk.walk(kernel.body))


def orders_threads(op: ops.AnyOp) -> bool:
    """Whether one thread may, after it, rely on what another has written."""
    return isinstance(op, ops.Barrier | ops.Atomic)


class _Slice:
    """The pipelines, and only what leads to them. It grows until a pass adds nothing."""

    def __init__(self) -> None:
        self.needed: set[int] = set()  # values and variables
        self.loops: set[int] = set()  # by `id`

    def region(self, region: ops.Region, loop: int | None) -> ops.Region:
        kept = []
        for op in reversed(region):
            inside = id(op) if isinstance(op, _LOOPS) else loop
            inner = {name: self.region(getattr(op, name), inside) for name in op.traits.regions}
            if isinstance(op, ops.Jump):
                wanted = op.kind == "return" or loop in self.loops
            elif inner:
                wanted = isinstance(op, ops.Pipeline) or any(inner.values())
            else:  # the function of a fragment's cell may set a variable too
                wanted = any(self.needed & _defined(part) for part in walk.walk([op]))
            if wanted:
                self.loops.add(id(op))
                self.needed |= _ids(x for x in walk.uses(op) if not isinstance(x, ir.Memory))
                kept.append(dataclasses.replace(op, **inner) if inner else op)  # type: ignore[arg-type]
        return tuple(reversed(kept))


def producer_part(kernel: ir.Kernel) -> ops.Region:
    """The kernel as far as one more warp must run it, ahead of the others, to fetch their tiles."""
    growing, before = _Slice(), None
    while before != (now := (len(growing.needed), len(growing.loops))):
        before, part = now, growing.region(kernel.body, None)
    written = kernel.written()
    for op in walk.walk(part):
        match op:
            case ops.Pipeline():
                for memory in (op.a.source.memory, op.b.source.memory):
                    if memory.id in written:
                        raise Declined(f"the kernel writes to {memory.name}, which it also fetches")
            case ops.Position(coordinate="thread_id"):
                raise Declined("a pipeline or a return depends on the thread")
            case ops.Load(memory=memory) if memory.space == "global" and memory.id not in written:
                pass
            case ops.Compute() | ops.Position() | ops.Read() | ops.Write() | ops.Jump():
                pass
            case _ if not op.traits.regions:
                raise Declined(f"a pipeline depends on a {op.op} that another warp cannot repeat")
    _require_unordered(kernel.body, False)
    return part


def _require_unordered(region: ops.Region, ordered: bool) -> bool:
    """A pipeline after a barrier may read, under another name, what was written before it."""
    for op in region:
        if isinstance(op, ops.Pipeline) and ordered:
            raise Declined(
                "a pipeline follows a barrier or an atomic, which fetching would overtake"
            )
        repeats = isinstance(op, (*_LOOPS, ops.Pipeline))  # tiles are in no order
        start = ordered or (repeats and any(map(orders_threads, walk.walk([op]))))
        ends = [_require_unordered(inner, start) for inner in walk.regions(op)]
        ordered = ordered or orders_threads(op) or any(ends)
    return ordered


def only_tiles(kernel: ir.Kernel) -> ops.Tiles | None:
    """The kernel's one `cm.tiles`, if nothing else in it has an effect or can tell the grid."""
    loops = [op for op in walk.walk(kernel.body) if isinstance(op, ops.Tiles)]
    outside = [op for op in kernel.body if not isinstance(op, ops.Tiles)]
    private = ops.FragmentFill | ops.FragmentLoad | ops.CheckIndex | ops.Assert
    if (
        len(loops) != 1
        or returns_early(kernel)
        or not all(op.traits.removable or isinstance(op, private) for op in walk.walk(outside))
        or any(
            getattr(op, "coordinate", "thread_id") != "thread_id" for op in walk.walk(kernel.body)
        )
    ):
        return None
    return loops[0]


def dependents(part: ops.Region, seeds: Iterable[ir.Value]) -> set[int]:
    """The values and variables that may change with `seeds`."""
    found, before = _ids(seeds), -1

    def spread(region: ops.Region, steered: bool) -> None:
        for op in region:
            changes = steered or not found.isdisjoint(_ids(walk.uses(op)))
            if changes and not isinstance(op, ops.Tiles):
                found.update(_defined(op))
            for inner in walk.regions(op):
                spread(inner, steered if isinstance(op, ops.Pipeline) else changes)

    while before < len(found):
        before = len(found)
        spread(part, False)
    return found


def is_even(part: ops.Region, tiles: ops.Tiles) -> bool:
    """Whether the steps that the pipelines take do not depend on the tile."""
    moving = [
        corner
        for corner, extent, size in zip(tiles.corner, tiles.shape, tiles.tile)
        if not (isinstance(extent, ir.Const) and extent.number <= size)
    ]
    varying = dependents(part, moving)
    for op in walk.walk(part):
        deciding: Iterable[object] = ()
        if isinstance(op, ops.Pipeline):
            deciding = op.a.source.shape[1], op.b.source.shape[0]
        elif op.traits.regions:
            deciding = walk.uses(op)
        if any(isinstance(x, ir.Value) and x.id in varying for x in deciding):
            return False
    return True


def is_steady(view: ir.View, varying: set[int]) -> bool:
    corner = view.origin.corner if view.origin else ()
    parts = (view.offset, view.guard, *view.shape, *corner)
    return not any(isinstance(x, ir.Value) and x.id in varying for x in parts)

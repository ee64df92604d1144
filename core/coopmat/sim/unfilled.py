"""Finds fragments that are used before anything was put in them."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from coopmat import ir
from coopmat.dtypes import boolean
from coopmat.errors import SimulationError
from coopmat.ir import Fragment, ops, walk

CAUSE = "is used before it was filled"
HINT = "Make it with Fragment.full or Fragment.load, or fill it on every path that leads here."


def _used(op: ops.AnyOp) -> list[Fragment]:
    """Those whose cells `op` needs. A copy needs none: it hands on that they are missing."""
    if op.traits.lowered or isinstance(op, ops.FragmentCast):
        return []
    if isinstance(op, ops.FragmentMap):
        shown = any(isinstance(inner, ops.Probe) for inner in walk.walk(op.function.body))
        return [] if shown else list(op.sources)
    if isinstance(op, ops.FragmentReduce | ops.FragmentTranspose):
        return [op.source]
    if isinstance(op, ops.FragmentFill | ops.FragmentLoad | ops.FragmentPack):
        return []
    return [used for used in walk.uses(op) if isinstance(used, Fragment)]


def _filled(op: ops.AnyOp) -> list[Fragment]:
    return [x for x in walk.writes(op) if isinstance(x, Fragment) and x not in _used(op)]


def _cause(fragment: Fragment) -> str:
    return f"the fragment {fragment.name} {CAUSE}"


def refuse_never_filled(kernel: ir.Kernel) -> None:
    """Raises if the kernel uses a fragment that no path fills. This needs no launch."""
    everything = list(walk.walk(kernel.body))
    copies = [op for op in everything if isinstance(op, ops.FragmentCast)]
    filled = {x for op in everything if not isinstance(op, ops.FragmentCast) for x in _filled(op)}
    while more := {op.fragment for op in copies if op.source in filled} - filled:
        filled |= more
    for op in everything:
        for fragment in _used(op):
            if fragment not in filled:
                raise SimulationError(_cause(fragment), op.location, HINT)


def _doubts(region: ops.Region, sure: set[Fragment], found: set[Fragment]) -> set[Fragment]:
    """Adds to `found` those that may be read unfilled. Gives those surely filled at the end."""
    sure = set(sure)
    for op in region:
        found.update(set(_used(op)) - sure)
        if isinstance(op, ops.FragmentCast) and op.source not in sure:
            found.add(op.source)
            sure.discard(op.fragment)
        else:
            sure.update(_filled(op))
        ends = [_doubts(getattr(op, name), sure, found) for name in op.traits.regions]
        if ends:  # a loop may run no turn at all
            sure = ends[0] & (ends[1] if isinstance(op, ops.If) else sure)
    return sure


def with_checks(kernel: ir.Kernel) -> ir.Kernel:
    """`kernel`, where each fragment that is in doubt has a flag, which is asserted at its uses."""
    doubtful: set[Fragment] = set()
    _doubts(kernel.body, set(), doubtful)
    if not doubtful:
        return kernel
    ids = itertools.count(-1, -1)  # a kernel's own are never negative
    flags = {x: ir.Variable(next(ids), "filled", boolean) for x in doubtful}

    def checked(region: ops.Region) -> ops.Region:
        out: list[Any] = []

        def is_filled(fragment: Fragment | None) -> ir.Operand:
            if fragment not in flags:
                return ir.const(True, boolean)
            out.append(ops.Read(value := ir.Value(next(ids), boolean), flags[fragment]))
            return value

        for op in region:
            for fragment in filter(flags.__contains__, _used(op)):
                out.append(ops.Assert(is_filled(fragment), _cause(fragment), location=op.location))
            for fragment in filter(flags.__contains__, _filled(op)):
                source = op.source if isinstance(op, ops.FragmentCast) else None
                out.append(ops.Write(flags[fragment], is_filled(source)))
            inner: dict[str, Any] = {name: checked(getattr(op, name)) for name in op.traits.regions}
            out.append(dataclasses.replace(op, **inner) if inner else op)
        return tuple(out)

    cleared = (ops.Write(flag, ir.const(False, boolean)) for flag in flags.values())
    return dataclasses.replace(kernel, body=(*cleared, *checked(kernel.body)))

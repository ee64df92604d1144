"""Reading ops by their declared traits, so that no pass keeps a list of kinds of op."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from coopmat.ir.ops import AnyOp, Compute, Region, Scaling, Stage
from coopmat.ir.values import Fragment, Memory, Value, Variable, View

Entity = Value | Variable | Memory | Fragment
_ENTITIES = frozenset({Value, Variable, Memory, Fragment})


def operand_fields(op: Any) -> tuple[str, ...]:
    """The fields of an op that are neither what it defines nor its regions."""
    return _operand_fields(op.__class__)


@functools.cache
def _operand_fields(kind: Any) -> tuple[str, ...]:
    skipped = {"op", "location", *kind.traits.results, *kind.traits.binds, *kind.traits.regions}
    return tuple(field.name for field in dataclasses.fields(kind) if field.name not in skipped)


def uses(op: AnyOp) -> list[Entity]:
    """Everything that `op` names outside its regions, whether it reads or writes it."""
    if type(op) is Compute:  # as most are
        return [arg for arg in op.args if type(arg) is Value]
    return _entities([getattr(op, name) for name in operand_fields(op)])


def results(op: AnyOp) -> list[Entity]:
    if type(op) is Compute:
        return [op.out]
    return _entities([getattr(op, name) for name in op.traits.results])


def writes(op: AnyOp) -> list[Entity]:
    found = _entities([getattr(op, name) for name in op.traits.writes])
    return [entity for entity in found if not isinstance(entity, Value)]


def regions(op: AnyOp) -> list[Region]:
    function = getattr(op, "function", None)
    return [function.body] if function else [getattr(op, name) for name in op.traits.regions]


def walk(region: Iterable[AnyOp]) -> Iterator[AnyOp]:
    """Every op in `region` and below it, in program order."""
    for op in region:
        yield op
        for inner in () if type(op) is Compute else regions(op):
            yield from walk(inner)


def _entities(items: Iterable[Any]) -> list[Entity]:
    found = []
    for item in items:
        kind = type(item)
        if kind in _ENTITIES:
            found.append(item)
        elif kind is tuple:
            found += _entities(item)
        elif kind is View:
            found += _entities((item.memory, item.offset, item.shape, item.strides, item.guard))
            if origin := item.origin:
                found += _entities((origin.shape, origin.strides, origin.corner))
        elif kind is Stage:
            found += _entities((item.source,))
        elif kind is Scaling:
            found += _entities((item.view,))
    return found

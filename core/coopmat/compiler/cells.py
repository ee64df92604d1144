"""A user's function of one cell, in the form that lowerings call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from coopmat.compiler.dead_code import remove_dead_code
from coopmat.ir import Expr, Value, ops, walk

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


class CellFunction:
    """Each call writes the function's body out once more."""

    def __init__(self, lowering: Lowering, function: ops.CellFunction) -> None:
        self._lowering = lowering
        self._function = function
        self._body = remove_dead_code(function.body, function.result)
        self.is_identity = not self._body and function.result is function.cells[0]
        used = [function.result, *(u for op in walk.walk(self._body) for u in walk.uses(op))]
        ids = {item.id for item in used if isinstance(item, Value)}
        self.probes = any(isinstance(op, ops.Probe) for op in walk.walk(self._body))
        self.uses_position = not ids.isdisjoint({function.row.id, function.col.id})

    def __call__(
        self, cells: Sequence[Expr], row: Expr, col: Expr, wanted: Expr | None = None
    ) -> Expr:
        """Where `wanted` is false the result is dropped, and `_own_loads` are not made."""
        b, function, location = self._lowering, self._function, self._lowering.location
        for parameter, given in zip(
            (*function.cells, function.row, function.col), (*cells, row, col)
        ):
            b.bind(parameter, given)
        for op in self._body:
            if wanted is not None and isinstance(op, ops.Load) and op.out.id in self._own_loads:
                guard = Value(-op.out.id - (1 << 32), op.guard.dtype)  # an id that nothing else has
                b.bind(guard, b.get(op.guard) & wanted)
                op = dataclasses.replace(op, guard=guard)
            b.lower((op,))
        b.location = location
        return b.get(function.result)

    @property
    def loads_for_each_cell(self) -> bool:
        return bool(self._own_loads)

    @functools.cached_property
    def _own_loads(self) -> set[int]:
        """Loads by both row and column, whose values go only into arithmetic.

        Such a load may be of the very cell that is being stored. Made for a cell that poses as
        another, it would race with the thread that stores that one.
        """
        position = {self._function.row.id, self._function.col.id}
        sources = {x: {x} for x in position}
        found: set[int] = set()
        for op in walk.walk(self._body):
            given = {x for used in walk.uses(op) for x in sources.get(used.id, ())}
            if not isinstance(op, ops.Compute):
                found -= given
            if isinstance(op, ops.Load) and position <= given:
                found.add(op.out.id)
                given.add(op.out.id)
            sources |= {result.id: given for result in walk.results(op)}
        return found

    def joined(self, x: Expr, y: Expr) -> Expr:
        """A reduction's function of two cells, or of two vectors element by element."""
        b, function, width = self._lowering, self._function, x.width
        steps = [
            op
            for op in self._body
            if isinstance(op, ops.Compute)
            and op.opcode != "pick"
            and all(item.width == 1 for item in (op.out, *op.args))
        ]
        if len(steps) < len(self._body):  # it branches or reads, so each element has its own turn
            return b.pick([self([x[i], y[i]], b.expr(0), b.expr(0)) for i in range(width)])
        for parameter, given in zip(function.cells, (x, y)):
            b.bind(parameter, given)
        for op in steps:
            args = tuple(b.expr(b.get(arg), width=width).operand for arg in op.args)
            b.bind(op.out, b.compute(op.opcode, args, op.out.dtype, width))
        return b.expr(b.get(function.result), width=width)

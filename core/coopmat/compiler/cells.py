"""A user's function of one cell, in the form that lowerings call."""

from __future__ import annotations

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

    def __call__(self, cells: Sequence[Expr], row: Expr, col: Expr) -> Expr:
        b, function, location = self._lowering, self._function, self._lowering.location
        for parameter, given in zip(
            (*function.cells, function.row, function.col), (*cells, row, col)
        ):
            b.bind(parameter, given)
        b.lower(self._body)
        b.location = location
        return b.get(function.result)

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

"""A user's function of one cell, in the form that lowerings call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from coopmat.ir import Expr, Value, ops, walk

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


class CellFunction:
    """Each call writes the function's body out once more."""

    def __init__(self, lowering: Lowering, function: ops.CellFunction) -> None:
        self._lowering = lowering
        self._function = function
        used = [function.result, *(u for op in walk.walk(function.body) for u in walk.uses(op))]
        ids = {item.id for item in used if isinstance(item, Value)}
        self.uses_position = not ids.isdisjoint({function.row.id, function.col.id})

    def __call__(self, cells: Sequence[Expr], row: Expr, col: Expr) -> Expr:
        b, function, location = self._lowering, self._function, self._lowering.location
        for parameter, given in zip(
            (*function.cells, function.row, function.col), (*cells, row, col)
        ):
            b.bind(parameter, given)
        b.lower(function.body)
        b.location = location
        return b.get(function.result)

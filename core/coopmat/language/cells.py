"""The user's functions of one cell of a fragment: maps, epilogues and reductions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import Expr, ops, walk
from coopmat.ir.builder import SCALARS
from coopmat.language.context import current


def arity(function: Callable[..., Any]) -> int:
    """How many positional arguments `function` cannot do without."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions do not say, and are taken to be like `float`
        return 1
    return sum(
        parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        for parameter in parameters
    )


def cell_value(value: Any, dtype: DType) -> Expr:
    if not isinstance(value, SCALARS) or getattr(value, "width", 1) > 1:
        raise KernelError(f"a fragment is filled with one number, not {value!r}")
    return current().expr(value, dtype)


def by_arity(function: Callable[..., Any]) -> Callable[[list[Expr], Expr, Expr], Any]:
    count = 3 if arity(function) > 1 else 1
    return lambda cells, row, col: current().call(function, *(cells[0], row, col)[:count])


def cell_function(
    types: Sequence[DType], function: Callable[[list[Expr], Expr, Expr], Any]
) -> ops.CellFunction:
    """Traces `function(cells, row, col)`, on a cell of each type."""
    b = current()
    cells = [b.value(dtype) for dtype in types]
    row, col, location = b.value(b.index), b.value(b.index), b.location
    with b.region() as body:
        result = function([b.expr(cell) for cell in cells], b.expr(row), b.expr(col))
        b.location = location
        if not isinstance(result, SCALARS) or getattr(result, "width", 1) > 1:
            raise KernelError(f"a function of a cell must return one number, not {result!r}")
        returned = b.expr(result).operand
    # It runs any number of times for a cell, and in lanes that may have diverged.
    for op in walk.walk(body):
        if op.traits.orders_memory or not op.traits.lowered or isinstance(op, ops.Shuffle):
            cause = "a function of a cell may compute and read, but not write or synchronise"
            raise KernelError(cause, op.location)
    return ops.CellFunction(tuple(cells), row, col, tuple(body), returned)

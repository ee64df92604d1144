"""Operations along the rows and columns of a fragment, whatever its layout.

The values of an m x n fragment's rows are an m x 1 fragment, and those of its columns a 1 x n one.
Arithmetic broadcasts them as NumPy does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from coopmat import dtypes
from coopmat.capability import MmaSpec
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import ops
from coopmat.language.cells import cell_function, cell_value
from coopmat.language.context import current
from coopmat.language.fragment import Fragment, combine
from coopmat.language.math import exp, maximum, where
from coopmat.layout import Role, Shape


def _fragment(item: Any, user: str) -> Fragment:
    if not isinstance(item, Fragment):
        raise KernelError(f"{user} needs a fragment, not {item!r}")
    return item


def elementwise(
    function: Callable[..., Any], *operands: Any, out: Fragment | None = None
) -> Fragment:
    """`function` of fragments and numbers, cell by cell. `out` may be one of the operands."""
    if not any(isinstance(operand, Fragment) for operand in operands):
        raise KernelError("cm.elementwise needs at least one fragment among its operands")
    into = None if out is None else _fragment(out, "out=")
    return combine(functools.partial(current().call, function), operands, into)


def reduce(
    fragment: Fragment, function: Callable[[Any, Any], Any], axis: int, identity: Any
) -> Fragment:
    """Folds each row (`axis=1`) or column (`axis=0`) to one value, of at least 32 bits.

    Cells meet in any order, so `function` must be associative and commutative. `identity` is the
    value that it ignores, such as 0 for a sum: padding counts as that.
    """
    b, (rows, cols) = current(), _fragment(fragment, "a reduction").shape
    if type(axis) is not int or axis not in (0, 1):
        raise KernelError(f"the axis of a reduction is 0 or 1, not {axis!r}")
    dtype = dtypes.accumulator(fragment.dtype)
    result = Fragment(fragment.role, *((rows, 1) if axis else (1, cols)), dtype)

    def joined(cells: list[Any], row: Any, col: Any) -> Any:
        return cell_value(b.call(function, *cells), dtype)

    fold = cell_function([result.dtype, result.dtype], joined)
    b.emit(ops.FragmentReduce, result.ir, fragment.ir, axis, cell_value(identity, dtype), fold)
    return result


def _largest(fragment: Fragment, axis: int, seed: Any) -> Fragment:
    dtype = _fragment(fragment, "a maximum").dtype
    found = reduce(fragment, maximum, axis, -math.inf if dtype.is_float else dtype.min)
    return found if seed is None else combine(maximum, [found, seed])


def row_max(fragment: Fragment, seed: Any = None) -> Fragment:
    """The largest of each row and of `seed`, a number or earlier maxima. NaN wins."""
    return _largest(fragment, 1, seed)


def column_max(fragment: Fragment, seed: Any = None) -> Fragment:
    """As `row_max`, for each column."""
    return _largest(fragment, 0, seed)


def row_sum(fragment: Fragment) -> Fragment:
    """The sum of each row, as a fragment of one column and at least 32 bits."""
    return reduce(fragment, operator.add, 1, 0)


def column_sum(fragment: Fragment) -> Fragment:
    """As `row_sum`, for each column."""
    return reduce(fragment, operator.add, 0, 0)


def exp_difference(x: Any, top: Any) -> Any:
    """`exp(x - top)`, but 0 where both are -inf, as in a row that is wholly masked."""

    def function(x: Any, top: Any) -> Any:
        return where(x == -math.inf, 0.0, exp(x - top))

    on_cells = isinstance(x, Fragment) or isinstance(top, Fragment)
    return combine(function, [x, top]) if on_cells else function(x, top)


def transpose(fragment: Fragment, role: Role | None = None) -> Fragment:
    """A new fragment whose rows are this one's columns."""
    rows, cols = _fragment(fragment, "cm.transpose").shape
    result = Fragment(Role(role or fragment.role), cols, rows, fragment.dtype)
    current().emit(ops.FragmentTranspose, result.ir, fragment.ir)
    return result


def gather(
    role: Role, shape: Shape | MmaSpec, function: Callable[[Any, Any], Any], dtype: DType
) -> Fragment:
    """A fragment of `function(row, col)`, which may index tensors."""
    result = Fragment.full(role, shape, 0, dtype)
    return result.map(lambda _, row, col: current().call(function, row, col), out=result)

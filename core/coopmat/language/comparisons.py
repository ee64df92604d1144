"""Comparisons that Python would answer at once and wrongly, whatever the run-time values."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import Expr
from coopmat.language import habits
from coopmat.language.builtins import is_run_time, truth
from coopmat.language.tensor import Tensor

# fmt: off
_PLAIN: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}
# fmt: on


def compare(kind: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(kind, ast.In | ast.NotIn):
        if is_run_time(left):
            hint = "Use == and or."
            raise KernelError("`in` needs a value that is known at compile time", hint=hint)
        if type(left) is DType and isinstance(right, tuple | list | set):
            right = list(map(_as_ours, right))
    elif isinstance(kind, ast.Eq | ast.NotEq):
        if DType in (type(left), type(right)):
            left, right = _as_ours(left), _as_ours(right)
        for side in (left, right):
            if is_run_time(side) and not isinstance(side, Expr | tuple | list):
                hint = habits.WHOLE_TENSOR if isinstance(side, Tensor) else habits.EACH_CELL
                raise KernelError(f"cannot compare {side!r} as a whole", hint=hint)
        if type(left) is type(right) in (tuple, list) and is_run_time([left, right]):
            return _item_by_item(kind, left, right)
    return _PLAIN[type(kind)](left, right)


def _item_by_item(kind: ast.cmpop, left: Any, right: Any) -> Any:
    """As in `a.shape == b.shape`."""
    unequal = isinstance(kind, ast.NotEq)
    if len(left) != len(right):
        return unequal
    each = [truth(compare(kind, *pair)) for pair in zip(left, right)]
    return functools.reduce(operator.or_ if unequal else operator.and_, each)


def _as_ours(item: Any) -> Any:
    """So that `x.dtype == np.float16` is not always false."""
    is_type = isinstance(item, type) and issubclass(item, np.generic)
    is_torchs = f"{type(item).__module__}.{type(item).__name__}" == "torch.dtype"
    return dtypes.as_dtype(item) if is_type or is_torchs or isinstance(item, np.dtype) else item

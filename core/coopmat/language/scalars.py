"""Numbers and short vectors that one thread holds."""

from __future__ import annotations

import math
from typing import Any

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import Expr
from coopmat.language.context import current
from coopmat.language.tensor import Tensor


def convert(value: Any, dtype: DType, saturate: bool = False) -> Expr:
    b = current()
    if not saturate:
        return b.expr(value, dtype)
    return _saturated(b.expr(value), dtype)


def real(value: Any) -> Expr:
    """As the float that arithmetic on it is done in."""
    b = current()
    return b.expr(value, b.meet(value, 0.0))


def _saturated(value: Expr, dtype: DType) -> Expr:
    b = value.builder
    if value.dtype.is_float and dtype.is_float:  # even a wider type has an infinity to keep out of
        value = value.to(dtype) if dtype is dtypes.f64 else value
        return b.min(b.max(value, dtype.min), dtype.max).to(dtype)
    if dtype.holds(value.dtype) or value.dtype.is_float:
        return value.to(dtype)  # a float saturates by itself on its way to an integer
    low, high = max(dtype.min, value.dtype.min), min(dtype.max, value.dtype.max)
    if low == int(low) and high == int(high):
        return b.min(b.max(value, int(low)), int(high)).to(dtype)
    # No integer stands for such an end, and clamping in a float would round twice.
    inside = b.select(value < math.ceil(low), b.expr(low, dtype), value.to(dtype))
    return b.select(value > math.floor(high), b.expr(high, dtype), inside)


def bitcast(value: Any, dtype: DType) -> Expr:
    """The same bits as another type. A vector's width changes if the item size does."""
    return current().expr(value).bitcast(dtypes.as_dtype(dtype))


def vector(*values: Any) -> Expr:
    """Numbers and vectors laid end to end. Arithmetic on a vector works on each element."""
    b = current()
    if not values:
        raise KernelError("a vector needs at least one element")
    dtype = b.meet(*values)
    return b.pick([b.expr(value, dtype) for value in values])


def load_vector(view: Tensor, width: int, fill: Any = 0) -> Expr:
    """The first `width` elements of a 1-dimensional view. Past its end lies `fill`."""
    b, (extent, stride) = current(), _line(view, "cm.load_vector")
    if not isinstance(width, int) or width < 1:
        raise KernelError(f"a vector's width is a positive compile-time integer, not {width!r}")
    if stride.constant == 1:
        return b.load(view.memory, view.offset, width, view.guard, fill, extent)
    cells = [(view.offset + i * stride, view.guard & (i < extent)) for i in range(width)]
    return b.pick([b.load(view.memory, at, 1, inside, fill) for at, inside in cells])


def store_vector(view: Tensor, value: Any) -> None:
    b, (extent, stride) = current(), _line(view, "cm.store of a vector")
    value, memory = b.expr(value), view.writable().memory
    if stride.constant == 1:
        b.store(memory, view.offset, value, view.guard, extent)
        return
    for i in range(value.width):
        b.store(memory, view.offset + i * stride, value[i], view.guard & (i < extent))


def _line(view: Any, user: str) -> tuple[Expr, Expr]:
    if not isinstance(view, Tensor) or view.ndim != 1:
        raise KernelError(f"{user} needs a 1-dimensional tensor, not {view!r}")
    return current().expr(view.shape[0]), current().expr(view.strides[0])

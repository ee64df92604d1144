"""Looking inside a kernel: `print` and `breakpoint()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from coopmat import dtypes
from coopmat.capability import Target
from coopmat.ir import Expr, ops
from coopmat.language.context import current
from coopmat.language.fragment import Fragment
from coopmat.language.tensor import Tensor


def printable(number: Expr, target: Target) -> Expr:
    """Widened, so that an emitter has three formats to know."""
    dtype = number.dtype
    wide = dtypes.f64 if dtype.is_float else dtypes.u64 if dtype is dtypes.u64 else dtypes.i64
    return number.to(dtypes.accumulator(dtype) if wide in target.missing_types else wide)


def show_cells(key: str | int, fragment: Fragment) -> None:
    """Hands each cell to the simulator, wherever the target keeps it."""
    b = current()

    def show(x: Expr, row: Expr, col: Expr) -> Expr:
        value = x.to(dtypes.accumulator(x.dtype))
        cell = row.operand, col.operand, value.operand
        with b.region() as inside:
            b.emit(ops.Probe, "cell", (key, fragment.ir.name, *fragment.shape, *cell))
        b.emit(ops.If, (row < fragment.shape[0]) & (col < fragment.shape[1]), tuple(inside))
        return x

    fragment.map(show)


def kernel_breakpoint(names: Mapping[str, Any]) -> None:
    b = current()
    for name, item in names.items():
        if not name.isidentifier():
            continue
        if isinstance(item, list) and item and all(isinstance(x, Expr) for x in item):
            item = b.pick([b.expr(x, item[0].dtype) for x in item])  # a lane's registers
        if isinstance(item, Fragment):
            show_cells(name, item)
        elif isinstance(item, Expr | float) or (isinstance(item, int) and abs(item) < 1 << 31):
            b.emit(ops.Probe, "value", (name, b.expr(item).operand))
        elif isinstance(item, Tensor) and item.memory.space != "stage" and not item.memory.packed:
            sizes = (b.expr(x, b.index).operand for x in (item.offset, *item.shape, *item.strides))
            b.emit(ops.Probe, "tensor", (name, item.memory, *sizes))
    b.emit(ops.Probe, "stop", ())

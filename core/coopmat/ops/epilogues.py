"""Refuses an epilogue whose bias or scales are too short, which a device would read as zeros."""

from __future__ import annotations

import functools
from typing import Any

from coopmat.errors import ArgumentError
from coopmat.ir import Kernel, Operand, ops, walk
from coopmat.runtime.variant import Variant


def check_extents(variant: Variant, arguments: list[Any], rows: int, cols: int) -> None:
    for axis, check in _checks_by_position(variant):
        have, need = variant.value_of(check.extent, arguments), (rows, cols)[axis]
        if have is not None and have < need and rows and cols:
            raise ArgumentError(
                f"the epilogue indexes {check.subject}, which has {have}, "
                f"by each of the result's {need} {('rows', 'columns')[axis]}",
                check.location,
            )


@functools.lru_cache(maxsize=64)
def _checks_by_position(variant: Variant) -> list[tuple[int, ops.CheckIndex]]:
    """Where `row` (axis 0) or `col` (1) is itself an index, for every cell and not in a branch."""
    function = _epilogue(variant.compiled.ir)
    axes: dict[Operand, int] = {}
    for op in function.body:
        for axis, in_tile in enumerate((function.row, function.col)):
            if isinstance(op, ops.Compute) and in_tile in op.args:  # the tile's corner is added
                axes[op.out] = axis
    checks = [op for op in function.body if isinstance(op, ops.CheckIndex)]
    return [(axes[check.index], check) for check in checks if check.index in axes]


def _epilogue(kernel: Kernel) -> ops.CellFunction:
    stores = (op for op in walk.walk(kernel.body) if isinstance(op, ops.FragmentStore))
    return next(store.function for store in stores if store.function)

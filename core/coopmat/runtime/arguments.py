"""The types of a launch's arguments, which select the compiled kernel."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from coopmat import dtypes
from coopmat.capability import Target
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.language.signature import ALIGNMENT, NARROW_LIMIT, Known, ScalarType, TensorType
from coopmat.layout import Grid
from coopmat.runtime.array import Array, is_array

NUMBERS = (int, float, np.number, np.bool_)


def tensor_type(array: Array, target: Target) -> TensorType:
    layout = array.shape, array.strides, array.dtype, array.packed, array.address % ALIGNMENT
    return _tensor_type(*layout, "any_alignment" not in target.features)


@functools.lru_cache(maxsize=4096)
def _tensor_type(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DType,
    packed: bool,
    address: int,
    alignment_matters: bool,
) -> TensorType:
    def known(number: int, step: int) -> Known:
        if number == 1:
            return Known.ONE
        return Known.ALIGNED if alignment_matters and number % step == 0 else Known.NOTHING

    array = Array(address, shape, strides, dtype, None, packed=packed)
    step = ALIGNMENT * 8 // array.bits
    return TensorType(
        dtype,
        tuple(known(extent, ALIGNMENT) for extent in shape),
        tuple(Known.ZERO if n == 1 else known(stride, step) for n, stride in zip(shape, strides)),
        aligned=alignment_matters and array.base % ALIGNMENT == address == 0,
        backwards=any(stride < 0 and n != 1 for n, stride in zip(shape, strides)),
        wide=max(array.span_bytes * 8 // array.bits, math.prod(filter(None, shape)))
        >= NARROW_LIMIT,
        packed=packed,
        whole_bytes=packed and all(s == 1 or s % 2 == 0 for n, s in zip(shape, strides) if n != 1),
    )


def describe(target: Target, item: Any) -> TensorType | None:
    return tensor_type(Array.of(item), target) if is_array(item) else None


def scalar_type(name: str, number: Any) -> ScalarType:
    if isinstance(number, np.generic):
        return ScalarType(dtypes.as_dtype(number.dtype))
    if isinstance(number, bool):
        return ScalarType(dtypes.boolean)
    if isinstance(number, float):
        return ScalarType(float)
    if not dtypes.i64.min <= number <= dtypes.i64.max:
        raise ArgumentError(f"{name}={number} does not fit in 64 bits")
    return ScalarType(int, wide=abs(number) >= NARROW_LIMIT)


def grid_of(grid: Any, target: Target) -> Grid:
    given = grid if isinstance(grid, tuple | list) else (grid,)
    if not 1 <= len(given) <= 3 or not all(hasattr(n, "__index__") and n >= 0 for n in given):
        raise ArgumentError(f"a grid is one to three integers that are not negative, not {grid!r}")
    x, y, z = (*map(operator.index, given), 1, 1)[:3]
    if any(map(operator.gt, (x, y, z), target.max_grid)) or x * y * z >= NARROW_LIMIT:
        raise ArgumentError(
            f"the grid {grid} is too large: {target} takes {target.max_grid} at most, "
            f"and fewer than {NARROW_LIMIT:,} blocks in all",
            hint="Give each block more work. cm.tiles does so by itself.",
        )
    return x, y, z


def most_blocks(target: Target) -> int:
    """The largest grid of one axis."""
    return min(target.max_grid[0], NARROW_LIMIT - 1)


def is_fixed(grid: Any) -> bool:
    """Whether a grid can be part of a key. A tensor could change in place, and keep its hash."""
    return all(isinstance(n, NUMBERS) for n in (grid if isinstance(grid, tuple) else (grid,)))


def check_block(warps: Any, stages: Any, target: Target) -> None:
    most = target.max_threads // target.lanes
    if type(warps) is not int or not 1 <= warps <= most:
        raise ArgumentError(f"a block on {target} has 1 to {most} warps, not {warps!r}")
    if stages is not None and (type(stages) is not int or not 1 <= stages <= 16):
        raise ArgumentError(f"a pipeline has 1 to 16 stages, not {stages!r}")


@functools.lru_cache(maxsize=1024)
def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether two indices name one element."""
    axes = sorted((abs(stride), n) for n, stride in zip(shape, strides) if n > 1)
    reach, tangled = 0, 0
    for position, (stride, n) in enumerate(axes):
        tangled = position + 1 if stride <= reach else tangled
        reach += stride * (n - 1)
    if not tangled or 0 in shape:
        return False
    # Axes that interleave need not collide. Count if that is quick, and otherwise assume so.
    if math.prod(n for _, n in axes[:tangled]) > 1 << 22:
        return True
    offsets = functools.reduce(
        np.add.outer, [np.arange(n) * stride for stride, n in axes[:tangled]]
    )
    return bool(np.unique(offsets).size < offsets.size)

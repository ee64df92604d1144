"""The warp-wide matrix operations, on arrays `[block, warp, lane, element]`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from coopmat.capability import MmaSpec
from coopmat.ir.opcodes import convert
from coopmat.layout import Layout, Role
from coopmat.sim.engine import Engine
from coopmat.sim.memory import Array, Region


@functools.cache
def _indices(layout: Layout) -> tuple[Array, Array]:
    """For each cell, the first slot that holds it; and for each slot, its cell."""
    cols = layout.shape[1]
    known = layout.model_copy(update={"opaque": None})  # the stand-in for a hidden one
    slots = [cell[0] * cols + cell[1] if cell else -1 for lane in known.cells() for cell in lane]
    cells, holders = np.unique(slots, return_index=True)
    return holders[cells >= 0], np.array(slots)


def to_matrix(layout: Layout, registers: Array) -> Array:
    flat = registers.reshape(*registers.shape[:-2], -1)
    return flat.take(_indices(layout)[0], -1).reshape(*flat.shape[:-1], *layout.shape)


def to_registers(layout: Layout, matrix: Array) -> Array:
    flat = matrix.reshape(*matrix.shape[:-2], -1)
    return flat.take(_indices(layout)[1], -1).reshape(*flat.shape[:-1], layout.lanes, -1)


def operand(spec: MmaSpec, role: Role, registers: Array, scales: Array | None = None) -> Array:
    """A or B as a matrix of f64 or i64, times its scales."""
    wide: Any = np.float64 if spec.acc.is_float else np.int64
    cells = to_matrix(spec.layout(role), registers)
    cells = (
        _widened(cells.dtype).take(cells.view(np.uint16)) if cells.dtype == np.float16 else cells
    )
    cells = cells.astype(wide, copy=False)
    if spec.scales and scales is not None:
        factors = to_matrix(spec.scales.layouts[role], scales).astype(wide)
        cells = cells * factors.repeat(spec.k // spec.scales.count, -1 if role is Role.A else -2)
    return cells


@functools.cache
def _widened(dtype: np.dtype[Any]) -> Array:
    """Every value of a 16-bit type. Looking one up is quicker than NumPy's conversion."""
    return np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float64)


def multiply_add(
    engine: Engine, spec: MmaSpec, mask: Array, a: Array, b: Array, acc: Array
) -> Array:
    """The accumulator's new matrix. Unless it is bit-exact, the sum is rounded once."""
    total = engine.multiply_add(spec, a, b, acc.astype(a.dtype), mask)
    if spec.saturating:
        total = total.clip(spec.acc.min, spec.acc.max)
    return convert(total, spec.acc)


def load_matrices(
    engine: Engine, region: Region, offsets: Array, count: int, transposed: bool, mask: Array
) -> Array:
    """`count` 32-bit words for each thread, as `ops.LoadMatrix` describes."""
    engine.whole_warps(mask, "a load of matrices")
    gives_row = mask & (engine.thread_id % engine.lanes < 8 * count)
    rows = engine.by_warp(engine.load(region, offsets, np.uint16, 8, gives_row, 16))
    matrices = rows[:, :, : 8 * count].reshape(*rows.shape[:2], count, 8, 8)
    if transposed:
        matrices = matrices.swapaxes(-1, -2)
    words = np.ascontiguousarray(matrices).view(np.uint32).reshape(*rows.shape[:2], count, 32)
    return np.ascontiguousarray(words.swapaxes(-1, -2)).reshape(*engine.shape, count)


def store_matrices(
    engine: Engine, region: Region, offsets: Array, words: Array, transposed: bool, mask: Array
) -> None:
    """The reverse of `load_matrices`."""
    engine.whole_warps(mask, "a store of matrices")
    count = words.shape[-1]
    by_matrix = np.ascontiguousarray(engine.by_warp(words).swapaxes(-1, -2))
    matrices = by_matrix.view(np.uint16).reshape(*by_matrix.shape[:3], 8, 8)
    if transposed:
        matrices = matrices.swapaxes(-1, -2)
    rows = np.tile(matrices, (4 // count, 1, 1)).reshape(*engine.shape, 8)
    engine.store(region, offsets, rows, mask & (engine.thread_id % engine.lanes < 8 * count), 16)


def _lines(
    engine: Engine, layout: Layout, offsets: Array, stride: Array, axis: int, mask: Array
) -> Iterator[tuple[Array, Array, int]]:
    """The byte offsets, mask and alignment for a warp's lanes to take a row or column each."""
    rules = layout.opaque
    assert rules
    engine.whole_warps(mask, "a load or store of a fragment")
    pitch = stride.astype(np.int64) * rules.dtype.bits // 8
    if (wrong := mask & (pitch % rules.stride_align != 0)).any():
        engine.fail(
            f"the stride of this fragment must be a multiple of {rules.stride_align} bytes", wrong
        )
    for first in range(0, layout.shape[1 - axis], engine.lanes):
        line = first + engine.thread_id % engine.lanes
        yield (
            offsets + line * pitch,
            mask & (line < layout.shape[1 - axis]),
            min(rules.align, rules.stride_align),
        )


def load_opaque(
    engine: Engine,
    region: Region,
    layout: Layout,
    offsets: Array,
    stride: Array,
    axis: int,
    mask: Array,
) -> Array:
    """What `ops.OpaqueLoad` gives, from byte offsets."""
    assert layout.opaque
    dtype = layout.opaque.dtype
    size = layout.shape[axis] * dtype.bits // 8
    engine.load(region, offsets, np.uint8, 1, mask, layout.opaque.align)
    parts = [
        engine.by_warp(engine.load(region, at, np.uint8, size, threads, align))
        for at, threads, align in _lines(engine, layout, offsets, stride, axis, mask)
    ]
    data = np.concatenate(parts, 2)[:, :, : layout.shape[1 - axis]]
    if dtype.bits == 4:
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:3], -1)
    cells = np.ascontiguousarray(data).view(dtype.numpy)
    return to_registers(layout, cells if axis else cells.swapaxes(-1, -2)).reshape(
        *engine.shape, -1
    )


def store_opaque(
    engine: Engine,
    region: Region,
    layout: Layout,
    offsets: Array,
    stride: Array,
    axis: int,
    mask: Array,
    values: Array,
) -> None:
    cells = to_matrix(layout, engine.by_warp(values))
    lines = cells if axis else cells.swapaxes(-1, -2)
    for turn, (at, threads, align) in enumerate(
        _lines(engine, layout, offsets, stride, axis, mask)
    ):
        mine = lines[:, :, (turn * engine.lanes + np.arange(engine.lanes)) % lines.shape[2]]
        engine.store(region, at, mine.reshape(*engine.shape, -1), threads, align)

"""The warp-wide matrix operations, on arrays `[block, warp, lane, element]`."""

from __future__ import annotations

import functools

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
    slots = [cell[0] * cols + cell[1] if cell else -1 for lane in layout.cells() for cell in lane]
    cells, holders = np.unique(slots, return_index=True)
    return holders[cells >= 0], np.array(slots)


def to_matrix(layout: Layout, registers: Array) -> Array:
    flat = registers.reshape(*registers.shape[:-2], -1)
    return flat[..., _indices(layout)[0]].reshape(*flat.shape[:-1], *layout.shape)


def to_registers(layout: Layout, matrix: Array) -> Array:
    flat = matrix.reshape(*matrix.shape[:-2], -1)
    return flat[..., _indices(layout)[1]].reshape(*flat.shape[:-1], layout.lanes, -1)


def multiply_add(spec: MmaSpec, a: Array, b: Array, acc: Array) -> Array:
    """The accumulator's new registers. The sum is taken in f64 or i64, and rounded once."""
    wide = np.float64 if spec.acc.is_float else np.int64
    lhs, rhs, total = (to_matrix(spec.layout(r), x).astype(wide) for r, x in zip(Role, (a, b, acc)))
    return to_registers(spec.layout(Role.ACC), convert(total + lhs @ rhs, spec.acc))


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

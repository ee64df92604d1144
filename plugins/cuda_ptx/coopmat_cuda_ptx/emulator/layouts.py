"""Which cell of a matrix each lane holds in each element of its registers.

These are the formulas of the PTX ISA's sections "Matrix Fragments for mma.*". They share nothing
with the plugin's instruction table, so that running a kernel here checks that table.
"""

from __future__ import annotations

import functools
import zlib
from typing import NamedTuple

import numpy as np

from coopmat import Shape
from coopmat_cuda_ptx.emulator.decoder import LANES
from coopmat_cuda_ptx.emulator.scalars import Array


class Layout(NamedTuple):
    shape: tuple[int, int, int]  # independent products in a warp, rows and columns
    cells: Array  # `[lane, element]`: an index into the flattened matrices
    holders: Array  # for each cell, an index into the flattened `cells` that holds it

    @staticmethod
    def of(shape: tuple[int, int, int], cells: Array) -> Layout:
        return Layout(shape, cells, np.unique(cells, return_index=True)[1])

    def gather(self, elements: Array) -> Array:
        """`[block, warp, lane, element]` as `[block, warp, product, row, column]`."""
        flat = elements.reshape(*elements.shape[:2], -1)
        return flat.take(self.holders, 2).reshape(*flat.shape[:2], *self.shape)

    def scatter(self, matrices: Array) -> Array:
        """`[block, warp, ...]` as `[block, thread, element]`."""
        flat = matrices.reshape(*matrices.shape[:2], -1)
        return flat.take(self.cells, 2).reshape(len(flat), -1, self.cells.shape[1])


def extent(role: str, shape: Shape) -> tuple[int, int]:
    return {"a": (shape.m, shape.k), "b": (shape.k, shape.n), "c": (shape.m, shape.n)}[role]


@functools.cache
def mma(role: str, shape: Shape, bits: int) -> Layout:
    """Every `mma` but Volta's. `bits` is the room that an element has in a register.

    A group of four lanes holds a row of A or C, or a column of B. Each lane has a run of it in
    each register (two elements, for C). Further registers go 8 rows down, and then on along k.
    """
    rows, cols = extent(role, shape)
    lane, i = np.ogrid[:LANES, : rows * cols // LANES]
    group, in_group = lane >> 2, lane % 4
    run = 2 if role == "c" else max(32 // bits, 1)
    further, lower = np.divmod(i // run, 1 if role == "b" else shape.m // 8)
    across, along = group + 8 * lower, (4 * further + in_group) * run + i % run
    row, col = (along, across) if role == "b" else (across, along)
    return Layout.of((1, rows, cols), row * cols + col)


@functools.cache
def volta(role: str, form: str) -> Layout:
    """`mma.m8n8k4` on f16. `form` is the major order of A or B, or the type of C.

    Lanes 0-3 and 16-19 compute the first of four products, lanes 4-7 and 20-23 the next.
    """
    rows, cols = extent(role, Shape(8, 8, 4))
    lane, i = np.ogrid[:LANES, : 8 if role == "c" else 4]
    upper = 4 * (lane >= 16)
    row, col = {
        ("a", "row"): (lane % 4 + upper, i),
        ("a", "col"): (i + upper, lane % 4),
        ("b", "row"): (lane % 4, i + upper),
        ("b", "col"): (i, lane % 4 + upper),
        ("c", "f16"): (lane % 4 + upper, i),
        ("c", "f32"): ((lane & 1) + (i & 2) + upper, (i & 4) + (lane & 2) + (i & 1)),
    }[role, form]
    return Layout.of((4, rows, cols), ((lane >> 2) % 4 * rows + row) * cols + col)


def scale_lanes(role: str, thread_id: int) -> Array:
    """The lane that gives the scales of each row of A, or of each column of B."""
    if role == "b":
        return 4 * np.arange(8) + thread_id
    lower, group = np.divmod(np.arange(16), 8)
    return np.asarray(4 * group + 2 * thread_id + lower)


@functools.cache
def opaque(role: str, shape: Shape, type_: str, major: str | None, elements: int) -> Layout:
    """A `wmma` fragment. The ISA promises only that equal arguments here give equal layouts."""
    rows, cols = extent(role, shape)
    seed = zlib.crc32(f"{role} {shape.m} {shape.n} {shape.k} {type_} {major}".encode())
    slots = np.random.default_rng(seed).permutation(LANES * elements)
    return Layout.of((1, rows, cols), slots.reshape(LANES, elements) % (rows * cols))


CHUNK = 16  # bytes of shared memory that a swizzle moves as one
# A matrix descriptor has 14 bits each of start, leading offset and stride offset, and a swizzle.
UNUSED_BITS = (1 << 62) - 1 ^ 0x3FFF_3FFF_3FFF


def swizzled(addresses: Array, span: int) -> Array:
    """Where chunks of shared memory go: each line of 128 bytes flips them by its own number."""
    return np.asarray(addresses ^ addresses >> 3 & span - CHUNK) if span else addresses


@functools.lru_cache(maxsize=1024)
def described(descriptor: int, rows: int, k_major: bool) -> Array:
    """The addresses of a `wgmma` operand's chunks, by the ISA's table of canonical layouts.

    They are in the order `[row, half of k]`, or if not `k_major`, `[k, eight rows]`.
    """
    start, leading, stride = ((descriptor >> at & 0x3FFF) * CHUNK for at in (0, 16, 32))
    span = (0, 128, 64, 32)[descriptor >> 62]
    line, chunk = np.ogrid[:rows, :2] if k_major else np.ogrid[:16, : rows // 8]
    if span:
        spans, within = np.divmod(chunk, span // CHUNK)
        offsets = line // 8 * stride + line % 8 * span + spans * leading + within * CHUNK
    else:
        down, across = (stride, leading) if k_major else (leading, stride)
        offsets = line // 8 * down + line % 8 * CHUNK + chunk * across
    return swizzled(start + offsets.ravel(), span)

"""The kernels that put an operand of `cm.matmul` into the form that a GPU multiplies fastest.

Each sees its operand as [..., line, k].
"""

import math
from typing import Any

from coopmat.dtypes import DType, e8m0, f16, f32, i32, u8, u32
from coopmat.language.fragment import cast, store
from coopmat.language.loops import tiles, unroll
from coopmat.language.math import maximum, where
from coopmat.language.scalars import bitcast, load_vector, vector
from coopmat.language.signature import ALIGNMENT, Const
from coopmat.language.tensor import Tensor
from coopmat.language.threads import (
    atomic_exchange,
    lane_id,
    num_warps,
    shuffle_xor,
    thread_id,
    warp_id,
    warp_size,
)
from coopmat.ops.kernels import copy
from coopmat.runtime.kernel import kernel

THREADS = 128
_ALONG_LINES, _ALONG_K = 8, 16  # threads: 32 of them read runs of 128 bytes, and write 64
_RUN, _RUNS_FOR_A_THREAD = 8, 8  # cells that are 16 bytes once they are wide
WIDENED_TILE = _ALONG_LINES * _RUNS_FOR_A_THREAD, _ALONG_K * _RUN
_NAN_SCALE = 0xFF


def turned_tile(dtype: DType, lines: int) -> tuple[int, int]:
    return _ALONG_LINES * lines, _ALONG_K * ALIGNMENT // dtype.itemsize


@kernel
def turn(source: Tensor, out: Tensor, lines: Const) -> None:
    """Copies what is contiguous across k. A thread transposes 16 bytes of that many lines."""
    run, depth = ALIGNMENT // source.dtype.itemsize, source.shape[-1]
    for *outer, top, left in tiles(out.shape, turned_tile(out.dtype, lines)):
        line, k = top + thread_id() % _ALONG_LINES * lines, left + thread_id() // _ALONG_LINES * run
        read = [
            load_vector(source[*outer, line:, min(k + i, depth - 1)], lines) for i in range(run)
        ]
        for i in unroll(lines):
            if line + i < out.shape[-2]:
                store(out[*outer, line + i, k:], vector(*[x[i] for x in read]))


@kernel
def widen(data: Tensor, scales: Tensor, out: Tensor, element: Const, block: Const) -> None:
    """The cells whose bytes are `data`, times their scales, in the type of `out`."""
    per_byte = 8 // element.bits
    for *outer, top, left in tiles(out.shape, WIDENED_TILE):
        first, k = top + thread_id() // _ALONG_K, left + thread_id() % _ALONG_K * _RUN
        lines = [first + i * _ALONG_LINES for i in range(_RUNS_FOR_A_THREAD)]
        read = [(*outer, min(line, out.shape[-2] - 1)) for line in lines]  # all under way at once
        runs = [load_vector(data[*at, k // per_byte :], _RUN // per_byte) for at in read]
        factors = [scales[*at, min(k // block, scales.shape[-1] - 1)] for at in read]
        for line, run, factor in zip(lines, runs, factors):
            if line < out.shape[-2]:
                cells = _decoded(bitcast(run, u32), element) * cast(factor, f32)
                store(out[*outer, line, k:], cast(cells, out.dtype))


def _decoded(words: Any, element: DType) -> Any:
    """As `cast` to f32, in a third of the instructions: two cells at a time, by way of f16.

    With its exponent at the bottom of the wider one, a code is a small multiple of its value.
    """
    spacing, up = 8 // (8 // element.bits), f16.fraction_bits - element.fraction_bits
    sign, both = 1 << element.bits - 1, 0x1_0001

    def pairs(codes: Any) -> Any:
        size = (codes & (sign - 1) * both) << up
        if element.specials == "ones":  # only NaN carries when one is added, and becomes f16's
            size |= size + (both << up) & (sign << up) * both
        return cast(bitcast(size | (codes & sign * both) << 16 - element.bits, f16), f32)

    found = [pairs(words >> shift) for shift in range(0, 16, spacing)]
    cells = vector(*[x[half] for half in range(2 * len(words)) for x in found])
    return cells * 2.0 ** (f16.bias - element.bias)


def f16_exponents(element: DType) -> tuple[int, int]:
    """The least and the greatest power of two that keeps every such cell a normal f16."""
    least = 1 - f16.bias - round(math.log2(element.tiny))
    return max(least, 1 - f16.bias), math.floor(math.log2(f16.max / element.max))


@kernel
def expect_narrow(wanted: Tensor) -> None:
    if thread_id() == 0:
        wanted[0], wanted[1] = 1, 0


@kernel
def rebase(
    cells: Tensor, scales: Tensor, narrow: Tensor, factors: Tensor, wanted: Tensor, block: Const
) -> None:
    """Each e8m0 scale as an f16 in `narrow` times its line's factor. A warp takes a line.

    If that would lose a cell, `wanted` becomes [0, 1].
    """
    (least, greatest), parts = f16_exponents(cells.dtype), scales.shape[-1]
    for *outer, top, _ in tiles(factors.shape, (num_warps(), 1)):
        line = (*outer, top + warp_id())
        if line[-1] < scales.shape[-2]:
            largest = cast(greatest + 1, i32)  # so that the factor is normal
            for part in range(lane_id(), parts, warp_size()):
                code = _code(scales[*line, part])
                largest = maximum(largest, where(code == _NAN_SCALE, 0, code))
            for bit in unroll(warp_size().bit_length() - 1):
                largest = maximum(largest, shuffle_xor(largest, 1 << bit))
            base = largest - greatest
            if lane_id() == 0:
                factors[*line, 0] = _power(base - e8m0.bias)
            for part in range(lane_id(), parts, warp_size()):
                code = _code(scales[*line, part])
                scale = _power(maximum(code - base, least))
                narrow[*line, part] = where(code == _NAN_SCALE, math.nan, scale)
                if code - base < least and _has_a_value(cells[*line, part * block :][:block]):
                    atomic_exchange(wanted, 0, 0)
                    atomic_exchange(wanted, 1, 1)


def _code(scale: Any) -> Any:
    return cast(bitcast(scale, u8), i32)


def _power(exponent: Any) -> Any:
    return bitcast(exponent + f32.bias << f32.fraction_bits, f32)


def _has_a_value(cells: Tensor) -> Any:
    found = cast(0, i32)
    for i in range(cells.shape[0]):
        found |= where(cast(cells[i], f32) != 0, 1, 0)
    return found != 0


ALL = [x.kernel_function for x in (copy, turn, widen, expect_narrow, rebase)]

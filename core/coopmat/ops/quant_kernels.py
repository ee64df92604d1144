"""The kernels behind `cm.quantize` and `cm.Quantized`. A thread takes a whole block of values."""

import math
from typing import Any

from coopmat.dtypes import DType, e4m3, e8m0, f32, f64, i32, i64, u8, u32
from coopmat.language.fragment import cast, store
from coopmat.language.loops import tile_count, tiles, unroll
from coopmat.language.math import maximum, minimum, where
from coopmat.language.scalars import bitcast, load_vector
from coopmat.language.signature import Const
from coopmat.language.tensor import Tensor
from coopmat.language.threads import atomic_max, num_warps, thread_id, warp_size
from coopmat.runtime.array import Array
from coopmat.runtime.device import Device
from coopmat.runtime.kernel import Kernel, kernel

_ROWS, _BLOCKS = 32, 32  # of one tile
_MOST_GRID = 4096
LEAST_E4M3_SCALE = 2.0**-6  # the smallest that has all its digits


def launch(which: Kernel, scales: Array, *args: Any, device: Device, stream: Any) -> None:
    """`scales` has one cell for each block, and at least two axes."""
    grid = min(tile_count(scales.shape, (_ROWS, _BLOCKS)), _MOST_GRID)
    which.launch(scales, *args, grid=grid, warps=4, device=device, stream=stream)


def _each_block(shape: Any, visit: Any) -> None:
    for *outer, top, left in tiles(shape, (_ROWS, _BLOCKS)):
        for i in range(thread_id(), _ROWS * _BLOCKS, num_warps() * warp_size()):
            row, part = top + i // _BLOCKS, left + i % _BLOCKS
            if row < shape[-2] and part < shape[-1]:
                visit((*outer, row), part)


def _largest(sizes: Any) -> Any:
    for _ in unroll(len(sizes).bit_length() - 1):
        sizes = maximum(sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :])
    return sizes


def _size_bits(x: Any) -> Any:
    """The bits without the sign. They are ordered as the sizes are, with NaN above infinity."""
    integer = i64 if x.dtype is f64 else i32
    return bitcast(x, integer) & integer.max


def _infinity_bits(dtype: DType) -> int:
    return 2 * dtype.bias + 1 << dtype.fraction_bits


def _to_power_of_two(x: Any, largest: Any, element: DType, up: bool) -> tuple[Any, Any]:
    """The code of an e8m0 scale, and `x` divided by that scale."""
    digits, bias = x.dtype.fraction_bits, x.dtype.bias
    fraction, exponent = math.frexp(element.max)
    if up:  # this carries into the exponent just if the largest value would be clipped
        largest += (1 << digits) - 1 - int((2 * fraction - 1) * (1 << digits))
    power = minimum(maximum((largest >> digits) - bias - (exponent - 1), -e8m0.bias), e8m0.bias)
    return power + e8m0.bias, x * bitcast(bias - power << digits, x.dtype)


def _to_e4m3(x: Any, largest: Any, element: DType, up: bool, overall: Any) -> tuple[Any, Any]:
    wanted = maximum(bitcast(largest, x.dtype) / element.max / overall, LEAST_E4M3_SCALE)
    nearest = cast(wanted, e4m3, saturate=True)
    code = cast(bitcast(nearest, u8), i32)
    if up:
        code += where(cast(nearest, f32) < minimum(wanted, e4m3.max), 1, 0)
    # The order of these roundings decides ties. It is torchao's.
    return code, x * (1 / overall / cast(bitcast(cast(code, u8), e4m3), x.dtype))


@kernel
def quantize(
    scales: Tensor, data: Tensor, values: Tensor, overall: Any, form: Const, up: Const
) -> None:
    def visit(line: Any, part: Any) -> None:
        x = load_vector(values[*line, part * form.block :], form.block)
        x = cast(x, f64 if x.dtype is f64 else f32)
        largest = _largest(_size_bits(x))
        finite = largest < _infinity_bits(x.dtype)
        if overall is None:
            scale, x = _to_power_of_two(x, largest, form.element, up)
        else:
            scale, x = _to_e4m3(x, largest, form.element, up, overall)
        codes = cast(bitcast(cast(where(finite, x, 0.0), form.element, saturate=True), u8), u32)
        if form.per_byte == 2:
            codes = codes[::2] | codes[1::2] << 4
        store(data[*line, part * len(codes) :], codes)
        scales[*line, part] = where(finite, scale, 0xFF if overall is None else 0x7F)

    _each_block(scales.shape, visit)


@kernel
def largest_finite(scales: Tensor, values: Tensor, found: Tensor, block: Const) -> None:
    """Raises the cells of `found` to the bits of the largest f32. Many cells spread the traffic."""

    def visit(line: Any, part: Any) -> None:
        sizes = _size_bits(cast(load_vector(values[*line, part * block :], block), f32))
        largest = _largest(where(sizes < _infinity_bits(f32), sizes, 0))
        atomic_max(found, (line[-1] // _ROWS * _BLOCKS + part % _BLOCKS) % found.shape[0], largest)

    _each_block(scales.shape, visit)


@kernel
def dequantize(scales: Tensor, cells: Tensor, out: Tensor, overall: Any, block: Const) -> None:
    def visit(line: Any, part: Any) -> None:
        x, scale = cast(load_vector(cells[*line, part * block :], block), f32), scales[*line, part]
        if scales.dtype is e8m0:  # its smallest is a subnormal, which a device may flush
            x = where(bitcast(scale, u8) == 0, x * 0.5 * (2 * e8m0.tiny), x * cast(scale, f32))
        else:
            x = x * cast(scale, f32) * overall
        store(out[*line, part * block :], x)

    _each_block(scales.shape, visit)


@kernel
def unswizzle(scales: Tensor, tiled: Tensor) -> None:
    """`tiled` is [..., row // 128, part // 4, row % 32, row % 128 // 32, part % 4]."""

    def visit(line: Any, part: Any) -> None:
        *outer, row = line
        scales[*line, part] = tiled[
            *outer, row // 128, part // 4, row % 32, row // 32 % 4, part % 4
        ]

    _each_block(scales.shape, visit)

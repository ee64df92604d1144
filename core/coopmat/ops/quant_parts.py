"""Checks the arrays of a checkpoint, and views them as plain rows of bytes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from coopmat.dtypes import DType, f32, u8
from coopmat.errors import ArgumentError
from coopmat.layout import cdiv
from coopmat.ops import quant_kernels, results
from coopmat.ops.quant_formats import Format
from coopmat.runtime import devices
from coopmat.runtime.array import Array, paired, row_major


def as_bytes(name: str, given: Any, typed: DType | None) -> Array:
    """`given`, which holds u8 or else codes of the type `typed`, packed if they have 4 bits."""
    array = Array.of(given)
    whole = array.strides[-1:] == (1,) and not any(
        n % 2 for n in (array.shape[-1], *array.strides[:-1])
    )
    if array.packed and array.dtype is typed and whole:
        array = paired(array)
    if array.dtype not in (u8, typed) or array.dtype.bits == 4 or not array.ndim:
        kinds = f"u8 or {typed}" if typed else "u8"
        raise ArgumentError(
            f"{name} must be an array of {kinds} with an axis or more, not {array!r}"
        )
    return replace(array, dtype=u8, owner=array.kept_owner())


def joined_blocks(data: Array, form: Format) -> Array:
    """[..., blocks, bytes of a block] as [..., bytes]."""
    *outer, blocks, size = data.shape
    if size * form.per_byte != form.block:
        raise ArgumentError(
            f"data of shape {data.shape} has an axis for the bytes of a block, "
            f"but a block has {form.block // form.per_byte}"
        )
    if data.size and blocks > 1 and data.strides[-2] != size * data.strides[-1]:
        raise ArgumentError("the blocks of data have gaps between them", hint="Pass a copy.")
    return data.viewed((*outer, blocks * size), (*data.strides[:-2], data.strides[-1]))


def unswizzled(given: Any, tiled: Array, shape: tuple[int, ...]) -> Any:
    """Plain scales from tiles of 128 rows by 4 blocks. Each matrix is padded to whole tiles."""
    *outer, rows, parts = shape if len(shape) > 1 else (1, *shape)
    axes = (*outer, cdiv(rows, 128), cdiv(parts, 4), 32, 4, 4)
    dense = all(
        n == 1 or x == y for n, x, y in zip(tiled.shape, tiled.strides, row_major(tiled.shape))
    )
    if tiled.size != math.prod(axes) or (tiled.size and not dense):
        raise ArgumentError(
            f"swizzled scales for {shape} blocks are {math.prod(axes)} contiguous bytes, "
            f"not {tiled.shape} with strides {tiled.strides}"
        )
    plain, finish = results.new_output(given, tiled, shape, u8)
    quant_kernels.launch(
        quant_kernels.unswizzle,
        with_rows(plain),
        tiled.viewed(axes, row_major(axes)),
        device=devices.choose(None, [tiled]),
        stream=None,
    )
    return finish()


def with_rows(array: Array) -> Array:
    return array if array.ndim > 1 else array.stacked()


def multiplier(name: str, form: Format, scale: Any, divisor: Any) -> float | None:
    """The factor of the whole tensor, as an f32."""
    if scale is not None and divisor is not None:
        raise ArgumentError("give global_scale or global_divisor, not both")
    if scale is None and divisor is None:
        return 1.0 if form.has_global_scale else None
    if not form.has_global_scale:
        raise ArgumentError(f"{name} has no global scale", hint="Pass it to cm.matmul as alpha.")
    label, given = ("global_scale", scale) if divisor is None else ("global_divisor", divisor)
    array = Array.of(given)
    number = float(array.numpy().item()) if array.size == 1 else math.nan
    factor = 1 / number if divisor is not None and number else number
    if not 0 <= factor <= f32.max or (divisor is not None and not factor):
        raise ArgumentError(f"{label} must be one positive, finite number, not {given!r}")
    return float(np.float32(factor))

"""`cm.quantize`."""

from __future__ import annotations

from typing import Any

import numpy as np

from coopmat import dtypes
from coopmat.errors import ArgumentError
from coopmat.ops import quant_formats, quant_kernels, results
from coopmat.ops.quant_formats import Format
from coopmat.ops.quant_parts import with_rows
from coopmat.ops.quantized import Quantized
from coopmat.runtime import devices
from coopmat.runtime.array import Array
from coopmat.runtime.device import Device

_MAXIMA = 1024


def quantize(
    w: Any,
    format: str,
    *,
    scale_rounding: str = "floor",
    device: str | Device | None = None,
    stream: Any = None,
) -> Quantized:
    """`w` in a block-scaled format, with the blocks along its last axis.

    The formats are "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2" and "nvfp4". By
    default a scale follows its format's rule, which may clip a block's largest values;
    `scale_rounding="ceil"` takes the smallest scale that clips none. A block with a NaN or an
    infinity in it becomes all NaN. The parts are the same kind of array as `w`.
    """
    form = quant_formats.named(format)
    if scale_rounding not in ("floor", "ceil"):
        raise ArgumentError(f"scale_rounding is 'floor' or 'ceil', not {scale_rounding!r}")
    values = Array.of(w)
    if not values.ndim or values.dtype is dtypes.boolean:
        raise ArgumentError(f"cm.quantize needs numbers along an axis or more, not {values!r}")
    chosen = devices.choose(device, [values])
    (data, finish_data), (scales, finish_scales) = (
        results.new_output(w, values, shape, dtypes.u8) for shape in form.part_shapes(values.shape)
    )
    scales, data, values = map(with_rows, (scales, data, values))
    overall = _global_scale(scales, values, form, chosen, stream) if form.has_global_scale else None
    arguments = data, values, overall, form, scale_rounding == "ceil"
    quant_kernels.launch(quant_kernels.quantize, scales, *arguments, device=chosen, stream=stream)
    return Quantized.from_parts(
        format, finish_data(), finish_scales(), shape=Array.of(w).shape, global_scale=overall
    )


def _global_scale(
    scales: Array, values: Array, form: Format, device: Device, stream: Any
) -> np.float32:
    """That which gives the largest finite value the largest scale and the largest code."""
    found = np.zeros(_MAXIMA, np.int32)
    arguments = values, found, form.block
    quant_kernels.launch(
        quant_kernels.largest_finite, scales, *arguments, device=device, stream=stream
    )
    largest = found.view(np.float32).max()
    # Times the smallest scale it must stay a normal number, which no device flushes.
    lowest = np.finfo(np.float32).smallest_normal / quant_kernels.LEAST_E4M3_SCALE
    return np.float32(max(largest / (form.element.max * form.scale.max), lowest) if largest else 1)

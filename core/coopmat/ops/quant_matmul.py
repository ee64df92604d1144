"""What `cm.matmul` does differently for `Quantized` operands."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from coopmat.dtypes import DType, bf16, e8m0, f16, f32
from coopmat.errors import ArgumentError
from coopmat.ops.matmul_types import Types
from coopmat.ops.quant_formats import FORMATS
from coopmat.ops.quantized import Quantized
from coopmat.runtime.array import Array


class Parts(NamedTuple):
    cells: Array
    scales: Array | None
    format: str | None
    factor: float  # of the whole operand


def parts(name: str, operand: Any) -> Parts:
    if not isinstance(operand, Quantized):
        return Parts(Array.of(operand), None, None, 1)
    summed = operand.ndim - 1 if name == "a" else max(operand.ndim - 2, 0)
    if operand.axis != summed:
        raise ArgumentError(
            f"{name} has its blocks along axis {operand.axis}, "
            f"but the product sums over axis {summed}",
            hint="Quantize a weight as [outputs, inputs], and call cm.matmul(x, w.T). "
            "For a batch of weights, use w.mT.",
        )
    factor = 1 if operand.global_scale is None else operand.global_scale
    return Parts(operand.cells, operand.factors, operand.format, factor)


@functools.cache
def scaled_types(types: Types, formats: tuple[str | None, str | None]) -> Types:
    """`types`, with each quantised operand in a type that holds its cells times their scales."""
    forms = [FORMATS[name] if name else None for name in formats]
    needed = [
        dtype if form is None else bf16 if form.scale is e8m0 else None
        for dtype, form in zip(types.operands, forms)
    ]

    def operand(i: int) -> DType:
        own, other = needed[i], needed[1 - i]
        if forms[i] and other is f32:
            return f32  # it would be widened again
        # NVFP4 fits in both, and more matrix units have f16.
        return own or (bf16 if other is bf16 else f16)

    a, b = (form.block if form else 0 for form in forms)
    return types._replace(operands=(operand(0), operand(1)), scale_blocks=(a, b))

"""`coopmat::quantized_matmul`, on the parts of a block-scaled weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from coopmat import dtypes
from coopmat.errors import ArgumentError
from coopmat.ops import quant_formats
from coopmat.ops.matmul import MatmulCall
from coopmat.ops.quantized import Quantized
from coopmat.runtime.shortcuts.keys import OPTION, RUN_TIME
from coopmat.runtime.shortcuts.table import Shortcuts
from coopmat.torch.matmul import matmul, result_dtype
from coopmat.torch.operators import define, may_repeat, require_one_device, unobserved

_TABLES = *[RUN_TIME] * 4, *[OPTION] * 3
_direct, _dispatched = Shortcuts(_TABLES), Shortcuts(_TABLES)


def quantized_matmul(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    format: str,
    *,
    bias: Tensor | None = None,
    global_scale: float | None = None,
) -> Tensor:
    """`x @ w.T + bias`, where `data` and `scales` are the parts of a `cm.Quantized` matrix w.

    x and bias get gradients. The weight is fixed.
    """
    if may_repeat():
        result = _direct.run(x, data, scales, bias, format, global_scale, None, None, None)
        if result is not None:
            return result
    if not unobserved(x, data, scales, bias):
        return _operator(x, data, scales, format, bias, global_scale)
    return _Call(x, data, scales, format, bias, global_scale).run(None, None, None, _direct)


class _Call(MatmulCall):
    """Its shortcuts take the weight's parts, and so need no `Quantized` to be made of them."""

    def __init__(self, x: Any, data: Any, scales: Any, format: str, bias: Any, overall: Any):
        _check_parts(x, data, scales, format)
        super().__init__(x, weight_of(data, scales, format, x.shape[-1], overall).T, bias)
        self.values = x, data, scales, bias, format, overall
        self.places = {name: (i, None) for i, name in enumerate(("a", "b", "b_scales", "c"))}


def _check_parts(x: Tensor, data: Tensor, scales: Tensor, format: str) -> None:
    parts = tuple(data.shape), tuple(scales.shape)
    form = quant_formats.named(format)
    if not x.ndim or data.ndim != 2 or parts != form.part_shapes((data.shape[0], x.shape[-1])):
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, which does not match a weight of {format} "
            f"with data of shape {parts[0]} and scales of shape {parts[1]}",
            hint="The weight is [outputs, inputs], and x is [..., inputs].",
        )


def weight_of(data: Any, scales: Any, format: str, inputs: int, overall: Any) -> Quantized:
    shape = len(data), inputs
    return Quantized.from_parts(format, data, scales, shape=shape, global_scale=overall)


def _run(x: Any, data: Any, scales: Any, format: str, bias: Any, overall: Any) -> Any:
    result = _dispatched.run(x, data, scales, bias, format, overall, None, None, None)
    if result is not None:
        return result
    return _Call(x, data, scales, format, bias, overall).run(None, None, None, _dispatched)


def _result(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    format: str,
    bias: Tensor | None,
    global_scale: float | None,
) -> Tensor:
    require_one_device(x, data, scales, bias)
    _check_parts(x, data, scales, format)
    dtype = result_dtype(dtypes.as_dtype(x.dtype), quant_formats.named(format).element)
    return x.new_empty((*x.shape[:-1], data.shape[0]), dtype=dtype)


def _setup_context(ctx: Any, inputs: Any, output: Any) -> None:
    x, data, scales, format, bias, overall = inputs
    ctx.save_for_backward(data, scales)
    ctx.weight, ctx.dtype = (format, x.shape[-1], overall), x.dtype
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
        raise ArgumentError("a quantised weight has no gradient", hint="Detach its parts.")
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        # This product sums across the blocks, so it cannot take the weight as it is stored.
        of_x = matmul(grad, _dequantize(*ctx.saved_tensors, *ctx.weight), out_dtype=ctx.dtype)
    if ctx.needs_input_grad[4]:
        of_bias = grad.sum_to_size(ctx.bias[0]).to(ctx.bias[1])
    return of_x, None, None, None, of_bias, None


def _values(
    data: Tensor, scales: Tensor, format: str, inputs: int, global_scale: float | None
) -> Tensor:
    return data.new_empty((data.shape[0], inputs), dtype=torch.float32)


_operator = define("coopmat::quantized_matmul", _run, _result, _backward, _setup_context)
_dequantize = define("coopmat::dequantize", lambda *parts: weight_of(*parts).dequantize(), _values)

"""`coopmat::matmul` and its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from coopmat import dtypes, plugin
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.interop.torch import torch_dtype
from coopmat.ops.matmul import TABLES, MatmulCall
from coopmat.ops.matmul import matmul as _matmul
from coopmat.ops.matmul_types import matmul_types
from coopmat.runtime.shortcuts.table import Shortcuts
from coopmat.runtime.shortcuts.writer import Writer
from coopmat.torch.operators import define, may_repeat, require_one_device, unobserved

_shortcuts = Shortcuts(TABLES)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Tensor:
    """`alpha * a @ b + beta * c` as `cm.matmul` has it, with gradients for a, b and c."""
    if may_repeat():
        result = _shortcuts.run(
            a, b, c, None, None, alpha, beta, out_dtype, precision, None, None, None
        )
        if result is not None:
            return result
    if not unobserved(a, b, c):
        return _operator(a, b, c, alpha, beta, out_dtype, precision)
    call = _Call(a, b, c, alpha, beta, None, out_dtype, precision)
    return call.run(None, None, None, _shortcuts)


class _Call(MatmulCall):
    def guard(self, writer: Writer) -> dict[str, Any]:
        place = self.places["c"][0]
        if self.values[place] is not None and "c" not in self.arrays:
            writer.require(unobserved, place)  # with beta=0 it is not read, but gets a gradient
        return super().guard(writer)


def _run(a: Any, b: Any, c: Any, alpha: float, beta: float, out_dtype: Any, precision: Any) -> Any:
    return _matmul(a, b, c=c, alpha=alpha, beta=beta, out_dtype=out_dtype, precision=precision)


def result_dtype(a: DType, b: DType) -> Any:
    types = matmul_types(a, b, None, None, True, None, 0, plugin.target("generic"))
    return torch_dtype(types.out)


def _result(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    precision: str | None,
) -> Tensor:
    require_one_device(a, b, c)
    left, right = (dtypes.as_dtype(x.dtype) for x in (a, b))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ArgumentError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # which takes symbolic sizes
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    return a.new_empty(shape, dtype=out_dtype or result_dtype(left, right))


def _setup_context(ctx: Any, inputs: Any, output: Any) -> None:
    a, b, c, ctx.alpha, ctx.beta, _, ctx.precision = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.kinds = [None if x is None else (x.shape, x.dtype) for x in (a, b, c)]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (a, b), (of_a, of_b, of_c) = ctx.saved_tensors, ctx.kinds
    a_is_vector, b_is_vector = len(of_a[0]) == 1, len(of_b[0]) == 1
    matrix = grad.unsqueeze(-1) if b_is_vector else grad
    matrix = matrix.unsqueeze(-2) if a_is_vector else matrix

    def product(left: Tensor, right: Tensor, shape: Any, dtype: Any) -> Tensor:
        """Summed over the batches that an input of that shape was shared among."""
        if len(shape) <= 2 and left.ndim > 2 and right.ndim > 2:
            # One long product, where a product for each batch would take memory for each.
            left, right = left.movedim(-2, 0).flatten(1), right.flatten(0, -2)
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        wide = dtype if batch == shape[:-2] or dtype is torch.float64 else torch.float32
        whole = matmul(left, right, alpha=ctx.alpha, out_dtype=wide, precision=ctx.precision)
        return whole.sum_to_size(shape).to(dtype)

    grads: list[Any] = [None] * 7
    if ctx.needs_input_grad[0]:
        grads[0] = product(matrix, b.unsqueeze(0) if b_is_vector else b.mT, *of_a)
    if ctx.needs_input_grad[1] and b_is_vector:
        grads[1] = product(matrix.mT, a.unsqueeze(0) if a_is_vector else a, *of_b)
    elif ctx.needs_input_grad[1]:
        grads[1] = product(a.unsqueeze(1) if a_is_vector else a.mT, matrix, *of_b)
    if ctx.needs_input_grad[2]:
        grads[2] = (grad.sum_to_size(of_c[0]) * ctx.beta).to(of_c[1])
    return tuple(grads)


_operator = define("coopmat::matmul", _run, _result, _backward, _setup_context)

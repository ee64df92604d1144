"""`coopmat::attention`, which has no backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from coopmat.errors import ArgumentError
from coopmat.ops.attention import attention as _attention
from coopmat.torch.operators import define, require_one_device, unobserved


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | str = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    kv_lengths: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`cm.attention` on `[batch, heads, length, size]`. A backward pass through it raises."""
    if unobserved(q, k, v, mask, bias, kv_lengths):
        return _attention(
            q, k, v, causal=causal, mask=mask, bias=bias, scale=scale,
            kv_lengths=kv_lengths, return_lse=return_lse,
        )  # fmt: skip
    if not isinstance(causal, bool | str):
        raise ArgumentError(f"causal is False, True, 'top_left' or 'bottom_right', not {causal!r}")
    # An operator's argument has one type, so the alignment is an argument of its own.
    alignment = causal if isinstance(causal, str) else None
    results = _operator(
        q, k, v, causal is not False, alignment, mask, bias, scale, kv_lengths, return_lse
    )
    return results if return_lse else results[0]


def _run(q: Any, k: Any, v: Any, causal: bool, alignment: str | None, *others: Any) -> Any:
    options = dict(zip(("mask", "bias", "scale", "kv_lengths", "return_lse"), others))
    results = _attention(q, k, v, causal=causal if alignment is None else alignment, **options)
    return results if options["return_lse"] else (results, q.new_empty(0, dtype=torch.float32))


def _results(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    alignment: str | None,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float | None,
    kv_lengths: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    require_one_device(q, k, v, mask, bias)
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ArgumentError("attention takes [batch, heads, length, size]")
    rows = q.shape[:3]
    lse = q.new_empty(rows if return_lse else 0, dtype=torch.float32)
    return q.new_empty((*rows, v.shape[3])), lse


_operator = define("coopmat::attention", _run, _results)

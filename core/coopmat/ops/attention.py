"""`cm.attention`: everything between the user's arrays and the kernel."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import numpy as np

from coopmat import plugin
from coopmat.capability import AttentionProblem, Target
from coopmat.dtypes import bf16, boolean, f16, f32
from coopmat.errors import ArgumentError
from coopmat.language.signature import NARROW_LIMIT
from coopmat.layout import cdiv
from coopmat.ops import attention_kernels as kernels
from coopmat.ops import attention_plan, results
from coopmat.ops.matmul_plan import is_aligned
from coopmat.ops.matmul_shapes import broadcast
from coopmat.runtime import devices
from coopmat.runtime.array import Array, TensorSpec
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device
from coopmat.runtime.variant import require_writable

MOST_SIZE = 256


def _check_operands(q: Array, k: Array, v: Array) -> None:
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        hint = "Add the axes that are missing, as in q[None]."
        raise ArgumentError(f"attention takes [batch, heads, length, size]: {shapes}", hint=hint)
    if not (q.dtype is k.dtype is v.dtype and q.dtype in (f16, bf16, f32)):
        raise ArgumentError(
            f"q, k and v must be all f16, all bf16 or all f32, not {q.dtype}, {k.dtype}, {v.dtype}"
        )
    if k.shape[:3] != v.shape[:3]:
        raise ArgumentError(f"k and v must agree in batch, heads and length: {shapes}")
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ArgumentError(f"q and k must agree in batch and size: {shapes}")
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise ArgumentError(
            f"{q.shape[1]} query heads do not divide among {k.shape[1]} heads of k and v",
            hint="The axes are [batch, heads, length, size].",
        )
    if not (1 <= q.shape[3] <= MOST_SIZE and 1 <= v.shape[3] <= MOST_SIZE):
        raise ArgumentError(f"the size of a head must be from 1 to {MOST_SIZE}: {shapes}")


def _alignment(causal: Any, queries: int, keys: int) -> str | None:
    if isinstance(causal, str) and causal in ("top_left", "bottom_right"):
        return causal
    if not isinstance(causal, bool | np.bool_):
        raise ArgumentError(f"causal is False, True, 'top_left' or 'bottom_right', not {causal!r}")
    if causal and queries != keys:
        raise ArgumentError(
            f"causal=True is ambiguous for {queries} queries and {keys} keys",
            hint="Say 'bottom_right' if the last query sees every key, as with a cache, "
            "or 'top_left' if the first query sees only the first key.",
        )
    return "top_left" if causal else None


def _for_each_score(name: str, given: Any, shape: tuple[int, ...]) -> Array | None:
    if given is None:
        return None
    array = Array.of(given)
    if not (array.dtype is boolean if name == "mask" else array.dtype.is_float):
        raise ArgumentError(
            f"{name} cannot be {array.dtype}",
            hint="A mask is bool, and true means attend. A bias is floats to add to the scores.",
        )
    return array.viewed(*broadcast((array.shape, array.strides), shape, name))


def _lengths(given: Any, batch: int, keys: int) -> Array | None:
    if given is None:
        return None
    array = Array.of(given)
    if array.shape != (batch,) or (batch and not array.dtype.is_integer):
        raise ArgumentError(
            f"kv_lengths must be {batch} integers, one for each batch, "
            f"not {array.shape} of {array.dtype}"
        )
    if not array.on_host or isinstance(given, TensorSpec):
        return array  # the kernel clamps them: to look would be to wait for the device
    lengths = array.numpy()
    if (wrong := (lengths < 0) | (lengths > keys)).any():
        raise ArgumentError(f"kv_lengths must be from 0 to {keys}, not {lengths[wrong][0]}")
    return Array.of(lengths.astype(np.int32 if keys < NARROW_LIMIT else np.int64))


class _Call:
    """The checked arguments of one call."""

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        causal: Any,
        mask: Any,
        bias: Any,
        scale: Any,
        kv_lengths: Any,
        out: Any,
    ) -> None:
        self.q, self.k, self.v = Array.of(q), Array.of(k), Array.of(v)
        _check_operands(self.q, self.k, self.v)
        (batch, heads, queries, size), keys = self.q.shape, self.k.shape[2]
        self.causal = _alignment(causal, queries, keys)
        if self.causal == "bottom_right" and queries == 1:
            self.causal = None
        self.mask = _for_each_score("mask", mask, (batch, heads, queries, keys))
        self.bias = _for_each_score("bias", bias, (batch, heads, queries, keys))
        self.kv_lengths = _lengths(kv_lengths, batch, keys)
        self.scale = 1 / math.sqrt(size) if scale is None else scale
        if not isinstance(self.scale, numbers.Real) or not abs(float(self.scale)) <= f32.max:
            raise ArgumentError(f"scale must be a real number that is finite in f32, not {scale!r}")
        self.shape = batch, heads, queries, self.v.shape[3]
        self.out = None if out is None else results.given_output(out, self.shape, None)
        if self.out is not None and self.out.dtype not in (f16, bf16, f32):
            raise ArgumentError(f"out must be f16, bf16 or f32, not {self.out.dtype}")
        given = self.q, self.k, self.v, self.mask, self.bias, self.kv_lengths
        self.inputs = [array for array in given if array is not None]

    def by_rows(self, array: Any) -> Any:
        """With one query, the heads that share a key become rows, so that it is read once."""
        heads, kv_heads = self.q.shape[1], self.k.shape[1]
        if array is None or self.q.shape[2] != 1 or self.causal or heads <= kv_heads:
            return array
        group, (of_batch, of_head, _, *rest) = heads // kv_heads, array.strides
        shape = array.shape[0], kv_heads, group, *array.shape[3:]
        return array.viewed(shape, (of_batch, of_head * group, of_head, *rest))


class _Plan:
    def __init__(self, call: _Call, target: Target, workers: int | None) -> None:
        q, k, v = call.by_rows(call.q), call.k, call.v
        problem = AttentionProblem(
            q.shape[0] * q.shape[1],
            q.shape[2],
            k.shape[2],
            attention_plan.padded_size(k.shape[3]),
            attention_plan.padded_size(v.shape[3]),
            q.dtype,
            aligned=is_aligned(k) and is_aligned(v),
            masked=call.mask is not None or call.bias is not None,
            causal=call.causal is not None,
            workers=workers,
        )
        schedule = attention_plan.schedule(target, problem)
        tile, scale = schedule.tile, float(call.scale)
        self.call = call
        self.options: dict[str, Any] = {"warps": schedule.warps, "stages": schedule.stages}
        self.shares = attention_plan.shares(problem, tile)
        self.rows = q.shape[:3]
        self.most_blocks = min(target.max_grid[0], NARROW_LIMIT - 1)
        self.blocks = self.shares * problem.batch * cdiv(problem.queries, tile.m)
        # The largest score stays the largest only under a factor that is well above zero.
        scaled_first = call.bias is not None or not 2.0**-64 < scale < 2.0**64
        # Fusing saves an instruction for each score, but the largest weight is then not quite 1,
        # and is rounded like the rest. So it is kept for where arithmetic sets the pace.
        worth_fusing = q.dtype is not f32 and problem.queries > 64 and problem.keys >= 128
        self.form = kernels.Form(
            tile,
            problem.value_size,
            call.causal,
            ragged=problem.causal or call.kv_lengths is not None or problem.keys % tile.n != 0,
            whole=(k.shape[3], v.shape[3]) == (problem.size, problem.value_size),
            dense=all(x.strides[2:] == (x.shape[3], 1) for x in (k, v)),
            scaled_first=scaled_first,
            fused=worth_fusing and not scaled_first and scale * kernels.LOG2_E <= 1,
        )

    def outputs(self, out: Array, lse: Array | None, empty: Any) -> tuple[Array, Array | None]:
        """What the main kernel writes. `empty` makes arrays for the shares, if need be."""
        if self.shares == 1:
            return out[None], None if lse is None else lse[None]
        shape = self.shares, *self.rows
        return empty((*shape, out.shape[3]), f32), empty(shape, f32)

    def arguments(self, out: Array, lse: Array | None) -> tuple[Any, ...]:
        call = self.call
        q, mask, bias = map(call.by_rows, (call.q, call.mask, call.bias))
        scale = np.float32(call.scale)
        return q, call.k, call.v, out, lse, mask, bias, call.kv_lengths, scale, self.form

    def run(self, out: Array, lse: Array | None, device: Device, stream: Any) -> None:
        out, lse = self.call.by_rows(out), self.call.by_rows(lse)
        where: dict[str, Any] = {"device": device, "stream": stream}
        scratch = functools.partial(results.scratch, self.call.inputs, **where)
        parts = self.outputs(out, lse, scratch)
        grid = min(self.blocks, self.most_blocks)
        kernels.attend.launch(*self.arguments(*parts), grid=grid, **(self.options | where))
        if self.shares > 1:
            kernels.merge.launch(*parts, out, lse, grid=math.prod(self.rows), **where)


class Attention:
    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        causal: bool | str = False,
        mask: Any = None,
        bias: Any = None,
        scale: float | None = None,
        kv_lengths: Any = None,
        return_lse: bool = False,
        out: Any = None,
        device: str | Device | None = None,
        stream: Any = None,
    ) -> Any:
        """`softmax(scale * q @ k.T + bias) @ v` on `[batch, heads, length, size]`.

        `scale` defaults to `1 / sqrt(size)`. k and v may have fewer heads than q: each then serves
        a run of neighbouring query heads. `causal` is True, "top_left" or "bottom_right". `mask`
        (true means attend) and `bias` broadcast to `[batch, heads, queries, keys]`. Keys from a
        batch's `kv_lengths` on are never read. A query that sees no key gives zeros.

        The result has the type of q, and is the same kind of array. `return_lse` gives
        `(out, lse)`, where `lse` is the natural logarithm of each softmax's sum, in f32.
        """
        call = _Call(q, k, v, causal, mask, bias, scale, kv_lengths, out)
        chosen = devices.choose(device, (*call.inputs, call.out))
        plan = _Plan(call, chosen.target, chosen.workers)
        lse, finish_lse = (
            results.new_output(q, call.q, call.shape[:3], f32) if return_lse else (None, None)
        )
        if call.out is None:
            result, finish = results.new_output(q, call.q, call.shape, call.q.dtype)
            plan.run(result, lse, chosen, stream)
            out = finish()
        elif any(map(call.out.overlaps, call.inputs)):
            require_writable("out", call.out)
            apart = results.scratch(call.inputs, call.shape, call.out.dtype, chosen, stream)
            plan.run(apart, lse, chosen, stream)
            results.copy(apart, call.out, chosen, stream)
        else:
            plan.run(call.out, lse, chosen, stream)
        return (out, finish_lse()) if finish_lse else out

    def compile(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        target: str | Target | None = None,
        causal: bool | str = False,
        mask: Any = None,
        bias: Any = None,
        scale: float | None = None,
        kv_lengths: Any = None,
        return_lse: bool = False,
        out: Any = None,
    ) -> Compiled:
        """The main kernel of such a call there. A `TensorSpec` may stand for an array."""

        def stand_in(shape: tuple[int, ...], dtype: Any) -> Array:
            return Array.of(TensorSpec(shape, dtype))

        call = _Call(q, k, v, causal, mask, bias, scale, kv_lengths, out)
        chosen = devices.device().target if target is None else plugin.target(target)
        plan = _Plan(call, chosen, devices.workers(chosen))
        result = stand_in(call.shape, call.q.dtype) if call.out is None else call.out
        lse = stand_in(call.shape[:3], f32) if return_lse else None
        parts = plan.outputs(call.by_rows(result), call.by_rows(lse), stand_in)
        return kernels.attend.compile(*plan.arguments(*parts), target=chosen, **plan.options)


attention = Attention()

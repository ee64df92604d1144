"""`cm.attention`: everything between the user's arrays and the kernel."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from coopmat.capability import Schedule, Target
from coopmat.dtypes import DType, bf16, boolean, f16, f32, i32, i64
from coopmat.errors import ArgumentError
from coopmat.ops import results
from coopmat.ops.attention_plan import Plan
from coopmat.ops.call import Call, Setting, compiled_by
from coopmat.ops.matmul_shapes import Sizes, broadcast
from coopmat.runtime.array import Array, TensorSpec
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device
from coopmat.runtime.shortcuts.keys import OPTION, RUN_TIME
from coopmat.runtime.shortcuts.table import Shortcuts
from coopmat.runtime.shortcuts.writer import Irregular, Writer
from coopmat.runtime.step import Step

MOST_SIZE = 256

_ARRAYS = "q", "k", "v", "mask", "bias", "kv_lengths", "out"
_PLACES = {name: (position, None) for position, name in enumerate(_ARRAYS)}
_shortcuts = Shortcuts([*[RUN_TIME] * len(_ARRAYS), *[OPTION] * 4])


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


def _for_each_score(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    array = Array.of(given)
    if not (array.dtype is boolean if name == "mask" else array.dtype.is_float):
        raise ArgumentError(
            f"{name} cannot be {array.dtype}",
            hint="A mask is bool, and true means attend. A bias is floats to add to the scores.",
        )
    broadcast((array.shape, array.strides), shape, name)
    return array


def _lengths(given: Any, batch: int, keys: int) -> Array:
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
    if array.dtype in (i32, i64):
        return array
    return Array.of(lengths.astype(np.int64))


def _within(keys: int, lengths: Any) -> bool:
    listed = (lengths.numpy() if type(lengths) is Array else lengths).tolist()
    return bool(min(listed) >= 0 and max(listed) <= keys)


class AttentionCall(Call):
    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        causal: Any = False,
        mask: Any = None,
        bias: Any = None,
        scale: Any = None,
        kv_lengths: Any = None,
        return_lse: bool = False,
        out: Any = None,
    ) -> None:
        self.values = q, k, v, mask, bias, kv_lengths, out, causal, scale, return_lse
        self.places, self.like = _PLACES, q
        arrays = self.arrays = {"q": Array.of(q), "k": Array.of(k), "v": Array.of(v)}
        _check_operands(*arrays.values())
        (batch, heads, queries, size), keys = arrays["q"].shape, arrays["k"].shape[2]
        self.causal = _alignment(causal, queries, keys)
        if self.causal == "bottom_right" and queries == 1:
            self.causal = None
        for name, given in (("mask", mask), ("bias", bias)):
            if given is not None:
                arrays[name] = _for_each_score(name, given, (batch, heads, queries, keys))
        if kv_lengths is not None:
            arrays["kv_lengths"] = _lengths(kv_lengths, batch, keys)
        self.scale = 1 / math.sqrt(size) if scale is None else scale
        if not isinstance(self.scale, numbers.Real) or not abs(float(self.scale)) <= f32.max:
            raise ArgumentError(f"scale must be a real number that is finite in f32, not {scale!r}")
        self.shape, self.return_lse = (batch, heads, queries, arrays["v"].shape[3]), return_lse
        if out is not None:
            arrays["out"] = results.given_output(out, self.shape, None)
            if arrays["out"].dtype not in (f16, bf16, f32):
                raise ArgumentError(f"out must be f16, bf16 or f32, not {arrays['out'].dtype}")

    def results(self, target: Target) -> dict[str, tuple[Sizes, DType]]:
        out = self.shape, self.arrays.get("out", self.arrays["q"]).dtype
        return {"out": out, "lse": (self.shape[:3], f32)} if self.return_lse else {"out": out}

    def schedule(self, arrays: Mapping[str, Array], setting: Setting) -> Schedule:
        return Plan(arrays, self.causal, float(self.scale), setting).schedule

    def steps(self, arrays: Mapping[str, Array], setting: Setting) -> list[Step]:
        lengths = arrays.get("kv_lengths")
        if (
            lengths is not None
            and lengths.dtype in setting.target.missing_types
            and lengths.on_host
            and not isinstance(lengths.owner, TensorSpec)
        ):
            # A list of Python's integers has become i64.
            arrays = {**arrays, "kv_lengths": Array.of(lengths.numpy().astype(np.int32))}
        return Plan(arrays, self.causal, float(self.scale), setting).steps()

    def guard(self, writer: Writer) -> dict[str, Any]:
        if (lengths := self.arrays.get("kv_lengths")) is not None and lengths.on_host:
            position = _ARRAYS.index("kv_lengths")
            if Array.of(self.values[position]).dtype is not lengths.dtype:
                raise Irregular
            writer.require(functools.partial(_within, self.arrays["k"].shape[2]), position)
        return {}


def _compile(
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
    schedule: Schedule | None = None,
) -> Compiled:
    """The main kernel of such a call there. A `TensorSpec` may stand for an array."""
    call = AttentionCall(q, k, v, causal, mask, bias, scale, kv_lengths, return_lse, out)
    return call.compile(target, schedule)


@compiled_by(_compile)
def attention(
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
    schedule: Schedule | None = None,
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
    `schedule` replaces the target's own choice of tiles.
    """
    result = _shortcuts.run(
        q, k, v, mask, bias, kv_lengths, out, causal, scale, return_lse,
        schedule, device, stream,
    )  # fmt: skip
    if result is not None:
        return result
    call = AttentionCall(q, k, v, causal, mask, bias, scale, kv_lengths, return_lse, out)
    return call.run(schedule, device, stream, _shortcuts)

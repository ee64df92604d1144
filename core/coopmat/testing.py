"""Checks for the results of matmul and attention, for our tests and for yours.

Use both kinds. `assert_matmul_close` holds any inputs to a worst-case bound, which says little at a
large k. `exact_inputs` with `assert_matmul_equal` shows one misplaced cell at any size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coopmat import dtypes, plugin
from coopmat.capability import MmaSpec, Numerics, Target
from coopmat.dtypes import DType, f32, f64, tf32
from coopmat.errors import ArgumentError
from coopmat.ir.opcodes import convert
from coopmat.layout import Shape, cdiv
from coopmat.ops.matmul_types import matmul_types
from coopmat.runtime.array import Array

__all__ = [
    "assert_matmul_close",
    "assert_matmul_equal",
    "assert_within",
    "assumed_numerics",
    "attention_reference",
    "error_bound",
    "exact_inputs",
    "reference",
]

Floats = NDArray[np.float64]

_FP8_BITS = 13  # the fewest fraction bits that any measured unit keeps of a sum
_REDRAWS = 64


def reference(a: Any, b: Any, *, c: Any = None, alpha: float = 1, beta: float = 1) -> Floats:
    """`alpha * a @ b + beta * c` in float64. As in `cm.matmul`, c is not read if beta is 0."""
    with np.errstate(all="ignore"):
        product = alpha * (_wide(a) @ _wide(b))
        return np.asarray(product if c is None or beta == 0 else product + beta * _wide(c))


def assumed_numerics(operand: DType, acc: DType) -> Numerics:
    """What stands in for a row that nobody has measured: the worst of those that have been.

    It flushes subnormals and truncates after every product. For floats of 8 bits or fewer, it keeps
    13 fraction bits of each 16 products.
    """
    if operand.is_float and operand.bits <= 8:
        bits = min(_FP8_BITS, acc.fraction_bits)
        return Numerics(block=16, fraction_bits=bits, flushes_subnormals=True)
    return Numerics(fraction_bits=acc.fraction_bits, flushes_subnormals=True)


def error_bound(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1,
    beta: float = 1,
    out_dtype: Any = None,
    precision: str | None = None,
    target: str | Target | None = None,
    spec: MmaSpec | None = None,
    numerics: Numerics | None = None,
) -> Floats:
    """For each cell, how far a right result can be from `reference`, if no sum overflows.

    The rounding is `numerics`, else that of the row `spec`, else that of the row which `target`
    multiplies these types with, else `assumed_numerics`. The sums may be taken in any order, and c
    may join them first or last. The bound is 0 where everything is an integer.

    No partial sum exceeds `size`, the sum of the terms' magnitudes, by more than the errors so far.
    So a step that loses a share r of the largest number in it multiplies `size` plus the errors by
    at most 1 + r. The bound is that product over all steps, less `size`, plus what underflow loses.
    """
    c = None if beta == 0 else c
    given = _dtype(a), _dtype(b)
    table = plugin.target(target or "generic")
    whole = float(alpha).is_integer() and (c is None or float(beta).is_integer())
    asked = None if out_dtype is None else dtypes.as_dtype(out_dtype)
    types = matmul_types(
        *given, None if c is None else _dtype(c), asked, whole, precision, 0, table
    )
    if target is not None and spec is None:
        spec = table.choose_mma(*types.operands, types.acc, Shape(64, 64, 64))
        numerics = numerics or (None if spec else Numerics())  # no row means plain multiply-adds
        # Where a block's product may take either, a group's instruction keeps no more bits.
        spec = next(iter(table.group_rows(*types.operands, types.acc)), spec)
    if spec:
        operands, acc = (spec.a, spec.b), spec.acc
    else:
        first, second = (tf32 if x is f32 and precision == "tf32" else x for x in given)
        operands, acc = (first, second), types.acc
    narrowest = min(operands, key=lambda dtype: dtype.bits)
    numerics = numerics or (spec.numerics if spec else None) or assumed_numerics(narrowest, acc)

    x, y = np.abs(_wide(a)), np.abs(_wide(b))
    k = x.shape[-1]
    growth, underflow = _summing(k, acc, numerics)
    for have, used in zip(given, operands):
        if used.is_float and not (used.holds(have) and acc.holds(have)):
            growth += math.log1p(max(_half_ulp(used), _half_ulp(acc)))
    if types.scaled.is_float and (alpha != 1 or c is not None or not types.scaled.holds(acc)):
        # A term and its factor are each converted, then multiplied, then added to the other term.
        scaled = acc if acc is f64 else f32
        growth += 4 * math.log1p(_half_ulp(scaled))
    if types.out.is_float:
        growth += (k + 3) * _half_ulp(f64)  # the reference rounds too

    with np.errstate(all="ignore"):
        lifted_x, lifted_y = _lifted(x, operands[0]), _lifted(y, operands[1])
        size = reference(lifted_x, lifted_y, alpha=abs(alpha))
        if c is not None:
            size = size + np.abs(beta * _wide(c))
        lost: Any = max(abs(alpha), 1) * underflow
        if numerics.flushes_subnormals:
            for small, other in ((x * (x < lifted_x), y), (x, y * (y < lifted_y))):
                if small.any() and other.any():
                    lost = lost + reference(small, other, alpha=abs(alpha))
        bound = math.expm1(growth) * (size + lost) + lost
        if types.out.is_float:
            if not types.out.holds(acc) or types.scaled is not acc:
                result = np.abs(reference(a, b, c=c, alpha=alpha, beta=beta))
                bound = bound + _half_ulp(types.out) * (result + bound)
            bound = bound + types.out.tiny
    return np.asarray(bound)


class ExpectedAttention(NamedTuple):
    out: Floats
    lse: Floats
    out_bound: Floats  # for `assert_within`
    lse_bound: Floats


def attention_reference(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    mask: Any = None,
    bias: Any = None,
    scale: float | None = None,
    kv_lengths: Any = None,
) -> ExpectedAttention:
    """`cm.attention` in f64, and how far from that its result may lie on any target."""
    dtype, q, k, v = _dtype(q), _wide(q), _wide(k), _wide(v)
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    lengths = np.broadcast_to(keys if kv_lengths is None else kv_lengths, batch).reshape(
        -1, 1, 1, 1
    )
    seen = np.arange(keys) < lengths
    k, v = (np.where(seen.swapaxes(2, 3), x, 0).repeat(heads // x.shape[1], 1) for x in (k, v))
    if causal:
        lead = lengths - queries if causal == "bottom_right" else 0
        seen = seen & (np.arange(keys) <= np.arange(queries)[:, None] + lead)
    seen = seen if mask is None else seen & np.asarray(mask)
    scale, added = size**-0.5 if scale is None else scale, 0.0 if bias is None else _wide(bias)
    scores = np.where(seen, scale * (q @ k.swapaxes(2, 3)) + added, -np.inf)
    top = scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        out, lse = weights @ v, (top + np.log(total))[..., 0]

    # Matrix units may truncate, so each addition is given two units of f32's last place.
    step = 2.0**-22
    sizes = (size + 4) * abs(scale) * (np.abs(q) @ np.abs(k).swapaxes(2, 3)) + np.abs(added)
    slip = step * (np.where(weights > 0, sizes, 0).max(-1, keepdims=True, initial=0) + keys + 16)
    # The weights are rounded to the type of v, perhaps as subnormals, and so is the result.
    bound = (2 * slip + 3 * _half_ulp(dtype)) * (weights @ np.abs(v))
    bound += 2 * dtype.tiny * (np.abs(v).sum(2, keepdims=True) + 1) * (total > 0)
    lse_bound = np.where(np.isfinite(lse), slip[..., 0] + 2 * step * np.abs(lse), 0)
    return ExpectedAttention(out, lse, bound, lse_bound)


def _summing(k: int, acc: DType, numerics: Numerics) -> tuple[float, float]:
    """The log of the growth from summing k products, and what underflow may lose besides."""
    if not acc.is_float:
        return 0, 0
    if numerics.fraction_bits is None:
        steps, share = k + 1, _half_ulp(acc)  # one more, for a product that is rounded by itself
    else:
        # A step cuts off each of its products and the sum so far, and then truncates their sum.
        # One more step joins partial sums.
        steps, cut = cdiv(k, numerics.block) + 1, 2.0**-numerics.fraction_bits
        share = (numerics.block + 1) * cut + max(cut, 2 * _half_ulp(acc))
    # Below the normal range, an error stays as large as it is at the edge of that range.
    edges = 2 * (k + 2) * (1 if numerics.flushes_subnormals else share)
    return steps * math.log1p(share), edges * _least_normal(acc)


def _lifted(magnitudes: Floats, dtype: DType) -> Floats:
    """A unit aligns products by exponent, and a subnormal has that of the least normal."""
    if not dtype.is_float:
        return magnitudes
    return np.where(magnitudes == 0, 0, np.maximum(magnitudes, _least_normal(dtype)))


def _half_ulp(dtype: DType) -> float:
    return 2.0 ** -(dtype.fraction_bits + 1) if dtype.is_float else 0


def _least_normal(dtype: DType) -> float:
    return 2.0 ** (1 - dtype.bias)


def _dtype(array: Any) -> DType:
    return Array.of(array).dtype


def _wide(array: Any) -> Floats:
    return Array.of(array).numpy().astype(np.float64, copy=False)


def assert_within(result: Any, expected: Any, bound: Any) -> None:
    """Raises `AssertionError`, naming the worst cell, unless all are within `bound` of `expected`.

    NaN must meet NaN. An infinity must meet its like, or a value that may overflow to it.
    """
    got, want = _wide(result), _wide(expected)
    if got.shape != want.shape:
        raise AssertionError(f"the result has shape {got.shape}, not {want.shape}")
    allowed = np.broadcast_to(bound, want.shape)
    with np.errstate(all="ignore"):
        error = np.abs(got - want)
        overflows = np.isinf(got) & (np.sign(got) * want + allowed > _dtype(result).max)
        right = (got == want) | (np.isnan(got) & np.isnan(want))
        right |= np.isfinite(want) & ((error <= allowed) | overflows)
        if right.all():
            return
        excess = np.where(right, -1, np.nan_to_num(error - allowed, nan=np.inf))
    worst = np.unravel_index(excess.argmax(), got.shape)
    raise AssertionError(
        f"{np.count_nonzero(~right):,} of {got.size:,} cells are wrong; "
        f"{list(map(int, worst))} is {got[worst]}, not {want[worst]} +- {allowed[worst]:.3g}"
    )


def assert_matmul_close(
    result: Any,
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1,
    beta: float = 1,
    precision: str | None = None,
    target: str | Target | None = None,
    spec: MmaSpec | None = None,
    numerics: Numerics | None = None,
) -> None:
    """Holds `result` to `error_bound`, for its own type."""
    terms: dict[str, Any] = {"c": c, "alpha": alpha, "beta": beta}
    rounding: dict[str, Any] = {"target": target, "spec": spec, "numerics": numerics}
    bound = error_bound(a, b, out_dtype=_dtype(result), precision=precision, **terms, **rounding)
    assert_within(result, reference(a, b, **terms), bound)


def assert_matmul_equal(
    result: Any, a: Any, b: Any, *, c: Any = None, alpha: float = 1, beta: float = 1
) -> None:
    """For `exact_inputs`: `result` must be the true one, rounded once to its own type."""
    exact = reference(a, b, c=c, alpha=alpha, beta=beta)
    assert_within(result, convert(exact.reshape(-1), _dtype(result)).reshape(exact.shape), 0)


def exact_inputs(
    m: int,
    n: int,
    k: int,
    dtype: Any,
    *,
    b_dtype: Any = None,
    acc: Any = None,
    batch: Sequence[int] = (),
    seed: int = 0,
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """`a`, `b` and `c` such that every unit sums `a @ b + c` exactly, in any order.

    They hold whole numbers and no zero, so every product shows. Floats are positive, as some units
    round mixed signs. The rows of each matrix differ, and so do its columns, as far as the type has
    values for that. `c` has the type `acc`, by default the usual one. No sum overflows `dtype` if
    that has 16 bits.
    """
    types = dtypes.as_dtype(dtype), dtypes.as_dtype(dtype if b_dtype is None else b_dtype)
    joint = dtypes.common(*types)
    summed = dtypes.accumulator(joint) if acc is None else dtypes.as_dtype(acc)
    room = min(_most_whole(summed), _most_whole(f64))
    if joint.is_float:
        narrow = joint.bits <= 8 or all(x.is_float and x.bits <= 8 for x in types)
        room = min(room, 2 << _FP8_BITS if narrow else int(joint.max))
    top = math.isqrt(room // (k + 1))
    if top < 2:
        raise ArgumentError(
            f"{k:,} products of {joint} that differ cannot be summed exactly in {summed}",
            hint=f"k can be {room // 4 - 1:,} at most.",
        )
    random = np.random.default_rng(seed)
    a = _distinct(random, (*batch, m, k), types[0], top, joint.is_integer)
    b = _distinct(random, (*batch, k, n), types[1], top, joint.is_integer)
    return a, b, _distinct(random, (*batch, m, n), summed, top * top, joint.is_integer)


def _most_whole(dtype: DType) -> int:
    """The type holds every whole number from 1 to this."""
    if dtype is f32:
        return 1 << 23  # a unit may keep a bit fewer than f32 has
    return int(min(dtype.max, 2 << dtype.fraction_bits) if dtype.is_float else dtype.max)


def _distinct(
    random: np.random.Generator, shape: tuple[int, ...], dtype: DType, top: int, signed: bool
) -> NDArray[Any]:
    # A caller may round f32 operands to tf32.
    high = min(top, _most_whole(tf32 if dtype is f32 else dtype))
    low = max(-top, int(dtype.min)) if signed else 0

    def draw(size: tuple[int, ...]) -> NDArray[np.int64]:
        values = random.integers(low, high, size)
        return values + (values >= 0)

    values = draw(shape)
    for _ in range(_REDRAWS if values.size else 0):
        settled = True
        for lines in (values, values.swapaxes(-1, -2)):
            if (high - low) ** min(lines.shape[-1], 64) < lines.shape[-2]:
                continue
            # Lines with equal hashes are taken to be equal: at worst one is redrawn needlessly.
            hashes = lines @ random.integers(1 << 62, size=lines.shape[-1])
            order = np.argsort(hashes, axis=-1)
            repeats = np.zeros(hashes.shape, bool)
            same = np.diff(np.take_along_axis(hashes, order, -1)) == 0
            np.put_along_axis(repeats, order[..., 1:], same, -1)
            lines[repeats] = draw((int(repeats.sum()), lines.shape[-1]))
            settled &= not repeats.any()
        if settled:
            break
    return convert(values, dtype)

"""The kernels behind `cm.attention`. One source serves every target."""

import math
from typing import Any, NamedTuple

from coopmat.dtypes import f32
from coopmat.language.fragment import Fragment, cast, store
from coopmat.language.loops import block_mma, pipeline, tiles
from coopmat.language.math import exp, fast_exp2, fma, log, maximum, where
from coopmat.language.signature import Const
from coopmat.language.tensor import Tensor
from coopmat.language.threads import num_warps, thread_id, warp_size
from coopmat.language.tile import elementwise, row_max, row_sum
from coopmat.layout import Role, Shape, cdiv
from coopmat.runtime.kernel import kernel

LOG2_E = math.log2(math.e)

# Maxima start here and not at -inf, so that no difference is ever -inf less -inf.
_LOWEST = f32.min
# Past this, `largest * factor` could be rounded by more than a half.
_EXACT_ENOUGH = 2.0**24


class Form(NamedTuple):
    """What `attend` is specialised on."""

    tile: Shape  # queries by keys by the padded size of a key
    value_size: int  # padded
    causal: str | None
    ragged: bool  # the keys may end inside a tile
    whole: bool  # k and v have the padded sizes
    dense: bool  # their rows follow one another without a gap
    scaled_first: bool  # scores are scaled before their maximum is taken: for a bias, or a sign
    fused: bool  # scaling and subtracting the maximum are one multiply-add


@kernel
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    kv_lengths: Tensor | None,
    scale: Any,
    form: Const,
) -> None:
    """Online softmax. `out` and `lse` have one more axis in front, for shares of the keys."""
    tile, queries, shares = form.tile, q.shape[2], out.shape[0]
    of_rows, of_values = Shape(tile.m, 1, 1), Shape(tile.m, form.value_size, tile.n)
    step = Shape(tile.k, form.value_size, tile.n)
    to_nats = 1.0 if form.scaled_first else scale
    to_bits = to_nats * LOG2_E

    def adjusted(x: Any, row: Any, col: Any) -> Any:
        at = batch, head, min(top + row, queries - 1), min(start + col, k.shape[2] - 1)
        if form.scaled_first:
            x = x * scale if bias is None else fma(x, scale, cast(bias[at], f32))
        return x if mask is None else where(mask[at], x, -math.inf)

    def cut_off(x: Any, row: Any, col: Any) -> Any:
        visible = min(end, top + row + lead + 1) if form.causal else end
        return where(col < visible - start, x, -math.inf)

    def factor_for(largest: Any) -> Any:
        # Scores that large are at least a bit apart, and with a factor of 1 nothing is rounded.
        return where(abs(largest) < _EXACT_ENOUGH / to_bits, to_bits, 1.0)

    for share, batch, head, top, _ in tiles((*out.shape[:4], 1), (tile.m, 1)):
        length = k.shape[2]
        if kv_lengths is not None:
            length = cast(max(min(kv_lengths[batch], length), 0), length.dtype)
        lead = length - queries if form.causal == "bottom_right" else 0
        span = cdiv(cdiv(length, tile.n), shares) * tile.n
        start = share * span
        end = min(start + span, length)
        if form.causal:
            end = max(min(end, top + tile.m + lead), 0)
        all_see = min(end, top + lead + 1) if form.causal else end
        kv_head = head // (q.shape[1] // k.shape[1])
        keys, values = k[batch, kv_head, start:end], v[batch, kv_head, start:end]
        if form.whole:
            keys, values = _sized(keys, tile.k, form), _sized(values, form.value_size, form)

        query = Fragment.load(Role.A, tile, q[batch, head, top:])
        acc = Fragment.full(Role.ACC, of_values, 0, f32)
        largest = Fragment.full(Role.ACC, of_rows, _LOWEST, f32)
        total = Fragment.full(Role.ACC, of_rows, 0, f32)
        # What has been taken from the scores so far: in bits if fused, else in their own unit.
        shift = largest.copy()
        for k_tile, v_tile in pipeline(keys.T, values, tile=step):
            scores = Fragment.full(Role.ACC, tile, 0, f32)
            block_mma(query, k_tile, scores)
            if form.scaled_first or mask is not None:
                scores.map(adjusted, out=scores)
            if form.ragged and start + tile.n > all_see:
                scores.map(cut_off, out=scores)
            largest.assign(row_max(scores, largest))
            if form.fused:
                factor = elementwise(factor_for, largest)
                new_shift = largest * factor
                fade = fast_exp2(shift - new_shift)
                elementwise(_fused_power, scores, factor, new_shift, out=scores)
            else:
                new_shift = largest
                fade = elementwise(_power, shift, largest, to_bits)
                elementwise(_power, scores, largest, to_bits, out=scores)
            shift.assign(new_shift)
            elementwise(fma, total, fade, row_sum(scores), out=total)
            acc *= fade
            block_mma(scores, v_tile, acc, v.dtype)
            start += tile.n

        # A row that saw nothing is zero even if the values that it passed over were NaN.
        elementwise(lambda x, n, by: where(n == 0, 0.0, x * by), acc, total, 1 / total, out=acc)
        store(out[share, batch, head, top:], acc)
        if lse is not None:
            if form.fused:
                shift /= elementwise(factor_for, largest)
            found = elementwise(
                lambda x, n: where(n == 0, -math.inf, fma(x, to_nats, log(n))), shift, total
            )
            store(lse[share, batch, head, top:, None], found)


def _sized(view: Tensor, size: int, form: Form) -> Tensor:
    """`view` with what is known of it as constants, which saves most of a copy's addressing."""
    strides = (size, 1) if form.dense else view.strides
    return Tensor(view.memory, (view.shape[0], size), strides, view.offset, view.guard, view.cut)


def _power(x: Any, largest: Any, factor: Any) -> Any:
    return fast_exp2((x - largest) * factor)


def _fused_power(x: Any, factor: Any, shift: Any) -> Any:
    return fast_exp2(fma(x, factor, -shift))


@kernel
def merge(parts: Tensor, part_lse: Tensor, out: Tensor, lse: Tensor | None) -> None:
    """Joins what `attend` found for each share of the keys, weighted by its share of the sum."""
    for at in tiles(out.shape[:3], 1):
        largest, total = cast(_LOWEST, f32), cast(0, f32)
        for share in range(parts.shape[0]):
            largest = maximum(largest, part_lse[share, *at])
        for share in range(parts.shape[0]):
            total += exp(part_lse[share, *at] - largest)
        for col in range(thread_id(), out.shape[3], num_warps() * warp_size()):
            value = cast(0, f32)
            for share in range(parts.shape[0]):
                value += exp(part_lse[share, *at] - largest) * parts[share, *at, col]
            out[*at, col] = where(total == 0, 0.0, value / total)
        if lse is not None and thread_id() == 0:
            lse[at] = where(total == 0, -math.inf, largest + log(total))

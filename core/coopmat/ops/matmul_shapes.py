"""NumPy's rules for batches and vectors, turned into plain strided matrices for the kernel."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from coopmat.errors import ArgumentError

Sizes = tuple[int, ...]
Strided = tuple[Sizes, Sizes]  # a shape and its strides


@functools.lru_cache(maxsize=1024)
def result_shape(a: Sizes, b: Sizes) -> Sizes:
    if not a or not b:
        raise ArgumentError(f"cannot multiply shapes {a} and {b}: a scalar has no axis to sum over")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ArgumentError(
            f"cannot multiply shapes {a} and {b}: a has {a[-1]} columns but b has {depth} rows",
            hint="Did you mean b.T?" if len(b) == 2 and a[-1] == b[1] else None,
        )
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        cause = (
            f"cannot multiply shapes {a} and {b}: batches {a[:-2]} and {b[:-2]} do not broadcast"
        )
        raise ArgumentError(cause) from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


class Views(NamedTuple):
    """The operands with the same batch axes, and two more each."""

    a: Strided
    b: Strided
    out: Strided
    c: Strided | None
    a_scales: Strided | None
    b_scales: Strided | None
    factors: Strided | None  # of the result's rows or of its columns
    swapped: bool  # the transpose is computed, so `a` is a view of b and `b` of a


def kernel_views(
    a: Strided,
    b: Strided,
    out: Strided,
    c: Strided | None,
    a_scales: Strided | None,
    b_scales: Strided | None,
    factors: Strided | None,
    rearrange: bool,
) -> Views:
    """With `rearrange`, axes may be merged and swapped: no epilogue will see the indices."""
    # What is absent is stood in for by its neighbour, which allows the same merges.
    lefts, rights = [a, a_scales or a], [b, b_scales or b]
    results = [out, *(broadcast(x or out, out[0]) for x in (c, factors))]
    if len(b[0]) == 1:
        rights = [_with_axis(x, 1) for x in rights]
        results = [_with_axis(x, len(x[0])) for x in results]
    if len(a[0]) == 1:
        lefts = [_with_axis(x, 0) for x in lefts]
        results = [_with_axis(x, len(x[0]) - 1) for x in results]
    batch = results[0][0][:-2]
    views = [broadcast(x, batch + x[0][-2:]) for x in lefts + rights] + results
    swapped = False
    if rearrange:
        views = _merged(views)
        (*_, rows, cols), strides = views[4]
        # Kernels write fastest along rows, so compute the transpose if the result's columns are
        # what is contiguous, or if it has only one.
        swapped = rows > 1 and (cols == 1 or strides[-2] == 1 != strides[-1])
        if swapped:
            views = [transposed(x) for x in (*views[2:4], *views[:2], *views[4:])]
            a_scales, b_scales = b_scales, a_scales
    a, of_a, b, of_b, out, added, (shape, strides) = views
    shape = *shape[:-2], *(n if stride else 1 for n, stride in zip(shape[-2:], strides[-2:]))
    scales = a_scales and of_a, b_scales and of_b, factors and (shape, strides)
    return Views(a, b, out, c and added, *scales, swapped)


def _with_axis(view: Strided, axis: int) -> Strided:
    shape, strides = view
    return (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])


def transposed(view: Strided) -> Strided:
    shape, strides = view
    return (*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1])


def broadcast(view: Strided, shape: Sizes, name: str = "c") -> Strided:
    extra = len(shape) - len(view[0])
    if extra < 0 or any(have not in (1, want) for have, want in zip(view[0], shape[extra:])):
        raise ArgumentError(f"{name} has shape {view[0]}, which does not broadcast to {shape}")
    return shape, (0,) * extra + tuple(0 if n == 1 else stride for n, stride in zip(*view))


def _merged(views: list[Strided]) -> list[Strided]:
    """Joins each batch axis to the next where every operand allows it.

    The last one joins the rows if it shares one `b`, which makes many small products one large.
    """
    for axis in reversed(range(len(views[0][0]) - 2)):
        into_rows = axis == len(views[0][0]) - 3
        joined = [_joined(view, axis) for view in views]
        for right in (2, 3) if into_rows else ():
            shape, strides = views[right]
            shared = shape[axis] == 1 or strides[axis] == 0
            joined[right] = (
                (shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :])
                if shared
                else None
            )
        if None not in joined:
            views = [view for view in joined if view]
    return views


def _joined(view: Strided, axis: int) -> Strided | None:
    shape, strides = view
    (outer, inner), (outer_stride, stride) = shape[axis : axis + 2], strides[axis : axis + 2]
    if inner == 1:
        stride = outer_stride
    elif outer != 1 and outer_stride != inner * stride:
        return None
    return (*shape[:axis], outer * inner, *shape[axis + 2 :]), (
        *strides[:axis],
        stride,
        *strides[axis + 2 :],
    )

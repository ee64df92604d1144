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
    swapped: bool  # the transpose is computed, so `a` is a view of b and `b` of a


def kernel_views(a: Strided, b: Strided, out: Strided, c: Strided | None, rearrange: bool) -> Views:
    """With `rearrange`, axes may be merged and swapped: no epilogue will see the indices."""
    results = [out] if c is None else [out, _broadcast(c, out[0])]
    if len(b[0]) == 1:
        b, results = _with_axis(b, 1), [_with_axis(x, len(x[0])) for x in results]
    if len(a[0]) == 1:
        a, results = _with_axis(a, 0), [_with_axis(x, len(x[0]) - 1) for x in results]
    batch = results[0][0][:-2]
    views = [_broadcast(x, batch + x[0][-2:]) for x in (a, b)] + results
    swapped = False
    if rearrange:
        views = _merged(views)
        (*_, rows, cols), strides = views[2]
        # Kernels write fastest along rows, so compute the transpose if the result's columns are
        # what is contiguous, or if it has only one.
        swapped = rows > 1 and (cols == 1 or strides[-2] == 1 != strides[-1])
        if swapped:
            views = [_transposed(x) for x in (views[1], views[0], *views[2:])]
    return Views(views[0], views[1], views[2], views[3] if c else None, swapped)


def _with_axis(view: Strided, axis: int) -> Strided:
    shape, strides = view
    return (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])


def _transposed(view: Strided) -> Strided:
    shape, strides = view
    return (*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1])


def _broadcast(view: Strided, shape: Sizes) -> Strided:
    extra = len(shape) - len(view[0])
    if extra < 0 or any(have not in (1, want) for have, want in zip(view[0], shape[extra:])):
        raise ArgumentError(
            f"c has shape {view[0]}, which does not broadcast to the result's {shape}"
        )
    return shape, (0,) * extra + tuple(0 if n == 1 else stride for n, stride in zip(*view))


def _merged(views: list[Strided]) -> list[Strided]:
    """Joins each batch axis to the next where every operand allows it.

    The last one joins the rows if it shares one `b`, which makes many small products one large.
    """
    for axis in reversed(range(len(views[0][0]) - 2)):
        into_rows = axis == len(views[0][0]) - 3
        joined = [_joined(view, axis) for view in views]
        if into_rows:
            shape, strides = views[1]
            shared = shape[axis] == 1 or strides[axis] == 0
            joined[1] = (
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

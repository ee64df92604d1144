"""The `scales=` of `cm.execute` and `cm.block_mma`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from coopmat.dtypes import DType, bf16, e2m1, e4m3, e8m0, f32
from coopmat.errors import KernelError
from coopmat.ir import Expr, Window
from coopmat.language.context import current
from coopmat.language.tensor import Tensor, matrix

Scaled = tuple[Tensor, int]  # the scales of an operand, and how many cells along k share one


def checked(scales: Any, block: Any, cells: tuple[DType, DType], user: str) -> list[Scaled | None]:
    """For A and for B, whose types are `cells`."""
    if scales is None:
        return [None, None]
    blocks = block if isinstance(block, tuple) else (block, block)
    if not isinstance(scales, tuple | list) or len(scales) != 2 or len(blocks) != 2:
        raise KernelError(f"{user} takes scales=(of_a, of_b), of which one may be None")
    for view, size, cell in zip(scales, blocks, cells):
        if view is None:
            continue
        if not matrix(view, f"a scale of {user}").dtype.is_float:
            hint = "View the bytes as cm.e8m0 or cm.e4m3 before the launch."
            raise KernelError(f"scales are floats, not {view.dtype}", hint=hint)
        if not (f32.holds(cell) and f32.holds(view.dtype)):
            raise KernelError(
                f"scaling is done in f32, which cannot hold {cell} times {view.dtype}"
            )
        if not isinstance(size, int) or size < 1 or size.bit_count() != 1:
            raise KernelError(f"scale_block is a compile-time power of two, not {size!r}")
    return [None if view is None else (view, size) for view, size in zip(scales, blocks)]


def scaled_cell(scaled: Scaled, k_axis: int) -> Callable[[Expr, Expr, Expr], Expr]:
    """The function of `(x, row, col)` that applies those scales."""
    view, block = scaled

    def apply(x: Expr, row: Expr, col: Expr) -> Expr:
        b, window = (
            current(),
            Window.of(current(), view.memory, view.shape, view.strides, view.offset, view.guard),
        )
        at = (row, col // block) if k_axis else (row // block, col)
        return x.to(f32) * b.load(window.memory, window.at(*at), 1, window.holds(*at), 1).to(f32)

    return apply


def product_type(cell: DType, scale: DType) -> DType:
    """A type that has all the digits of a cell times its scale."""
    short = bf16.holds(cell) if scale is e8m0 else (cell, scale) == (e2m1, e4m3)
    return bf16 if short else f32

"""The few instructions that the IR lacks. Each is named by its PTX, and `sim:` can run it too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering

# Before Hopper, bf16 has only the multiply-add. Adding -0 changes no product.
_TIMES = {cm.f16: "mul.rn.f16x2 {0}, {1}, {2}", cm.bf16: "fma.rn.bf16x2 {0}, {1}, {2}, {3}"}
_PERMUTE = "prmt.b32 {0}, {1}, {2}, {3}"
ROWS_DOWN = "rows down"  # the emitter makes this one part of an address


def _call(b: Lowering, name: str, *args: ir.Expr) -> ir.Expr:
    out = b.value(args[0].dtype, args[0].width)
    b.emit(ir.ops.Intrinsic, (out,), name, tuple(x.operand for x in args))
    return b.expr(out)


def times(b: Lowering, cells: ir.Expr, factor: ir.Expr) -> ir.Expr:
    """An even number of f16 or bf16, times a pair of them."""
    rest = [b.expr(0x8000, cm.u16, 2)] * (cells.dtype is cm.bf16)
    pairs = (cells[i : i + 2] for i in range(0, cells.width, 2))
    return b.pick([_call(b, _TIMES[cells.dtype], pair, factor, *rest) for pair in pairs])


def permute(b: Lowering, low: ir.Scalar, high: ir.Scalar, choices: ir.Scalar) -> ir.Expr:
    """Each of four low nibbles picks a byte of the two words, or with 8 added, that byte's sign."""
    return _call(b, _PERMUTE, *(b.expr(x, cm.u32) for x in (low, high, choices)))


def spread(b: Lowering, low: ir.Expr, high: ir.Expr, byte: int) -> ir.Expr:
    """That byte of two words, as the halves of one. Neither may have its top bit set."""
    return permute(b, low, high, 0x8480 + 0x0101 * byte)


def rows_down(b: Lowering, offset: ir.Expr, stride: ir.Expr, rows: int) -> ir.Expr:
    """`offset + rows * stride`, for a cell that is accessed only if `offset` is in the view too."""
    if not rows or stride.constant is not None:
        return offset + rows * stride
    multiple_of = min(b.facts(offset).multiple_of, b.facts(stride * rows).multiple_of)
    return b.assume(_call(b, ROWS_DOWN, offset, stride, b.expr(rows)), multiple_of=multiple_of)


def _product(x: Any, y: Any, *_: Any) -> Any:
    return (x.astype(np.float64) * y.astype(np.float64)).astype(x.dtype)


def _permuted(low: Any, high: Any, choices: Any) -> Any:
    def byte(choice: Any) -> Any:
        chosen = np.where(choice & 4, high, low) >> 8 * (choice & 3) & 0xFF
        return np.where(choice & 8, (chosen >> 7) * 0xFF, chosen)

    return sum(byte(choices >> 4 * i) << 8 * i for i in range(4))


SIMULATED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_TIMES.values(), _product),
    _PERMUTE: _permuted,
    ROWS_DOWN: lambda offset, stride, rows: offset + stride * rows,
}

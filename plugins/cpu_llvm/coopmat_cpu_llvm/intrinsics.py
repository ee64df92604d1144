"""The ops that only this plugin knows, and what they do in the simulator.

The first word of an op's name says which it is. Any others are its settings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.sdk import UNSIGNED, Lowering

DOT_TYPES: dict[str, tuple[cm.DType, cm.DType]] = {
    "vdpbf16ps": (cm.bf16, cm.bf16),
    "vpdpbusd": (cm.u8, cm.i8),
    "vpdpwssd": (cm.i16, cm.i16),
    "pmaddwd+paddd": (cm.i16, cm.i16),
    "sdot": (cm.i8, cm.i8),
    "udot": (cm.u8, cm.u8),
}
_NARROW: dict[str, np.ufunc] = {
    "add": np.add,
    "and": np.bitwise_and,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "lshr": np.right_shift,
    "ashr": np.right_shift,
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _call(b: ir.Builder, name: str, dtype: cm.DType, width: int, *args: ir.Expr) -> ir.Expr:
    out = b.value(dtype, width)
    b.emit(ir.ops.Intrinsic, (out,), name, tuple(x.operand for x in args))
    return b.expr(out)


def prefetch(b: Lowering, memory: ir.Memory, offset: ir.Expr, level: int = 1) -> None:
    """Asks for a line in that level of the cache. It is a hint, so it may lie anywhere."""
    memory, offset = b.unpacked(memory, offset)
    b.emit(ir.ops.Intrinsic, (), f"prefetch {level}", (offset.operand,), (memory,))


def dot(b: Lowering, instruction: str, total: ir.Expr, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """Adds to each lane the products of its own words. A row of the table repeats one word of x."""
    return _call(b, f"dot {instruction}", total.dtype, total.width, total, x, y)


def narrow(instruction: str, x: ir.Expr, y: ir.Scalar) -> ir.Expr:
    """LLVM's instruction in the type of `x`. The IR's own have 32 bits, and so half the lanes."""
    b = x.builder
    return _call(b, f"narrow {instruction}", x.dtype, x.width, x, b.expr(y, x.dtype, x.width))


def look_up(b: Lowering, table: ir.Expr, indices: ir.Expr) -> ir.Expr:
    """`table[index % width]` in each lane."""
    return _call(b, "look_up", table.dtype, table.width, table, indices)


def flushed_bf16(b: Lowering, x: ir.Expr) -> ir.Expr:
    """f32 rounded by one instruction, which takes subnormals for zero as `vdpbf16ps` does."""
    return _call(b, "flushed_bf16", cm.bf16, x.width, x)


def multiples(b: Lowering, scale: ir.Expr, dtype: cm.DType, count: int) -> ir.Expr:
    """From a table: a one-byte scale times the first values of e2m1, or by itself if just one."""
    name = f"multiples {scale.dtype} {dtype} {count}"
    return _call(b, name, dtype, count, scale.bitcast(cm.u8))


def table_of_multiples(scale: str, dtype: str, count: str) -> Any:
    """The bits of what `multiples` gives for each byte."""
    scales = np.arange(256, dtype=np.uint8).view(getattr(cm, scale).numpy).astype(np.float32)
    cells = [1.0] if count == "1" else [*_E2M1, *(-x for x in _E2M1)][: int(count)]
    with np.errstate(all="ignore"):
        table = np.outer(scales, np.array(cells, np.float32)).astype(getattr(cm, dtype).numpy)
    return table.view(UNSIGNED[table.itemsize].numpy)


def simulate(name: str, args: Sequence[Any]) -> Sequence[Any] | None:
    match name.split():
        case ["prefetch", _]:
            return ()
        case ["narrow", instruction]:
            return [_NARROW[instruction](*args)]
        case ["look_up"]:
            table, indices = np.broadcast_arrays(*args)
            return [np.take_along_axis(table, indices % table.shape[-1], -1)]
        case ["multiples", scale, dtype, count]:
            rows = table_of_multiples(scale, dtype, count)[args[0][..., 0]]
            return [rows.view(getattr(cm, dtype).numpy)]
        case ["flushed_bf16"]:
            return [_flushed(args[0]).astype(cm.bf16.numpy)]
        case ["dot", instruction]:
            total, *words = args
            x, y = (
                _flushed(np.ascontiguousarray(word).view(dtype.numpy).astype(total.dtype))
                for word, dtype in zip(words, DOT_TYPES[instruction])
            )
            group = x.shape[-1] // total.shape[-1]
            for i in reversed(range(group)):
                total = _flushed(total + x[..., i::group] * y[..., i::group])
            return [total]
    return None


def _flushed(x: Any) -> Any:
    return x * (abs(x) >= np.finfo(np.float32).smallest_normal) if x.dtype.kind == "f" else x

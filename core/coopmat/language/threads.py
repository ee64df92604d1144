"""Threads, warps and blocks: who they are, what they share, and how they meet."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import Expr, Memory, ops
from coopmat.language.context import current
from coopmat.language.signature import ALIGNMENT
from coopmat.language.tensor import Tensor


def thread_id() -> Expr:
    """This thread's number within its block."""
    return current().position("thread_id")


def lane_id() -> Expr:
    """This thread's number within its warp."""
    return thread_id() % warp_size()


def warp_id() -> Expr:
    """This warp's number within its block."""
    return thread_id() // warp_size()


def block_id(axis: int = 0) -> Expr:
    """This block's position along an axis of the grid."""
    return current().position("block_id", _axis(axis))


def grid_size(axis: int = 0) -> Expr:
    """How many blocks the grid has along an axis."""
    return current().position("grid_size", _axis(axis))


def warp_size() -> int:
    """The lanes in a warp, known at compile time: 1 on the CPU, and 8 to 64 elsewhere."""
    return current().target.lanes


def num_warps() -> int:
    """The warps in a block, known at compile time."""
    return current().warps


def _axis(axis: Any) -> int:
    if not isinstance(axis, int) or axis not in (0, 1, 2):
        raise KernelError(f"an axis of the grid is 0, 1 or 2, not {axis!r}")
    return axis


def shared(shape: int | Sequence[int], dtype: DType) -> Tensor:
    """A row-major array that the threads of a block share. It starts uninitialised."""
    b = current()
    extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if min(extents, default=1) < 1:
        raise KernelError(f"the extents of shared memory must be positive, not {extents}")
    size = math.prod(extents)
    element = dtypes.as_dtype(dtype)
    memory = Memory(b.new_id(), b.assigning, "shared", element, ALIGNMENT, size, shape=extents)
    return Tensor(memory, extents, tuple(math.prod(extents[i + 1 :]) for i in range(len(extents))))


def barrier() -> None:
    """Waits for every thread of the block, and makes their writes visible to each other."""
    current().barrier("block")


def warp_barrier() -> None:
    """As `barrier`, among the lanes of one warp."""
    current().barrier("warp")


def shuffle(value: Any, lane: Any) -> Expr:
    """The `value` that lane `lane % warp_size()` holds. The whole warp must take part."""
    b = current()
    return b.shuffle(b.expr(value), lane)


def shuffle_xor(value: Any, mask: Any) -> Expr:
    """The `value` that lane `lane_id() ^ mask` holds."""
    return shuffle(value, lane_id() ^ mask)


def _atomic(
    kind: ops.AtomicKind, tensor: Any, index: Any, value: Any, expected: Any = None
) -> Expr:
    b = current()
    cell = tensor.part(index).writable() if isinstance(tensor, Tensor) else None
    if cell is None or cell.ndim:
        raise KernelError("an atomic operation takes a tensor and an index for each of its axes")
    dtype = cell.dtype
    takes_floats = kind in ("add", "exchange")
    if dtype.bits < 32 or (dtype.is_float and not takes_floats):
        floats = ", f32 or f64" if takes_floats else ""
        raise KernelError(f"atomic {kind} takes 32- and 64-bit integers{floats}, not {dtype}")
    at, guard = b.expr(cell.offset, b.index), b.expr(cell.guard)
    expected = None if expected is None else b.expr(expected, dtype)
    return b.define(
        ops.Atomic, dtype, 1, kind, cell.memory, at, b.expr(value, dtype), guard, expected
    )


def _atomic_function(kind: ops.AtomicKind) -> Callable[[Tensor, Any, Any], Expr]:
    def function(tensor: Tensor, index: Any, value: Any) -> Expr:
        return _atomic(kind, tensor, index, value)

    function.__doc__ = f"Applies `{kind}` to `tensor[index]` in one step, and gives the old value."
    function.__name__ = function.__qualname__ = f"atomic_{kind}"
    return function


atomic_add = _atomic_function("add")
atomic_min = _atomic_function("min")
atomic_max = _atomic_function("max")
atomic_and = _atomic_function("and")
atomic_or = _atomic_function("or")
atomic_xor = _atomic_function("xor")
atomic_exchange = _atomic_function("exchange")


def atomic_compare_exchange(tensor: Tensor, index: Any, expected: Any, value: Any) -> Expr:
    """Stores `value` if `tensor[index]` is `expected`, and gives the old value."""
    return _atomic("compare_exchange", tensor, index, value, expected)

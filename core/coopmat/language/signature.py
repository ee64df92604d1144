"""What a kernel is specialised on. It never includes a size."""

from __future__ import annotations

import enum
from typing import Annotated, Any, NamedTuple, TypeAlias

from coopmat.dtypes import DType

Const: TypeAlias = Annotated[Any, "coopmat.Const"]
"""Marks a kernel's parameter as known at compile time. Each new value compiles a new kernel."""

ALIGNMENT = 16  # of addresses and strides in bytes, and of extents in elements

# With every extent, offset and argument below this, sums of two still fit in 32 bits.
NARROW_LIMIT = 1 << 30
WIDE_LIMIT = 1 << 61


class Known(enum.IntEnum):
    """What is known about an extent or a stride."""

    ZERO = 0
    ONE = 1
    NOTHING = 2
    ALIGNED = 3


class TensorType(NamedTuple):
    dtype: DType
    extents: tuple[Known, ...]
    strides: tuple[Known, ...]
    aligned: bool  # its first element is
    backwards: bool  # some stride is negative, so the first element is not the lowest
    wide: bool  # it needs 64-bit indices
    packed: bool
    whole_bytes: bool  # it is packed, and every stride but that of the packed axis is even


class ScalarType(NamedTuple):
    """A run-time number. Without a dtype it is Python's own: of the kernel's index or real type."""

    dtype: DType | type[int] | type[float]
    wide: bool = False

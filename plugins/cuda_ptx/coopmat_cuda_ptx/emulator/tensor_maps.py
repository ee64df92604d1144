"""Tensor maps: what `cuTensorMapEncodeTiled` accepts, and the emulator's own 128 bytes for one."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from coopmat import ArgumentError

SIZE = 128
# The members of `CUtensorMapDataType` that Hopper has, in order, with their sizes.
_TYPES = {
    "uint8": 1,
    "uint16": 2,
    "uint32": 4,
    "int32": 4,
    "uint64": 8,
    "int64": 8,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "bfloat16": 2,
    "float32_ftz": 4,
    "tfloat32": 4,
    "tfloat32_ftz": 4,
}
_SPANS = (0, 32, 64, 128)  # by `CUtensorMapSwizzle`
_MAGIC = b"coopmat map"
_BYTES = struct.Struct(f"<{len(_MAGIC)}s5BQ5Q4Q5H5B")


class TensorMap(NamedTuple):
    """Axes are innermost first. `strides` is in bytes, and has the innermost one too."""

    type: str
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    interleaved: bool
    swizzle: int  # its span in bytes, or 0
    fills_nan: bool


def encode_tensor_map(
    data_type: int,
    address: int,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int] | None = None,
    interleave: int = 0,
    swizzle: int = 0,
    l2_promotion: int = 0,
    oob_fill: int = 0,
) -> bytes:
    """A kernel's parameter, from the arguments of `cuTensorMapEncodeTiled`, under its rules."""

    def need(holds: bool, rule: str) -> None:
        if not holds:
            given = f"dims {list(dims)}, strides {list(strides)} and box {list(box)}"
            raise ArgumentError(f"in a tensor map, {rule}", hint=f"It has {given}.")

    rank, steps = len(dims), [1] * len(dims) if element_strides is None else element_strides
    for name, value, count in [
        ("data type", data_type, len(_TYPES)),
        ("interleave", interleave, 3),
        ("swizzle", swizzle, len(_SPANS)),
        ("L2 promotion", l2_promotion, 4),
        ("fill", oob_fill, 2),
    ]:
        need(0 <= value < count, f"the {name} must be from 0 to {count - 1}, not {value}")
    type_, least, align = list(_TYPES)[data_type], 3 if interleave else 1, max(16 * interleave, 16)
    need(least <= rank <= 5, f"the rank must be from {least} to 5")
    need(
        len(box) == len(steps) == len(strides) + 1 == rank,
        "each axis has a box size and an element stride, and each but the first a stride",
    )
    need(0 < address < 1 << 64 and address % align == 0, f"the address must be aligned to {align}")
    need(all(0 < n <= 1 << 32 for n in dims), "each extent must be from 1 to 2**32")
    need(
        all(0 <= n < 1 << 40 and n % align == 0 for n in strides),
        f"each stride must be a multiple of {align} below 2**40",
    )
    need(all(0 < n <= 256 for n in box), "each size of the box must be from 1 to 256")
    need(all(0 < n <= 8 for n in steps), "each element stride must be from 1 to 8")
    if not interleave:
        row = box[0] * _TYPES[type_]
        need(row % 16 == 0, "a row of the box must be a multiple of 16 bytes")
        need(row <= (_SPANS[swizzle] or row), "a row of the box must fit in the swizzle's span")
    need(interleave != 2 or swizzle == 1, "an interleave of 32 bytes needs that swizzle")
    need(not oob_fill or "float" in type_, "only floats can be filled with NaN")
    axes = [[*x, *[0] * (5 - rank)] for x in (dims, strides, box, steps)]
    fields = data_type, rank, interleave, swizzle, oob_fill, address
    return _BYTES.pack(_MAGIC, *fields, *(n for axis in axes for n in axis)).ljust(SIZE, b"\0")


@functools.lru_cache(maxsize=64)
def decode(data: bytes) -> TensorMap | None:
    """None unless `encode_tensor_map` made these bytes."""
    if len(data) < SIZE or not data.startswith(_MAGIC):
        return None
    _, data_type, rank, interleave, swizzle, fill, address, *axes = _BYTES.unpack_from(data)
    type_ = list(_TYPES)[data_type]
    strides, steps = (_TYPES[type_], *axes[5 : 4 + rank]), (1, *axes[15 : 14 + rank])
    extents, box = tuple(axes[:rank]), tuple(axes[9 : 9 + rank])
    return TensorMap(
        type_, address, extents, strides, box, steps, bool(interleave), _SPANS[swizzle], bool(fill)
    )

"""Shares arrays through DLPack, in both directions, without a copy.

NumPy does this for host memory, but not for a GPU's, nor for bf16 and narrower types.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError

HOST = (1, 0)
HOST_TYPES = (1, 3, 11)  # plain and pinned host memory

_NAMES = {
    0: "i4 i8 i16 i32 i64", 1: "u4 u8 u16 u32 u64", 2: "f16 f32 f64", 4: "bf16", 6: "bool",
    10: "e4m3", 11: "e4m3fnuz", 12: "e5m2", 13: "e5m2fnuz", 14: "e8m0",
    15: "e2m3", 16: "e3m2", 17: "e2m1",
}  # fmt: skip
# DLPack's code and bits for each type.
_CODES = {
    dtype: (code, 8 if dtype is dtypes.boolean else dtype.bits)
    for code, names in _NAMES.items()
    for dtype in map(dtypes.BY_NAME.__getitem__, names.split())
}
_TYPES = {code: dtype for dtype, code in _CODES.items()}
_CODES[dtypes.tf32] = _CODES[dtypes.f32]
_READ_ONLY, _PADDED = 1, 4  # flags; without the second, values narrower than a byte share bytes


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


class _Exchange(ctypes.Structure):
    """The C functions that a class of arrays may offer, since DLPack 1.2."""

    _fields_ = (("version", c_uint32 * 2), ("unused", c_void_p * 4), ("describe", c_void_p))


_describer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, POINTER(Tensor))
name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None means row-major
    dtype: DType
    device: tuple[int, int]
    writable: bool
    owner: object  # a capsule that we read is never consumed, so it keeps the memory valid
    packed: bool  # two values share a byte
    paired: bool  # and the shape and strides count those bytes


def _opened(capsule: object) -> tuple[Tensor, _Versioned | None]:
    name = name_of(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(pointer_of(capsule, name))
        return managed.tensor, managed
    return Tensor.from_address(pointer_of(capsule, name)), None


def read(array: Any) -> Exported:
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 1))
        except TypeError:  # an exporter from before DLPack 1.0
            capsule = array.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise ArgumentError(
            f"a {type(array).__name__} refuses to share its memory: {error}"
        ) from error
    tensor, managed = _opened(capsule)
    flags, code = managed.flags if managed else 0, (tensor.code, tensor.bits)
    packed = tensor.bits < 8 and not flags & _PADDED
    if code not in _TYPES or (packed and tensor.bits != 4) or not 1 <= tensor.lanes <= 1 + packed:
        name = getattr(array, "dtype", f"with DLPack's code and bits {code}")
        raise ArgumentError(f"coopmat has no element type {name}")
    rank = tensor.ndim
    return Exported(
        (tensor.data or 0) + tensor.byte_offset,
        tuple(tensor.shape[:rank]),
        tuple(tensor.strides[:rank]) if tensor.strides else None,
        _TYPES[code],
        (tensor.device[0], tensor.device[1]),
        not flags & _READ_ONLY,
        (array, capsule),
        packed,
        paired=tensor.lanes == 2,
    )


def describe(array: Any) -> tuple[int, Tensor] | None:
    """The address of the C function that describes `array` in place, and what it says."""
    capsule, tensor = getattr(type(array), "__dlpack_c_exchange_api__", None), Tensor()
    if capsule is None:
        return None
    table = _Exchange.from_address(pointer_of(capsule, b"dlpack_exchange_api"))
    if table.version[0] != 1 or not table.describe:
        return None
    try:
        _describer(table.describe)(array, tensor)
    except (BufferError, RuntimeError):  # DLPack lacks its type
        return None
    return table.describe, tensor


def write(array: Exported, max_version: tuple[int, int] | None) -> object:
    """A capsule. NumPy makes it, since its deleter is native and so may be called at any time."""
    size = array.dtype.itemsize
    layout = {
        "version": 3,
        "data": (array.address or 1, not array.writable),  # NumPy would allocate for address 0
        "typestr": f"u{size}",
        "shape": array.shape,
        "strides": array.strides and tuple(stride * size for stride in array.strides),
    }
    view: Any = np.asarray(SimpleNamespace(__array_interface__=layout, owner=array.owner))
    capsule = view.__dlpack__(max_version=max_version) if max_version else view.__dlpack__()
    tensor, managed = _opened(capsule)
    tensor.data, tensor.device[:] = array.address, array.device
    (tensor.code, tensor.bits), tensor.lanes = _CODES[array.dtype], 1 + array.paired
    if tensor.bits < 8 and not array.packed:
        # A reader that overlooks the flag would take two values from each byte.
        if not managed or not max_version or tuple(max_version) < (1, 1):
            raise BufferError(f"DLPack before 1.1 has no {array.dtype} with a byte for each value")
        managed.flags |= _PADDED
        managed.version[1] = max(managed.version[1], 1)
    return capsule

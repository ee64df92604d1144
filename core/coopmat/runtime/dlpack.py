"""Reads another library's array through DLPack, without a copy.

NumPy could do this for host memory, but not for a GPU's, nor for bf16 and narrower types.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError

HOST_TYPES = (1, 3, 11)  # plain and pinned host memory

_PLAIN_CODES = {0: "i", 1: "u", 2: "f", 4: "bf"}
_NAMED_CODES = {6: "bool", 10: "e4m3", 11: "e4m3fnuz", 12: "e5m2", 13: "e5m2fnuz", 14: "e8m0"}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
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
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None means row-major
    dtype: DType
    device: tuple[int, int]
    writable: bool
    capsule: object  # it is never consumed, so the memory stays valid for as long as it lives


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
    name = _name_of(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_of(capsule, name))
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY
    else:
        tensor, writable = _Tensor.from_address(_pointer_of(capsule, name)), True
    type_name = _NAMED_CODES.get(tensor.code) or f"{_PLAIN_CODES.get(tensor.code)}{tensor.bits}"
    if type_name not in dtypes.BY_NAME or tensor.lanes != 1 or tensor.bits < 8:
        raise ArgumentError(f"coopmat has no element type {getattr(array, 'dtype', type_name)}")
    rank = tensor.ndim
    return Exported(
        (tensor.data or 0) + tensor.byte_offset,
        tuple(tensor.shape[:rank]),
        tuple(tensor.strides[:rank]) if tensor.strides else None,
        dtypes.BY_NAME[type_name],
        (tensor.device[0], tensor.device[1]),
        writable,
        capsule,
    )

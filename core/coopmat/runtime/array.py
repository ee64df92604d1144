"""One description for every array: ours, NumPy's or another library's, on the host or a device."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.language.signature import ALIGNMENT
from coopmat.plugin.manager import Plugins, plugins
from coopmat.runtime import dlpack

if TYPE_CHECKING:
    from coopmat.runtime.device import Device

_NUMPY_TYPES: dict[Any, DType] = {}


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else sum((n - 1) * abs(stride) for n, stride in zip(shape, strides)) + 1


@functools.lru_cache(maxsize=1024)
def _in_elements(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(stride // itemsize for stride in strides)


def extents(shape: int | Sequence[int]) -> tuple[int, ...]:
    """A shape as a user gave it, checked."""
    given = shape if isinstance(shape, Sequence) else [shape]
    if not all(hasattr(extent, "__index__") and extent >= 0 for extent in given):
        raise ArgumentError(f"a shape is made of integers that are not negative, not {shape!r}")
    return tuple(map(operator.index, given))


@dataclass(frozen=True)
class TensorSpec:
    """Stands for an aligned array in `compile`. It is row-major unless `strides` say otherwise."""

    shape: Sequence[int]
    dtype: Any
    strides: Sequence[int] | None = None  # in elements


def is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray | Array | TensorSpec) or _reader(item) is not None


def _reader(item: Any) -> Callable[[Any], Array] | None:
    """What reads `item`, if it is another library's array."""
    if hasattr(type(item), "__dlpack__"):
        return _of_dlpack
    for attribute, read in _protocols(plugins()):
        if hasattr(item, attribute) and not isinstance(item, type):
            return read
    return None


@functools.cache
def _protocols(installed: Plugins) -> list[tuple[str, Callable[[Any], Array]]]:
    return [pair for found in installed.hooks.coopmat_array_protocols() for pair in found.items()]


@dataclass(slots=True, eq=False, repr=False)
class Array:
    """A strided array. Those that a device makes stay on it until `numpy()` is called."""

    address: int  # of the element whose indices are all 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    owner: Any  # keeps the memory alive; a TensorSpec if there is none
    device: Device | None = None
    on_host: bool = True
    writable: bool = True
    foreign: bool = False  # another library will use it next, and cannot know of our work
    blank: bool = False  # what it holds does not matter yet
    original: NDArray[Any] | None = None  # the irregular host array that it is a copy of
    packed: bool = False  # two values share a byte; the shape and strides still count values

    @staticmethod
    def of(item: Any) -> Array:
        """Any array, shared and not copied. Lists and the like are converted by NumPy."""
        if isinstance(item, np.ndarray):
            return Array.of_numpy(item)
        if isinstance(item, Array):
            return item
        if isinstance(item, TensorSpec):
            shape = extents(item.shape)
            strides = row_major(shape) if item.strides is None else tuple(item.strides)
            if len(strides) != len(shape):
                raise ArgumentError(f"{item} needs one stride for each axis")
            return Array(0, shape, strides, dtypes.as_dtype(item.dtype), item)
        if not isinstance(item, np.generic) and (read := _reader(item)):
            return read(item)
        try:
            return Array.of_numpy(np.asarray(item))
        except ValueError as error:
            raise ArgumentError(f"this {type(item).__name__} is not an array: {error}") from None

    @staticmethod
    def of_numpy(array: NDArray[Any], device: Device | None = None) -> Array:
        dtype = _NUMPY_TYPES.get(array.dtype)
        if dtype is None:
            dtype = _NUMPY_TYPES[array.dtype] = dtypes.as_dtype(array.dtype)
        if type(array) is not np.ndarray and np.ma.is_masked(array):
            raise ArgumentError(
                "an array has masked elements", hint="Give them a value with .filled()."
            )
        flags, size = array.flags, dtype.itemsize
        if not (flags.aligned and array.dtype.isnative):
            copy = Array.of_numpy(np.array(array, dtype.numpy))
            return replace(copy, original=array, writable=flags.writeable)
        strides = _in_elements(array.strides, size)
        # A broadcast array warns if it is asked whether it is writable, but not by this route.
        address, read_only = array.__array_interface__["data"]
        return Array(address, array.shape, strides, dtype, array, device, True, not read_only)

    def __repr__(self) -> str:
        where = self.device.name if self.device else "the host"
        return f"<Array {self.shape} of {self.dtype} on {where}>"

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def kind(self) -> tuple[Any, ...]:
        """All that a launch depends on, apart from where exactly the array is and what it holds."""
        # fmt: off
        return (
            self.shape, self.strides, self.dtype, self.address % ALIGNMENT, self.device,
            self.on_host, self.writable, self.foreign, self.packed, self.original is None,
            type(self.owner),
        )
        # fmt: on

    @property
    def bits(self) -> int:
        """That one value takes in memory."""
        return 4 if self.packed else 8 * self.dtype.itemsize

    @property
    def offset(self) -> int:
        """How many elements the first lies above the lowest. Only negative strides give any."""
        if not self.strides or min(self.strides) >= 0 or 0 in self.shape:
            return 0
        return sum((1 - n) * stride for n, stride in zip(self.shape, self.strides) if stride < 0)

    @property
    def base(self) -> int:
        """The lowest address."""
        offset = self.offset
        return self.address - offset * self.bits // 8 if offset else self.address

    @property
    def span_bytes(self) -> int:
        """From the lowest address to the end of the highest element."""
        return (_span(self.shape, self.strides) * self.bits + 7) // 8

    @property
    def T(self) -> Array:
        return self.viewed(self.shape[::-1], self.strides[::-1])

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...], skip: int = 0) -> Array:
        """The same memory, from `skip` elements on, under another shape."""
        address = self.address + skip * self.bits // 8
        return replace(self, address=address, shape=shape, strides=strides)

    def __getitem__(self, key: Any) -> Array:
        """A view, by integers, slices, `None` and `...`."""
        keys = key if isinstance(key, tuple) else (key,)
        if not all(k is None or k is ... or isinstance(k, int | np.integer | slice) for k in keys):
            raise ArgumentError(f"a device's array is indexed by integers and slices, not {key!r}")
        # NumPy works out the view, on a stand-in whose elements are bytes and are never read.
        stand_in = as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        view = stand_in[keys if ... in keys else (*keys, ...)]
        skip = view.ctypes.data - stand_in.ctypes.data
        result = self.viewed(view.shape, view.strides, skip)
        if self.packed and (skip % 2 or result.offset % 2):
            raise ArgumentError("a view of a packed array must begin at a whole byte")
        return result

    def overlaps(self, other: Array) -> bool:
        """Whether the two may share memory."""
        if self.on_host is not other.on_host:
            return False
        base, other_base = self.base, other.base
        if base <= other_base:
            return other_base < base + self.span_bytes
        return base < other_base + other.span_bytes

    def over(self, buffer: Any, offset: int = 0) -> NDArray[Any]:
        """This shape and these strides on a host buffer, in which `base` is at byte `offset`."""
        size = self.dtype.itemsize
        if self.packed:
            pairs = np.frombuffer(buffer, np.uint8, self.span_bytes, offset)
            buffer, offset = np.stack([pairs & 15, pairs >> 4], -1), 0
        strides = [stride * size for stride in self.strides]
        return np.ndarray(
            self.shape, self.dtype.numpy, buffer, offset + self.offset * size, strides
        )

    def numpy(self) -> NDArray[Any]:
        """The values on the host: a view if they are there already and unpacked, else a copy."""
        if self.size == 0:
            return np.empty(self.shape, self.dtype.numpy)
        if self.on_host:
            memory: Any = (ctypes.c_uint8 * self.span_bytes).from_address(self.base)
            memory.owner = self.owner
            return self.over(memory if self.writable else memoryview(memory).toreadonly())
        buffer = np.empty(self.span_bytes, np.uint8)
        self.device.download(buffer.ctypes.data, self.base, buffer.size)  # type: ignore[union-attr]
        return self.over(buffer)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)


def packed(array: Any, dtype: DType) -> Array:
    """A uint8 array as two 4-bit values a byte along its last axis, the even one low."""
    data, element = Array.of(array), dtypes.as_dtype(dtype)
    if data.dtype is not dtypes.u8 or element.bits != 4 or not data.ndim:
        raise ArgumentError(
            f"cm.packed views an array of u8 as a 4-bit type, not {data!r} as {element}"
        )
    if data.strides[-1] != 1 and data.shape[-1] > 1 and data.size:
        raise ArgumentError(
            "the bytes of a packed array must be contiguous along its last axis",
            hint="Pack first, then take .T.",
        )
    shape, strides = (
        (*data.shape[:-1], 2 * data.shape[-1]),
        (*(2 * s for s in data.strides[:-1]), 1),
    )
    return replace(data, shape=shape, strides=strides, dtype=element, packed=True)


def _of_dlpack(item: Any) -> Array:
    address, shape, strides, dtype, place, writable, capsule = dlpack.read(item)
    array = Array(
        address, shape, strides or row_major(shape), dtype, (item, capsule), writable=writable
    )
    if place[0] in dlpack.HOST_TYPES:
        return Array.of_numpy(array.numpy()) if address % dtype.itemsize else array
    from coopmat.runtime.devices import holder  # devices make arrays, so it imports this module

    return replace(array, device=holder(*place), on_host=False, foreign=True)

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
from coopmat.interop import library as libraries
from coopmat.interop.library import Library
from coopmat.language.signature import ALIGNMENT
from coopmat.plugin.manager import Plugins, plugins
from coopmat.runtime import dlpack

if TYPE_CHECKING:
    from coopmat.runtime.device import Device

_INDICES = (int, slice, type(None), type(...))  # not bool, which NumPy takes for a mask
_NUMPY_TYPES: dict[Any, DType] = {}
_READERS: dict[type, Callable[[Any], Array]] = {}  # for the classes of the libraries that we know


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else sum((n - 1) * abs(stride) for n, stride in zip(shape, strides)) + 1


@functools.lru_cache(maxsize=1024)
def in_elements(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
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
    kind = type(item)
    if kind in _READERS:
        return _READERS[kind]
    if hasattr(kind, "__dlpack__") and not isinstance(item, np.generic):  # as from NumPy 2.6
        known = libraries.reader(item)
        return _READERS.setdefault(kind, known) if known else of_dlpack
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
    foreign: bool = False  # it is another library's, and on a device
    blank: bool = False  # what it holds does not matter yet
    original: NDArray[Any] | None = None  # the irregular host array that it is a copy of
    packed: bool = False  # two values share a byte; the shape and strides still count values
    library: Library | None = None  # whose it is, if we know more of that library than its protocol

    @staticmethod
    def of(item: Any) -> Array:
        """Any array, shared and not copied. Lists and the like are converted by NumPy."""
        if read := _READERS.get(type(item)):
            return read(item)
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
        if read := _reader(item):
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
        strides = in_elements(array.strides, size)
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
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def kind(self) -> tuple[Any, ...]:
        """All that a launch depends on, apart from where exactly the array is and what it holds."""
        # fmt: off
        return (
            self.shape, self.strides, self.dtype, self.address % ALIGNMENT, self.device,
            self.on_host, self.writable, self.foreign, self.packed, self.original is None,
            type(self.owner), self.library,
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
        """A view with the axes reversed."""
        return self.viewed(self.shape[::-1], self.strides[::-1])

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...], skip: int = 0) -> Array:
        """The same memory, from `skip` elements on, under another shape."""
        return Array(
            self.address + skip * self.bits // 8, shape, strides, self.dtype, self.owner,
            self.device, self.on_host, self.writable, self.foreign, self.blank, self.original,
            self.packed, self.library,
        )  # fmt: skip

    def stacked(self) -> Array:
        """`self[None]`, without the cost of indexing."""
        return self.viewed((1, *self.shape), (0, *self.strides))

    def require_memory(self, name: str) -> None:
        if isinstance(self.owner, TensorSpec):
            raise ArgumentError(f"{name} is a TensorSpec, which only compile() takes")
        if self.library and self.library.has_moved(self.owner):
            raise ArgumentError(
                f"{name} is a view of memory that {self.library.name} has since moved",
                hint="Make the cm.Quantized or the cm.packed array again.",
            )

    def kept_owner(self) -> Any:
        """An `owner` for an array that outlives the call which it was given to."""
        return self.library.keep(self.owner) if self.library else self.owner

    def __getitem__(self, key: Any) -> Array:
        """A view, by integers, slices, `None` and `...`."""
        keys = key if isinstance(key, tuple) else (key,)
        if not all(type(k) in _INDICES or isinstance(k, np.integer) for k in keys):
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
        self.require_memory("the array")
        if self.size == 0:
            return np.empty(self.shape, self.dtype.numpy)
        if self.on_host:
            memory: Any = (ctypes.c_uint8 * self.span_bytes).from_address(self.base)
            memory.owner = self.kept_owner()
            return self.over(memory if self.writable else memoryview(memory).toreadonly())
        buffer = np.empty(self.span_bytes, np.uint8)
        self.device.download(buffer.ctypes.data, self.base, buffer.size)  # type: ignore[union-attr]
        return self.over(buffer)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __copy__(self) -> Array:
        return replace(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """For `pickle` and `deepcopy`, which would otherwise keep the address of the old memory."""
        span = replace(self, address=self.base, shape=(self.span_bytes,), strides=(1,))
        memory = replace(span, dtype=dtypes.u8, packed=False).numpy().copy()
        view = self.shape, self.strides, self.address - self.base
        return _restored, (memory, self.device and self.device.name, view, self.dtype, self.packed)

    def __dlpack_device__(self) -> tuple[int, int]:
        place = dlpack.HOST if self.on_host else self.device and self.device.dlpack_device
        if not place or isinstance(self.owner, TensorSpec):
            raise BufferError(f"DLPack cannot name the memory of {self!r}: copy it with .numpy()")
        return place

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Shares it, once the work on its device has ended. With `stream=-1`, it does not wait."""
        own = self.__dlpack_device__()
        wanted = own if dl_device is None else tuple(dl_device)
        if copy or wanted != own:
            if copy is False or wanted != dlpack.HOST or self.packed:
                raise BufferError(f"{self!r} is shared in place, or copied to the host unpacked")
            return Array.of_numpy(np.array(self.numpy())).__dlpack__(max_version=max_version)
        if self.device and not self.on_host and stream != -1:
            self.device.synchronize()
        x = paired(self) if self.packed else self
        layout = x.address, x.shape, x.strides, self.dtype, own, x.writable, x.kept_owner()
        return dlpack.write(dlpack.Exported(*layout, self.packed, self.packed), max_version)


def _restored(
    memory: NDArray[Any], place: str | None, view: Any, dtype: DType, is_packed: bool
) -> Array:
    from coopmat.runtime.devices import device  # devices make arrays, so it imports this module

    whole = device(place).array(memory) if place else Array.of(memory)
    return replace(whole.viewed(*view), dtype=dtype, packed=is_packed)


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
    return unpaired(replace(data, dtype=element, owner=data.kept_owner()), data.ndim - 1)


def unpaired(pairs: Array, axis: int | None = None) -> Array:
    """An array of bytes as the values in them. By default they run along its contiguous axis."""
    if axis is None:
        axes = [i for i, n in enumerate(pairs.shape) if n <= 1]
        axes += [i for i, stride in enumerate(pairs.strides) if stride == 1]
        if not axes:
            raise ArgumentError(f"an array of {pairs.dtype} pairs needs a contiguous axis")
        axis = axes[-1]
    shape = tuple(2 * n if i == axis else n for i, n in enumerate(pairs.shape))
    strides = tuple(1 if i == axis else 2 * stride for i, stride in enumerate(pairs.strides))
    return replace(pairs, shape=shape, strides=strides, packed=True)


def paired(values: Array) -> Array:
    """The bytes of a packed array, as u8."""
    odd = [i for i, stride in enumerate(values.strides) if stride % 2]
    if len(odd) != 1 or values.strides[odd[0]] != 1 or values.shape[odd[0]] % 2:
        raise BufferError(f"{values!r} with strides {values.strides} is not made of whole bytes")
    shape = tuple(n // 2 if i in odd else n for i, n in enumerate(values.shape))
    strides = tuple(1 if i in odd else stride // 2 for i, stride in enumerate(values.strides))
    return replace(values, shape=shape, strides=strides, dtype=dtypes.u8, packed=False)


def of_dlpack(item: Any) -> Array:
    address, shape, strides, dtype, place, writable, owner, is_packed, pairs = dlpack.read(item)
    array = Array(address, shape, strides or row_major(shape), dtype, owner, writable=writable)
    array.packed = is_packed
    if pairs:
        array = unpaired(array)
    if place[0] in dlpack.HOST_TYPES:
        return Array.of_numpy(array.numpy()) if address % dtype.itemsize else array
    from coopmat.runtime.devices import holder  # devices make arrays, so it imports this module

    return replace(array, device=holder(*place), on_host=False, foreign=True)

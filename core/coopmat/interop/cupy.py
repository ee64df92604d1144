"""CuPy's arrays, read by their attributes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import cupy

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.interop.library import Library
from coopmat.runtime import devices
from coopmat.runtime.array import Array, in_elements

_element = functools.cache(dtypes.as_dtype)


class CuPy(Library):
    """It gives no scratch: its pool would lend out again what a captured graph still writes."""

    name = "CuPy"
    frees_in_stream_order = True
    key = operator.attrgetter("__class__", "shape", "strides", "dtype", "data.device_id")
    address = operator.attrgetter("data.ptr")

    def __init__(self, device_type: int, index: int) -> None:
        self.index, self.device = index, devices.holder(device_type, index)

    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.index).ptr)

    def empty(self, beside: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        with beside.device:
            return cupy.empty(shape, dtype.numpy)

    def maker(self, result: Any) -> tuple[Any, ...]:
        beside = self.empty(result, (), dtypes.u8)
        return self.empty, beside, result.shape, _element(result.dtype)


_place = functools.cache(CuPy)


def reader(kind: type) -> Callable[[Any], Array]:
    return _read


def _read(item: Any) -> Array:
    place, dtype, address = _place(*item.__dlpack_device__()), _element(item.dtype), item.data.ptr
    if any(n % dtype.itemsize for n in (address, *item.strides)):
        raise ArgumentError(f"an array's {dtype} values are not aligned", hint="Pass its .copy().")
    strides = in_elements(item.strides, dtype.itemsize)
    return Array(
        address, item.shape, strides, dtype, item, place.device,
        on_host=False, foreign=True, library=place,
    )  # fmt: skip

"""`__cuda_array_interface__`: reading it from arrays such as PyCUDA's, and giving it to ours."""

from __future__ import annotations

import math
import operator
import sys
from typing import Any

import numpy as np

import coopmat as cm
from coopmat.sdk import OnStream
from coopmat_cuda_ptx.drivers import bindings, streams


def _is_pycuda(item: Any) -> bool:
    gpuarray = sys.modules.get("pycuda.gpuarray")
    return gpuarray is not None and isinstance(item, gpuarray.GPUArray)


def _holder(item: Any, address: int) -> Any:
    index = bindings.index_holding(address) if address else 0
    return cm.device(f"{'pycuda' if _is_pycuda(item) else 'cuda'}:{index}")


def _element(item: Any, typestr: str) -> np.dtype[Any]:
    own = getattr(item, "dtype", None)  # a typestr alone cannot name bf16 or fp8
    return own if isinstance(own, np.dtype) and own.str == typestr else np.dtype(typestr)


def adopt(item: Any) -> cm.Array:
    """Describes the memory of `item`. The stream that it names counts as its current one."""
    interface, kind = item.__cuda_array_interface__, type(item).__name__
    try:
        address, read_only = interface["data"]
        address, element = operator.index(address), _element(item, interface["typestr"])
        shape = tuple(map(operator.index, interface["shape"]))
        dense = [math.prod(shape[axis + 1 :]) * element.itemsize for axis in range(len(shape))]
        strides = tuple(map(operator.index, interface.get("strides") or dense))
        if len(strides) != len(shape) or min(shape, default=0) < 0 or not 0 <= address < 1 << 64:
            raise ValueError(f"shape {shape} and strides {strides} at {address:#x}")
    except (KeyError, TypeError, ValueError) as error:
        raise cm.ArgumentError(
            f"the __cuda_array_interface__ of a {kind} is malformed: {error}"
        ) from None
    if interface.get("mask") is not None:
        raise cm.ArgumentError(f"a {kind} has masked elements", hint="Give them a value.")
    dtype, size = cm.Array.of(np.empty(0, element)).dtype, element.itemsize
    if 0 in shape:
        address = 0
    elif not address:
        raise cm.ArgumentError(f"a {kind} of shape {shape} has no memory")
    if not element.isnative or any(n % size for n in (address, *strides)):
        raise cm.ArgumentError(
            f"the elements of a {kind} are not aligned {dtype} values in the GPU's byte order",
            hint="Pass a contiguous copy.",
        )
    device = _holder(item, address)
    stream = interface.get("stream") if address else None
    library = None if stream is None else OnStream(streams.canonical(stream))
    steps = tuple(stride // size for stride in strides)
    # An empty array's address names no GPU, so like a host array it goes wherever the call does.
    return cm.Array(
        address, shape, steps, dtype, item, device,
        on_host=not address, writable=not read_only, foreign=True, library=library,
    )  # fmt: skip


def export(array: cm.Array) -> dict[str, Any]:
    """The interface of one of our arrays, once the work on its GPU has ended."""
    if array.packed:
        raise AttributeError("__cuda_array_interface__ has no packed types: use DLPack")
    assert array.device
    array.device.synchronize()
    element = array.dtype.numpy
    return {
        "version": 3,
        "shape": array.shape,
        "strides": tuple(stride * element.itemsize for stride in array.strides),
        # It has no names for bf16 and narrower types, so those go as raw bytes.
        "typestr": element.str if element.isbuiltin == 1 else f"|V{element.itemsize}",
        "data": (array.address if array.size else 0, not array.writable),
        "stream": None,
    }


def empty_like(item: Any, shape: tuple[int, ...], dtype: cm.DType) -> Any:
    if _is_pycuda(item):
        address = item.__cuda_array_interface__["data"][0]
        return _holder(item, address).driver.empty_like(item, shape, dtype)
    if hasattr(item, "__array_function__"):  # NumPy hands the call to its library, such as CuPy
        return np.empty_like(item, dtype=dtype.numpy, order="C", shape=shape)
    return None

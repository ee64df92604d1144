"""The arrays that library calls write their results to."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from coopmat.capability import Target
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.language.loops import tile_count
from coopmat.ops import kernels
from coopmat.plugin import plugins
from coopmat.runtime import streams
from coopmat.runtime.array import Array, is_array
from coopmat.runtime.device import Accelerator, Device
from coopmat.runtime.step import Step
from coopmat.runtime.variant import note_written

_SHARING_ALIGNMENT = 64  # JAX copies a host array that has less


def given_output(out: Any, shape: tuple[int, ...], dtype: DType | None) -> Array:
    if not is_array(out):
        raise ArgumentError(f"out must be an array, not a {type(out).__name__}")
    array = Array.of(out)
    if array.shape != shape:
        raise ArgumentError(f"out has shape {array.shape}, but the result has shape {shape}")
    if dtype is not None and dtype.numpy != array.dtype.numpy:
        raise ArgumentError(f"out is {array.dtype}, but out_dtype is {dtype}")
    return array


def scratch(
    beside: Sequence[Array], shape: tuple[int, ...], dtype: DType, device: Device, stream: Any
) -> Array:
    """A temporary for launches on `device` that are given `stream` and the arrays `beside`.

    Drop it once they are queued. Where the driver allows, neither making nor dropping it waits,
    and both can be captured in a graph.
    """
    if not isinstance(device, Accelerator):
        return device.empty(shape, dtype)
    for array in beside:
        current = streams.current(array)
        if array.library is None or current is None or not device.reaches(array.device):
            continue
        if stream is None or device.stream_handle(stream) == current:
            made = array.library.scratch(array.owner, shape, dtype)
            if made is None:
                made = device.scratch(shape, dtype, current)
                made.library = streams.OnStream(current)
            return made
    return device.scratch(shape, dtype, stream)


def _empty_beside(array: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array in the same memory as `array`."""
    new = (
        array.device.empty(shape, dtype)
        if array.device
        else Array.of_numpy(np.empty(shape, dtype.numpy))
    )
    new.blank = True
    return new


def _aligned(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _SHARING_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _SHARING_ALIGNMENT
    return Array.of_numpy(room[start : start + size].view(dtype.numpy).reshape(shape))


def new_output(
    given: Any, like: Array, shape: tuple[int, ...], dtype: DType
) -> tuple[Array, Callable[[], Any]]:
    """An array to write to, and what gives it as the same kind of array as `given` afterwards."""
    theirs = type(given) is not np.ndarray and not isinstance(given, Array)
    library = like.library if theirs else None
    made = library.empty(given, shape, dtype) if library else None
    if made is None and theirs and like.foreign and not (library and library.immutable):
        made = plugins().hooks.coopmat_empty_like(item=given, shape=shape, dtype=dtype)
    if made is not None:
        return Array.of(made), lambda: made
    array = _aligned(shape, dtype) if library and like.on_host else None
    array = _empty_beside(like, shape, dtype) if array is None else array

    def finish() -> Any:
        array.blank = False
        if library and (adopted := library.adopt(given, array)) is not None:
            return adopted
        if not isinstance(given, np.ndarray) and hasattr(given, "__array_namespace__"):
            space = given.__array_namespace__()
            return space.asarray(array.owner) if array.on_host else space.from_dlpack(array)
        if like.device:
            return array
        return array.owner if shape else array.owner[()]

    return array, finish


def copy(source: Array, out: Array, device: Device, stream: Any) -> None:
    if out.on_host and not out.packed:
        note_written(out)
        np.copyto(out.numpy() if out.original is None else out.original, source.numpy())
    else:
        copying(source.stacked(), out.stacked(), device.target).run(device, stream)


def copying(source: Array, out: Array, target: Target) -> Step:
    """For arrays with an axis or more."""
    warps = min(4, target.max_threads // target.lanes)
    blocks = tile_count(out.shape, kernels.COPIES_FOR_A_THREAD * warps * target.lanes)
    return kernels.copy.step((source, out), {}, target, min(blocks, 65535), warps)

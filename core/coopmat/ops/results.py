"""The arrays that library calls write their results to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.language.loops import tile_count
from coopmat.ops import kernels
from coopmat.plugin import plugins
from coopmat.runtime.array import Array, is_array
from coopmat.runtime.device import Device


def given_output(out: Any, shape: tuple[int, ...], dtype: DType | None) -> Array:
    if not is_array(out) or isinstance(out, np.generic):
        raise ArgumentError(f"out must be an array, not a {type(out).__name__}")
    array = Array.of(out)
    if array.shape != shape:
        raise ArgumentError(f"out has shape {array.shape}, but the result has shape {shape}")
    if dtype is not None and dtype.numpy != array.dtype.numpy:
        raise ArgumentError(f"out is {array.dtype}, but out_dtype is {dtype}")
    return array


def empty_beside(array: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array in the same memory as `array`."""
    new = (
        array.device.empty(shape, dtype)
        if array.device
        else Array.of_numpy(np.empty(shape, dtype.numpy))
    )
    new.blank = True
    return new


def new_output(
    given: Any, like: Array, shape: tuple[int, ...], dtype: DType
) -> tuple[Array, Callable[[], Any]]:
    """An array to write to, and what gives it as the same kind of array as `given` afterwards."""
    if (
        type(given) is not np.ndarray
        and hasattr(given, "new_empty")
        and (torch := sys.modules.get("torch"))
    ):
        if not hasattr(torch, dtype.numpy_name):
            raise ArgumentError(f"torch has no type for a result of {dtype}")
        tensor = given.new_empty(shape, dtype=getattr(torch, dtype.numpy_name))
        return Array.of(tensor), lambda: tensor
    if like.foreign:
        made = plugins().hooks.coopmat_empty_like(item=given, shape=shape, dtype=dtype)
        if made is not None:
            return Array.of(made), lambda: made
    array = empty_beside(like, shape, dtype)

    def finish() -> Any:
        array.blank = False
        if like.device:
            return array
        if not isinstance(given, np.ndarray) and hasattr(given, "__array_namespace__"):
            return given.__array_namespace__().asarray(array.owner)
        return array.owner if shape else array.owner[()]

    return array, finish


def copy(source: Array, out: Array, device: Device, stream: Any) -> None:
    if out.on_host and not out.packed:
        np.copyto(out.numpy() if out.original is None else out.original, source.numpy())
    else:
        source, out = source[None], out[None]  # the kernel needs at least one axis
        grid = min(tile_count(out.shape, kernels.COPY_TILE), 65535)
        kernels.copy.launch(source, out, grid=grid, warps=4, device=device, stream=stream)

"""Copies host arrays to a device with memory of its own, and back what the kernel wrote.

A copy keeps all that the kernel was specialised on: unit strides, alignment and aliasing.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from coopmat.language.signature import ALIGNMENT
from coopmat.layout import cdiv
from coopmat.runtime.array import Array
from coopmat.runtime.device import Accelerator


@contextlib.contextmanager
def on_device(
    device: Accelerator, arguments: list[Any], written: Collection[int]
) -> Iterator[list[Any]]:
    """Gives `arguments` with each host array replaced. Nothing is copied back after an error."""
    hosted = {i: x for i, x in enumerate(arguments) if isinstance(x, Array) and x.on_host}
    moved = list(arguments)
    for group in overlapping(hosted):
        if len(group) > 1 and any(position in written for position in group):
            copies = _upload(device, [hosted[position] for position in group])
        else:
            copies = [_upload(device, [_compact(hosted[position])])[0] for position in group]
        for position, copy in zip(group, copies):
            moved[position] = copy
    yield moved
    for position, array in hosted.items():
        if position in written and array.size:
            copy = moved[position]
            dense = array.span_bytes == array.size * array.dtype.itemsize
            # NumPy has no view of packed values, so their gaps come back too, as they went.
            if array.packed or (dense and copy.strides == array.strides):
                device.download(array.base, copy.base, array.span_bytes)
            else:
                np.copyto(array.numpy(), copy.numpy())


def overlapping(arrays: dict[int, Array]) -> list[list[int]]:
    groups: list[list[int]] = []
    for position in sorted(arrays, key=lambda position: arrays[position].base):
        if groups and any(arrays[position].overlaps(arrays[other]) for other in groups[-1]):
            groups[-1].append(position)
        else:
            groups.append([position])
    return groups


def _upload(device: Accelerator, arrays: list[Array]) -> list[Array]:
    """One copy of all the bytes that `arrays` span."""
    start = min(array.base for array in arrays)
    size = max(array.base + array.span_bytes for array in arrays) - start
    address, owner = device.allocate(size + ALIGNMENT)
    address += start % ALIGNMENT
    if size and not all(array.blank for array in arrays):
        device.upload(address, start, size)
    place = {"owner": owner, "device": device, "on_host": False, "library": None}
    return [replace(array, address=array.address - start + address, **place) for array in arrays]  # type: ignore[arg-type]


def _compact(array: Array) -> Array:
    """`array` without its gaps, if they are most of what it spans."""
    itemsize = array.dtype.itemsize
    axes = [axis for axis, stride in enumerate(array.strides) if stride and array.shape[axis] > 1]
    used = math.prod(array.shape[axis] for axis in axes) * itemsize
    unit_strides = sum(array.strides[axis] == 1 for axis in axes)
    if array.packed or array.span_bytes <= 2 * used or unit_strides > 1:
        return array
    strides, size, step = [0] * array.ndim, 1, ALIGNMENT // itemsize
    for axis in sorted(axes, key=lambda axis: (abs(array.strides[axis]), -array.strides[axis])):
        strides[axis] = size if array.strides[axis] % step else cdiv(size, step) * step
        size = strides[axis] * array.shape[axis]
    buffer = np.empty(size * itemsize + ALIGNMENT, np.uint8)
    address = cdiv(buffer.ctypes.data, ALIGNMENT) * ALIGNMENT
    copy = Array(address, array.shape, tuple(strides), array.dtype, buffer)
    once = tuple(slice(None) if axis in axes else slice(1) for axis in range(array.ndim))
    copy.numpy()[once] = array.numpy()[once]
    return copy

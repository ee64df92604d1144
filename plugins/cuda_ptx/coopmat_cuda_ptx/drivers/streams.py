"""Finds the driver's handle in whatever a user passes as `stream`."""

from __future__ import annotations

import numbers
from typing import Any

import coopmat as cm

_ATTRIBUTES = ("cuda_stream", "ptr", "handle")  # torch's, CuPy's and PyCUDA's
_LEGACY = 1  # CU_STREAM_LEGACY


def handle_of(stream: Any) -> int:
    if type(stream) is int and 0 <= stream < 1 << 64:
        return stream
    handle = stream
    if hasattr(type(stream), "__cuda_stream__"):
        version, handle = stream.__cuda_stream__()
        if version != 0:
            raise cm.ArgumentError(f"coopmat knows version 0 of __cuda_stream__, not {version!r}")
    elif _is_stream(stream):
        handle = next((getattr(stream, x) for x in _ATTRIBUTES if hasattr(stream, x)), None)
        # Before 13.0, cuda-bindings' streams give their handle only to int().
        if handle is None and type(stream).__module__.startswith("cuda.bindings"):
            handle = int(stream)
    if isinstance(handle, int | numbers.Integral) and not isinstance(handle, bool):
        handle = int(handle)
        if 0 <= handle < 1 << 64:
            return handle
    raise cm.ArgumentError(
        f"stream must be a CUDA stream, not {stream!r}",
        hint="Pass a stream of torch, CuPy, PyCUDA or cuda-python, or its handle as an integer.",
    )


def canonical(stream: Any) -> int:
    """The handle, with 0 for the default stream under any of its names."""
    handle = 0 if stream is None else handle_of(stream)
    return 0 if handle == _LEGACY else handle


def _is_stream(item: Any) -> bool:
    # Arrays have a `ptr` and events a `handle` too, and the driver may crash on a wrong one.
    return any("stream" in kind.__name__.lower() for kind in type(item).__mro__)

"""Work of our own that waits for none of the user's, and leaves their graph captures intact."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu
from numpy.typing import NDArray

from coopmat_cuda_ptx.drivers.bindings import Bindings

_ACTION = "check a product"
_kept: list[object] = []  # memory that only a wait for the whole GPU could free


@contextlib.contextmanager
def stream(driver: Bindings) -> Iterator[int]:
    """A stream to do it on. Meanwhile this thread may allocate and wait, even inside a capture."""
    exchange = cu.cuThreadExchangeStreamCaptureMode
    with contextlib.ExitStack() as stack:
        mode = driver.call(_ACTION, exchange, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        stack.callback(driver.answer, exchange, mode)
        own = driver.call(_ACTION, cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        stack.callback(driver.answer, cu.cuStreamDestroy, own)
        yield int(own)


@contextlib.contextmanager
def mirrored(driver: Bindings, own: int, data: NDArray[Any]) -> Iterator[int]:
    """The address of a copy of contiguous `data`, which is copied back at the end."""
    address, owner = driver.allocate_on(own, data.nbytes)
    if not driver.has_pools:
        _kept.append(owner)
    try:
        driver.call(_ACTION, cu.cuMemcpyHtoDAsync, address, data.ctypes.data, data.nbytes, own)
        yield address
        driver.call(_ACTION, cu.cuMemcpyDtoHAsync, data.ctypes.data, address, data.nbytes, own)
    finally:
        del owner  # it is freed on the stream, so now, and not whenever a traceback lets go
        driver.synchronize(own)

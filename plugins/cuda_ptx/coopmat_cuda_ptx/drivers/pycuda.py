"""The driver through PyCUDA, in the context that the calling thread has made current there.

A thread that has none on this GPU gets the primary context for the length of the call.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings.driver import CUresult
from pycuda import driver as cuda
from pycuda import gpuarray

import coopmat as cm
from coopmat.sdk import Grid, Owner, Program
from coopmat_cuda_ptx.drivers import PLAIN_SHARED_LIMIT, Image, bindings, errors
from coopmat_cuda_ptx.drivers.streams import canonical


def _failure(action: str, error: Exception) -> cm.DeviceError:
    # PyCUDA drops the error's code. It says "<call> failed: <the code's text>[ - <log>]".
    text, _, log = str(error).partition(" failed: ")[2].partition(" - ")
    names = (status.name for status in CUresult if bindings.describe(status) == text)
    return errors.failure(action, next(names, type(error).__name__), text, log.strip("\0"))


def _own_stream(stream: Any) -> Any:
    """PyCUDA's stream, or None for the default one."""
    if stream is None or isinstance(stream, cuda.Stream):
        return stream
    if not canonical(stream):
        return None
    raise cm.ArgumentError(
        f"PyCUDA launches only on its own streams, not on {stream!r}",
        hint="Pass a pycuda.driver.Stream. The devices cuda:N take any library's.",
    )


def _buffer(host_address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(host_address)


class PyCuda:
    def __init__(self, index: int) -> None:
        try:
            cuda.init()
            self._device = cuda.Device(index)
            self.model: str = self._device.name()
            self.capability: tuple[int, int] = self._device.compute_capability()
            self.multiprocessors: int = self._device.multiprocessor_count
            self.shared_limit: int = self._device.max_shared_memory_per_block_optin
        except cuda.Error as error:
            raise _failure("open the GPU", error) from error
        self._primary: Any = None
        self._lock = threading.RLock()

    def _call(self, action: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            if cuda.Context.get_current() is not None and cuda.Context.get_device() == self._device:
                return function(*arguments)
            with self._in_primary():
                return function(*arguments)
        except cuda.Error as error:
            raise _failure(action, error) from error

    @contextlib.contextmanager
    def _in_primary(self) -> Iterator[None]:
        with self._lock:
            if self._primary is None:
                self._primary = self._device.retain_primary_context()
        self._primary.push()
        try:
            yield
        finally:
            cuda.Context.pop()

    def _owner(self, resource: Any) -> Owner:
        """Of memory or a module that has just been made in the current context."""
        return Owner(self._release, cuda.Context.get_current(), [resource])

    def _release(self, context: Any, held: list[Any]) -> None:
        # PyCUDA frees what is dropped, but from another thread only if its context is current.
        # The user's we never push: only PyCUDA knows whether they have detached it since.
        ours = self._primary is not None and context == self._primary
        with (
            contextlib.suppress(cuda.Error),
            self._in_primary() if ours else contextlib.nullcontext(),
        ):
            try:
                if (current := cuda.Context.get_current()) is not None and current == context:
                    cuda.Context.synchronize()
            finally:
                held.clear()

    def allocate(self, size: int) -> tuple[int, object]:
        def allocate() -> tuple[int, object]:
            memory = cuda.mem_alloc(size)
            return int(memory), self._owner(memory)

        return self._call(f"allocate {size:,} bytes", allocate)  # type: ignore[no-any-return]

    def allocate_on(self, stream: Any, size: int) -> tuple[int, object]:
        return self.allocate(size)  # PyCUDA has no memory in stream order

    def capturing(self, handle: int) -> bool:
        return False  # PyCUDA has no graphs

    def order(self, first: Any, then: Any) -> None:
        self.synchronize(first)

    def mark(self, stream: Any) -> Callable[[], bool]:
        own, flags = _own_stream(stream), cuda.event_flags.DISABLE_TIMING
        event = self._call("record an event", lambda: cuda.Event(flags).record(own))

        def ended() -> bool:
            try:
                return bool(event.query())
            except cuda.Error:  # its context has failed or gone, and the work with it
                return True

        return ended

    def empty_like(self, item: Any, shape: tuple[int, ...], dtype: cm.DType) -> Any:
        """A new `GPUArray`, from the allocator of `item`, which may be the user's pool."""
        return self._call(
            "allocate a result", gpuarray.GPUArray, shape, dtype.numpy, item.allocator
        )

    def upload(self, address: int, host_address: int, size: int) -> None:
        self._call("copy to the GPU", cuda.memcpy_htod, address, _buffer(host_address, size))

    def download(self, host_address: int, address: int, size: int) -> None:
        self._call("copy from the GPU", cuda.memcpy_dtoh, _buffer(host_address, size), address)

    def synchronize(self, stream: Any) -> None:
        # PyCUDA cannot wait for the default stream alone.
        own = _own_stream(stream)
        self._call("finish its work", cuda.Context.synchronize if own is None else own.synchronize)

    def load(self, image: Image) -> Program:
        _, entry, parameters, threads, shared_bytes = image
        action, block = f"launch {entry}", (threads, 1, 1)

        @functools.lru_cache(maxsize=16)
        def loaded(context: Any) -> tuple[Any, Owner]:
            """A module belongs to one context, so each that launches it loads its own."""
            module = cuda.module_from_buffer(image.ptx)
            owner, function = self._owner(module), module.get_function(entry)
            if shared_bytes > PLAIN_SHARED_LIMIT:
                limit = cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                function.set_attribute(limit, shared_bytes)
            return function, owner

        def launch(grid: Grid, packed: bytes, stream: Any) -> None:
            # What prepared_async_call ends in, without its packing of the arguments.
            function = loaded(cuda.Context.get_current())[0]
            function._launch_kernel(grid, block, packed, shared_bytes, stream)

        def program(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            self._call(action, launch, grid, parameters.pack(arguments), _own_stream(stream))

        self._call(f"load {entry}", lambda: loaded(cuda.Context.get_current()))
        return program

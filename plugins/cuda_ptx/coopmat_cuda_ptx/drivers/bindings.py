"""The driver through cuda-bindings, in the GPU's primary context, which torch and CuPy share."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

import coopmat as cm
from coopmat.sdk import Grid, Owner, Program, launcher
from coopmat_cuda_ptx.drivers import PLAIN_SHARED_LIMIT, Image, errors, starter
from coopmat_cuda_ptx.drivers.ordering import Ordering
from coopmat_cuda_ptx.drivers.streams import handle_of

_LOG_BYTES = 1 << 14


def describe(status: Any) -> str:
    return bytes(cu.cuGetErrorString(status)[1] or b"unknown to this driver").decode()


def checked(action: str, answer: tuple[Any, ...], log: str = "") -> Any:
    """The value in a call's answer, which starts with its status."""
    if status := answer[0]:
        raise errors.failure(action, status.name, describe(status), log)
    return answer[-1]


def count() -> int:
    """Starts the driver, and says how many GPUs it shows."""
    try:
        answer = cu.cuInit(0)
    except RuntimeError as error:
        raise cm.DeviceError(
            "the NVIDIA driver is not installed, or its library cannot be loaded",
            hint=f"Install it, or start the container with --gpus. {errors.ELSEWHERE}",
        ) from error
    checked("start", answer)
    return int(checked("count the GPUs", cu.cuDeviceGetCount()))


def index_holding(address: int) -> int:
    """The number of the GPU that the memory at `address` belongs to."""
    count()
    answer = cu.cuPointerGetAttribute(
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    if answer[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE:
        raise cm.ArgumentError(f"an array claims to be on a GPU, but none has address {address:#x}")
    return int(checked("find an array's GPU", answer))


class Bindings:
    def __init__(self, index: int) -> None:
        self._device = checked("open the GPU", cu.cuDeviceGet(index))
        model = checked("describe the GPU", cu.cuDeviceGetName(256, self._device))
        self.model = bytes(model).partition(b"\0")[0].decode()
        self.capability = (
            self._attribute("COMPUTE_CAPABILITY_MAJOR"),
            self._attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_limit = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.has_pools = self._attribute("MEMORY_POOLS_SUPPORTED")
        self._in_graphs: set[Owner] = set()
        self._ordering = Ordering(self.call, self.answer)
        self.order, self.mark = self._ordering.order, self._ordering.mark
        self.capturing = self._ordering.capturing

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked("describe the GPU", cu.cuDeviceGetAttribute(attribute, self._device)))

    @functools.cached_property
    def context(self) -> Any:
        return checked("make a context", cu.cuDevicePrimaryCtxRetain(self._device))

    def answer(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> tuple[Any, ...]:
        """Calls the driver with our context on top of the caller's."""
        # Under torch and CuPy ours is current already, and to ask is quicker than to push.
        if cu.cuCtxGetCurrent()[1] == self.context:
            return function(*arguments)
        pushed: tuple[Any, ...] = cu.cuCtxPushCurrent(self.context)
        if pushed[0]:
            return pushed
        try:
            return function(*arguments)
        finally:
            cu.cuCtxPopCurrent()

    def call(self, action: str, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        return checked(action, self.answer(function, *arguments))

    def _release(self, function: Callable[..., tuple[Any, ...]], resource: Any) -> None:
        # An error here has no caller to go to. One that matters stays, and the next call meets it.
        self.answer(cu.cuCtxSynchronize)
        self.answer(function, resource)

    def allocate(self, size: int) -> tuple[int, object]:
        pointer = self.call(f"allocate {size:,} bytes", cu.cuMemAlloc, size)
        return int(pointer), Owner(self._release, cu.cuMemFree, pointer)

    def allocate_on(self, stream: Any, size: int) -> tuple[int, object]:
        return self._ordering.allocate(stream, size) if self.has_pools else self.allocate(size)

    def upload(self, address: int, host_address: int, size: int) -> None:
        self.call("copy to the GPU", cu.cuMemcpyHtoD, address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        self.call("copy from the GPU", cu.cuMemcpyDtoH, host_address, address, size)

    def synchronize(self, stream: Any) -> None:
        if stream is None:
            self.call("finish its work", cu.cuCtxSynchronize)
        else:
            self.call("finish a stream's work", cu.cuStreamSynchronize, handle_of(stream))

    def load(self, image: Image) -> Program:
        return _Loaded(self, image, *self.function(image))

    def launched(self, answer: tuple[Any, ...], entry: str, module: Owner, stream: int) -> None:
        """Follows every launch."""
        if answer[0]:
            checked(f"launch {entry}", answer)
        # A graph does not keep its kernels' code, and nothing tells us when it is destroyed.
        if stream and module not in self._in_graphs and self.capturing(stream):
            self._in_graphs.add(module)

    def function(self, image: Image) -> tuple[Any, Owner]:
        """The kernel's handle, and what keeps its module loaded."""
        action, log = f"load {image.entry}", bytearray(_LOG_BYTES)
        options = [
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ]
        answer = self.answer(cu.cuModuleLoadDataEx, image.ptx, 2, options, [log, len(log)])
        module = checked(action, answer, log.partition(b"\0")[0].decode(errors="replace"))
        owner = Owner(self._release, cu.cuModuleUnload, module)
        function = self.call(action, cu.cuModuleGetFunction, module, image.entry.encode())
        if image.shared_bytes > PLAIN_SHARED_LIMIT:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call(action, cu.cuFuncSetAttribute, function, limit, image.shared_bytes)
        return function, owner


class _Loaded:
    def __init__(self, driver: Bindings, image: Image, function: Any, owner: Owner) -> None:
        self._answer, self._image, self._function = driver.answer, image, function
        self._owner, self._launched = owner, driver.launched
        # The driver takes a pointer to each value, and has copied them by the time it returns.
        # So one buffer serves every launch, as long as threads take turns.
        self._values = ctypes.create_string_buffer(image.parameters.size)
        start, offsets = ctypes.addressof(self._values), image.parameters.offsets
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + at for at in offsets))
        self._address = ctypes.addressof(self._pointers)
        self._lock = threading.Lock()
        self._context, self._native = driver.context, starter.address()

    def __call__(self, arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
        _, entry, parameters, threads, shared_bytes = self._image
        x, y, z = grid
        handle = 0 if stream is None else handle_of(stream)
        packed = parameters.pack(arguments)
        with self._lock:
            self._values.raw = packed
            answer = self._answer(
                cu.cuLaunchKernel, self._function, x, y, z, threads, 1, 1,
                shared_bytes, handle, self._address, 0,
            )  # fmt: skip
        self._launched(answer, entry, self._owner, handle)

    def coopmat_bind(
        self, arguments: Sequence[Any], grid: Grid, varying: Sequence[int]
    ) -> Callable[..., object]:
        _, entry, parameters, threads, shared_bytes = self._image
        if self._native:

            def listen(status: int, stream: int) -> None:
                self._launched((cu.CUresult(status),), entry, self._owner, stream)

            fields = *starter.functions(), int(self._context), int(self._function), *grid
            fields += threads, shared_bytes, len(arguments)
            native = launcher.Launcher(self._native, len(fields), parameters.types)
            return native.bind(fields, arguments, varying, handle_of, listen)
        changing = parameters.only(varying)
        fixed = ctypes.create_string_buffer(parameters.pack(arguments))
        current = ctypes.create_string_buffer(changing.size)
        places = [ctypes.addressof(fixed) + at for at in parameters.offsets]
        for index, at in zip(varying, changing.offsets):
            places[index] = ctypes.addressof(current) + at
        pointers = (ctypes.c_void_p * len(places))(*places)
        address, function, (x, y, z) = ctypes.addressof(pointers), self._function, grid
        pack, lock = changing.pack_numbers, threading.Lock()
        held = fixed, pointers  # the driver is given only their addresses

        def launch(stream: Any, *values: Any) -> None:
            _, handle = held, 0 if stream is None else handle_of(stream)
            call = function, x, y, z, threads, 1, 1, shared_bytes, handle, address, 0
            with lock:
                current.raw = pack(values)
                answer = self._answer(cu.cuLaunchKernel, *call)
            if answer[0] or handle:
                self._launched(answer, entry, self._owner, handle)

        return launch

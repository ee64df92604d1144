"""AMD GPUs as the devices `hip:N`, through pyhip."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat.sdk import (
    Accelerator,
    Grid,
    Owner,
    Parameters,
    Program,
    device_index,
    kernel_log,
    with_room,
)
from coopmat_amdgpu_llvm import DLPACK_ROCM, log
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emitter import entry_name

_ELSEWHERE = "Without a GPU, use device='cpu', or 'emu:gfx942' to run the LLVM IR on an emulator."
_FAULT = (
    "A kernel has failed, perhaps one that was launched earlier. Run it with device='sim:gfx942', "
    "which names the line."
)
_IMAGE = "Update ROCm. If HSA_OVERRIDE_GFX_VERSION is set, it must name a chip of the same family."

# By the error's name, after hipError.
_HINTS = {
    "NoDevice": "Check rocminfo, HIP_VISIBLE_DEVICES, and that you may open /dev/kfd and /dev/dri. "
    + _ELSEWHERE,
    "InsufficientDriver": "Update the amdgpu kernel driver.",
    "NotInitialized": "HIP does not survive fork(): start processes with the 'spawn' method.",
    "OutOfMemory": "Drop the arrays that you no longer need, or work in smaller pieces.",
    "InvalidImage": _IMAGE,
    "NoBinaryForGpu": _IMAGE,
    "InvalidHandle": "A stream must be alive, and belong to the GPU that the kernel runs on.",
    "LaunchOutOfResources": "The block needs more registers than there are: use fewer warps.",
    "IllegalAddress": _FAULT,
    "LaunchFailure": _FAULT,
}


@contextlib.contextmanager
def _runtime(action: str) -> Iterator[Any]:
    """pyhip's functions, with their errors as ours."""
    try:
        from pyhip import hip
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise cm.DeviceError(
            f"AMD's HIP runtime cannot be loaded: {error}",
            hint="Install ROCm and put its lib folder, which has libamdhip64.so, on "
            f"LD_LIBRARY_PATH. The binding is pyhip-interface, not pyhip. {_ELSEWHERE}",
        ) from error
    try:
        yield hip
    except hip.hipError as error:
        name = type(error).__name__
        usual = "Check the GPU with rocminfo, and look the error up in HIP's manual."
        raise cm.DeviceError(
            f"HIP could not {action}: {str(error) or name}",
            hint=_HINTS.get(name.removeprefix("hipError"), usual),
        ) from None


def _stream_handle(stream: Any) -> int:
    handle = 0 if stream is None else stream
    if isinstance(stream, ctypes.c_void_p):  # pyhip's
        handle = stream.value or 0
    elif any("stream" in kind.__name__.lower() for kind in type(stream).__mro__):
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))  # torch's and CuPy's
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        raise cm.ArgumentError(
            f"stream must be a HIP stream, not {stream!r}",
            hint="Pass a stream of torch, CuPy or pyhip, or its handle as an integer.",
        )
    return handle


class Gpu(Accelerator):
    """One GPU. Any thread may use it, and keeps its own current device."""

    evidence = "hardware"
    default_stream = 0

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"hip:{index}"
        self.dlpack_device = DLPACK_ROCM, index
        with _runtime("describe the GPU") as hip:
            properties = hip.hipGetDeviceProperties(index)
        processor = properties.gcnArchName.partition(":")[0]  # as in "gfx942:sramecc+:xnack-"
        self.description = properties.name or processor
        self.workers = properties.multiProcessorCount
        if Chip.named(processor) is None:
            raise cm.DeviceError(
                f"{self.name} ({self.description}) is {processor}, which coopmat does not know",
                hint="It knows RDNA3, RDNA4 and CDNA2 to CDNA4. Use device='cpu'.",
            )
        self.target = cm.target(processor)

    @contextlib.contextmanager
    def _current(self, action: str) -> Iterator[Any]:
        with _runtime(action) as hip:
            before = hip.hipGetDevice()
            if before != self.index:
                hip.hipSetDevice(self.index)
            try:
                yield hip
            finally:
                if before != self.index:
                    hip.hipSetDevice(before)

    def _release(self, function: Callable[[Any], None], resource: Any) -> None:
        # An error here has no caller to go to. One that matters stays, and the next call meets it.
        with contextlib.suppress(cm.DeviceError):
            self.synchronize()
        with contextlib.suppress(cm.DeviceError), self._current("free a resource"):
            function(resource)

    def _allocate(self, size: int) -> tuple[int, object]:
        with self._current(f"allocate {size:,} bytes") as hip:
            pointer = hip.hipMalloc(min(size, sys.maxsize))  # ctypes would wrap a larger one around
            return pointer.value, Owner(self._release, hip.hipFree, pointer)

    def allocate(self, size: int) -> tuple[int, object]:
        return with_room(lambda: self._allocate(size))

    def upload(self, address: int, host_address: int, size: int) -> None:
        with self._current("copy to the GPU") as hip:
            hip.hipMemcpy_htod(address, host_address, size)
            hip.hipStreamSynchronize(None)  # the copy may return once the bytes are queued

    def download(self, host_address: int, address: int, size: int) -> None:
        self.synchronize()  # the copy itself does not wait for non-blocking streams
        with self._current("copy from the GPU") as hip:
            hip.hipMemcpy_dtoh(host_address, address, size)

    def stream_handle(self, stream: Any) -> int:
        return _stream_handle(stream)

    def synchronize(self, stream: Any = None) -> None:
        with self._current("finish its work") as hip:
            if stream is None:
                hip.hipDeviceSynchronize()
            else:
                hip.hipStreamSynchronize(_stream_handle(stream))

    def load(self, compiled: cm.Compiled) -> Program:
        kernel, code, name = compiled.ir, compiled.binary, entry_name(compiled.ir)
        messages = log.messages_of(compiled.source)
        parameters = Parameters(kernel, [cm.u32] * 3 + [cm.u64] * bool(messages))
        buffer = ctypes.c_char * parameters.size
        with self._current(f"load {name}") as hip:
            module = hip.hipModuleLoadData(code)
            # HIP may read the code again when it first needs the kernel, so that stays alive too.
            owner = Owner(self._release, lambda held: hip.hipModuleUnload(held[0]), (module, code))
            function = hip.hipModuleGetFunction(module, name)

        def launch(values: Sequence[Any], grid: Grid, stream: Any, _: Owner = owner) -> None:
            packed = buffer.from_buffer_copy(parameters.pack(values))
            handle = _stream_handle(stream)
            with self._current(f"launch {name}") as hip:
                hip.hipModuleLaunchKernel(function, *grid, kernel.threads, 1, 1, 0, handle, packed)

        def run(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            if not messages:
                launch([*arguments, *grid], grid, stream)
                return
            words = self.array(np.zeros(log.WORDS, np.uint64))
            launch([*arguments, *grid, words.address], grid, stream)
            kernel_log.replay(messages, words.numpy())

        return run


def _count() -> int:
    with _runtime("count the GPUs") as hip:
        return int(hip.hipGetDeviceCount())


def present() -> list[str]:
    """The GPUs that can be used: none, if the runtime is missing."""
    names = []
    with contextlib.suppress(cm.DeviceError):
        for index in range(_count()):
            with contextlib.suppress(cm.DeviceError):
                names.append(Gpu(index).name)
    return names


def open_device(name: str) -> Gpu:
    hint = "They count from 0, among those that HIP_VISIBLE_DEVICES names."
    return Gpu(device_index(name, _count(), hint))

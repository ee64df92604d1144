"""What the Vulkan and WebGPU devices share: addresses, bindings, arguments and the log."""

from __future__ import annotations

import abc
import atexit
import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import coopmat as cm
from coopmat.sdk import Accelerator, Grid, Numbers, Program, kernel_log, with_room
from coopmat_wgsl_spirv.shader.interface import Interface, dispatch

# Neither API gives addresses, so ours are made up: a buffer's number above an offset in it.
_OFFSET_BITS = 40
_BINDING_ALIGNMENT = 256  # the most that a device may ask of a binding's offset
_numbers = itertools.count(1)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Owns a buffer of the API's."""

    handle: Any
    size: int
    address: int
    owner: object = None  # if the handle does not free itself


class Binding(NamedTuple):
    buffer: Buffer
    offset: int
    size: int


class Limits(NamedTuple):
    buffer_bytes: int
    binding_bytes: int
    bindings: int


def assumed_workers(is_discrete: bool, is_software: bool) -> int:
    """For a device that does not say. Too many costs little: each runs several blocks at once."""
    return (os.cpu_count() or 1) if is_software else 32 if is_discrete else 16


class ShaderDevice(Accelerator):
    """Has one queue, on which work runs in order."""

    limits: Limits

    def __init__(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()
        self.unreported: dict[ShaderProgram, None] = {}  # launched since their logs were read
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        atexit.register(self._report_at_exit)

    @property
    def lock(self) -> threading.RLock:
        """Held for all work. A forked child would wait for ever for the driver's threads."""
        if os.getpid() != self._process:
            hint = "Start processes with the 'spawn' method."
            raise cm.DeviceError(f"{self.name} does not survive fork()", hint=hint)
        return self._lock

    @abc.abstractmethod
    def create(self, size: int, address: int) -> Buffer:
        """A buffer that is freed once it is collected and no longer in use."""

    @abc.abstractmethod
    def write(self, buffer: Buffer, offset: int, host_address: int, size: int) -> None: ...

    @abc.abstractmethod
    def read(self, buffer: Buffer, offset: int, host_address: int, size: int) -> None:
        """Copies to the host, after all earlier work."""

    @abc.abstractmethod
    def wait(self) -> None: ...

    def allocate(self, size: int) -> tuple[int, Buffer]:
        size = cm.cdiv(size, 16) * 16  # shaders read whole items
        if size > (most := min(self.limits.buffer_bytes, 1 << _OFFSET_BITS)):
            raise cm.DeviceError(
                f"a buffer of {size:,} bytes is too large: the limit on {self.name} is {most:,}",
                hint="Work on the array in parts.",
            )
        number = next(_numbers)

        def attempt() -> Buffer:
            try:
                return self.create(size, number << _OFFSET_BITS)
            except cm.DeviceError:
                self.wait()  # running work may hold the memory
                raise

        with self.lock:
            buffer = with_room(attempt)
            self._buffers[number] = buffer
        return buffer.address, buffer

    def _find(self, address: int) -> tuple[Buffer, int]:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        return self._buffers[number], offset

    def upload(self, address: int, host_address: int, size: int) -> None:
        with self.lock:
            self.write(*self._find(address), host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        with self.lock:
            self._report()
            self.read(*self._find(address), host_address, size)

    def synchronize(self, stream: Any = None) -> None:
        self.refuse_stream(stream)
        with self.lock:
            self.wait()
            self._report()

    def _report(self) -> None:
        while self.unreported:
            program = next(iter(self.unreported))
            del self.unreported[program]
            program.report()

    def _report_at_exit(self) -> None:
        if self.unreported and os.getpid() == self._process:
            self.synchronize()

    def refuse_stream(self, stream: Any) -> None:
        if stream is not None:
            raise cm.ArgumentError(
                f"{self.name} has one queue and no streams", hint="Leave stream= out."
            )


class ShaderProgram(Program):
    def __init__(self, device: ShaderDevice, compiled: cm.Compiled) -> None:
        self.device = device
        self.interface = interface = Interface.of_source(compiled.source)
        self.binding_count = len(interface.buffers) + bool(interface.log)
        if self.binding_count > device.limits.bindings:
            raise cm.UnsupportedError(
                f"{interface.kernel} needs {self.binding_count} storage buffers, "
                f"and a shader on {device.name} has {device.limits.bindings}",
                hint="Each array takes one, and print and assert another. Pass fewer arrays.",
            )
        self._numbers = Numbers([x.dtype for x in interface.arguments])
        params = enumerate(interface.arguments[3:])
        self._arrays = [(i, x.name) for i, x in params if x.kind == "start"]
        self._log = device.empty(interface.log.bytes // 4, cm.u32) if interface.log else None
        self._only_reports = interface.log and not any(x.written for x in interface.buffers)
        self._clear_log()

    @abc.abstractmethod
    def submit(self, bindings: list[Binding], arguments: bytes, groups: tuple[int, int]) -> None:
        """`bindings` are those from 1 on."""

    def bindings(self, arrays: list[cm.Array]) -> list[Binding]:
        """One for each array, which begins no later than the array does. No lock is held yet."""
        return [self.binding(x.owner, [x], name) for x, (_, name) in zip(arrays, self._arrays)]

    def binding(self, buffer: Buffer, arrays: list[cm.Array], name: str) -> Binding:
        """One binding that holds all of `arrays`."""
        most = self.device.limits.binding_bytes
        if buffer.size <= most:
            return Binding(buffer, 0, buffer.size)
        first = min(array.base for array in arrays) - buffer.address
        end = max(array.base + array.span_bytes for array in arrays) - buffer.address
        offset = min(first, buffer.size - 16) // _BINDING_ALIGNMENT * _BINDING_ALIGNMENT
        if end - offset > most:
            raise cm.UnsupportedError(
                f"{name} spans {end - offset:,} bytes, "
                f"and the limit for one array of a shader on {self.device.name} is {most:,}",
                hint="Launch on slices of it.",
            )
        return Binding(buffer, offset, min(buffer.size - offset, most))

    def __call__(self, arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
        device, values = self.device, list(arguments)
        device.refuse_stream(stream)
        bindings = self.bindings([values[i] for i, _ in self._arrays])
        for (i, _), (buffer, offset, _) in zip(self._arrays, bindings):
            values[i] = (values[i].base - buffer.address - offset) // values[i].dtype.itemsize
        packed = self._numbers.pack_numbers([*grid, *values])
        packed = packed.ljust(self.interface.arguments_bytes, b"\0")
        with device.lock:
            if self._log is not None:
                bindings.append(Binding(self._log.owner, 0, self._log.owner.size))
                device.unreported[self] = None
            self.submit(bindings, packed, dispatch(grid[0] * grid[1] * grid[2]))
        if self._only_reports:  # so no result will be waited for
            device.synchronize()

    def report(self) -> None:
        assert self._log is not None and self.interface.log
        words = np.empty(self._log.shape, np.uint32)
        self.device.read(self._log.owner, 0, words.ctypes.data, words.nbytes)
        if words[: kernel_log.RECORDS].any():
            self._clear_log()
            kernel_log.replay(self.interface.log.messages, words)

    def _clear_log(self) -> None:
        if self._log is not None:
            zeros = np.zeros(self._log.shape, np.uint32)
            self.device.upload(self._log.address, zeros.ctypes.data, zeros.nbytes)

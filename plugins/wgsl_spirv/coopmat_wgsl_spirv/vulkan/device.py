"""The devices `vulkan:N`."""

from __future__ import annotations

import functools

import coopmat as cm
from coopmat.sdk import Owner, Program, device_index
from coopmat_wgsl_spirv import profiles
from coopmat_wgsl_spirv.host import Binding, Buffer, ShaderDevice, ShaderProgram
from coopmat_wgsl_spirv.vulkan import api
from coopmat_wgsl_spirv.vulkan.physical import COMPUTE_STAGE, Physical, physical_devices
from coopmat_wgsl_spirv.vulkan.queue import ARGUMENT_BYTES, Queue

_FULL_SUBGROUPS = 0x2


class Vulkan(ShaderDevice):
    """The driver's own device is made on first use, so listing this one takes no memory."""

    def __init__(self, name: str, physical: Physical) -> None:
        super().__init__()
        self.name, self.physical = name, physical
        self.description = physical.description
        self.evidence = "software driver" if physical.is_software else "hardware"
        self.limits, self.workers = physical.limits, physical.workers
        self.target = cm.target(profiles.register(physical.profile, name))

    @functools.cached_property
    def queue(self) -> Queue:
        return Queue(self.physical)

    def load(self, compiled: cm.Compiled) -> Program:
        return _Pipeline(self, compiled)

    def create(self, size: int, address: int) -> Buffer:
        self.queue.release()
        return self.queue.buffer(size, address)

    def write(self, buffer: Buffer, offset: int, host_address: int, size: int) -> None:
        self.queue.write(buffer, offset, host_address, size)

    def read(self, buffer: Buffer, offset: int, host_address: int, size: int) -> None:
        self.queue.read(buffer, offset, host_address, size)

    def wait(self) -> None:
        self.queue.wait()


class _Pipeline(ShaderProgram):
    def __init__(self, device: Vulkan, compiled: cm.Compiled) -> None:
        super().__init__(device, compiled)
        if self.interface.arguments_bytes > ARGUMENT_BYTES:
            raise cm.UnsupportedError(
                f"the arguments of {self.interface.kernel} take over {ARGUMENT_BYTES:,} bytes",
                hint="Pass them in an array.",
            )
        with device.lock:
            self._queue = queue = device.queue
            layout = queue.layouts(self.binding_count)[1]
        vk, code, lanes = queue.vk, compiled.binary, self.interface.subgroup_size
        info = api.ShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        module = api.made(vk.CreateShaderModule, queue.device, info, None)
        size = api.PipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=lanes)
        stage = api.PipelineShaderStageCreateInfo(
            pNext=size if lanes and device.physical.takes_subgroup_size else None,
            flags=_FULL_SUBGROUPS if lanes else 0,
            stage=COMPUTE_STAGE,
            module=module,
            pName=b"main",
        )
        info = api.ComputePipelineCreateInfo(stage=stage, layout=layout)
        try:
            self._handle = api.made(vk.CreateComputePipelines, queue.device, 0, 1, info, None)
        finally:
            vk.DestroyShaderModule(queue.device, module, None)
        self._owner = Owner(vk.DestroyPipeline, queue.device, self._handle, None)
        self._identity = object()  # a handle may be given out again, and this never is

    def submit(self, bindings: list[Binding], arguments: bytes, groups: tuple[int, int]) -> None:
        queue = self._queue
        slot = queue.take()
        launch = self._identity, groups, *[x.buffer.address + x.offset for x in bindings]
        if slot.recorded != launch:
            ranges = [n for buffer, offset, size in bindings for n in (buffer.handle, offset, size)]
            queue.record_dispatch(slot, self._handle, ranges, groups)
            slot.recorded = launch
        queue.set_arguments(slot, arguments)
        queue.submit(slot, (self, bindings))


def present() -> list[str]:
    return [f"vulkan:{index}" for index in range(len(physical_devices()))]


def open_device(name: str) -> Vulkan:
    devices = physical_devices()
    hint = "coopmat needs the Vulkan loader and a driver for Vulkan 1.3. Devices count from 0."
    index = device_index(name, len(devices), hint)
    return Vulkan(f"vulkan:{index}", devices[index])

"""An open Vulkan device: its memory, and a ring of command buffers that run in order."""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import os
from collections.abc import Hashable
from ctypes import byref, c_uint64

import coopmat as cm
from coopmat.sdk import Owner
from coopmat_wgsl_spirv.host import Buffer
from coopmat_wgsl_spirv.vulkan import api
from coopmat_wgsl_spirv.vulkan.physical import COMPUTE_STAGE, Physical

ARGUMENT_BYTES = 16384  # the least range of a uniform buffer
_SLOTS = 16  # how far the host may run ahead of the device
_STAGING_BYTES = 8 << 20

_DEVICE_LOCAL, _HOST_VISIBLE, _HOST_CACHED = 0x1, 0x2 | 0x4, 0x8  # visible means coherent too
_USAGE = 0x1 | 0x2 | 0x10 | 0x20  # copies from and to, uniform, storage
_COMPUTE_QUEUE = 0x2
_UNIFORM, _STORAGE = 6, 7
_COMPUTE = 1  # a pipeline's bind point
_TIMELINE = 1
_SHADERS_AND_COPIES, _HOST = 0x800 | 0x1000, 0x4000  # stages
_WRITES, _READS_AND_WRITES = 0x10000, 0x8000 | 0x10000


class Slot:
    """One command buffer, with all that changes from launch to launch."""

    def __init__(self, queue: Queue, arguments_offset: int) -> None:
        vk, device = queue.vk, queue.device
        pool_info = api.CommandPoolCreateInfo(flags=0x2, queueFamilyIndex=queue.family)  # resets
        pool = api.made(vk.CreateCommandPool, device, pool_info, None)
        info = api.CommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        self.commands = api.made(vk.AllocateCommandBuffers, device, info)
        counts = {_UNIFORM: 1, _STORAGE: queue.physical.limits.bindings}
        sizes = [api.DescriptorPoolSize(type=kind, descriptorCount=n) for kind, n in counts.items()]
        info = api.DescriptorPoolCreateInfo(maxSets=1, poolSizeCount=2, pPoolSizes=sizes)
        self.descriptors = api.made(vk.CreateDescriptorPool, device, info, None)
        self.arguments_offset = arguments_offset
        self.recorded: Hashable = None  # tells a launch that needs no new recording
        self.in_use: object = None  # what must not be freed until it has run
        self.serial = c_uint64(0)  # the semaphore's value once it has
        semaphores = [c_uint64(queue.semaphore)]
        self._submit = api.SubmitInfo(
            pNext=api.TimelineSemaphoreSubmitInfo(
                signalSemaphoreValueCount=1, pSignalSemaphoreValues=ctypes.addressof(self.serial)
            ),
            commandBufferCount=1,
            pCommandBuffers=[c_uint64(self.commands)],
            signalSemaphoreCount=1,
            pSignalSemaphores=semaphores,
        )
        self._wait = api.SemaphoreWaitInfo(
            semaphoreCount=1, pSemaphores=semaphores, pValues=ctypes.addressof(self.serial)
        )
        self.submit_info, self.wait_info = map(ctypes.addressof, (self._submit, self._wait))


class Queue:
    """Its user holds a lock."""

    def __init__(self, physical: Physical) -> None:
        self.physical = physical
        self.vk = vk = physical.vk
        command = vk.GetPhysicalDeviceQueueFamilyProperties
        families = api.listed(command, api.QueueFamilyProperties, physical.handle)
        self.family = next(i for i, x in enumerate(families) if x.queueFlags & _COMPUTE_QUEUE)
        queue = api.DeviceQueueCreateInfo(
            queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=[ctypes.c_float(1)]
        )
        info = api.DeviceCreateInfo(
            pNext=physical.features[0],
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=api.strings(physical.extensions),
        )
        self.device = api.made(vk.CreateDevice, physical.handle, info, None)
        self._queue = api.made(vk.GetDeviceQueue, self.device, self.family, 0)
        info = api.SemaphoreCreateInfo(pNext=api.SemaphoreTypeCreateInfo(semaphoreType=_TIMELINE))
        self.semaphore = api.made(vk.CreateSemaphore, self.device, info, None)
        self._memory = api.PhysicalDeviceMemoryProperties()
        vk.GetPhysicalDeviceMemoryProperties(physical.handle, byref(self._memory))

        self._arguments = self.buffer(_SLOTS * ARGUMENT_BYTES, None)
        self._slots = [Slot(self, i * ARGUMENT_BYTES) for i in range(_SLOTS)]
        self._turns = itertools.cycle(self._slots)
        self._last = self._slots[0]
        self._finished = 0
        self._layouts: dict[int, tuple[int, int]] = {}
        self._begin = api.CommandBufferBeginInfo()
        self._barrier = api.MemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_READS_AND_WRITES)
        # A driver that is unloaded in mid-kernel may crash, but a forked child would wait in vain.
        process = os.getpid()
        atexit.register(lambda: self.wait() if os.getpid() == process else None)

    def buffer(self, size: int, address: int | None) -> Buffer:
        """A buffer on the device, or without `address`, one that is mapped at a real address."""
        vk, device = self.vk, self.device
        info = api.BufferCreateInfo(size=size, usage=_USAGE)
        handle, needs = api.made(vk.CreateBuffer, device, info, None), api.MemoryRequirements()
        vk.GetBufferMemoryRequirements(device, handle, byref(needs))
        # Types with fewer properties come first, and the last choice is one that must exist.
        choices = [_DEVICE_LOCAL, 0] if address else [_HOST_VISIBLE | _HOST_CACHED, _HOST_VISIBLE]
        index = next(
            i
            for flags in choices
            for i, kind in enumerate(self._memory.memoryTypes[: self._memory.memoryTypeCount])
            if needs.memoryTypeBits >> i & 1 and kind.propertyFlags & flags == flags
        )
        memory = 0

        def free() -> None:
            vk.DestroyBuffer(device, handle, None)
            vk.FreeMemory(device, memory, None)

        try:
            info = api.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
            memory = api.made(vk.AllocateMemory, device, info, None)
            vk.BindBufferMemory(device, handle, memory, 0)
            address = address or api.made(vk.MapMemory, device, memory, 0, size, 0)
        except cm.DeviceError:
            free()
            raise
        return Buffer(handle, size, address, Owner(free))

    def layouts(self, buffers: int) -> tuple[int, int]:
        """Of the descriptor set and of the pipeline, for that many storage buffers."""
        if buffers not in self._layouts:
            bindings = [
                api.DescriptorSetLayoutBinding(
                    binding=i, descriptorType=kind, descriptorCount=1, stageFlags=COMPUTE_STAGE
                )
                for i, kind in enumerate([_UNIFORM] + [_STORAGE] * buffers)
            ]
            info = api.DescriptorSetLayoutCreateInfo(bindingCount=len(bindings), pBindings=bindings)
            of_set = api.made(self.vk.CreateDescriptorSetLayout, self.device, info, None)
            info = api.PipelineLayoutCreateInfo(setLayoutCount=1, pSetLayouts=[c_uint64(of_set)])
            of_pipeline = api.made(self.vk.CreatePipelineLayout, self.device, info, None)
            self._layouts[buffers] = of_set, of_pipeline
        return self._layouts[buffers]

    def take(self) -> Slot:
        """The oldest slot, once it has run."""
        slot = next(self._turns)
        self._wait_for(slot)
        return slot

    def _wait_for(self, slot: Slot) -> None:
        if slot.serial.value > self._finished:
            self.vk.WaitSemaphores(self.device, slot.wait_info, api.FOREVER)
            self._finished = slot.serial.value

    def wait(self) -> None:
        self._wait_for(self._last)
        self.release()

    def release(self) -> None:
        """Lets go of what finished work has used."""
        if self._last.serial.value > self._finished:
            reached = api.made(self.vk.GetSemaphoreCounterValue, self.device, self.semaphore)
            self._finished = max(self._finished, reached)
        for slot in self._slots:
            if slot.serial.value <= self._finished:
                slot.in_use = None

    def submit(self, slot: Slot, in_use: object) -> None:
        serial = self._last.serial.value + 1
        try:
            self._last, slot.serial.value, slot.in_use = slot, serial, in_use
            self.vk.QueueSubmit(self._queue, 1, slot.submit_info, 0)
        except BaseException:
            # After Ctrl-C nothing tells whether it went, so nobody may wait for its serial.
            self._finished = serial
            self.vk.QueueWaitIdle(self._queue)
            raise

    def _record(self, slot: Slot) -> None:
        slot.recorded = None
        self.vk.BeginCommandBuffer(slot.commands, byref(self._begin))

    def _end(self, slot: Slot) -> None:
        """What follows, on the device or the host, waits for these commands and sees their work."""
        stages = _SHADERS_AND_COPIES, _SHADERS_AND_COPIES | _HOST
        barriers = 1, byref(self._barrier), 0, None, 0, None
        self.vk.CmdPipelineBarrier(slot.commands, *stages, 0, *barriers)
        self.vk.EndCommandBuffer(slot.commands)

    def set_arguments(self, slot: Slot, arguments: bytes) -> None:
        ctypes.memmove(self._arguments.address + slot.arguments_offset, arguments, len(arguments))

    def record_dispatch(
        self, slot: Slot, pipeline: int, ranges: list[int], groups: tuple[int, int]
    ) -> None:
        """`ranges` has the handle, offset and size of each storage buffer."""
        vk, device, count = self.vk, self.device, len(ranges) // 3
        of_set, of_pipeline = self.layouts(count)
        self._record(slot)
        vk.ResetDescriptorPool(device, slot.descriptors, 0)
        allocate, writes, infos = _descriptor_structs(self, of_set, count)
        allocate.descriptorPool = slot.descriptors
        descriptors = c_uint64()
        vk.AllocateDescriptorSets(device, byref(allocate), byref(descriptors))
        infos[:] = [self._arguments.handle, slot.arguments_offset, ARGUMENT_BYTES, *ranges]
        writes[0].dstSet = writes[1].dstSet = descriptors
        vk.UpdateDescriptorSets(device, 2 if count else 1, writes, 0, None)
        vk.CmdBindPipeline(slot.commands, _COMPUTE, pipeline)
        sets = 0, 1, byref(descriptors), 0, None
        vk.CmdBindDescriptorSets(slot.commands, _COMPUTE, of_pipeline, *sets)
        vk.CmdDispatch(slot.commands, *groups, 1)
        self._end(slot)

    @functools.cached_property
    def _staging(self) -> Buffer:
        return self.buffer(_STAGING_BYTES, None)

    def _copy(self, source: Buffer, start: int, to: Buffer, offset: int, size: int) -> None:
        slot, region = self.take(), api.BufferCopy(srcOffset=start, dstOffset=offset, size=size)
        self._record(slot)
        self.vk.CmdCopyBuffer(slot.commands, source.handle, to.handle, 1, byref(region))
        self._end(slot)
        self.submit(slot, (source, to))
        self.wait()

    def write(self, buffer: Buffer, offset: int, host_address: int, size: int) -> None:
        self.wait()  # a copy that Ctrl-C has left behind may still be using the staging buffer
        for done in range(0, size, _STAGING_BYTES):
            part = min(size - done, _STAGING_BYTES)
            ctypes.memmove(self._staging.address, host_address + done, part)
            self._copy(self._staging, 0, buffer, offset + done, part)

    def read(self, buffer: Buffer, offset: int, host_address: int, size: int) -> None:
        for done in range(0, size, _STAGING_BYTES):
            part = min(size - done, _STAGING_BYTES)
            self._copy(buffer, offset + done, self._staging, 0, part)
            ctypes.memmove(host_address + done, self._staging.address, part)


@functools.cache
def _descriptor_structs(
    queue: Queue, layout: int, count: int
) -> tuple[api.Struct, ctypes.Array[api.Struct], ctypes.Array[c_uint64]]:
    """Made once and filled in for each recording, as making a struct is slow."""
    infos = (c_uint64 * (3 + 3 * count))()  # VkDescriptorBufferInfo is three of these
    first = ctypes.addressof(infos)
    writes = [
        api.WriteDescriptorSet(descriptorCount=1, descriptorType=_UNIFORM, pBufferInfo=first),
        api.WriteDescriptorSet(
            dstBinding=1, descriptorCount=count, descriptorType=_STORAGE, pBufferInfo=first + 24
        ),
    ]
    allocate = api.DescriptorSetAllocateInfo(descriptorSetCount=1, pSetLayouts=[c_uint64(layout)])
    return allocate, api.array(writes), infos

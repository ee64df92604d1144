"""The part of Vulkan 1.3 that compute needs, for a 64-bit host. Names are those of its header."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

import coopmat as cm

VERSION_1_3 = 1 << 22 | 3 << 12
FOREVER = (1 << 64) - 1

# A handle, size or long integer, a pointer, a short integer, and a string.
_TYPES: dict[str, Any] = {"Q": c_uint64, "P": c_void_p, "I": c_uint32, "S": c_char_p}
_ERRORS = {
    -1: "the host is out of memory",
    -2: "the device is out of memory",
    -3: "the driver could not start",
    -4: "the device was lost, perhaps because a kernel ran for too long",
    -6: "a layer is missing",
    -9: "no driver is installed",
    -10: "there are too many objects",
}


class Struct(ctypes.Structure):
    """Takes fields by name. A pointer may be given as a struct or a list of like things."""

    kind: int | None = None

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        self._kept = []
        for name, value in {"sType": self.kind, **fields}.items():
            if isinstance(value, list | Struct) and dict(self._fields_)[name] is c_void_p:  # type: ignore[arg-type]
                held = array(value) if isinstance(value, list) else value
                self._kept.append((value, held))
                value = ctypes.addressof(held)
            if value is not None:
                setattr(self, name, value)


def array(items: Sequence[Any]) -> Any:
    return (type(items[0]) * len(items))(*items)


def _struct(kind: int | None, fields: str, **types: Any) -> type[Struct]:
    """`fields` are like "size:Q usage". Without a type, one is a uint32_t."""
    named = [field.partition(":")[::2] for field in fields.split()]
    head = [] if kind is None else [("sType", c_uint32), ("pNext", c_void_p)]
    body = [(name, (_TYPES | types)[code or "I"]) for name, code in named]
    return type("Struct", (Struct,), {"_fields_": head + body, "kind": kind})


def _sparse(kind: int, size: int, **fields: int | tuple[int, Any]) -> type[Struct]:
    """A long struct of which few fields matter: each has its offset, and perhaps a type."""
    body: list[tuple[str, Any]] = [("sType", c_uint32), ("pNext", c_void_p)]
    end = 16
    for name, place in fields.items():
        offset, field = (place, c_uint32) if isinstance(place, int) else place
        body += [(f"_{end}", ctypes.c_byte * (offset - end)), (name, field)]
        end = offset + ctypes.sizeof(field)
    body.append(("_rest", ctypes.c_byte * (size - end)))
    return type("Struct", (Struct,), {"_fields_": body, "kind": kind})


_NAME, _WIDTHS = ctypes.c_char * 256, c_uint32 * 3  # a float's property for 16, 32 and 64 bits

# fmt: off
PhysicalDeviceProperties2 = _sparse(
    1000059001, 840, apiVersion=16, vendorID=24, deviceID=28, deviceType=32, deviceName=(36, _NAME),
    maxStorageBufferRange=340, maxPerStageDescriptorStorageBuffers=388,
    maxComputeSharedMemorySize=528, maxComputeWorkGroupInvocations=544, maxComputeWorkGroupSize=548,
)
PhysicalDeviceVulkan11Properties = _sparse(
    50, 112, subgroupSupportedOperations=72, maxMemoryAllocationSize=(104, c_uint64)
)
PhysicalDeviceVulkan12Properties = _sparse(
    52, 736, driverID=16, driverInfo=(276, _NAME),
    denormBehaviorIndependence=536, roundingModeIndependence=540,
    shaderSignedZeroInfNanPreserveFloat16=(544, _WIDTHS),
    shaderDenormPreserveFloat16=(556, _WIDTHS), shaderRoundingModeRTEFloat16=(580, _WIDTHS),
)
PhysicalDeviceVulkan13Properties = _sparse(
    54, 216, minSubgroupSize=16, maxSubgroupSize=20, maxComputeWorkgroupSubgroups=24,
    requiredSubgroupSizeStages=28, maxBufferSize=(208, c_uint64),
)
PhysicalDeviceFeatures2 = _sparse(1000059000, 240, shaderFloat64=172, shaderInt64=176)
PhysicalDeviceVulkan11Features = _sparse(49, 64, storageBuffer16BitAccess=16)
PhysicalDeviceVulkan12Features = _sparse(
    51, 208, shaderBufferInt64Atomics=36, shaderSharedInt64Atomics=40, shaderFloat16=44,
    shaderInt8=48, timelineSemaphore=164, vulkanMemoryModel=180,
)
PhysicalDeviceVulkan13Features = _sparse(53, 80, subgroupSizeControl=44, computeFullSubgroups=48)
PhysicalDeviceCooperativeMatrixFeaturesKHR = _sparse(1000506000, 24, cooperativeMatrix=16)
PhysicalDeviceShaderFmaFeaturesKHR = _sparse(
    1000579000, 32, shaderFmaFloat32=20, shaderFmaFloat64=24
)
PhysicalDeviceShaderBfloat16FeaturesKHR = _sparse(
    1000141000, 32, shaderBFloat16Type=16, shaderBFloat16CooperativeMatrix=24
)
PhysicalDeviceShaderSMBuiltinsPropertiesNV = _sparse(1000154001, 24, shaderSMCount=16)
PhysicalDeviceShaderCoreProperties2AMD = _sparse(1000227000, 24, activeComputeUnitCount=20)
PhysicalDeviceShaderCoreBuiltinsPropertiesARM = _sparse(1000497001, 32, shaderCoreCount=24)
CooperativeMatrixPropertiesKHR = _struct(
    1000506001, "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope"
)
ExtensionProperties = _struct(None, "extensionName:N specVersion", N=_NAME)
QueueFamilyProperties = _struct(None, "queueFlags queueCount _rest:R", R=c_uint32 * 4)
MemoryType = _struct(None, "propertyFlags heapIndex")
PhysicalDeviceMemoryProperties = _struct(
    None, "memoryTypeCount memoryTypes:T memoryHeapCount memoryHeaps:H",
    T=MemoryType * 32, H=c_uint64 * 32,
)

ApplicationInfo = _struct(
    0, "pApplicationName:S applicationVersion pEngineName:S engineVersion apiVersion"
)
_NAMES = "enabledLayerCount ppEnabledLayerNames:P enabledExtensionCount ppEnabledExtensionNames:P"
InstanceCreateInfo = _struct(1, f"flags pApplicationInfo:P {_NAMES}")
DeviceQueueCreateInfo = _struct(2, "flags queueFamilyIndex queueCount pQueuePriorities:P")
DeviceCreateInfo = _struct(
    3, f"flags queueCreateInfoCount pQueueCreateInfos:P {_NAMES} pEnabledFeatures:P"
)
SubmitInfo = _struct(
    4, "waitSemaphoreCount pWaitSemaphores:P pWaitDstStageMask:P commandBufferCount "
    "pCommandBuffers:P signalSemaphoreCount pSignalSemaphores:P",
)
TimelineSemaphoreSubmitInfo = _struct(
    1000207003, "waitSemaphoreValueCount pWaitSemaphoreValues:P signalSemaphoreValueCount "
    "pSignalSemaphoreValues:P",
)
SemaphoreCreateInfo = _struct(9, "flags")
SemaphoreTypeCreateInfo = _struct(1000207002, "semaphoreType initialValue:Q")
SemaphoreWaitInfo = _struct(1000207004, "flags semaphoreCount pSemaphores:P pValues:P")
MemoryAllocateInfo = _struct(5, "allocationSize:Q memoryTypeIndex")
MemoryRequirements = _struct(None, "size:Q alignment:Q memoryTypeBits")
BufferCreateInfo = _struct(
    12, "flags size:Q usage sharingMode queueFamilyIndexCount pQueueFamilyIndices:P"
)
BufferCopy = _struct(None, "srcOffset:Q dstOffset:Q size:Q")
MemoryBarrier = _struct(46, "srcAccessMask dstAccessMask")
ShaderModuleCreateInfo = _struct(16, "flags codeSize:Q pCode:S")
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _struct(1000225001, "requiredSubgroupSize")
PipelineShaderStageCreateInfo = _struct(18, "flags stage module:Q pName:S pSpecializationInfo:P")
ComputePipelineCreateInfo = _struct(
    29, "flags stage:T layout:Q basePipelineHandle:Q basePipelineIndex",
    T=PipelineShaderStageCreateInfo,
)
PipelineLayoutCreateInfo = _struct(
    30, "flags setLayoutCount pSetLayouts:P pushConstantRangeCount pPushConstantRanges:P"
)
DescriptorSetLayoutBinding = _struct(
    None, "binding descriptorType descriptorCount stageFlags pImmutableSamplers:P"
)
DescriptorSetLayoutCreateInfo = _struct(32, "flags bindingCount pBindings:P")
DescriptorPoolSize = _struct(None, "type descriptorCount")
DescriptorPoolCreateInfo = _struct(33, "flags maxSets poolSizeCount pPoolSizes:P")
DescriptorSetAllocateInfo = _struct(34, "descriptorPool:Q descriptorSetCount pSetLayouts:P")
WriteDescriptorSet = _struct(
    35, "dstSet:Q dstBinding dstArrayElement descriptorCount descriptorType pImageInfo:P "
    "pBufferInfo:P pTexelBufferView:P",
)
CommandPoolCreateInfo = _struct(39, "flags queueFamilyIndex")
CommandBufferAllocateInfo = _struct(40, "commandPool:Q level commandBufferCount")
CommandBufferBeginInfo = _struct(42, "flags pInheritanceInfo:P")

# The parameters of each command, after "!" if it gives a VkResult.
_COMMANDS = {
    "CreateInstance": "!PPP", "EnumerateInstanceExtensionProperties": "!PPP",
    "EnumeratePhysicalDevices": "!QPP", "EnumerateDeviceExtensionProperties": "!QPPP",
    "GetPhysicalDeviceProperties2": "QP", "GetPhysicalDeviceFeatures2": "QP",
    "GetPhysicalDeviceQueueFamilyProperties": "QPP", "GetPhysicalDeviceMemoryProperties": "QP",
    "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "!QPP",
    "CreateDevice": "!QPPP", "GetDeviceQueue": "QIIP", "QueueSubmit": "!QIPQ",
    "QueueWaitIdle": "!Q",
    "CreateSemaphore": "!QPPP", "WaitSemaphores": "!QPQ", "GetSemaphoreCounterValue": "!QQP",
    "CreateBuffer": "!QPPP", "DestroyBuffer": "QQP", "GetBufferMemoryRequirements": "QQP",
    "AllocateMemory": "!QPPP", "FreeMemory": "QQP", "BindBufferMemory": "!QQQQ",
    "MapMemory": "!QQQQIP", "CreateShaderModule": "!QPPP", "DestroyShaderModule": "QQP",
    "CreateDescriptorSetLayout": "!QPPP", "CreatePipelineLayout": "!QPPP",
    "CreateComputePipelines": "!QQIPPP", "DestroyPipeline": "QQP",
    "CreateDescriptorPool": "!QPPP", "ResetDescriptorPool": "!QQI",
    "AllocateDescriptorSets": "!QPP", "UpdateDescriptorSets": "QIPIP",
    "CreateCommandPool": "!QPPP", "AllocateCommandBuffers": "!QPP",
    "BeginCommandBuffer": "!QP", "EndCommandBuffer": "!Q", "CmdPipelineBarrier": "QIIIIPIPIP",
    "CmdBindPipeline": "QIQ", "CmdBindDescriptorSets": "QIQIIPIP", "CmdDispatch": "QIII",
    "CmdCopyBuffer": "QQQIP",
}
# fmt: on


class Commands:
    """An instance's commands as attributes, without their "vk". One that fails raises."""

    def __init__(self, instance: int = 0) -> None:
        self.instance = instance

    def __getattr__(self, name: str) -> Callable[..., Any]:
        signature = _COMMANDS[name]
        types = [_TYPES[code] for code in signature.lstrip("!")]
        address = _loader().vkGetInstanceProcAddr(self.instance, f"vk{name}".encode())
        command = ctypes.CFUNCTYPE(c_int32 if signature[0] == "!" else None, *types)(address)
        if signature[0] == "!":
            command.errcheck = functools.partial(_check, name)  # type: ignore[assignment]
        setattr(self, name, command)
        return command


def _check(name: str, result: int, *_: Any) -> int:
    if result < 0:
        raise cm.DeviceError(f"vk{name} failed: {_ERRORS.get(result, f'VkResult {result}')}")
    return result


@functools.cache
def _loader() -> ctypes.CDLL:
    name = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform)
    try:
        library = ctypes.CDLL(name or "libvulkan.so.1")
    except OSError as error:
        raise cm.DeviceError(f"the Vulkan loader is missing: {error}") from None
    library.vkGetInstanceProcAddr.restype = c_void_p
    library.vkGetInstanceProcAddr.argtypes = [c_uint64, c_char_p]
    return library


def made(command: Callable[..., Any], *arguments: Any) -> int:
    """The handle or number that a command writes to its last parameter."""
    handle = c_uint64()
    command(
        *(ctypes.byref(x) if isinstance(x, Struct) else x for x in arguments), ctypes.byref(handle)
    )
    return handle.value


def listed(command: Callable[..., Any], item: Any, *arguments: Any) -> list[Any]:
    """What a command lists, by calling it once for the count and once for the items."""
    count = c_uint32()
    command(*arguments, ctypes.byref(count), None)
    items = (item * count.value)(*(item() for _ in range(count.value)))
    command(*arguments, ctypes.byref(count), items)
    return list(items)[: count.value]


def chained(*structs: Struct) -> Struct:
    """The first, with the others behind it. The caller keeps them alive."""
    for before, after in itertools.pairwise(structs):
        before.pNext = ctypes.addressof(after)
    return structs[0]


def strings(names: Sequence[str]) -> list[c_char_p] | None:
    return [c_char_p(name.encode()) for name in names] or None

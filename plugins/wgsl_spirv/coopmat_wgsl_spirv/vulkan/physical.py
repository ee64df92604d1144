"""Finds the Vulkan devices, and reads what each can do. Nothing here opens one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import byref

import coopmat as cm
from coopmat_wgsl_spirv.host import Limits, assumed_workers
from coopmat_wgsl_spirv.profiles import Feature, Product, Profile
from coopmat_wgsl_spirv.vulkan import api

_COMPONENTS = {0: cm.f16, 1: cm.f32, 3: cm.i8, 5: cm.i32, 7: cm.u8, 9: cm.u32, 1000141000: cm.bf16}
_DECLARED_BY = {
    cm.f16: "shaderFloat16",
    cm.bf16: "shaderBFloat16CooperativeMatrix",
    cm.i8: "shaderInt8",
    cm.u8: "shaderInt8",
}
_EXTENSIONS = {
    "VK_KHR_cooperative_matrix": api.PhysicalDeviceCooperativeMatrixFeaturesKHR,
    "VK_KHR_shader_bfloat16": api.PhysicalDeviceShaderBfloat16FeaturesKHR,
    "VK_KHR_shader_fma": api.PhysicalDeviceShaderFmaFeaturesKHR,
}
# Vulkan itself does not say how large a device is, but these do.
_CORE_COUNTS = {
    "VK_NV_shader_sm_builtins": (api.PhysicalDeviceShaderSMBuiltinsPropertiesNV, "shaderSMCount"),
    "VK_AMD_shader_core_properties2": (
        api.PhysicalDeviceShaderCoreProperties2AMD,
        "activeComputeUnitCount",
    ),
    "VK_ARM_shader_core_builtins": (
        api.PhysicalDeviceShaderCoreBuiltinsPropertiesARM,
        "shaderCoreCount",
    ),
}
_DISCRETE, _SOFTWARE = 2, 4  # of VkPhysicalDeviceType
_SUBGROUP_SCOPE = 3
_SHUFFLE = 0x10
COMPUTE_STAGE = 0x20
_INTEL = 0x8086
_LAVAPIPE = 13  # of VkDriverId
_MOST_BINDINGS = 64
_PORTABILITY = "VK_KHR_portability_enumeration"  # without which MoltenVK is not listed


@functools.cache
def commands() -> api.Commands:
    loader = api.Commands()
    offered = api.listed(loader.EnumerateInstanceExtensionProperties, api.ExtensionProperties, None)
    names = [_PORTABILITY] * any(x.extensionName.decode() == _PORTABILITY for x in offered)
    info = api.InstanceCreateInfo(
        flags=len(names),
        pApplicationInfo=api.ApplicationInfo(pEngineName=b"coopmat", apiVersion=api.VERSION_1_3),
        enabledExtensionCount=len(names),
        ppEnabledExtensionNames=api.strings(names),
    )
    return api.Commands(api.made(loader.CreateInstance, info, None))


class Physical:
    def __init__(self, vk: api.Commands, handle: int) -> None:
        self.vk, self.handle = vk, handle
        self.core = core = api.PhysicalDeviceProperties2()
        self._v11 = api.PhysicalDeviceVulkan11Properties()
        self._v12 = api.PhysicalDeviceVulkan12Properties()
        self._v13 = api.PhysicalDeviceVulkan13Properties()
        vk.GetPhysicalDeviceProperties2(handle, byref(core))
        self.usable = core.apiVersion >= api.VERSION_1_3
        if self.usable:
            chain = api.chained(core, self._v11, self._v12, self._v13)
            vk.GetPhysicalDeviceProperties2(handle, byref(chain))
        self.is_software = core.deviceType == _SOFTWARE
        self.is_lavapipe = self._v12.driverID == _LAVAPIPE
        self.description = f"{core.deviceName.decode()}, {self._v12.driverInfo.decode()}"
        self.limits = Limits(
            min(self._v11.maxMemoryAllocationSize, self._v13.maxBufferSize),
            min(core.maxStorageBufferRange, (1 << 31) - 1) & -16,  # a start is an i32
            min(core.maxPerStageDescriptorStorageBuffers, _MOST_BINDINGS),
        )
        self.takes_subgroup_size = bool(self._v13.requiredSubgroupSizeStages & COMPUTE_STAGE)
        self.subgroup_sizes: tuple[int, int] = self._v13.minSubgroupSize, self._v13.maxSubgroupSize

    @functools.cached_property
    def _offered(self) -> list[str]:
        command = self.vk.EnumerateDeviceExtensionProperties
        offered = api.listed(command, api.ExtensionProperties, self.handle, None)
        return [x.extensionName.decode() for x in offered]

    @functools.cached_property
    def extensions(self) -> list[str]:
        """Those that are present, of those that we use."""
        wanted = (*_EXTENSIONS, "VK_KHR_portability_subset")
        return [name for name in self._offered if name in wanted]

    @functools.cached_property
    def workers(self) -> int:
        """Its multiprocessors, compute units or cores."""
        for extension, (kind, field) in _CORE_COUNTS.items():
            if extension in self._offered:
                chain = api.chained(api.PhysicalDeviceProperties2(), found := kind())
                self.vk.GetPhysicalDeviceProperties2(self.handle, byref(chain))
                if count := getattr(found, field):
                    return int(count)
        return assumed_workers(self.core.deviceType == _DISCRETE, self.is_software)

    @functools.cached_property
    def features(self) -> list[api.Struct]:
        """A chain of the features that are present, of those that we use."""
        kinds = [
            api.PhysicalDeviceFeatures2,
            api.PhysicalDeviceVulkan11Features,
            api.PhysicalDeviceVulkan12Features,
            api.PhysicalDeviceVulkan13Features,
        ]
        kinds += [kind for name, kind in _EXTENSIONS.items() if name in self.extensions]
        offered = [kind() for kind in kinds]
        self.vk.GetPhysicalDeviceFeatures2(self.handle, byref(api.chained(*offered)))
        wanted = [type(struct)(**_flags(struct)) for struct in offered]
        api.chained(*wanted)
        return wanted

    def _has(self, *names: str) -> bool:
        flags = {name: on for struct in self.features for name, on in _flags(struct).items()}
        return all(flags.get(name) for name in names)

    @functools.cached_property
    def profile(self) -> Profile:
        core, lanes = self.core, self._lanes()
        needs: dict[Feature, tuple[str, ...]] = {
            "f16": ("shaderFloat16", "storageBuffer16BitAccess"),
            "int64": ("shaderInt64",),
            "f64": ("shaderFloat64", "shaderInt64"),
            "int64_atomics": ("shaderBufferInt64Atomics", "shaderSharedInt64Atomics"),
            "fma": ("shaderFmaFloat32", *["shaderFmaFloat64"] * self._has("shaderFloat64")),
        }
        if self.is_lavapipe:
            needs["lockstep"] = ()
        threads = min(core.maxComputeWorkGroupInvocations, core.maxComputeWorkGroupSize)
        if lanes > 1:
            threads = min(threads, lanes * self._v13.maxComputeWorkgroupSubgroups)
        return Profile(
            "spirv",
            self.description,
            lanes,
            core.maxComputeSharedMemorySize,
            threads,
            frozenset(feature for feature, names in needs.items() if self._has(*names)),
            frozenset(self._products() if lanes > 1 and self._has("cooperativeMatrix") else ()),
            self._float_modes(),
        )

    def _lanes(self) -> int:
        least, most = self.subgroup_sizes
        fixed = self.takes_subgroup_size or least == most
        if not (fixed and self._v11.subgroupSupportedOperations & _SHUFFLE and least <= 64):
            return 1
        return min(max(16 if self.core.vendorID == _INTEL else 32, least), most)

    def _products(self) -> list[Product]:
        command = self.vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
        products = []
        for row in api.listed(command, api.CooperativeMatrixPropertiesKHR, self.handle):
            sizes = row.MSize, row.NSize, row.KSize
            types = [_COMPONENTS[x] for x in (row.AType, row.BType, row.CType) if x in _COMPONENTS]
            if (
                len(types) == 3
                and (row.scope, row.ResultType) == (_SUBGROUP_SCOPE, row.CType)
                and all(size.bit_count() == 1 and size >= 4 for size in sizes)
                and self._has(*(_DECLARED_BY[dtype] for dtype in types if dtype in _DECLARED_BY))
            ):
                a, b, acc = types
                saturating = bool(row.saturatingAccumulation)
                products.append(Product(cm.Shape(*sizes), a, b, acc, saturating))
        return products

    def _float_modes(self) -> frozenset[tuple[str, int]]:
        v12 = self._v12
        # Which widths must have one mode together, by VkShaderFloatControlsIndependence.
        groups = [[(32,), (16, 64)], [(16,), (32,), (64,)], [(16, 32, 64)]]
        modes = {
            "SignedZeroInfNanPreserve": groups[1],
            "DenormPreserve": groups[v12.denormBehaviorIndependence],
            "RoundingModeRTE": groups[v12.roundingModeIndependence],
        }
        return frozenset(
            (mode, bits)
            for mode, grouping in modes.items()
            for group in grouping
            if all(getattr(v12, f"shader{mode}Float16")[bits // 32] for bits in group)
            for bits in group
        )


def _flags(struct: api.Struct) -> dict[str, int]:
    names = [field[0] for field in struct._fields_[2:]]
    return {name: getattr(struct, name) for name in names if name[0] != "_"}


@functools.cache
def of_any_version() -> list[Physical]:
    """None, if there is no loader or no driver."""
    with contextlib.suppress(cm.DeviceError):
        vk = commands()
        handles = api.listed(vk.EnumeratePhysicalDevices, ctypes.c_uint64, vk.instance)
        return [Physical(vk, handle) for handle in handles]
    return []


def physical_devices() -> list[Physical]:
    """Those that we can use: discrete GPUs first, and software drivers last."""
    usable = [device for device in of_any_version() if device.usable]
    return sorted(usable, key=lambda x: (x.is_software, x.core.deviceType != _DISCRETE))

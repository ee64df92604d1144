"""Vulkan and WebGPU for coopmat.

It has the targets `spirv*` and `wgsl*`, and the devices `vulkan:N` and `webgpu:N`.
"""

from __future__ import annotations

from coopmat import Device
from coopmat.sdk import hookimpl

COOPMAT_API = 1


@hookimpl
def coopmat_targets() -> list[str]:
    from coopmat_wgsl_spirv.profiles import OFFLINE

    return list(OFFLINE)


@hookimpl
def coopmat_backend(name: str) -> object | None:
    if not name.startswith(("spirv", "wgsl")):
        return None
    from coopmat_wgsl_spirv.backend import Backend
    from coopmat_wgsl_spirv.profiles import KNOWN

    return Backend(name, KNOWN[name]) if name in KNOWN else None


@hookimpl
def coopmat_devices() -> list[str]:
    from coopmat_wgsl_spirv import webgpu
    from coopmat_wgsl_spirv.vulkan import device

    return device.present() + webgpu.present()


@hookimpl
def coopmat_device(name: str) -> Device | None:
    kind = name.partition(":")[0]
    if kind == "vulkan":
        from coopmat_wgsl_spirv.vulkan import device

        return device.open_device(name)
    if kind == "webgpu":
        from coopmat_wgsl_spirv import webgpu

        return webgpu.open_device(name)
    return None

"""The host CPU for coopmat: the target `host` and the device `cpu`.

`host-avx2` and the like compile for one instruction set, and `cpu:avx2` runs that if the host can.
"""

from __future__ import annotations

from coopmat import Device
from coopmat.sdk import hookimpl

COOPMAT_API = 1


@hookimpl
def coopmat_targets() -> list[str]:
    return ["host"]


@hookimpl
def coopmat_backend(name: str) -> object | None:
    if name.partition("-")[0] != "host":
        return None
    from coopmat_cpu_llvm.backend import Backend
    from coopmat_cpu_llvm.processors import named

    processor = named(name.partition("-")[2])
    return processor and Backend(name, processor)


@hookimpl
def coopmat_devices() -> list[str]:
    return ["cpu"]


@hookimpl
def coopmat_device(name: str) -> Device | None:
    if name.partition(":")[0] != "cpu":
        return None
    from coopmat_cpu_llvm.device import Cpu

    return Cpu(name)


@hookimpl
def coopmat_host_function(source: str, name: str) -> int:
    from coopmat_cpu_llvm.machine import resident

    return int(resident(source, name)[name])

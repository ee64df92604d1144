"""NVIDIA GPUs for coopmat: the targets `sm_XX`, and the devices `cuda:N` and `emu:sm_XX`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from coopmat import Array, Device, DType
from coopmat.sdk import hookimpl

COOPMAT_API = 1

_DLPACK_TYPES = (2, 13)  # CUDA's own memory, and managed memory


@hookimpl
def coopmat_targets() -> list[str]:
    from coopmat_cuda_ptx.architectures import LISTED

    return list(LISTED)


@hookimpl
def coopmat_backend(name: str) -> object | None:
    from coopmat_cuda_ptx.architectures import Architecture

    architecture = Architecture.named(name)
    if architecture is None:
        return None
    from coopmat_cuda_ptx.backend import Backend

    return Backend(architecture)


@hookimpl
def coopmat_devices() -> list[str]:
    from coopmat_cuda_ptx.device import present

    return present()


@hookimpl
def coopmat_device(name: str) -> Device | None:
    if name.startswith("emu:sm_"):
        from coopmat_cuda_ptx.emulator import Emulator

        return Emulator(name.removeprefix("emu:"))
    if name.partition("+")[0].partition(":")[0] in ("cuda", "pycuda"):
        from coopmat_cuda_ptx.device import open_device

        return open_device(name)
    return None


@hookimpl
def coopmat_dlpack_device(device_type: int, index: int) -> str | None:
    return f"cuda:{index}" if device_type in _DLPACK_TYPES else None


@hookimpl
def coopmat_array_protocols() -> dict[str, Callable[[Any], Array]]:
    def adopt(item: Any) -> Array:
        from coopmat_cuda_ptx.drivers import arrays

        return arrays.adopt(item)

    return {"__cuda_array_interface__": adopt}


@hookimpl
def coopmat_empty_like(item: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    if not hasattr(item, "__cuda_array_interface__"):
        return None
    from coopmat_cuda_ptx.drivers import arrays

    return arrays.empty_like(item, shape, dtype)

"""AMD GPUs for coopmat: the targets `gfxNNN`, and the devices `hip:N` and `emu:gfxNNN`."""

from __future__ import annotations

from coopmat import Device
from coopmat.sdk import hookimpl

COOPMAT_API = 1

DLPACK_ROCM = 10


@hookimpl
def coopmat_targets() -> list[str]:
    from coopmat_amdgpu_llvm.chips import LISTED

    return list(LISTED)


@hookimpl
def coopmat_backend(name: str) -> object | None:
    from coopmat_amdgpu_llvm.chips import Chip

    chip = Chip.named(name)
    if chip is None:
        return None
    from coopmat_amdgpu_llvm.backend import Backend

    return Backend(chip)


@hookimpl
def coopmat_device(name: str) -> Device | None:
    from coopmat_amdgpu_llvm.chips import Chip

    if name.startswith("emu:") and (chip := Chip.named(name.removeprefix("emu:"))):
        from coopmat_amdgpu_llvm.emulator import Emulator

        return Emulator(chip)
    if name.partition(":")[0] == "hip":
        from coopmat_amdgpu_llvm.hip import open_device

        return open_device(name)
    return None


@hookimpl
def coopmat_devices() -> list[str]:
    from coopmat_amdgpu_llvm.hip import present

    return present()


@hookimpl
def coopmat_dlpack_device(device_type: int, index: int) -> str | None:
    return f"hip:{index}" if device_type == DLPACK_ROCM else None

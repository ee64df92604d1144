"""The target and the device `c`: an imaginary unit with 8-lane warps, compiled by `cc`."""

import shutil

import coopmat as cm
from coopmat.sdk import hookimpl
from coopmat_c_plugin.backend import COMPILER, Backend
from coopmat_c_plugin.device import Device

COOPMAT_API = 1


@hookimpl
def coopmat_targets() -> list[str]:
    return ["c"]


@hookimpl
def coopmat_backend(name: str) -> Backend | None:
    return Backend() if name == "c" else None


@hookimpl
def coopmat_devices() -> list[str]:
    return ["c"] if shutil.which(COMPILER) else []


@hookimpl
def coopmat_device(name: str) -> cm.Device | None:
    return Device(name) if name == "c" else None

"""Finds devices by name, and chooses one when the user has not."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterable

from coopmat.capability import Target
from coopmat.errors import ArgumentError, DeviceError, UnsupportedError
from coopmat.lock import exclusive
from coopmat.plugin import plugins
from coopmat.plugin.missing import what_to_install
from coopmat.runtime.array import Array
from coopmat.runtime.device import Device

_opened: dict[str, Device] = {}


def device(name: str | Device | None = None, bit_exact: bool = False) -> Device:
    """The device of that name, such as "cpu", "cuda:0" or "sim:sm_80", or the default one.

    With `bit_exact`, a `sim:` or `emu:` device rounds as its target's matrix instructions do.
    """
    if bit_exact:
        from coopmat.runtime.simulator import CheckingDevice

        if not isinstance(plain := device(name), CheckingDevice):
            hint = f"Use cm.device('sim:{plain.target}', bit_exact=True)."
            raise UnsupportedError(f"{plain.name} cannot round bit for bit as another", hint=hint)
        return plain.exact
    if isinstance(name, Device):
        return name
    if name is None:
        name = os.environ.get("COOPMAT_DEVICE") or _default_name()
    if not isinstance(name, str):
        raise ArgumentError(f"a device is a name such as 'cpu', or a cm.Device, not {name!r}")
    return _opened.get(name) or _open_once(name)


@exclusive
def _open_once(name: str) -> Device:
    if name not in _opened:
        found = _open(name)
        _opened[name] = _opened.setdefault(found.name, found)  # "cuda" is "cuda:0"
    return _opened[name]


def _open(name: str) -> Device:
    if name.startswith("sim:"):
        from coopmat.runtime.simulator import Simulator  # so that `import coopmat` is spared it

        return Simulator(name.removeprefix("sim:"))
    found: Device | None = plugins().hooks.coopmat_device(name=name)
    if found is None:
        known = [*plugins().gather("coopmat_devices"), "sim:<target>"]
        hint = plugins().advice(name, known)
        if name in plugins().gather("coopmat_targets"):
            hint = f"That is a target, which the device 'sim:{name}' simulates.\n{hint}"
        raise DeviceError(f"no installed plugin has the device {name!r}", hint=hint)
    return found


def devices() -> list[Device]:
    """The devices that are present, and the simulator for `generic`."""
    return [device(name) for name in (*plugins().gather("coopmat_devices"), "sim:generic")]


@functools.cache
def _default_name() -> str:
    # The CPU comes first, as the arrays are already there. Asking for it loads no GPU's driver.
    try:
        return device("cpu").name
    except DeviceError:
        present = plugins().gather("coopmat_devices")
    for name in present:
        if device(name).evidence == "hardware":  # a software driver is for checking, not for work
            return name
    warnings.warn(
        "no plugin has a device here, so kernels run on the simulator, which is slow. "
        f"The device 'cpu' is fast. {what_to_install('cpu') or ''}",
        stacklevel=2,
    )
    return "sim:generic"


def holder(device_type: int, index: int) -> Device:
    """The device that holds an array which DLPack places there."""
    name = plugins().hooks.coopmat_dlpack_device(device_type=device_type, index=index)
    if name is None:
        raise DeviceError(
            f"an array is on a device (DLPack type {device_type}) that no installed plugin drives",
            hint=what_to_install(device_type)
            or "Install that device's plugin, or move the array to the host.",
        )
    return device(name)


def choose(asked: str | Device | None, arguments: Iterable[object]) -> Device:
    """The device for a call: the one asked for, else the one that holds the arrays."""
    if asked is None:
        for item in arguments:
            if type(item) is Array and item.device and not (asked and item.on_host):
                asked = item.device
    return device(asked)


def workers(target: Target) -> int | None:
    """Those of an open device with that target, so that `compile` plans as a call would."""
    opened = list(_opened.values())  # another thread may be opening one
    return next((d.workers for d in opened if d.target is target and d.workers), None)

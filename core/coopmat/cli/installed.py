"""The targets and devices that work here. One that does not is noted, and the rest go on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import coopmat as cm
from coopmat.plugin import plugins

T = TypeVar("T")


class Installed:
    def __init__(self) -> None:
        self.broken: dict[str, str] = {}  # what went wrong, by the name of what it went wrong with
        self.targets = self._each("target", cm.target, plugins().gather("coopmat_targets"))
        names = [*plugins().gather("coopmat_devices"), "sim:generic"]
        self.devices = self._each("device", cm.device, names)
        self.broken |= {f"plugin {name}": why for name, why in plugins().broken.items()}

    def _each(self, kind: str, find: Callable[[str], T], names: Iterable[str]) -> list[T]:
        found = []
        for name in names:
            try:
                found.append(find(name))
            except Exception as error:
                self.broken[f"{kind} {name}"] = f"{type(error).__name__}: {error}"
        return found

    def print_broken(self) -> None:
        for name, why in self.broken.items():
            print(f"\nThe {name} is broken: {why}")

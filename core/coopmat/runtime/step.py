"""One launch, worked out but not yet made. A library call is a list of them."""

from __future__ import annotations

from typing import Any, NamedTuple

from coopmat.layout import Grid
from coopmat.runtime.array import Array
from coopmat.runtime.device import Device
from coopmat.runtime.variant import Variant


class Step(NamedTuple):
    variant: Variant
    given: dict[str, Any]  # the run-time arguments
    captured: list[Array]
    grid: Grid
    roots: list[Any]  # the function and its compile-time arguments, which the captures start from

    @property
    def arguments(self) -> list[Any]:
        return [*self.given.values(), *self.captured]

    def run(self, device: Device, stream: Any) -> None:
        self.variant.run(device, self.arguments, self.grid, stream)

"""One trace of a kernel, and what every launch of it checks and passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat import ir
from coopmat.errors import ArgumentError
from coopmat.language import tracing
from coopmat.runtime import arguments, staging
from coopmat.runtime.array import Array, TensorSpec
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Accelerator, Device, Program
from coopmat.sim.engine import Grid

Repeat = Callable[[list[Any], Any], None]  # takes the arguments and the stream


class Variant:
    def __init__(self, traced: tracing.Traced, compiled: Compiled) -> None:
        self.captures = traced.captures
        self.compiled = compiled
        self._bindings = traced.bindings
        self._programs: dict[Device, Program] = {}
        written = traced.kernel.written()
        self._arrays = {
            binding.argument: param
            for param, binding in zip(traced.kernel.params, traced.bindings)
            if isinstance(param, ir.Memory)
        }
        self._written = [i for i, memory in self._arrays.items() if memory.id in written]

    def run(self, device: Device, given: list[Any], grid: Grid, stream: Any) -> None:
        """Launches with the run-time arguments and then the captured arrays."""
        self._check(device, given)
        if 0 in grid:
            return
        if device not in self._programs:
            self._programs[device] = device.load(self.compiled)
        program = self._programs[device]
        if isinstance(device, Accelerator):
            with staging.on_device(device, given, self._written) as moved:
                program(self._params(moved), grid, stream)
            if stream is None and any(given[i].foreign for i in self._arrays):
                device.synchronize()
        else:
            program(self._params(given), grid, stream)
        for position in self._written:
            if (array := given[position]).original is not None:
                np.copyto(array.original, array.owner)

    def repeater(self, device: Device, given: list[Any], grid: Grid) -> Repeat | None:
        """After `run`: a shortcut for arguments whose arrays have the same `Array.kind`.

        None if such a launch needs more than a call of the program.
        """
        arrays, far = (
            [given[position] for position in self._arrays],
            isinstance(device, Accelerator),
        )
        if 0 in grid or any(
            x.foreign or x.original is not None or x.on_host == far for x in arrays
        ):
            return None
        program = self._programs[device]
        slots = [(slot, i) for slot, (i, part, _) in enumerate(self._bindings) if part == "value"]
        sizes = [
            None if type(x) is Array else x for x in self._params(given)
        ]  # keeps no array alive

        def repeat(new: list[Any], stream: Any) -> None:
            params = sizes.copy()
            for slot, position in slots:
                params[slot] = new[position]
            program(params, grid, stream)

        return repeat

    def value_of(self, operand: ir.Operand, given: list[Any]) -> Any:
        """What a constant or a scalar param is in such a launch. None for anything else."""
        if isinstance(operand, ir.Const):
            return operand.number
        pairs = zip(self.compiled.ir.params, self._params(given))
        return next((x for param, x in pairs if getattr(param, "value", None) is operand), None)

    def _params(self, given: list[Any]) -> list[Any]:
        return [
            given[i] if part == "value"
            else given[i].offset if part == "offset"
            else getattr(given[i], part)[axis]
            for i, part, axis in self._bindings
        ]  # fmt: skip

    def _check(self, device: Device, given: list[Any]) -> None:
        for position, memory in self._arrays.items():
            array = given[position]
            if isinstance(array.owner, TensorSpec):
                raise ArgumentError(f"{memory.name} is a TensorSpec, which only compile() takes")
            if not array.on_host and not device.reaches(array.device):
                raise ArgumentError(
                    f"{memory.name} is on {array.device.name}, but the call runs on {device.name}",
                    hint="Move it with .numpy() and device.array().",
                )
        for position in self._written:
            require_writable(self._arrays[position].name, given[position])


def require_writable(name: str, array: Array) -> None:
    if not array.writable:
        raise ArgumentError(f"{name} is read-only, but it would be written to")
    if arguments.overlaps_itself(array.shape, array.strides):
        raise ArgumentError(
            f"{name} is written to, but with strides {array.strides} its elements share memory",
            hint="Pass a copy.",
        )

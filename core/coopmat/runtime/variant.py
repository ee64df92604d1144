"""One trace of a kernel, and what every launch of it checks and passes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from coopmat import ir
from coopmat.errors import ArgumentError
from coopmat.language import tracing
from coopmat.layout import Grid
from coopmat.lock import exclusive
from coopmat.runtime import arguments, staging, streams
from coopmat.runtime.array import Array
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Accelerator, Device, Program
from coopmat.runtime.shortcuts import player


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
        self.check(device, given)
        if 0 in grid:
            return
        program = self.program(device)
        for position in self._written:
            note_written(given[position])
        if isinstance(device, Accelerator):
            with staging.on_device(device, given, self._written) as moved:
                start = functools.partial(program, self.params(moved), grid)
                there = [given[i] for i in self._arrays if not given[i].on_host]
                streams.launch(device, there, stream, start)
        else:
            program(self.params(given), grid, stream)
        for position in self._written:
            if (array := given[position]).original is not None:
                np.copyto(array.original, array.owner)

    def program(self, device: Device) -> Program:
        if device not in self._programs:
            self._load(device)
        return self._programs[device]

    def written(self, given: list[Any]) -> dict[str, Array]:
        """The arrays that it writes, by name. Captured ones may share a name, so it is padded."""
        named: dict[str, Array] = {}
        for position in self._written:
            name = self._arrays[position].name
            named[f"{name}#{position}" if name in named else name] = given[position]
        return named

    def value_of(self, operand: ir.Operand, given: list[Any]) -> Any:
        """What a constant or a scalar param is in such a launch. None for anything else."""
        if isinstance(operand, ir.Const):
            return operand.number
        pairs = zip(self.compiled.ir.params, self.params(given))
        return next((x for param, x in pairs if getattr(param, "value", None) is operand), None)

    @exclusive
    def _load(self, device: Device) -> None:
        if device not in self._programs:  # unless another thread was first
            self._programs[device] = device.load(self.compiled)
            if hasattr(self._programs[device], "coopmat_bind"):  # others take too long to gain
                player.prepare()

    def params(self, given: list[Any]) -> list[Any]:
        return [
            given[i] if part == "value"
            else given[i].offset if part == "offset"
            else getattr(given[i], part)[axis]
            for i, part, axis in self._bindings
        ]  # fmt: skip

    def check(self, device: Device, given: list[Any]) -> None:
        for position, memory in self._arrays.items():
            array = given[position]
            array.require_memory(memory.name)
            if not array.on_host and not device.reaches(array.device):
                raise ArgumentError(
                    f"{memory.name} is on {array.device.name}, but the call runs on {device.name}",
                    hint="Move it with .numpy() and device.array().",
                )
        # Host arrays are copied to a device, but a library that has both expects to be told.
        owned = {
            (x.library.name, x.on_host): (memory.name, x)
            for position, memory in self._arrays.items()
            if (x := given[position]).library
        }
        for (library, on_host), (name, array) in owned.items():
            if not on_host and (library, True) in owned:
                raise ArgumentError(
                    f"{name} is on {array.device.name}, but {owned[library, True][0]} is on the "
                    "host",
                    hint=f"Move them to one device with {library}.",
                )
        for position in self._written:
            require_writable(self._arrays[position].name, given[position])


def note_written(array: Array) -> None:
    if array.library:
        array.library.wrote(array.owner)


def require_writable(name: str, array: Array) -> None:
    if array.library and array.library.immutable:
        raise ArgumentError(
            f"{name} is read-only, as {array.library.name}'s arrays are, but would be written to",
            hint="Leave out= out, or give a kernel device.empty(...) and share that by DLPack.",
        )
    if not array.writable:
        raise ArgumentError(f"{name} is read-only, but it would be written to")
    if arguments.overlaps_itself(array.shape, array.strides):
        raise ArgumentError(
            f"{name} is written to, but with strides {array.strides} its elements share memory",
            hint="Pass a copy.",
        )

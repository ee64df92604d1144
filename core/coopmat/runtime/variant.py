"""One trace of a kernel, and what every launch of it checks and passes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from coopmat import ir
from coopmat.errors import ArgumentError
from coopmat.language import tracing
from coopmat.lock import exclusive
from coopmat.runtime import arguments, staging, streams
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
            self._load(device)
        program = self._programs[device]
        for position in self._written:
            note_written(given[position])
        if isinstance(device, Accelerator):
            with staging.on_device(device, given, self._written) as moved:
                start = functools.partial(program, self._params(moved), grid)
                there = [given[i] for i in self._arrays if not given[i].on_host]
                streams.launch(device, there, stream, start)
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
        if 0 in grid or any(x.original is not None or x.on_host == far for x in arrays):
            return None
        program = self._programs[device]
        shared = any(x.foreign or x.library for x in arrays)
        ordered = device if shared and isinstance(device, Accelerator) else None
        slots = [(slot, i) for slot, (i, part, _) in enumerate(self._bindings) if part == "value"]
        sizes = [
            None if type(x) is Array else x for x in self._params(given)
        ]  # keeps no array alive
        watched = [position for position in self._written if given[position].library]
        positions, current = list(self._arrays), streams.in_common(arrays)

        def repeat(new: list[Any], stream: Any) -> None:
            params = sizes.copy()
            for slot, position in slots:
                params[slot] = new[position]
            for position in watched:
                note_written(new[position])
            if current and stream is None:
                program(params, grid, current())
            elif ordered:
                start = functools.partial(program, params, grid)
                streams.launch(ordered, [new[i] for i in positions], stream, start)
            else:
                program(params, grid, stream)

        return repeat

    def value_of(self, operand: ir.Operand, given: list[Any]) -> Any:
        """What a constant or a scalar param is in such a launch. None for anything else."""
        if isinstance(operand, ir.Const):
            return operand.number
        pairs = zip(self.compiled.ir.params, self._params(given))
        return next((x for param, x in pairs if getattr(param, "value", None) is operand), None)

    @exclusive
    def _load(self, device: Device) -> None:
        if device not in self._programs:  # unless another thread was first
            self._programs[device] = device.load(self.compiled)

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

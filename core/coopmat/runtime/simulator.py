"""The devices `sim:<target>`, and what the emulators share with them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from coopmat import ir, plugin
from coopmat.compiler.lowering import lower
from coopmat.errors import Location
from coopmat.ir import ops, walk
from coopmat.layout import Grid
from coopmat.runtime.array import Array
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device, Program
from coopmat.sim import rounding, unfilled
from coopmat.sim.interpreter import simulate
from coopmat.sim.launch import Emitted
from coopmat.sim.memory import Region, cell_name


class CheckingDevice(Device):
    """A device that runs on core's engine, and so checks every access."""

    bit_exact = False

    @functools.cached_property
    def exact(self) -> CheckingDevice:
        """Its twin that rounds as the target's matrix instructions do."""
        if self.bit_exact:
            return self
        twin = copy.copy(self)
        twin.bit_exact, twin.description = True, f"{self.description}, bit for bit"
        return twin

    def admit(self, compiled: Compiled) -> None:
        """Refuses, before anything has run, what is wrong whatever the arguments are."""
        unfilled.refuse_never_filled(compiled.ir)
        self.require_measured(lambda: compiled.lowered)

    def require_measured(self, lowered: Callable[[], ir.Kernel]) -> None:
        for op in walk.walk(lowered().body if self.bit_exact else ()):
            if isinstance(op, ops.Mma):
                rounding.require_measured(self.target.by_instruction[op.instruction], op.location)

    @staticmethod
    def binder(kernel: ir.Kernel) -> Callable[[Sequence[Any]], list[Any]]:
        """What turns a launch's arguments into a `Region` or a number for each param."""
        written = kernel.written()

        def region(memory: ir.Memory, array: Array) -> Region:
            made = Region.at(memory.name, array.base, array.span_bytes)
            made.written = memory.id in written
            made.cell_at = lambda byte: cell_name(
                memory.name, byte * 8 // array.bits, array.shape, array.strides
            )
            return made

        return lambda arguments: [
            region(param, x) if isinstance(param, ir.Memory) else x
            for param, x in zip(kernel.params, arguments)
        ]

    @staticmethod
    def tracer(origins: Callable[[], Mapping[int, Location]]) -> Callable[[Location], Location]:
        """A `Launch.origin`. `origins` is by line of emitted text, and is called only if needed."""
        known = functools.cache(origins)

        def origin(text: Location) -> Location:
            found = known().get(text.line)
            return Emitted(found.file, found.line, text) if found else text

        return origin


class Simulator(CheckingDevice):
    """Runs the lowered IR, lane by lane, with the target's layouts."""

    evidence = "simulated"

    def __init__(self, target: str) -> None:
        self.target = plugin.target(target)
        self.name = f"sim:{target}"
        self.description = f"the simulator, as {target}"
        if rows := self.target.group_mma:
            family = rows[0].instruction.partition(".")[0]
            self.description += f", with the instructions of single warps, not {family}"

    def load(self, compiled: Compiled) -> Program:
        source = unfilled.with_checks(compiled.ir)
        kernel = lower(source, compiled.backend, compiled.stages, checks=True).kernel
        ir.verify(kernel, lowered=True)
        self.require_measured(lambda: kernel)
        bind = self.binder(kernel)

        def run(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            simulate(kernel, compiled.backend, bind(arguments), grid, self.bit_exact)

        return run

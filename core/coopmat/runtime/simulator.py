"""The devices `sim:<target>`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from coopmat import ir, plugin
from coopmat.compiler.lowering import lower
from coopmat.runtime.compiled import Compiled
from coopmat.runtime.device import Device, Program
from coopmat.sim.engine import Grid
from coopmat.sim.interpreter import simulate
from coopmat.sim.memory import Region


class Simulator(Device):
    """Runs the lowered IR, lane by lane, with the target's layouts."""

    evidence = "simulated"

    def __init__(self, target: str) -> None:
        self.target = plugin.target(target)
        self.name = f"sim:{target}"
        self.description = f"the simulator, as {target}"

    def load(self, compiled: Compiled) -> Program:
        kernel = lower(compiled.ir, compiled.backend, compiled.stages, checks=True).kernel
        ir.verify(kernel, lowered=True)

        def run(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            given = [
                Region.at(param.name, x.base, x.span_bytes) if isinstance(param, ir.Memory) else x
                for param, x in zip(kernel.params, arguments)
            ]
            simulate(kernel, compiled.backend, given, grid)

        return run

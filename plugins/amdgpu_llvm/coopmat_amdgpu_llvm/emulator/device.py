"""The devices `emu:gfxNNN`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.sdk import (
    CheckingDevice,
    Grid,
    Launch,
    Location,
    Program,
    Region,
    kernel_log,
    origins,
    shared_cell,
)
from coopmat_amdgpu_llvm import log
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emitter import Emitter, shared_name
from coopmat_amdgpu_llvm.emulator.program import Entry


class Emulator(CheckingDevice):
    """Runs the LLVM IR that the plugin emitted, on the host's memory."""

    evidence = "emulated"

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.target = cm.target(chip.name)
        self.name = f"emu:{chip.name}"
        self.description = f"the LLVM IR emulator, as {chip.name}"

    def load(self, compiled: cm.Compiled) -> Program:
        self.admit(compiled)
        entry, kernel = Entry(compiled.source, self.chip), compiled.ir
        messages = log.messages_of(compiled.source)

        def lines() -> dict[int, Location]:
            emitter = Emitter(compiled.lowered, self.chip)
            return origins(emitter.module(), emitter.f.lines, emitter.ends)

        def cell(name: str, byte: int) -> str:
            buffers = compiled.lowered.shared_layout()[0]
            return shared_cell({x: 0 for x in buffers if shared_name(x) == name}, byte)

        bind, origin = self.binder(kernel), self.tracer(lines)
        names = {x.name: functools.partial(cell, x.name) for x in entry.module.shared}

        def run(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            values, regions = [], [x for x in bind(arguments) if isinstance(x, Region)]
            launch = Launch([*regions], self.target, self.bit_exact, origin, names)
            for param, argument in zip(kernel.params, arguments):
                values.append(argument.base if isinstance(param, ir.Memory) else argument)
            if not messages:
                entry.launch([*values, *grid], grid, kernel.warps, regions, 0, launch)
                return
            words = np.zeros(log.WORDS, np.uint64)
            regions.append(Region.at("the log", words.ctypes.data, words.nbytes))
            try:
                entry.launch(
                    [*values, *grid, words.ctypes.data], grid, kernel.warps, regions, 0, launch
                )
            finally:  # a failed assertion is the cause of whatever went wrong after it
                kernel_log.replay(messages, words)

        return run

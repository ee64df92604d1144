"""The devices `emu:gfxNNN`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Grid, Program, Region
from coopmat_amdgpu_llvm import log
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emulator.program import Entry


class Emulator(cm.Device):
    """Runs the LLVM IR that the plugin emitted, on the host's memory."""

    evidence = "emulated"

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.target = cm.target(chip.name)
        self.name = f"emu:{chip.name}"
        self.description = f"the LLVM IR emulator, as {chip.name}"

    def load(self, compiled: cm.Compiled) -> Program:
        entry, kernel = Entry(compiled.source, self.chip), compiled.ir
        messages = log.messages_of(compiled.source)

        def run(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            values, regions = [], []
            for param, argument in zip(kernel.params, arguments):
                if isinstance(param, ir.Memory):
                    regions.append(Region.at(param.name, argument.base, argument.span_bytes))
                values.append(argument.base if isinstance(param, ir.Memory) else argument)
            if not messages:
                entry.launch([*values, *grid], grid, kernel.warps, regions)
                return
            words = np.zeros(log.WORDS, np.uint64)
            regions.append(Region.at("the log", words.ctypes.data, words.nbytes))
            try:
                entry.launch([*values, *grid, words.ctypes.data], grid, kernel.warps, regions)
            finally:  # a failed assertion is the cause of whatever went wrong after it
                log.replay(messages, words)

        return run

"""The devices `emu:sm_XX`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Grid, Program, Region
from coopmat_cuda_ptx.emulator.program import load_ptx


class Emulator(cm.Device):
    """Runs the PTX that the plugin emitted, on the host's memory."""

    evidence = "emulated"

    def __init__(self, target: str) -> None:
        self.target = cm.target(target)
        self.name = f"emu:{target}"
        self.description = f"the PTX emulator, as {target}"

    def load(self, compiled: cm.Compiled) -> Program:
        (entry,) = load_ptx(compiled.source).values()
        params, block, shared_bytes = (
            compiled.ir.params,
            [compiled.ir.threads],
            compiled.shared_bytes,
        )

        def run(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            values, regions = [], []
            for param, argument in zip(params, arguments):
                if isinstance(param, ir.Memory):
                    regions.append(Region.at(param.name, argument.base, argument.span_bytes))
                    values.append(np.uint64(argument.base).tobytes())
                else:
                    with np.errstate(over="ignore"):
                        values.append(np.array(argument, param.value.dtype.numpy).tobytes())
            entry.launch(entry.pack(values), grid, block, shared_bytes, regions)

        return run

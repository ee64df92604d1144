"""The devices `emu:sm_XX`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.sdk import CheckingDevice, Grid, Launch, Program, Region, shared_cell
from coopmat_cuda_ptx import emitter
from coopmat_cuda_ptx.emulator.program import load_ptx
from coopmat_cuda_ptx.emulator.tensor_maps import encode_tensor_map
from coopmat_cuda_ptx.hopper import fallback
from coopmat_cuda_ptx.hopper.launch import Recipe, Start, addressed

_RESIDENT = 132  # blocks of a persistent grid, as on an H100


class Emulator(CheckingDevice):
    """Runs the PTX that the plugin emitted, on the host's memory."""

    evidence = "emulated"

    def __init__(self, target: str) -> None:
        self.target = cm.target(target)
        self.name = f"emu:{target}"
        self.description = f"the PTX emulator, as {target}"

    def load(self, compiled: cm.Compiled) -> Program:
        self.admit(compiled)
        (entry,) = load_ptx(compiled.source).values()
        params, recipe = compiled.ir.params, Recipe.of(compiled.source)
        block = [(recipe or compiled.ir).threads], compiled.shared_bytes
        plain = fallback.plain_program(self, compiled)

        backend: Any = compiled.backend.implementation
        bind = self.binder(compiled.ir)
        origin = self.tracer(
            lambda: emitter.origins(compiled.lowered, backend.architecture, self.target)
        )
        names = {"shared_memory": lambda at: shared_cell(compiled.lowered.shared_layout()[0], at)}

        def run(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            start = (
                recipe.start(addressed(arguments), grid, _RESIDENT)
                if recipe
                else Start(grid, 1, ())
            )
            if start is None:
                plain()(arguments, grid, stream)
                return
            values, regions = [], [x for x in bind(arguments) if isinstance(x, Region)]
            for param, argument in zip(params, arguments):
                if isinstance(param, ir.Memory):
                    values.append(np.uint64(argument.base).tobytes())
                else:
                    with np.errstate(over="ignore"):
                        values.append(np.array(argument, param.value.dtype.numpy).tobytes())
            launch = Launch(regions, self.target, self.bit_exact, origin, names)
            values += [encode_tensor_map(*x[:-1], swizzle=x.swizzle) for x in start.maps]
            cluster = start.cluster, 1, 1
            entry.launch(entry.pack(values), start.grid, *block, regions, launch, cluster=cluster)

        return run

"""The device `cpu`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import coopmat as cm
from coopmat.ir import ops, walk
from coopmat.sdk import Grid, Parameters, Program, launcher
from coopmat_cpu_llvm import machine, processors, starter, workers
from coopmat_cpu_llvm.emitter import HEADER

_CHUNKS_FOR_A_THREAD = 16

# A launch on so few cells keeps the GIL. If another thread took it, it could keep it for 5 ms.
_FEW_CELLS = 1 << 14


class Cpu(cm.Device):
    evidence = "hardware"

    def __init__(self, name: str) -> None:
        level, host = name.partition(":")[2], processors.host()
        processor = processors.named(level)
        if processor is None or not processor.features <= host.features:
            raise cm.DeviceError(f"this processor cannot run as {name}", hint="Use 'cpu'.")
        self.name = name
        self.target = cm.target(f"host-{level}" if level else "host")
        self.workers = self.threads = workers.thread_count()
        self.description = f"{host.model}, {processor.vector_unit}, {self.threads} threads"

    def load(self, compiled: cm.Compiled) -> Program:
        return _Program(compiled, self.threads)


class _Program:
    reads_numpy = True

    def __init__(self, compiled: cm.Compiled, threads: int) -> None:
        self.threads = threads
        self.library = machine.link(compiled.binary, "run", "scratch_bytes")
        self.run = self.library["run"]
        self.scratch_bytes = ctypes.c_int64.from_address(self.library["scratch_bytes"]).value
        fields, types = len(starter.FIELDS) + len(HEADER), Parameters(compiled.ir).types
        self.launcher = launcher.Launcher(starter.address(), fields, types)
        # With loops other than those over tiles, its arrays say nothing of how long it runs.
        self.loops = any(isinstance(op, ops.For | ops.Loop) for op in walk.walk(compiled.ir.body))

    def __call__(self, arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
        self.coopmat_bind(arguments, grid, ())(stream)

    def coopmat_bind(
        self, arguments: Sequence[Any], grid: Grid, varying: Sequence[int]
    ) -> Callable[..., object]:
        blocks = grid[0] * grid[1] * grid[2]
        helpers = min(blocks, self.threads) - 1
        chunk = (blocks // (self.threads * _CHUNKS_FOR_A_THREAD) or 1) if helpers else blocks
        cells = sum(x.size for x in arguments if type(x) is cm.Array)
        brief = blocks == 1 and cells <= _FEW_CELLS and not self.loops
        fields = self.run, self.scratch_bytes, blocks, chunk, helpers, brief, 0, *grid
        return self.launcher.bind(fields, arguments, varying, cm.DeviceError, self)

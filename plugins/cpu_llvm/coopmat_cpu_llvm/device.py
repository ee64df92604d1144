"""The device `cpu`."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Grid, Numbers, Program
from coopmat_cpu_llvm import launcher, machine, processors, workers
from coopmat_cpu_llvm.emitter import HEADER

_CHUNKS_FOR_A_THREAD = 16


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
        self.launch = launcher.function()
        self.library = machine.link(compiled.binary, "run", "scratch_bytes")
        self.run = self.library["run"]
        self.scratch_bytes = ctypes.c_int64.from_address(self.library["scratch_bytes"]).value
        types = [None if isinstance(p, ir.Memory) else p.value.dtype for p in compiled.ir.params]
        self.places = [launcher.place(len(HEADER) + i, dtype) for i, dtype in enumerate(types)]
        fields = [cm.i64] * (len(launcher.FIELDS) + len(HEADER))
        self.pack = Numbers([*fields, *(dtype or cm.u64 for dtype in types)], slot=8).pack_numbers

    def __call__(self, arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
        self.coopmat_bind(arguments, grid, ())(stream)

    def coopmat_bind(
        self, arguments: Sequence[Any], grid: Grid, varying: Sequence[int]
    ) -> Callable[..., object]:
        blocks = grid[0] * grid[1] * grid[2]
        helpers = min(blocks, self.threads) - 1
        chunk = (blocks // (self.threads * _CHUNKS_FOR_A_THREAD) or 1) if helpers else blocks
        fields = self.run, self.scratch_bytes, blocks, chunk, helpers, len(HEADER) + len(arguments)
        values = [x.base if type(x) is cm.Array else x for x in arguments]
        places = struct.pack(f"={len(varying)}q", *(self.places[i] for i in varying))
        return functools.partial(
            self.launch, self.pack((*fields, 0, *grid, *values)) + places, self
        )

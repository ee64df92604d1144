"""The device `cpu`."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Grid, Program
from coopmat_cpu_llvm import machine, processors, workers
from coopmat_cpu_llvm.emitter import HEADER

# A function of this type releases the GIL while it runs.
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

_PACKING = {cm.i32: "i4x", cm.u32: "I4x", cm.f32: "f4x", cm.i64: "q", cm.u64: "Q", cm.f64: "d"}
_ERROR = HEADER.index("error")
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
    def __init__(self, compiled: cm.Compiled, threads: int) -> None:
        self.threads = threads
        self.library = machine.link(compiled.binary, "run", "scratch_bytes")
        self.run = _Run(self.library["run"])
        self.scratch_bytes = ctypes.c_int64.from_address(self.library["scratch_bytes"]).value
        params = compiled.ir.params
        codes = ["Q" if isinstance(p, ir.Memory) else _PACKING[p.value.dtype] for p in params]
        self.packing = struct.Struct("=" + "q" * len(HEADER) + "".join(codes))
        self.job_type = ctypes.c_int64 * (len(HEADER) + len(params))

    def __call__(self, arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
        blocks, job = grid[0] * grid[1] * grid[2], self.job_type()
        chunk = blocks // (self.threads * _CHUNKS_FOR_A_THREAD) or 1
        values = [x.base if type(x) is cm.Array else x for x in arguments]
        self.packing.pack_into(job, 0, 0, 0, 0, blocks, chunk, *grid, *values)

        def work(waits: bool) -> None:
            self.run(job, workers.scratch.reserve(self.scratch_bytes), waits)

        if blocks == 1 or self.threads == 1:
            work(False)
        else:
            workers.scratch.reserve(self.scratch_bytes)  # if this fails, no helper must have begun
            workers.pool.run(work, min(blocks, self.threads) - 1)
        if job[_ERROR]:
            raise cm.DeviceError(ctypes.string_at(job[_ERROR]).decode())

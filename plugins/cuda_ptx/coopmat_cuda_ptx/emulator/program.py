"""Loads PTX text and launches its kernels on the host's memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from coopmat import ArgumentError
from coopmat.sdk import ConcurrentEngine, Engine, Grid, Launch, Region, batches, cluster_batches
from coopmat_cuda_ptx.emulator import flow
from coopmat_cuda_ptx.emulator.decoder import LANES, Frame, Machine
from coopmat_cuda_ptx.emulator.memory import Memory, aligned
from coopmat_cuda_ptx.emulator.parser import Function, parse
from coopmat_cuda_ptx.emulator.scalars import Array, constant

_MAX_THREADS, _MAX_CLUSTER = 1024, 8


class Entry:
    """A decoded kernel. `parameters` has the byte offset and the size of each of its own."""

    def __init__(self, function: Function, architecture: int) -> None:
        self.name = function.name
        self.parameters: list[tuple[int, int]] = []
        self.parameter_bytes = 0
        for parameter in function.parameters:
            self.parameters.append(
                (aligned(self.parameter_bytes, parameter.align), parameter.size or 0)
            )
            self.parameter_bytes = sum(self.parameters[-1])
        offsets = {p: offset for p, (offset, _) in zip(function.parameters, self.parameters)}
        self._tuning = function.tuning
        self._frame = Frame(function, offsets, architecture)
        self._steps = flow.decode(function.statements, self._frame)
        # All ones is NaN in every float that has one, so reading an unwritten register shows.
        self._blank = [constant(-1, register.type) for register in self._frame.slots]

    def pack(self, values: Sequence[bytes]) -> bytes:
        """The parameter bytes for one value each. A shorter value is padded with zeros."""
        if len(values) != len(self.parameters):
            raise ArgumentError(
                f"{self.name} has {len(self.parameters)} parameters, not {len(values)}"
            )
        packed = bytearray(self.parameter_bytes)
        for value, (offset, size) in zip(values, self.parameters):
            if len(value) > size:
                raise ArgumentError(f"{self.name} has {size} bytes at {offset}, not {len(value)}")
            packed[offset : offset + len(value)] = value
        return bytes(packed)

    def launch(
        self,
        parameters: bytes,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        memory: Iterable[Region | tuple[int, int]],
        launch: Launch | None = None,
        cluster: Sequence[int] | None = None,
    ) -> None:
        """Runs it to the end. It may touch only `memory`: the host's `(address, size)` ranges."""
        if len(parameters) < self.parameter_bytes:
            cause = f"{self.name} has {self.parameter_bytes} bytes of parameters"
            raise ArgumentError(f"{cause}, not {len(parameters)}")
        extents = _three(block)
        threads, required = math.prod(extents), _three(self._tuning.get("reqntid", extents))
        most = min(math.prod(self._tuning.get("maxntid", [_MAX_THREADS])), _MAX_THREADS)
        if threads > most or extents != required:
            wanted = f"at most {most}" if threads > most else required
            raise ArgumentError(f"a block of {self.name} has {wanted} threads, not {extents}")
        regions = [
            span if isinstance(span, Region) else Region.at(f"the memory at {span[0]:#x}", *span)
            for span in memory
        ]
        frame, grid, warps = self._frame, _three(grid), -(-threads // LANES)
        cluster = self._cluster(grid, cluster)
        all_shared = shared_bytes + frame.placement.static_shared_bytes()
        engines: Iterable[Engine] = (
            cluster_batches(grid, cluster, warps, LANES, all_shared, launch)
            if frame.concurrent
            else batches(grid, warps, LANES, all_shared, launch)
        )
        with np.errstate(all="ignore"):
            for engine in engines:
                mask = engine.thread_id < threads if threads % LANES else np.ones((1, 1), bool)
                engine.exited |= ~mask
                ranks = _ranks(engine, cluster)
                space = Memory(engine, frame.placement, regions, shared_bytes, ranks)
                blank = list(self._blank)
                flow.run(
                    self._steps,
                    Machine(engine, frame, space, extents, cluster, parameters, blank, mask),
                )
                if isinstance(engine, ConcurrentEngine):
                    engine.finish()

    def _cluster(self, grid: Grid, given: Sequence[int] | None) -> Grid:
        required = self._tuning.get("reqnctapercluster")
        cluster = _three(given or required or [1])
        if required and cluster != _three(required):
            raise ArgumentError(f"a cluster of {self.name} has {required} blocks, not {cluster}")
        if math.prod(cluster) > _MAX_CLUSTER or any(n % size for n, size in zip(grid, cluster)):
            rule = f"a cluster has at most {_MAX_CLUSTER} blocks and divides the grid"
            raise ArgumentError(f"{rule}, unlike {cluster} in {grid}")
        return cluster


def _ranks(engine: Engine, cluster: Grid) -> Array:
    if cluster == (1, 1, 1):
        return np.zeros((1, 1), np.int64)
    within = [at % size for at, size in zip(engine.block_id, cluster)]
    return np.asarray(np.ravel_multi_index(within, cluster, order="F"))


def _three(extents: Sequence[int]) -> Grid:
    if not 1 <= len(extents) <= 3 or min(extents) < 1:
        raise ArgumentError(f"a grid or a block is one to three positive integers, not {extents}")
    x, y, z = (*extents, 1, 1)[:3]
    return x, y, z


@functools.lru_cache(maxsize=16)
def load_ptx(text: str) -> Mapping[str, Entry]:
    """The kernels by name. Anything that the emulator does not know is refused here."""
    module = parse(text)
    return {function.name: Entry(function, module.architecture) for function in module.functions}


def run_ptx(
    text: str,
    entry: str,
    parameters: bytes,
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int = 0,
    memory: Iterable[tuple[int, int]] = (),
    cluster: Sequence[int] | None = None,
) -> None:
    """Runs one kernel of any PTX, with host addresses for device addresses. See `Entry.launch`."""
    entries = load_ptx(text)
    if entry not in entries:
        raise ArgumentError(f"the PTX has no kernel {entry}", hint=f"It has: {', '.join(entries)}.")
    entries[entry].launch(parameters, grid, block, shared_bytes, memory, cluster=cluster)

"""Runs lowered IR on the engine. A value is an array `[block, thread, element]`.

An axis along which a value does not vary has length 1, so uniform work is done once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from coopmat import ir
from coopmat.capability import MmaSpec
from coopmat.errors import UnsupportedError
from coopmat.ir import Const, Memory, Operand, opcodes, ops, walk
from coopmat.layout import Grid, Layout, Role
from coopmat.plugin import Backend
from coopmat.sim import matrix, unfilled
from coopmat.sim.engine import Engine, batches
from coopmat.sim.flow import Scheduler, barrier_hold
from coopmat.sim.jumps import Run, is_block_barrier, straightened
from coopmat.sim.launch import Launch, shared_cell
from coopmat.sim.memory import Array, Region, SharedRegion
from coopmat.sim.probes import Probes, text_of

_UPDATES: dict[str, Any] = {
    **{kind: opcodes.ELEMENTWISE[kind][1] for kind in ("add", "min", "max", "and", "or", "xor")},
    "exchange": lambda old, new: new,
    "compare_exchange": lambda old, new, expected: np.where(old == expected, new, old),
}
_MOST_OPERANDS = 24


def simulate(
    kernel: ir.Kernel,
    backend: Backend,
    arguments: Sequence[Any],
    grid: Grid,
    bit_exact: bool = False,
) -> None:
    """Runs a lowered kernel. `arguments` has a `Region` or a number for each of its params."""
    offsets, shared_bytes = kernel.shared_layout()
    launch = Launch([x for x in arguments if isinstance(x, Region)], backend.target, bit_exact)
    runs = straightened(kernel.body)
    with np.errstate(all="ignore"):
        for engine in batches(grid, kernel.warps, kernel.lanes, shared_bytes, launch):
            machine = _Machine(engine, backend)
            for memory in offsets:
                size = (memory.size or 0) * memory.dtype.itemsize
                machine.regions[memory.id] = engine.shared(memory.name, size)
                machine.regions[memory.id].cell_at = functools.partial(shared_cell, {memory: 0})
            for param, argument in zip(kernel.params, arguments):
                if isinstance(param, Memory):
                    machine.regions[param.id] = argument
                else:
                    machine.values[param.value.id] = np.full(
                        (1, 1, 1), argument, param.value.dtype.numpy
                    )
            machine.execute(runs)


class _Machine:
    """A method for each op takes it, and the mask of the threads that run it."""

    def __init__(self, engine: Engine, backend: Backend) -> None:
        self.engine = engine
        self.backend = backend
        self.any_alignment = "any_alignment" in backend.target.features
        self.values: dict[int, Array] = {}
        self.regions: dict[int, Region] = {}
        # Accumulators stay matrices until something other than a product reads them.
        self.sums: dict[int, tuple[Layout, Array]] = {}
        # By the id of the registers, which an entry keeps alive.
        self.operands: dict[tuple[str, Role, int], tuple[Array, Array]] = {}
        self.probes = Probes(engine)

    def execute(self, runs: list[Run]) -> None:
        engine, end = self.engine, len(runs)
        scheduler = Scheduler(engine, np.ones((1, 1), bool), end, self._state, overtakes=True)
        for mask, position in scheduler:
            run = runs[position]
            if engine.apart and run.body and is_block_barrier(run.body[0]):
                mask, engine.location = scheduler.rejoin(mask, position), run.body[0].location
                if hold := barrier_hold(engine, mask):
                    mask = scheduler.park(mask, hold, position)
                    if not mask.any():
                        continue
            for op in run.body:
                engine.location = op.location
                if engine.apart:
                    self._apart(op, mask)
                else:
                    getattr(self, f"_{op.op}")(op, mask)
            engine.location, sides = run.location, [mask]
            if run.condition:
                holds = self.scalar(run.condition)
                sides = [mask & holds, mask & ~holds]
            for to, threads in zip([x.position for x in run.following] or [end], sides):
                scheduler.send(threads, to, to)

    def _apart(self, op: ops.AnyOp, mask: Array) -> None:
        """Runs an op whose earlier results other warps may still need."""
        before = {x.id: self.values[x.id] for x in walk.results(op) if x.id in self.values}
        getattr(self, f"_{op.op}")(op, mask)
        for key, old in before.items():
            self.values[key] = np.where(mask[..., None], self.values[key], old)

    def get(self, operand: Operand) -> Array:
        if type(operand) is Const:
            return opcodes.as_array(operand)[None, None]
        return self.values[operand.id]  # type: ignore[union-attr]

    def scalar(self, operand: Operand) -> Array:
        return self.get(operand)[..., 0]

    def _compute(self, op: ops.Compute, mask: Array) -> None:
        args = [self.get(arg) for arg in op.args]
        self.values[op.out.id] = opcodes.evaluate(op.opcode, args, op.out.dtype, op.picks)

    def _position(self, op: ops.Position, mask: Array) -> None:
        engine = self.engine
        found = {
            "thread_id": engine.thread_id,
            "block_id": engine.block_id[op.axis],
            "grid_size": np.full((1, 1), engine.grid[op.axis]),
        }
        self.values[op.out.id] = found[op.coordinate][..., None].astype(op.out.dtype.numpy)

    def _variable(self, variable: ir.Variable) -> Array:
        if held := self.sums.pop(variable.id, None):
            self.values[variable.id] = self._registers(*held)
        if variable.id not in self.values:  # all ones is NaN, so that reading it shows
            bits = np.full((1, 1, variable.width * variable.dtype.itemsize), 0xFF, np.uint8)
            self.values[variable.id] = bits.view(variable.dtype.numpy)
        return self.values[variable.id]

    def _assign(self, variable: ir.Variable, value: Array, mask: Array) -> None:
        kept = value if mask.all() else np.where(mask[..., None], value, self._variable(variable))
        self.values[variable.id] = kept
        self.sums.pop(variable.id, None)

    def _read(self, op: ops.Read, mask: Array) -> None:
        self.values[op.out.id] = self._variable(op.variable)

    def _write(self, op: ops.Write, mask: Array) -> None:
        self._assign(op.variable, self.get(op.value), mask)

    def _bytes(self, memory: Memory, offset: Operand) -> Array:
        return self.scalar(offset).astype(np.int64) * memory.dtype.itemsize

    def _runs(self, op: Any, width: int, mask: Array) -> list[tuple[int, Array]]:
        """The lengths that a masked access has, each with the threads for which it has it."""
        mask = mask & self.scalar(op.guard)
        if op.count is None:
            return [(width, mask)]
        lengths = np.where(mask, np.clip(self.scalar(op.count), 0, width), 0)
        return [(int(length), lengths == length) for length in np.unique(lengths) if length]

    def _align(self, memory: Memory, width: int) -> int:
        return memory.dtype.itemsize * (1 if self.any_alignment else width)

    def _gather(self, op: Any, memory: Memory, offset: Operand, out: Array, mask: Array) -> Array:
        """`out`, with the elements that are not masked off loaded."""
        width, at, region = out.shape[-1], self._bytes(memory, offset), self.regions[memory.id]
        runs = self._runs(op, width, mask)
        if runs and runs[0][0] == width and runs[0][1].all():
            return self.engine.load(
                region, at, out.dtype, width, runs[0][1], self._align(memory, width)
            )
        out = np.broadcast_to(out, (*self.engine.shape, width)).copy()
        for length, threads in runs:
            loaded = self.engine.load(
                region, at, out.dtype, length, threads, self._align(memory, width)
            )
            np.copyto(out[..., :length], loaded, where=threads[..., None])
        return out

    def _load(self, op: ops.Load, mask: Array) -> None:
        fill = np.repeat(self.get(op.fill), op.out.width, -1)
        self.values[op.out.id] = self._gather(op, op.memory, op.offset, fill, mask)

    def _store(self, op: ops.Store, mask: Array) -> None:
        value, at, width = self.get(op.value), self._bytes(op.memory, op.offset), op.value.width
        for length, threads in self._runs(op, width, mask):
            align = self._align(op.memory, width)
            self.engine.store(self.regions[op.memory.id], at, value[..., :length], threads, align)

    def _atomic(self, op: ops.Atomic, mask: Array) -> None:
        operands = [self.get(operand) for operand in (op.value, op.expected) if operand]
        region, at = self.regions[op.memory.id], self._bytes(op.memory, op.offset)
        threads = mask & self.scalar(op.guard)
        self.values[op.out.id] = self.engine.atomic(
            region, at, _UPDATES[op.kind], operands, threads
        )

    def _copy_async(self, op: ops.CopyAsync, mask: Array) -> None:
        zeros, region = np.zeros(op.width, op.memory.dtype.numpy), self.regions[op.memory.id]
        assert isinstance(region, SharedRegion)
        data = self._gather(op, op.source, op.source_offset, zeros, mask)
        self.engine.copy_async(region, self._bytes(op.memory, op.offset), data, mask)

    def _copy_commit(self, op: ops.CopyCommit, mask: Array) -> None:
        self.engine.commit(mask)

    def _copy_wait(self, op: ops.CopyWait, mask: Array) -> None:
        self.engine.wait(op.pending, mask)

    def _barrier(self, op: ops.Barrier, mask: Array) -> None:
        (self.engine.barrier if op.scope == "block" else self.engine.warp_barrier)(mask)

    def _shuffle(self, op: ops.Shuffle, mask: Array) -> None:
        self.values[op.out.id] = self.engine.shuffle(self.get(op.value), self.scalar(op.lane), mask)

    def _mma(self, op: ops.Mma, mask: Array) -> None:
        engine, spec = self.engine, self.backend.target.by_instruction[op.instruction]
        engine.whole_warps(mask, f"cm.execute ({op.instruction})")
        layout, scales = spec.layout(Role.ACC), op.scales or (None, None)
        a, b = map(functools.partial(self._operand, spec), (Role.A, Role.B), (op.a, op.b), scales)
        held = self.sums.get(op.acc.id)
        if held and held[0] is layout:
            acc = held[1]
        else:
            acc = matrix.to_matrix(layout, engine.by_warp(self._variable(op.acc)))
        total = matrix.multiply_add(engine, spec, mask, a, b, acc)
        if mask.all():
            self.sums[op.acc.id] = layout, total
        else:
            self._assign(op.acc, self._registers(layout, total), mask)

    def _operand(
        self, spec: MmaSpec, role: Role, operand: Operand, scales: Operand | None
    ) -> Array:
        """As a matrix. One operand serves a whole row or column of instructions."""
        registers, by_warp = self.get(operand), self.engine.by_warp
        if scales:
            return matrix.operand(spec, role, by_warp(registers), by_warp(self.get(scales)))
        key = spec.instruction, role, id(registers)
        if key not in self.operands:
            if len(self.operands) >= _MOST_OPERANDS:
                del self.operands[next(iter(self.operands))]
            self.operands[key] = registers, matrix.operand(spec, role, by_warp(registers))
        return self.operands[key][1]

    def _registers(self, layout: Layout, cells: Array) -> Array:
        return matrix.to_registers(layout, cells).reshape(*self.engine.shape, -1)

    def _state(self) -> list[Array]:
        return [*self.values.values(), *(cells for _, cells in self.sums.values())]

    def _load_matrix(self, op: ops.LoadMatrix, mask: Array) -> None:
        count = op.out.width * op.out.dtype.itemsize // 4
        region, at = self.regions[op.memory.id], self._bytes(op.memory, op.offset)
        words = matrix.load_matrices(self.engine, region, at, count, op.transposed, mask)
        self.values[op.out.id] = words.view(op.out.dtype.numpy)

    def _store_matrix(self, op: ops.StoreMatrix, mask: Array) -> None:
        region, at = self.regions[op.memory.id], self._bytes(op.memory, op.offset)
        words = np.ascontiguousarray(self.get(op.value)).view(np.uint32)
        matrix.store_matrices(self.engine, region, at, words, op.transposed, mask)

    def _opaque(
        self, op: ops.OpaqueLoad | ops.OpaqueStore
    ) -> tuple[Engine, Region, Layout, Array, Array, int]:
        region, at = self.regions[op.memory.id], self._bytes(op.memory, op.offset)
        return self.engine, region, op.layout, at, self.scalar(op.stride), op.axis

    def _opaque_load(self, op: ops.OpaqueLoad, mask: Array) -> None:
        self.values[op.out.id] = matrix.load_opaque(*self._opaque(op), mask=mask)

    def _opaque_store(self, op: ops.OpaqueStore, mask: Array) -> None:
        matrix.store_opaque(*self._opaque(op), mask=mask, values=self.get(op.value))

    def _intrinsic(self, op: ops.Intrinsic, mask: Array) -> None:
        args = [self.get(arg) for arg in op.args]
        results = self.backend.hooks.coopmat_simulate_intrinsic(name=op.name, args=args)
        if results is None:
            raise UnsupportedError(f"the plugin does not simulate its op {op.name}", op.location)
        self.values |= {out.id: result for out, result in zip(op.outs, results)}

    def _print(self, op: ops.Print, mask: Array) -> None:
        shape = self.engine.shape
        columns = [
            p if isinstance(p, str) else np.broadcast_to(self.scalar(p), shape) for p in op.parts
        ]
        for thread in map(tuple, np.argwhere(np.broadcast_to(mask, shape))):
            cells = [part if isinstance(part, str) else part[thread].item() for part in columns]
            print("".join(map(text_of, cells)))

    def _probe(self, op: ops.Probe, mask: Array) -> None:
        parts: list[Any] = [
            x if isinstance(x, str | int)
            else (x, self.regions[x.id]) if isinstance(x, Memory)
            else self.get(x)
            for x in op.parts
        ]  # fmt: skip
        if op.action == "emulated":
            self.engine.count_products(parts[0], False, mask)
        else:
            getattr(self.probes, op.action)(mask, *parts)

    def _assert(self, op: ops.Assert, mask: Array) -> None:
        if (wrong := mask & ~self.scalar(op.condition)).any():
            cause = op.message.rsplit("\n  ", 1)[0]  # the place, which the engine gives again
            self.engine.fail(cause, wrong, unfilled.HINT if unfilled.CAUSE in cause else None)

    def _check_index(self, op: ops.CheckIndex, mask: Array) -> None:
        index, extent, mask = np.broadcast_arrays(
            self.scalar(op.index), self.scalar(op.extent), mask
        )
        if (wrong := mask & ((index < 0) | (index >= extent))).any():
            bad, size = index[wrong][0], extent[wrong][0]
            cause = f"index {bad} is out of bounds for {op.subject}, which has {size}"
            self.engine.fail(cause, wrong, "Test the index first, or take a slice, which clamps.")

"""Rewrites a lowered kernel as the small part of the IR that both languages can spell directly.

Afterwards values are scalars of 32 or 64 bits, booleans or matrices; only an item of memory may be
a vector. Accesses have no masks, `Loop` is the only loop, and `Position` is the raw built-in.
There is one more intrinsic than in `matrices`: `widen` gives the f32 of an f16's bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import coopmat as cm
from coopmat import ir, u32
from coopmat.ir import Expr, ops
from coopmat.sdk import Opaque, kernel_log, remove_dead_code
from coopmat_wgsl_spirv.matrices import intrinsic, matrix_types
from coopmat_wgsl_spirv.profiles import Profile
from coopmat_wgsl_spirv.shader.accesses import Place, guarded
from coopmat_wgsl_spirv.shader.interface import ROW, Argument, Buffer, Interface, Log
from coopmat_wgsl_spirv.shader.scalars import Scalars, carrier
from coopmat_wgsl_spirv.shader.storage import Storage, plan


@dataclass(frozen=True)
class Shader:
    profile: Profile
    interface: Interface
    arguments: list[ir.Value]  # as in the interface
    storages: dict[int, Storage]  # by the id of a memory
    matrices: dict[int, Opaque]  # by the id of a value or variable
    names: dict[int, str]
    body: ops.Region


def flatten(
    kernel: ir.Kernel, profile: Profile, target: cm.Target, bindings: Sequence[int] | None = None
) -> Shader:
    """`bindings` has a number from 1 for each array. By default each has a binding of its own."""
    arrays = [param for param in kernel.params if isinstance(param, ir.Memory)]
    numbers = dict(zip((array.id for array in arrays), bindings or itertools.count(1)))
    b = _Flattener(kernel, profile, plan(kernel, profile, numbers), matrix_types(kernel, target))
    b.lower(kernel.body)
    buffers = [
        Buffer(name=x.name, binding=numbers[x.id], dtype=x.dtype, written=b.planned[x.id].written)
        for x in arrays
    ]
    reports = None
    if b.messages:
        binding = max(numbers.values(), default=0) + 1
        reports = Log(binding=binding, bytes=b.log_bytes, messages=b.messages)
        b.storages[b.log.id] = Storage("log", u32, 1, None, binding, written=True, atomic=True)
    interface = Interface(
        kernel=kernel.name,
        target=target.name,
        threads=kernel.threads,
        subgroup_size=kernel.lanes if kernel.lanes > 1 else None,
        shared_bytes=kernel.shared_layout()[1],
        arguments_bytes=cm.cdiv(b.arguments_end, 16) * 16,
        arguments=list(b.arguments.values()),
        buffers=buffers,
        log=reports,
    )
    body = remove_dead_code(tuple(b.ops))
    return Shader(profile, interface, list(b.arguments), b.storages, b.matrices, b.names, body)


class _Flattener(Scalars):
    def __init__(
        self,
        kernel: ir.Kernel,
        profile: Profile,
        planned: dict[int, Storage],
        matrices: dict[int, Opaque],
    ) -> None:
        super().__init__(kernel.index, ("SignedZeroInfNanPreserve", 32) in profile.float_modes)
        self.planned = planned
        self.matrices: dict[int, Opaque] = {}
        self.arguments: dict[ir.Value, Argument] = {}
        self.arguments_end = 0
        self.messages: list[kernel_log.Message] = []
        self.log = ir.Memory(self.new_id(), "log", "global", u32, 16)
        self.log_bytes = 16  # all that asserts need
        self._source_names = kernel.names
        self._source_matrices = matrices
        self._parts: dict[int, list[Expr]] = {}
        self._variables: dict[int, list[ir.Variable]] = {}
        self._starts: dict[int, Expr] = {}

        declared: dict[int, ir.Memory] = {}
        self._memories = {
            key: declared.setdefault(id(storage), self._declare(storage))
            for key, storage in planned.items()
        }
        self.storages = {self._memories[key].id: storage for key, storage in planned.items()}
        grid = [self._argument(f"grid_{axis}", "grid", cm.i32, 1) for axis in "xyz"]
        self.hidden_zero = grid[0].bitcast(u32) >> 31
        for param in kernel.params:
            if isinstance(param, ir.Memory):
                step = max(param.align // param.dtype.itemsize, 1)
                start = self._argument(param.name, "start", cm.i32, 0, None, step)
                self._starts[param.id] = start.to(self.index)
            else:
                value, promises = param.value, (param.low, param.high, param.multiple_of)
                name = kernel.names.get(value.id, "")
                self._bind(value, [self._argument(name, "scalar", value.dtype, *promises)])
        self._positions = self._find_position(kernel, grid)

    def _declare(self, storage: Storage) -> ir.Memory:
        return ir.Memory(self.new_id(), storage.name, "global", carrier(storage.cell), 16)

    def _argument(
        self,
        name: str,
        kind: str,
        dtype: cm.DType,
        low: int | None,
        high: int | None = None,
        multiple_of: int = 1,
    ) -> Expr:
        value = self.value(dtype)
        offset = cm.cdiv(self.arguments_end, dtype.itemsize) * dtype.itemsize
        self.arguments_end = offset + dtype.itemsize
        fields = {"offset": offset, "low": low, "high": high, "multiple_of": multiple_of}
        self.arguments[value] = Argument(name=name, kind=kind, dtype=dtype, **fields)  # type: ignore[arg-type]
        self.names[value.id] = f"{name}_start" if kind == "start" else name
        given = Expr(self, value)
        return self.assume(given, low, high, multiple_of) if dtype.is_integer else given

    def _find_position(self, kernel: ir.Kernel, grid: list[Expr]) -> dict[tuple[str, int], Expr]:
        def built_in(coordinate: str, axis: int, count: int) -> Expr:
            raw = self.define(ops.Position, u32, 1, coordinate, axis)
            return self.assume(raw, 0, count - 1).to(cm.i32)

        block = built_in("block_id", 0, ROW) + built_in("block_id", 1, 1 << 15) * ROW
        self.branch(block >= grid[0] * grid[1] * grid[2], lambda: self.emit(ops.Jump, "return"))
        positions = {("thread_id", 0): built_in("thread_id", 0, kernel.threads)}
        for axis, size in enumerate(grid):
            positions["grid_size", axis], positions["block_id", axis] = size, block % size
            block //= size
        return positions

    def parts(self, operand: ir.Operand) -> list[Expr]:
        if isinstance(operand, ir.Const):
            return [self.constant(operand)] * operand.width
        return self._parts[operand.id]

    def one(self, operand: ir.Operand) -> Expr:
        return self.parts(operand)[0]

    def _bind(self, value: ir.Value, parts: list[Expr]) -> None:
        self._parts[value.id] = parts
        if isinstance(first := parts[0].operand, ir.Value):
            if value.id in self._source_names:
                self.names.setdefault(first.id, self._source_names[value.id])
            if value.id in self._source_matrices:
                self.matrices[first.id] = self._source_matrices[value.id]

    def _cells(self, variable: ir.Variable) -> list[ir.Variable]:
        if variable.id not in self._variables:
            rules = self._source_matrices.get(variable.id)
            count = 1 if rules else variable.width
            cells = [self.variable(variable.name, carrier(variable.dtype)) for _ in range(count)]
            self._variables[variable.id] = cells
            if rules:
                self.matrices[cells[0].id] = rules
        return self._variables[variable.id]

    def _place_of(self, memory: ir.Memory, offset: ir.Operand) -> Place:
        at = self.one(offset) + self._starts.get(memory.id, 0)
        return Place(self, self.planned[memory.id], self._memories[memory.id], memory.dtype, at)

    def lower(self, region: ops.Region) -> None:
        for op in region:
            self.location = op.location
            getattr(self, f"_{op.op}")(op)
            if isinstance(op, ops.Jump):
                break

    def _compute(self, op: ops.Compute) -> None:
        out, args, source = op.out, list(map(self.parts, op.args)), op.args[0].dtype
        if op.opcode == "pick":
            joined = [part for arg in args for part in arg]
            parts = [joined[pick] for pick in op.picks]
        elif op.opcode == "bitcast" and source.itemsize == out.dtype.itemsize:
            parts = [part.bitcast(carrier(out.dtype)) for part in args[0]]
        elif op.opcode == "bitcast":
            parts = self.from_words(self.to_words(args[0], source), out.dtype, out.width)
        elif op.opcode == "convert":
            parts = [self.convert(part, source, out.dtype) for part in args[0]]
        else:
            columns = zip(*(arg * (out.width // len(arg)) for arg in args))
            parts = [self.elementwise(op.opcode, column) for column in columns]
        self._bind(out, parts)

    def _position(self, op: ops.Position) -> None:
        self._bind(op.out, [self._positions[op.coordinate, op.axis].to(op.out.dtype)])

    def _read(self, op: ops.Read) -> None:
        self._bind(op.out, list(map(self.read, self._cells(op.variable))))

    def _write(self, op: ops.Write) -> None:
        for variable, part in zip(self._cells(op.variable), self.parts(op.value)):
            self.write(variable, part)

    def _load(self, op: ops.Load) -> None:
        place = self._place_of(op.memory, op.offset)
        self._bind(op.out, place.load(op.out.width, self.one(op.guard), self.one(op.fill)))

    def _store(self, op: ops.Store) -> None:
        place = self._place_of(op.memory, op.offset)
        self.branch(self.one(op.guard), lambda: place.store(self.parts(op.value)))

    def _atomic(self, op: ops.Atomic) -> None:
        place, value = self._place_of(op.memory, op.offset), self.one(op.value)
        expected = self.one(op.expected) if op.expected else None
        zero, guard = [self.expr(0, value.dtype)], self.one(op.guard)
        old = guarded(self, guard, zero, lambda: [place.atomic(op.kind, value, expected)])
        self._bind(op.out, old)

    def _barrier(self, op: ops.Barrier) -> None:
        self.barrier(op.scope)

    def _shuffle(self, op: ops.Shuffle) -> None:
        lane, dtype = self.one(op.lane).to(u32), op.out.dtype
        words = self.to_words(self.parts(op.value), dtype)
        moved = [self.define(ops.Shuffle, u32, 1, word, lane) for word in words]
        self._bind(op.out, self.from_words(moved, dtype, op.out.width))

    def _mma(self, op: ops.Mma) -> None:
        self.emit(ops.Mma, op.instruction, self.one(op.a), self.one(op.b), self._cells(op.acc)[0])

    def _matrix_place(self, op: ops.OpaqueLoad | ops.OpaqueStore) -> tuple[object, ...]:
        place = self._place_of(op.memory, op.offset)
        stride = place.in_items(self.one(op.stride)).to(u32)
        return op.layout, place.memory, place.item.to(u32), stride, op.axis

    def _opaque_load(self, op: ops.OpaqueLoad) -> None:
        loaded = self.define(ops.OpaqueLoad, carrier(op.out.dtype), 1, *self._matrix_place(op))
        self._bind(op.out, [loaded])

    def _opaque_store(self, op: ops.OpaqueStore) -> None:
        self.emit(ops.OpaqueStore, self.one(op.value), *self._matrix_place(op))

    def _intrinsic(self, op: ops.Intrinsic) -> None:
        out, verb, args = op.outs[0], op.name.partition(" ")[0], list(map(self.one, op.args))
        if verb in ("get", "set"):
            args[1] = args[1].to(u32)
        self._bind(out, [intrinsic(self, verb, carrier(out.dtype), 1, *args)])

    def _message(self, parts: Sequence[str | ir.Operand]) -> Expr:
        self.messages.append(kernel_log.Message.of(parts))
        return self.expr(len(self.messages), u32)

    def _print(self, op: ops.Print) -> None:
        self.log_bytes = kernel_log.BYTES
        words = [self._message(op.parts)]
        for part in op.parts:
            words += [] if isinstance(part, str) else self.to_words(self.parts(part), part.dtype)
        at = self._log_atomic("add", kernel_log.USED, self.expr(len(words), u32))

        def write_record() -> None:
            for i, word in enumerate(words, kernel_log.RECORDS):
                self.emit(ops.Store, self.log, at + i, word, self.expr(True))

        self.branch(at <= kernel_log.BYTES // 4 - kernel_log.RECORDS - len(words), write_record)

    def _assert(self, op: ops.Assert) -> None:
        # The thread goes on, or others would wait for it at a barrier for ever.
        number, failed = self._message([op.message]), ~self.one(op.condition)
        self.branch(failed, lambda: self._log_atomic("max", kernel_log.FAILED, number))

    def _log_atomic(self, kind: ops.AtomicKind, word: int, value: Expr) -> Expr:
        at, always = self.expr(word, u32), self.expr(True)
        return self.define(ops.Atomic, u32, 1, kind, self.log, at, value, always)

    def _if(self, op: ops.If) -> None:
        sides = (lambda: self.lower(op.then)), (lambda: self.lower(op.otherwise))
        self.branch(self.one(op.condition), *sides)

    def _for(self, op: ops.For) -> None:
        start, stop, step = map(self.one, (op.start, op.stop, op.step))
        counter = self.variable("next", start.dtype)
        self.write(counter, start)
        with self.region(repeats=True) as body:
            self.stop_hoisting()  # core has hoisted what is worth it
            index = self.read(counter)
            self.branch(index >= stop, lambda: self.emit(ops.Jump, "break"))
            self.write(counter, index + step)
            multiple_of = min(self.facts(start).multiple_of, self.facts(step).multiple_of)
            self._bind(op.index, [self.assume(index, self.facts(start).low, None, multiple_of)])
            self.lower(op.body)
        self.emit(ops.Loop, tuple(body))

    def _loop(self, op: ops.Loop) -> None:
        with self.region(repeats=True) as body:
            self.stop_hoisting()
            self.lower(op.body)
        self.emit(ops.Loop, tuple(body))

    def _jump(self, op: ops.Jump) -> None:
        self.emit(ops.Jump, op.kind)

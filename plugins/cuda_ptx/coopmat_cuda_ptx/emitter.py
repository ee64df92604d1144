"""A lowered kernel as a PTX module: its entry, control flow and memory accesses."""

from __future__ import annotations

from collections.abc import Sequence

import coopmat as cm
from coopmat import ir, sdk
from coopmat.ir import ops
from coopmat_cuda_ptx import arithmetic, instructions
from coopmat_cuda_ptx.architectures import Architecture
from coopmat_cuda_ptx.hopper.launch import MAP_BYTES, Recipe
from coopmat_cuda_ptx.hopper.ptx import Operands
from coopmat_cuda_ptx.intrinsics import ROWS_DOWN
from coopmat_cuda_ptx.names import entry_name, identifier
from coopmat_cuda_ptx.writer import Writer, braces, is_packed, register_type, type_name

_ALL_LANES = "0xffffffff"
_LARGEST_DISPLACEMENT = 1 << 23  # that the machine's instructions encode
_SPECIAL = {"thread_id": "%tid", "block_id": "%ctaid", "grid_size": "%nctaid"}
_FORMATS = {cm.f64: "%.9g", cm.i64: "%lld", cm.u64: "%llu"}
_PROTOTYPES = {
    "vprintf": ".extern .func (.param .b32 status) vprintf (.param .b64 text, .param .b64 values);",
    "__assertfail": ".extern .func __assertfail (.param .b64 message, .param .b64 file, "
    ".param .b32 line, .param .b64 function, .param .b64 character_size);",
}


def emit(kernel: ir.Kernel, architecture: Architecture, target: cm.Target) -> str:
    return _Emitter(kernel, architecture, target).module()


def origins(
    kernel: ir.Kernel, architecture: Architecture, target: cm.Target
) -> dict[int, sdk.Location]:
    """The user's line for each line of the PTX. The text has none, so that it can be cached."""
    emitter = _Emitter(kernel, architecture, target)
    return sdk.origins(emitter.module(), emitter.w.lines, emitter.ends)


class _Emitter:
    def __init__(self, kernel: ir.Kernel, architecture: Architecture, target: cm.Target) -> None:
        self.kernel = kernel
        self.architecture = architecture
        self.target = target
        self.w = Writer(kernel.names)
        self.version = architecture.ptx_version
        self.shared, shared_bytes = kernel.shared_layout()
        # With a recipe, the block has a producer's warps too, and tensor maps follow the params.
        last = kernel.body[-1] if kernel.body else None
        self.recipe = Recipe.of(last.name) if isinstance(last, ops.Intrinsic) else None
        self.bases: dict[int, str] = {}  # the address of each global memory
        self.sums: dict[int, tuple[ir.Operand, int]] = {}  # values that are another plus a constant
        self.steps: dict[int, tuple[ir.Operand, ...]] = {}  # see `intrinsics.rows_down`
        self.ends: list[tuple[int, sdk.Location | None]] = []  # for `sdk.origins`
        self.loops: list[dict[str, str]] = []  # where each kind of jump goes
        if shared_bytes:
            align = max(128, *(memory.align for memory in self.shared))
            self.w.globals.append(f".extern .shared .align {align} .b8 shared_memory[];")
            self.shared_base = self.w.result("mov.u32", "shared_memory")

    def module(self) -> str:
        w, kernel = self.w, self.kernel
        params = [self._parameter(i, param) for i, param in enumerate(kernel.params)]
        limits = [f".reqntid {kernel.threads}, 1, 1"]
        if recipe := self.recipe:
            params += [
                f"\t.param .align 64 .b8 map{i}[{MAP_BYTES}]" for i in range(len(recipe.maps))
            ]
            limits = [f".reqntid {recipe.threads}, 1, 1"]
            limits += [f".maxnreg {recipe.registers}"] * bool(recipe.registers)
            w.globals.append(str(recipe))
        self.region(kernel.body[:-1] if recipe else kernel.body)
        w("ret")
        lines = [
            ".version {}.{}".format(*self.version),
            f".target {self.architecture.ptx_target}",
            ".address_size 64",
            *dict.fromkeys(w.globals),
            f".visible .entry {entry_name(kernel)}(",
            ",\n".join(params),
            ")",
            *limits,
            "{",
            *w.declarations(),
            *w.lines,
            "}",
        ]
        return "\n".join(lines) + "\n"

    def _parameter(self, position: int, param: ir.Memory | ir.Parameter) -> str:
        w = self.w
        if isinstance(param, ir.Memory):
            name, kind = f"param{position}_{identifier(param.name)}", "u64"
            pointer = w.result("ld.param.u64", f"[{name}]", kind="b64")
            self.bases[param.id] = w.result("cvta.to.global.u64", pointer, kind="b64")
        else:
            name = f"param{position}_{identifier(self.kernel.names.get(param.value.id, ''))}"
            kind = register_type(param.value.dtype)
            w(f"ld.param.{kind}", *w.new(param.value), f"[{name}]")
        return f"\t.param .{kind} {name}"

    def region(self, region: ops.Region) -> None:
        for op in region:
            getattr(self, f"_{op.op}")(op)
            self.ends.append((len(self.w.lines), op.location))

    def _compute(self, op: ops.Compute) -> None:
        is_sum = op.opcode == "add" and op.out.dtype is self.kernel.index
        if is_sum and isinstance(op.args[1], ir.Const):
            self.sums[op.out.id] = op.args[0], op.args[1].number
        arithmetic.compute(self.w, op, self.architecture.number)

    def _position(self, op: ops.Position) -> None:
        w, special = self.w, f"{_SPECIAL[op.coordinate]}.{'xyz'[op.axis]}"
        if op.out.dtype.bits == 32:
            w("mov.u32", *w.new(op.out), special)
        else:
            w("cvt.u64.u32", *w.new(op.out), w.result("mov.u32", special))

    def _read(self, op: ops.Read) -> None:
        self.w.move(self.w.new(op.out), op.variable)

    def _write(self, op: ops.Write) -> None:
        self.w.move(self.w.operands(op.variable), op.value)

    def word(self, integer: ir.Operand) -> str:
        """The low 32 bits."""
        if integer.dtype.bits == 64 and isinstance(integer, ir.Value):
            return self.w.result("cvt.u32.u64", self.w.operand(integer))
        return self.w.operand(integer)

    def guard(self, condition: ir.Operand) -> str | None:
        always = isinstance(condition, ir.Const) and condition.number
        return None if always else self.w.operand(condition)

    def address(
        self, memory: ir.Memory, offset: ir.Operand, *, fold: bool = True
    ) -> tuple[str, int]:
        """A register and a displacement. A constant in the offset goes to the latter."""
        w, size = self.w, memory.dtype.itemsize
        rest, constant = self.sums.get(getattr(offset, "id", -1), (offset, 0))
        if not fold or abs(constant * size) >= _LARGEST_DISPLACEMENT:
            rest, constant = offset, 0
        if memory.space == "shared":
            register = w.result("mad.lo.s32", self.word(rest), size, self.shared_base)
            return register, constant * size + self.shared[memory]
        base, more = self.bases[memory.id], 0
        if step := self.steps.get(getattr(rest, "id", -1)):
            (base, more), rest = self.address(memory, step[0]), step[1]
            size *= int(w.operand(step[2]))
        # ptxas makes one instruction of these two, where it makes two of a mad.wide.
        opcode = "mul.wide.s32" if rest.dtype.bits == 32 else "mul.lo.s64"
        offset_bytes = w.result(opcode, w.operand(rest), size, kind="b64")
        address = w.result("add.s64", base, offset_bytes, kind="b64")
        return address, constant * memory.dtype.itemsize + more

    def at(self, memory: ir.Memory, offset: ir.Operand) -> str:
        register, displacement = self.address(memory, offset)
        return f"[{register}+{displacement}]" if displacement else f"[{register}]"

    def _load(self, op: ops.Load) -> None:
        w, dtype, guard = self.w, op.out.dtype, self.guard(op.guard)
        if dtype is cm.boolean:
            byte = w.result("selp.b32", 1, 0, w.operand(op.fill))
            w(f"ld.{op.memory.space}.u8", byte, self.at(op.memory, op.offset), guard=guard)
            w("setp.ne.u32", *w.new(op.out), byte, 0)
            return
        registers = w.new(op.out)
        if guard:
            fill = w.operand(op.fill)
            if is_packed(dtype) and isinstance(op.fill, ir.Value):
                fill = w.pack(w.parts(op.fill) * (4 // dtype.itemsize), dtype)[0]
            for register in registers:
                w(f"mov.{register_type(dtype)}", register, fill)
        suffix, data = _access(op.out, registers)
        w(f"ld.{op.memory.space}.{suffix}", data, self.at(op.memory, op.offset), guard=guard)

    def _store(self, op: ops.Store) -> None:
        w, registers = self.w, self.w.registers(op.value)
        if op.value.dtype is cm.boolean:
            registers = [w.result("selp.b32", 1, 0, registers[0])]
        suffix, data = _access(op.value, registers)
        w(
            f"st.{op.memory.space}.{suffix}",
            self.at(op.memory, op.offset),
            data,
            guard=self.guard(op.guard),
        )

    def _atomic(self, op: ops.Atomic) -> None:
        w, dtype, (out,) = self.w, op.out.dtype, self.w.new(op.out)
        name = {"exchange": "exch", "compare_exchange": "cas"}.get(op.kind, op.kind)
        kind = type_name(dtype) if name in ("add", "min", "max") else register_type(dtype)
        kind = kind.replace("s", "u") if name == "add" else kind  # there is no atom.add.s64
        values = [w.registers(value)[0] for value in (op.expected, op.value) if value]
        w(f"mov.{register_type(dtype)}", out, 0)
        if dtype is cm.u8:
            at, values = self._byte_in_word(op, values[0])
        else:
            at = self.at(op.memory, op.offset)
        w(f"atom.{op.memory.space}.{name}.{kind}", out, at, *values, guard=self.guard(op.guard))

    def _byte_in_word(self, op: ops.Atomic, value: str) -> tuple[str, list[str]]:
        """An `and` or `or` on a byte, as one on its word that leaves the other bytes alone."""
        w, (address, _) = self.w, self.address(op.memory, op.offset, fold=False)
        kind = "b32" if op.memory.space == "shared" else "b64"
        low = address if kind == "b32" else w.result("cvt.u32.u64", address)
        shift = w.result("shl.b32", w.result("and.b32", low, 3), 3)
        if op.kind == "and":
            value = w.result("not.b32", value)
        bits = w.result("shl.b32", w.result("and.b32", value, 255), shift)
        word = w.result(f"and.{kind}", address, -4, kind=kind)
        return f"[{word}]", [w.result("not.b32", bits) if op.kind == "and" else bits]

    def _copy_async(self, op: ops.CopyAsync) -> None:
        w, itemsize = self.w, op.memory.dtype.itemsize
        size, guard = op.width * itemsize, self.guard(op.guard)
        # The last operand is how many bytes to read. The rest are filled with zeros.
        read = str(size)
        if op.count:
            kind, name = register_type(op.count.dtype), type_name(op.count.dtype)
            count = w.result(f"min.{name}", w.operand(op.count), op.width, kind=kind)
            count = w.result(f"max.{name}", count, 0, kind=kind)
            count = count if kind == "b32" else w.result("cvt.u32.u64", count)
            read = w.result("mul.lo.u32", count, itemsize)
        if guard:
            read = w.result("selp.b32", read, 0, guard)
        to, source = self.at(op.memory, op.offset), self.at(op.source, op.source_offset)
        w(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global", to, source, size, read)

    def _copy_commit(self, op: ops.CopyCommit) -> None:
        self.w("cp.async.commit_group")

    def _copy_wait(self, op: ops.CopyWait) -> None:
        self.w("cp.async.wait_group", op.pending)

    def _barrier(self, op: ops.Barrier) -> None:
        if op.scope == "warp":
            self.w("bar.warp.sync", _ALL_LANES)
        else:  # a producer takes no part in the user's barriers
            self.w("bar.sync", *((1, self.kernel.threads) if self.recipe else (0,)))

    def _shuffle(self, op: ops.Shuffle) -> None:
        w, lane, kind = self.w, self.word(op.lane), register_type(op.out.dtype)

        def moved(word: str) -> str:
            return w.result("shfl.sync.idx.b32", word, lane, 31, _ALL_LANES)

        for to, register in zip(w.new(op.out), w.registers(op.value)):
            if kind == "pred":
                w("setp.ne.u32", to, moved(w.result("selp.b32", 1, 0, register)), 0)
            elif kind == "b64":
                w("mov.b64", to, braces([moved(half) for half in arithmetic.split(w, register)]))
            else:
                w("mov.b32", to, moved(register))

    def _mma(self, op: ops.Mma) -> None:
        spec = self.target.by_instruction[op.instruction]
        self.version = max(self.version, instructions.ptx_version(spec))
        instructions.mma(self.w, op, spec)

    def _intrinsic(self, op: ops.Intrinsic) -> None:
        if op.name != ROWS_DOWN:
            self._lines(op)
            return
        (out,), (offset, stride, rows) = op.outs, map(self.w.operand, op.args)
        self.w(f"mad.lo.{type_name(out.dtype)}", *self.w.new(out), stride, rows, offset)
        self.steps[out.id] = op.args

    def _lines(self, op: ops.Intrinsic) -> None:
        """An intrinsic that is named by its PTX."""
        w = self.w
        fields = [w.new(out) for out in op.outs]
        fields += [w.registers(x) if x.width > 1 else w.operands(x) for x in op.args]
        for item in (*op.reads, *op.changes):
            if isinstance(item, ir.Variable):
                fields.append(w.operands(item))
            elif item.space == "shared":
                fields.append([self.shared_base, str(self.shared[item])])
        for line in op.name.format(*map(Operands, fields)).split("; "):
            w(line)

    def _load_matrix(self, op: ops.LoadMatrix) -> None:
        registers = self.w.new(op.out)
        opcode = instructions.matrix_move("ldmatrix", len(registers), op.transposed)
        self.w(opcode, braces(registers), self.at(op.memory, op.offset))

    def _store_matrix(self, op: ops.StoreMatrix) -> None:
        registers = self.w.registers(op.value)
        opcode = instructions.matrix_move("stmatrix", len(registers), op.transposed)
        self.w(opcode, self.at(op.memory, op.offset), braces(registers))

    def _opaque_load(self, op: ops.OpaqueLoad) -> None:
        instructions.wmma_load(self.w, op, self.at(op.memory, op.offset), self.word(op.stride))

    def _opaque_store(self, op: ops.OpaqueStore) -> None:
        instructions.wmma_store(self.w, op, self.at(op.memory, op.offset), self.word(op.stride))

    def _print(self, op: ops.Print) -> None:
        w = self.w
        text = "".join(
            p.replace("%", "%%") if isinstance(p, str) else _FORMATS[p.dtype] for p in op.parts
        )
        values = [part for part in op.parts if not isinstance(part, str)]
        if len(values) > 32:
            raise cm.UnsupportedError("CUDA prints at most 32 numbers at once", op.location)
        buffer = w.label("values")
        w.lines.append(f"\t.local .align 8 .b8 {buffer}[{8 * max(len(values), 1)}];")
        address = w.result("mov.u64", buffer, kind="b64")
        for position, value in enumerate(values):
            w("st.local.b64", f"[{address}+{8 * position}]", w.registers(value)[0])
        generic = w.result("cvta.local.u64", address, kind="b64")
        self._call("vprintf", [("b64", w.string(text + "\n")), ("b64", generic)])

    def _assert(self, op: ops.Assert) -> None:
        w, holds = self.w, self.w.label("holds")
        w("bra", holds, guard=w.operand(op.condition))
        message, name = w.string(op.message), w.string(self.kernel.name)
        self._call(
            "__assertfail",
            [("b64", message), ("b64", name), ("b32", "0"), ("b64", name), ("b64", "1")],
        )
        w.place(holds)

    def _call(self, function: str, arguments: Sequence[tuple[str, str]]) -> None:
        w, names = self.w, [f"argument{position}" for position in range(len(arguments))]
        w.globals.append(_PROTOTYPES[function])
        w.lines.append("\t{")
        for name, (kind, value) in zip(names, arguments):
            w(f".param .{kind}", name)
            w(f"st.param.{kind}", f"[{name}]", value)
        if function == "vprintf":
            w(".param .b32", "status")
        w("call", *["(status)"] * (function == "vprintf"), function, f"({', '.join(names)})")
        w.lines.append("\t}")

    def _if(self, op: ops.If) -> None:
        w, otherwise, end = self.w, self.w.label("else"), self.w.label("end")
        w("bra", otherwise if op.otherwise else end, guard=f"!{w.operand(op.condition)}")
        self.region(op.then)
        if op.otherwise:
            w("bra", end)
            w.place(otherwise)
            self.region(op.otherwise)
        w.place(end)

    def _for(self, op: ops.For) -> None:
        w, (index,), kind = self.w, self.w.new(op.index), type_name(op.index.dtype)
        top, step, end = map(w.label, ("for", "next", "end"))
        w.move([index], op.start)
        w("bra", end, guard=w.result(f"setp.ge.{kind}", index, w.operand(op.stop), kind="pred"))
        w.place(top)
        self._body(op.body, step, end)
        w.place(step)
        w(f"add.{kind}", index, index, w.operand(op.step))
        w("bra", top, guard=w.result(f"setp.lt.{kind}", index, w.operand(op.stop), kind="pred"))
        w.place(end)

    def _loop(self, op: ops.Loop) -> None:
        w, (top, again, end) = self.w, map(self.w.label, ("loop", "next", "end"))
        w.place(top)
        self._body(op.body, again, end)
        w.place(again)
        w("bra", top)
        w.place(end)

    def _body(self, body: ops.Region, again: str, end: str) -> None:
        self.loops.append({"continue": again, "break": end})
        self.region(body)
        self.loops.pop()

    def _jump(self, op: ops.Jump) -> None:
        self.w(*(["ret"] if op.kind == "return" else ["bra", self.loops[-1][op.kind]]))


def _access(value: ir.Operand, registers: list[str]) -> tuple[str, str]:
    """The type suffix and the data operand of a load or store."""
    size = value.width * value.dtype.itemsize
    kind = f"u{8 * size}" if size < 4 else register_type(value.dtype)
    return (
        (f"v{len(registers)}.{kind}", braces(registers))
        if len(registers) > 1
        else (kind, registers[0])
    )

"""A lowered kernel as an LLVM module for the AMDGPU back end.

The kernel takes its params, then the grid's three extents, then the log if it has messages.
"""

from __future__ import annotations

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops, walk
from coopmat.sdk import NARROW_LIMIT, LlvmEmitter, Typed, kernel_log, llvm_text
from coopmat_amdgpu_llvm import intrinsics, log, table
from coopmat_amdgpu_llvm.chips import Chip

KEEP_ORDER = "amdgpu.keep_order"  # an `Intrinsic` op that LLVM moves no instruction across

_GLOBAL, _SHARED, _BUFFER = (f"ptr addrspace({number})" for number in (1, 3, 8))
_ZERO = Typed("i32", "0")

# A buffer instruction reads zeros, and drops stores, past the size in its descriptor. So a guard
# needs no branch: the descriptor covers 2 GiB, and lanes that are masked off aim beyond it.
_BUFFER_BYTES = (1 << 31) - 2
_OUTSIDE = Typed("i32", str(-(1 << 31)))
_CDNA_BUFFER_FLAGS = 7 << 12 | 4 << 15  # a valid data format, which raw accesses then ignore
_RDNA_BUFFER_FLAGS = _CDNA_BUFFER_FLAGS | 1 << 24 | 3 << 28  # and: check the offset alone

# What the hardware and the runtime would otherwise set up in registers for each launch.
_UNUSED_INPUTS = (
    "completion-action", "default-queue", "dispatch-id", "dispatch-ptr", "flat-scratch-init",
    "heap-ptr", "hostcall-ptr", "implicitarg-ptr", "lds-kernel-id", "multigrid-sync-arg",
    "queue-ptr", "workitem-id-y", "workitem-id-z",
)  # fmt: skip


def entry_name(kernel: ir.Kernel) -> str:
    return f"cm_{llvm_text.identifier(kernel.name)}"


def shared_name(memory: ir.Memory) -> str:
    return f"@s_{llvm_text.identifier(memory.name)}.{memory.id}"


class Emitter(LlvmEmitter):
    private_space = ", addrspace(5)"
    atomic_scope = ' syncscope("agent")'

    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        super().__init__(kernel, any_alignment=False)
        self.chip = chip
        self.messages: list[kernel_log.Message] = []
        self._thread_ids: set[ir.Operand] = set()
        self._buffers: dict[int, Typed] = {}
        self._sums: dict[ir.Operand, tuple[ir.Operand, ...]] = {}

    def module(self) -> str:
        f, kernel, chip = self.f, self.kernel, self.chip
        params = []
        for param in kernel.params:
            item = param if isinstance(param, ir.Memory) else param.value
            name = item.name if isinstance(item, ir.Memory) else kernel.names.get(item.id, "")
            kind = _GLOBAL if item is param else llvm_text.type_of(item.dtype)
            self.values[item.id] = Typed(kind, f"%p_{llvm_text.identifier(name)}.{item.id}")
            params.append(str(self.values[item.id]))
            if isinstance(item, ir.Memory):
                self._describe_buffer(item)
        for memory in kernel.shared_layout()[0]:
            name = shared_name(memory)
            data = f"[{(memory.size or 0) * memory.dtype.itemsize} x i8] poison"
            f.globals[f"{name} = internal addrspace(3) global {data}, align {memory.align}"] = None
            self.values[memory.id] = Typed(_SHARED, name)
        self.region(kernel.body)
        f.do(self.exit_instruction)
        params += [f"i32 %grid{axis}" for axis in range(3)]
        params += [f"{_GLOBAL} %log"] * bool(self.messages)
        attributes = [
            f'"target-cpu"="{chip.processor}" "target-features"="{chip.features}"',
            f'"amdgpu-flat-work-group-size"="{kernel.threads},{kernel.threads}"',
            *(f'"amdgpu-no-{name}"' for name in _UNUSED_INPUTS),
        ]
        # Left alone, LLVM gives half of CDNA's registers to accumulators, whatever they need.
        if not chip.is_rdna and not _needs_both_register_files(kernel):
            attributes.append('"amdgpu-agpr-alloc"="0"')
        return "\n".join(
            [
                log.comment(self.messages),
                'target triple = "amdgcn-amd-amdhsa"',
                *f.globals,
                f"define amdgpu_kernel void @{entry_name(kernel)}({', '.join(params)}) #0 "
                + f.body(),
                f"attributes #0 = {{ nounwind {' '.join(attributes)} }}",
                # ROCm before 6.3 cannot load LLVM's default, version 6.
                "!llvm.module.flags = !{!0}",
                '!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}\n',
            ]
        )

    def _thread_id(self) -> Typed:
        return self.f.call("i32", "llvm.amdgcn.workitem.id.x")

    def emit_position(self, op: ops.Position) -> None:
        if op.coordinate == "thread_id":
            self._thread_ids.add(op.out)
            number = self._thread_id()
        elif op.coordinate == "block_id":
            number = self.f.call("i32", f"llvm.amdgcn.workgroup.id.{'xyz'[op.axis]}")
        else:
            number = Typed("i32", f"%grid{op.axis}")
        self.set(op.out, self.f.cast("zext", number, llvm_text.type_of(op.out.dtype)))

    def emit_compute(self, op: ops.Compute) -> None:
        if op.opcode == "exp2":  # LLVM's own would add steps for subnormals
            x, f = self.get(op.args[0]), self.f
            cells = (
                [x]
                if op.out.width == 1
                else [f.let("float", f"extractelement {x}, i32 {i}") for i in range(op.out.width)]
            )
            powers = [f.call("float", "llvm.amdgcn.exp2.f32", cell) for cell in cells]
            self.set(op.out, f.vector(powers) if op.out.width > 1 else powers[0])
            return
        super().emit_compute(op)
        if op.opcode == "add":
            self._sums[op.out] = op.args
        # LLVM cannot see that the warp's number is the same in every lane. Told so, it branches on
        # it with a real jump, and not by masking lanes off, which MFMA would ignore.
        by_thread = op.opcode == "shr" and op.args[0] in self._thread_ids
        if by_thread and getattr(op.args[1], "number", 0) >= self.chip.lanes.bit_length() - 1:
            warp = self.get(op.out)
            self.set(op.out, self.f.call(warp.type, f"llvm.amdgcn.readfirstlane.{warp.type}", warp))

    def _describe_buffer(self, memory: ir.Memory) -> None:
        """Makes a descriptor for an array whose every byte is known to be within its reach."""
        small = self.kernel.index is cm.i32 and NARROW_LIMIT * memory.dtype.itemsize <= 1 << 31
        if small and memory.dtype is not cm.boolean:
            flags = _RDNA_BUFFER_FLAGS if self.chip.is_rdna else _CDNA_BUFFER_FLAGS
            fields = Typed("i16", "0"), Typed("i64", str(_BUFFER_BYTES)), Typed("i32", str(flags))
            self._buffers[memory.id] = self.f.call(
                _BUFFER, "llvm.amdgcn.make.buffer.rsrc.p8.p1", self.values[memory.id], *fields
            )

    def _buffer_address(self, op: ops.Load | ops.Store) -> list[Typed] | None:
        """The last arguments of a buffer intrinsic, if the access has a guard that one can take."""
        f, buffer = self.f, self._buffers.get(op.memory.id)
        if buffer is None or isinstance(op.guard, ir.Const):
            return None
        offset, terms = self.get(op.offset), self._sums.get(op.offset)
        if terms and isinstance(op, ops.Load):
            # Core keeps what a loop changes in one term of a sum. Frozen, the terms cost one
            # addition, where LLVM would give each access a counter of its own as well.
            x, y = (f.let("i32", f"freeze {self.get(term)}") for term in terms)
            offset = f.let("i32", f"add {x}, {y.name}")
        offset = f.let("i32", f"shl {offset}, {op.memory.dtype.itemsize.bit_length() - 1}")
        offset = f.let("i32", f"select {self.get(op.guard)}, {offset}, {_OUTSIDE}")
        return [buffer, offset, _ZERO, _ZERO]

    def emit_load(self, op: ops.Load) -> None:
        f, out, address = self.f, op.out, self._buffer_address(op)
        if address is None:
            super().emit_load(op)
            return
        words = _words(out)
        loaded = f.call(
            words, f"llvm.amdgcn.raw.ptr.buffer.load.{llvm_text.mangled(words)}", *address
        )
        value = f.cast("bitcast", loaded, llvm_text.type_of(out.dtype, out.width))
        if not isinstance(op.fill, ir.Const) or op.fill.bits:
            fill = f.splat(self.get(op.fill), out.width)
            value = f.let(value.type, f"select {self.get(op.guard)}, {value}, {fill}")
        self.set(out, value)

    def emit_store(self, op: ops.Store) -> None:
        address = self._buffer_address(op)
        if address is None:
            super().emit_store(op)
            return
        value = self.f.cast("bitcast", self.get(op.value), _words(op.value))
        name = f"llvm.amdgcn.raw.ptr.buffer.store.{llvm_text.mangled(value.type)}"
        self.f.call("void", name, value, *address)

    def emit_barrier(self, op: ops.Barrier) -> None:
        scope, barrier = ("workgroup", "s") if op.scope == "block" else ("wavefront", "wave")
        self.f.do(f'fence syncscope("{scope}") release')
        self.f.call("void", f"llvm.amdgcn.{barrier}.barrier")
        self.f.do(f'fence syncscope("{scope}") acquire')

    def emit_shuffle(self, op: ops.Shuffle) -> None:
        f, value, out = self.f, self.get(op.value), op.out
        lane = f.cast("trunc", self.get(op.lane), "i32")
        bits = 8 * out.dtype.itemsize
        # Each element gets a word of its own, unless together they fill whole words.
        dense = out.dtype.kind != "bool" and bits * out.width % 32 == 0
        count = bits * out.width // 32 if dense else out.width
        whole = f.cast("bitcast" if dense else "zext", value, llvm_text.vector_of("i32", count))
        moved = f.vector([self._permuted(word, lane) for word in f.elements(whole, count)])
        self.set(out, f.cast("bitcast" if dense else "trunc", moved, value.type))

    def _permuted(self, word: Typed, lane: Typed) -> Typed:
        f, address = self.f, self.f.let("i32", f"shl {lane}, 2")
        near = f.call("i32", "llvm.amdgcn.ds.bpermute", address, word)
        if self.chip.family != "RDNA3" or self.chip.lanes == 32:
            return near
        # There, a permutation stays within each half of the warp.
        swapped = f.call("i32", "llvm.amdgcn.permlane64.i32", word)
        far = f.call("i32", "llvm.amdgcn.ds.bpermute", address, swapped)
        differing = f.let("i32", f"xor {lane}, {self._thread_id().name}")
        same_half = f.let("i1", f"icmp eq {f.let('i32', f'and {differing}, 32')}, 0")
        return f.let("i32", f"select {same_half}, {near}, {far}")

    def emit_mma(self, op: ops.Mma) -> None:
        slot = self.variable(op.acc)
        result = intrinsics.multiply_add(
            self.f,
            table.forms(self.chip.family)[op.instruction],
            [op.a.width, op.b.width, op.acc.width],
            [self.get(op.a), self.get(op.b), self.read(slot, op.acc)],
            [self.get(scale) for scale in op.scales],
        )
        self.write(slot, result, op.acc)

    def emit_intrinsic(self, op: ops.Intrinsic) -> None:
        if op.name != KEEP_ORDER:
            raise cm.UnsupportedError(f"{self.chip.name} has no intrinsic {op.name}", op.location)
        self.f.call("void", "llvm.amdgcn.sched.barrier", _ZERO)

    def _message(self, *parts: str | ir.Operand) -> Typed:
        self.messages.append(kernel_log.Message.of(parts))
        return Typed("i64", str(len(self.messages)))

    def _log_word(self, position: str | int) -> Typed:
        return self.f.let(_GLOBAL, f"getelementptr i64, {_GLOBAL} %log, i64 {position}")

    def emit_print(self, op: ops.Print) -> None:
        f, (fits, done) = self.f, map(self.f.fresh, ("fits", "printed"))
        record = [self._message(*op.parts)]
        record += [self.get(part) for part in op.parts if not isinstance(part, str)]
        used, count = self._log_word(kernel_log.USED), len(record)
        first = f.let("i64", f"atomicrmw add {used}, i64 {count}{self.atomic_scope} monotonic")
        room = f.let("i1", f"icmp ule {first}, {log.WORDS - kernel_log.RECORDS - count}")
        f.do(f"br {room}, label %{fits}, label %{done}")
        f.start(fits)
        for position, word in enumerate(record, kernel_log.RECORDS):
            at = self._log_word(f.let("i64", f"add {first}, {position}").name)
            f.do(f"store {word}, {at}, align 8")
        f.jump(done)

    def record_failure(self, message: str) -> None:
        self.f.do(f"store {self._message(message)}, {self._log_word(kernel_log.FAILED)}, align 8")


def _needs_both_register_files(kernel: ir.Kernel) -> bool:
    """A lane of CDNA has 256 more registers for accumulators, in a block of up to four warps."""
    held = {op.acc for op in walk.walk(kernel.body) if isinstance(op, ops.Mma)}
    return kernel.warps <= 4 and sum(acc.width * acc.dtype.itemsize for acc in held) > 4 * 192


def _words(value: ir.Operand) -> str:
    """The integer type of that size that the buffer intrinsics take."""
    size = value.width * value.dtype.itemsize
    return f"i{8 * size}" if size < 4 else llvm_text.vector_of("i32", size // 4)

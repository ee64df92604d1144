"""A lowered kernel as an LLVM module that threads can run side by side.

`@run(job, scratch, first, end)` runs the blocks with those numbers. A job is an array of 64-bit
words: the fields of `HEADER`, then one for each param. A failed assert puts its text in `error`.

The threads of a block take turns on one core. If the kernel has barriers, a thread returns at each
one and is resumed once all have arrived, so what it needs afterwards is kept in its frame.
"""

from __future__ import annotations

import functools

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops, walk
from coopmat.sdk import LlvmEmitter, Typed, llvm_text
from coopmat_cpu_llvm.intrinsics import table_of_multiples
from coopmat_cpu_llvm.processors import Processor

HEADER = ("error", "grid0", "grid1", "grid2")

_FORMATS = {cm.f64: "%.9g", cm.i64: "%lld", cm.u64: "%llu"}
_FINISHED = -1
_FRAME_ALIGN = 64
_BYTES_AHEAD = 1024
_PERMUTES = {
    "<8 x float>": "avx2.permps",
    "<16 x float>": "avx512.permvar.sf.512",
    "<32 x i16>": "avx512.permvar.hi.512",
}
_PAIR_PRODUCTS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}

# `wake` is where a thread goes on from: 0 at first, then a barrier's number, and at last -1.
_RUN = """
define void @run(ptr %job, ptr %scratch, i64 %first, i64 %end) #0 {{
entry:
{prologue}
  br label %block
block:
  %number = phi i64 [%first, %entry], [%following, %finished]
  %block0 = urem i64 %number, %grid0
  %plane = udiv i64 %number, %grid0
  %block1 = urem i64 %plane, %grid1
  %block2 = udiv i64 %plane, %grid1
  br label %round
round:
  %fresh = phi i1 [true, %block], [false, %rounded]
  br label %turn
turn:
  %thread = phi i64 [0, %round], [%next_thread, %turn]
  %paused = phi i1 [false, %round], [%any_paused, %turn]
  %frame.offset = mul i64 %thread, {frame_bytes}
  %frame = getelementptr i8, ptr %frames, i64 %frame.offset
  %kept = load i32, ptr %frame
  %from = select i1 %fresh, i32 0, i32 %kept
  %wake = call i32 @thread({arguments})
  store i32 %wake, ptr %frame
  %pauses = icmp sgt i32 %wake, 0
  %any_paused = or i1 %paused, %pauses
  %next_thread = add i64 %thread, 1
  %more_threads = icmp ult i64 %next_thread, {threads}
  br i1 %more_threads, label %turn, label %rounded
rounded:
  br i1 %any_paused, label %round, label %finished
finished:
  %following = add i64 %number, 1
  %more_blocks = icmp ult i64 %following, %end
  br i1 %more_blocks, label %block, label %exit
exit:
  ret void
}}
"""


def emit(kernel: ir.Kernel, processor: Processor, target: cm.Target) -> str:
    return _Emitter(kernel, processor, target).module()


@functools.cache
def _table(name: str, *settings: str) -> str:
    data = table_of_multiples(*settings).tobytes()
    text = "\\" + data.hex("\\")
    return f'{name} = private constant [{len(data)} x i8] c"{text}", align 64'


def _kept_across_barriers(kernel: ir.Kernel) -> set[int]:
    """The values that may be used after a barrier that follows their definition."""
    stretch_of: dict[int, int] = {}
    kept: set[int] = set()
    stretch = 0

    def visit(region: ops.Region) -> None:
        nonlocal stretch
        for op in region:
            is_loop = isinstance(op, ops.For | ops.Loop)
            # A loop can come round to its start from a barrier, and reads its bounds as it does.
            stretch += any(
                isinstance(inner, ops.Barrier) for inner in (walk.walk([op]) if is_loop else [op])
            )
            kept.update(
                used.id for used in walk.uses(op) if stretch_of.get(used.id, stretch) != stretch
            )
            bound = [op.index] if isinstance(op, ops.For) else []
            stretch_of.update((value.id, stretch) for value in (*walk.results(op), *bound))
            for inner in walk.regions(op):
                visit(inner)

    visit(kernel.body)
    return kept


class _Emitter(LlvmEmitter):
    exit_instruction = f"ret i32 {_FINISHED}"

    def __init__(self, kernel: ir.Kernel, processor: Processor, target: cm.Target) -> None:
        super().__init__(kernel, any_alignment=True)
        self.processor, self.target = processor, target
        self.pauses = any(isinstance(op, ops.Barrier) for op in walk.walk(kernel.body))
        self.kept = _kept_across_barriers(kernel)
        self.slots: dict[int, Typed] = {}
        self.frame_bytes = 4  # it begins with `wake`
        self.wakes: list[str] = []

    def module(self) -> str:
        f, kernel = self.f, self.kernel
        shared, shared_bytes = kernel.shared_layout()
        names = ["thread", *(f"{stem}{axis}" for stem in ("block", "grid") for axis in range(3))]
        arguments = [
            "ptr noalias %frame",
            "i32 %from",
            "ptr %job.error",
            *(f"i64 %{name}" for name in names),
        ]
        fields = [("i64", name) for name in HEADER]
        for param in kernel.params:
            item = param if isinstance(param, ir.Memory) else param.value
            name = item.name if isinstance(item, ir.Memory) else kernel.names.get(item.id, "")
            kind = "ptr" if item is param else llvm_text.type_of(item.dtype)
            fields.append((kind, f"p_{llvm_text.identifier(name)}.{item.id}"))
            self.values[item.id] = Typed(kind, f"%{fields[-1][1]}")
            arguments.append(str(self.values[item.id]))
        prologue = []
        for position, (kind, name) in enumerate(fields):
            prologue.append(f"  %job.{name} = getelementptr i64, ptr %job, i64 {position}")
            if name != "error":
                prologue.append(f"  %{name} = load {kind}, ptr %job.{name}")
        for memory, offset in shared.items():
            pointer = self.values[memory.id] = Typed(
                "ptr", f"%s_{llvm_text.identifier(memory.name)}.{memory.id}"
            )
            prologue.append(f"  {pointer.name} = getelementptr i8, ptr %scratch, i64 {offset}")
            arguments.append(f"ptr noalias align {min(memory.align, 64)} {pointer.name}")
        frames = cm.cdiv(shared_bytes, _FRAME_ALIGN) * _FRAME_ALIGN
        prologue.append(f"  %frames = getelementptr i8, ptr %scratch, i64 {frames}")

        f.block = "begin"
        self.region(kernel.body)
        f.do(self.exit_instruction)
        f.start("over")
        f.do(self.exit_instruction)
        cases = " ".join(
            f"i32 {number}, label %{label}" for number, label in enumerate(["begin", *self.wakes])
        )
        f.lines[:0] = [f"  switch i32 %from, label %over [{cases}]", "begin:"]
        frame_bytes = cm.cdiv(self.frame_bytes, _FRAME_ALIGN) * _FRAME_ALIGN
        bits = self.processor.vector_bytes * 8
        widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        return "\n".join(
            [
                f'target triple = "{self.processor.triple}"',
                f"@scratch_bytes = constant i64 {frames + frame_bytes * kernel.threads}",
                *f.globals,
                f"define internal i32 @thread({', '.join(arguments)}) noinline #0 {f.body()}",
                _RUN.format(
                    prologue="\n".join(prologue),
                    arguments=", ".join(arguments),
                    frame_bytes=frame_bytes,
                    threads=kernel.threads,
                ),
                f"attributes #0 = {{ nounwind {widths} }}",
            ]
        )

    def slot(self, name: str, held: ir.Value | ir.Variable) -> Typed:
        if not self.pauses:
            return super().slot(name, held)
        offset = cm.cdiv(self.frame_bytes, 8) * 8
        self.frame_bytes = offset + held.width * held.dtype.itemsize
        pointer = f"%{self.f.fresh('kept')}"
        self.f.entry.append(f"  {pointer} = getelementptr i8, ptr %frame, i64 {offset}")
        return Typed("ptr", pointer)

    def initialise(self, line: str) -> None:
        if not self.pauses:  # a frame holds real bytes already, and must keep them on resuming
            super().initialise(line)

    def get(self, operand: ir.Operand) -> Typed:
        if isinstance(operand, ir.Value) and operand.id in self.kept:
            return self.read(self.slots[operand.id], operand)
        return super().get(operand)

    def set(self, value: ir.Value, result: Typed) -> None:
        super().set(value, result)
        if value.id in self.kept:
            self.slots[value.id] = self.slot("kept", value)
            self.write(self.slots[value.id], result, value)

    def emit_barrier(self, op: ops.Barrier) -> None:
        self.wakes.append(self.f.fresh("wake"))
        self.f.do(f"ret i32 {len(self.wakes)}")
        self.f.start(self.wakes[-1])

    def emit_position(self, op: ops.Position) -> None:
        name = {"thread_id": "thread", "block_id": f"block{op.axis}", "grid_size": f"grid{op.axis}"}
        self.set(op.out, Typed("i64", f"%{name[op.coordinate]}"))

    def emit_compute(self, op: ops.Compute) -> None:
        super().emit_compute(op)
        out = op.out
        if op.opcode in ("convert", "bitcast") and out.dtype.itemsize == 1 < out.dtype.bits:
            self.set(out, self._fenced(self.values[out.id], out.width))

    def _fenced(self, value: Typed, size: int) -> Typed:
        """That many bytes, with their origin hidden.

        LLVM 22 never finishes lowering some shuffles of a sum, xor or the like of 64 bytes. The IR
        has no such arithmetic, but LLVM would make it by moving a cast. A fence takes only floats.
        """
        if size <= 32:
            return value
        f, count = self.f, cm.cdiv(size, 4)
        floats, exact, rounded = (
            llvm_text.vector_of("float", count),
            f"i{8 * size}",
            f"i{32 * count}",
        )
        value_bits = f.cast("zext", f.cast("bitcast", value, exact), rounded)
        name = f"llvm.arithmetic.fence.{llvm_text.mangled(floats)}"
        fenced = f.cast(
            "bitcast", f.call(floats, name, f.cast("bitcast", value_bits, floats)), rounded
        )
        return f.cast("bitcast", f.cast("trunc", fenced, exact), value.type)

    def emit_load(self, op: ops.Load) -> None:
        self._fetch_past(op)
        super().emit_load(op)

    def emit_store(self, op: ops.Store) -> None:
        self._fetch_past(op)
        super().emit_store(op)

    def _fetch_past(self, op: ops.Load | ops.Store) -> None:
        """A stream of masked accesses gets no help from Zen's own prefetcher."""
        if op.count is not None and op.memory.space == "global":
            at = self.pointer(op.memory, op.offset)
            self._prefetch(self.f.let("ptr", f"getelementptr i8, {at}, i64 {_BYTES_AHEAD}"), 1)

    def _prefetch(self, at: Typed, level: int) -> None:
        read, keep, data = (Typed("i32", str(x)) for x in (0, 4 - level, 1))
        self.f.call("void", "llvm.prefetch.p0", at, read, keep, data)

    def emit_intrinsic(self, op: ops.Intrinsic) -> None:
        f, args = self.f, [self.get(arg) for arg in op.args]
        kind = "".join(llvm_text.type_of(out.dtype, out.width) for out in op.outs)
        match op.name.split():
            case ["prefetch", level]:
                assert isinstance(op.reads[0], ir.Memory)
                self._prefetch(self.pointer(op.reads[0], op.args[0]), int(level))
                return
            case ["narrow", instruction]:
                result = f.let(kind, f"{instruction} {args[0]}, {args[1].name}")
            case ["look_up"]:
                result = f.call(kind, f"llvm.x86.{_PERMUTES[kind]}", *args)
            case ["flushed_bf16"]:
                real = llvm_text.vector_of("bfloat", op.outs[0].width)
                result = f.cast("bitcast", f.cast("fptrunc", args[0], real), kind)
            case ["dot", instruction]:
                result = self._dot(instruction, *args)
            case ["multiples", *settings]:
                name = "@" + llvm_text.identifier(op.name)
                f.globals[_table(name, *settings)] = None
                row = f.cast("zext", args[0], "i64")
                at = f.let("ptr", f"getelementptr {kind}, ptr {name}, {row}")
                result = f.let(kind, f"load {kind}, {at}")
        self.set(op.outs[0], result)

    def emit_mma(self, op: ops.Mma) -> None:
        f, variable, word = self.f, self.variable(op.acc), self.get(op.a)
        acc, y = self.read(variable, op.acc), self.get(op.b)
        x = f.splat(word if op.a.width == 1 else f.cast("bitcast", word, "i32"), op.acc.width)
        if op.a.width == 1:  # fused where the processor can
            total = f.call(acc.type, f"llvm.fmuladd.{llvm_text.mangled(acc.type)}", x, y, acc)
        else:
            if op.a.dtype.itemsize == 1:
                x = self._fenced(x, self.processor.vector_bytes)
            total = self._dot(op.instruction, acc, x, y)
        self.write(variable, total, op.acc)

    def _dot(self, name: str, acc: Typed, x: Typed, y: Typed) -> Typed:
        f, bits = self.f, self.processor.vector_bytes * 8

        def operands(element: str, size: int) -> list[Typed]:
            kind = llvm_text.vector_of(element, bits // size)
            return [f.cast("bitcast", x, kind), f.cast("bitcast", y, kind)]

        if name == "vdpbf16ps":
            intrinsic, given = f"x86.avx512bf16.dpbf16ps.{bits}", operands("bfloat", 16)
        elif name.startswith("vpdp"):
            intrinsic, given = f"x86.avx512.{name}.{bits}", operands("i32", 32)
        elif name in ("sdot", "udot"):
            intrinsic, given = f"aarch64.neon.{name}.v4i32.v16i8", operands("i8", 8)
        else:
            products = f.call(acc.type, f"llvm.x86.{_PAIR_PRODUCTS[bits]}", *operands("i16", 16))
            return f.let(acc.type, f"add {acc}, {products.name}")
        return f.call(acc.type, f"llvm.{intrinsic}", acc, *given)

    def emit_print(self, op: ops.Print) -> None:
        f = self.f
        text = "".join(
            p.replace("%", "%%") if isinstance(p, str) else _FORMATS[p.dtype] for p in op.parts
        )
        given = [f.string(text + "\n"), *(self.get(p) for p in op.parts if not isinstance(p, str))]
        f.globals["declare i32 @printf(ptr, ...)"] = None
        f.let("i32", f"call i32 (ptr, ...) @printf({', '.join(map(str, given))})")
        f.call("i32", "fflush", Typed("ptr", "null"))

    def record_failure(self, message: str) -> None:
        self.f.do(f"store atomic {self.f.string(message)}, ptr %job.error monotonic, align 8")

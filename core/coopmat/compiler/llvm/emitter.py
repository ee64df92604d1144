"""The body of a lowered kernel as LLVM IR: values, memory accesses and control flow."""

from __future__ import annotations

from collections.abc import Callable

from coopmat import dtypes, ir
from coopmat.compiler.llvm import arithmetic
from coopmat.compiler.llvm.text import (
    Function,
    Typed,
    constant,
    identifier,
    mangled,
    type_of,
    vector_of,
)
from coopmat.errors import Location
from coopmat.ir import Const, Memory, Operand, ops


class LlvmEmitter:
    """A plugin derives from this, and writes the function's header around `self.f.body()`.

    It sets `self.values` for the kernel's params, with a pointer for each memory, shared ones
    too. It adds a method `emit_<op>` for each op that depends on the target: at least `position`
    and `mma`, and `barrier` and `shuffle` if a block can have more than one thread. For `assert`
    it adds `record_failure`.
    """

    private_space = ""  # such as ", addrspace(5)"
    atomic_scope = ""  # such as ' syncscope("agent")'
    exit_instruction = "ret void"

    def __init__(self, kernel: ir.Kernel, any_alignment: bool) -> None:
        self.kernel = kernel
        self.any_alignment = any_alignment
        self.f = Function()
        self.values: dict[int, Typed] = {}
        self.ends: list[tuple[int, Location | None]] = []  # for `sdk.origins`
        self._loops: list[dict[str, str]] = []  # where each kind of jump goes

    def region(self, region: ops.Region) -> None:
        for op in region:
            getattr(self, f"emit_{op.op}")(op)
            self.ends.append((len(self.f.lines), op.location))

    def get(self, operand: Operand) -> Typed:
        return constant(operand) if isinstance(operand, Const) else self.values[operand.id]

    def set(self, value: ir.Value, result: Typed) -> None:
        self.values[value.id] = result

    def slot(self, name: str, held: ir.Value | ir.Variable) -> Typed:
        """New private storage for something of that type. LLVM turns it into registers."""
        pointer = f"%{self.f.fresh('v_' + identifier(name))}"
        self.f.entry.append(
            f"  {pointer} = alloca {type_of(held.dtype, held.width)}{self.private_space}"
        )
        return Typed("ptr" + self.private_space.removeprefix(","), pointer)

    def variable(self, variable: ir.Variable) -> Typed:
        if variable.id not in self.values:
            self.values[variable.id] = self.slot(variable.name, variable)
            # Reading undef may let LLVM delete the code around it.
            zero = f"{type_of(variable.dtype, variable.width)} zeroinitializer"
            self.initialise(f"  store {zero}, {self.values[variable.id]}")
        return self.values[variable.id]

    def initialise(self, line: str) -> None:
        self.f.entry.append(line)

    def read(self, pointer: Typed, held: ir.Value | ir.Variable) -> Typed:
        kind = type_of(held.dtype, held.width)
        return self.f.let(kind, f"load {kind}, {pointer}, align {held.dtype.itemsize}")

    def write(self, pointer: Typed, value: Typed, held: ir.Value | ir.Variable) -> None:
        self.f.do(f"store {value}, {pointer}, align {held.dtype.itemsize}")

    def pointer(self, memory: Memory, offset: Operand) -> Typed:
        base = self.values[memory.id]
        element = f"i{8 * memory.dtype.itemsize}"
        return self.f.let(base.type, f"getelementptr {element}, {base}, {self.get(offset)}")

    def guarded(
        self, guard: Operand, action: Callable[[], Typed | None], default: Typed | None = None
    ) -> Typed | None:
        """Runs `action` only if `guard` holds. Gives its result, or else `default`."""
        if isinstance(guard, Const) and guard.number:
            return action()
        f, condition = self.f, self.get(guard)
        before, inside, after = f.block, f.fresh("guarded"), f.fresh("after")
        f.do(f"br {condition}, label %{inside}, label %{after}")
        f.start(inside)
        result, inside = action(), f.block
        f.jump(after)
        if result is None or default is None:
            return None
        return f.let(
            result.type,
            f"phi {result.type} [{result.name}, %{inside}], [{default.name}, %{before}]",
        )

    def emit_compute(self, op: ops.Compute) -> None:
        self.set(op.out, arithmetic.compute(self.f, op, [self.get(arg) for arg in op.args]))

    def emit_read(self, op: ops.Read) -> None:
        self.set(op.out, self.read(self.variable(op.variable), op.variable))

    def emit_write(self, op: ops.Write) -> None:
        self.write(self.variable(op.variable), self.get(op.value), op.variable)

    def _align(self, value: Operand) -> int:
        return value.dtype.itemsize * (1 if self.any_alignment else value.width)

    def _mask(self, op: ops.Load | ops.Store, count: Operand, width: int) -> Typed:
        f, given, kind = self.f, self.get(count), type_of(count.dtype)
        left = f.call(kind, f"llvm.smin.{kind}", given, Typed(kind, str(width)))
        left = f.call(kind, f"llvm.smax.{kind}", left, Typed(kind, "0"))
        # As an integer with that many low bits set, which is how mask registers are loaded.
        bits, wide = f"i{width}", f"i{max(2 * width, 64)}"
        ones = f.let(wide, f"shl {wide} -1, {f.cast('zext', left, wide).name}")
        mask = f.cast("trunc", f.let(wide, f"xor {ones}, -1"), bits)
        # The guard comes last, so that accesses with the same count share the rest.
        mask = f.let(bits, f"select {self.get(op.guard)}, {mask}, {bits} 0")
        return f.cast("bitcast", mask, vector_of("i1", width))

    def emit_load(self, op: ops.Load) -> None:
        f, out, at = self.f, op.out, self.pointer(op.memory, op.offset)
        kind, fill = type_of(out.dtype, out.width), f.splat(self.get(op.fill), out.width)

        def load() -> Typed:
            if out.dtype is dtypes.boolean:
                return f.let(kind, f"icmp ne {f.let('i8', f'load i8, {at}')}, 0")
            return f.let(kind, f"load {kind}, {at}, align {self._align(out)}")

        if op.count is None:
            self.set(out, self.guarded(op.guard, load, fill) or fill)
        else:
            aligned, mask = (
                Typed(f"{at.type} align {out.dtype.itemsize}", at.name),
                self._mask(op, op.count, out.width),
            )
            self.set(out, f.call(kind, f"llvm.masked.load.{mangled(kind)}.p0", aligned, mask, fill))

    def emit_store(self, op: ops.Store) -> None:
        f, value, at = self.f, self.get(op.value), self.pointer(op.memory, op.offset)
        if op.value.dtype is dtypes.boolean:
            value = f.cast("zext", value, "i8")
        if op.count is None:
            self.guarded(
                op.guard, lambda: f.do(f"store {value}, {at}, align {self._align(op.value)}")
            )
        else:
            aligned = Typed(f"{at.type} align {op.value.dtype.itemsize}", at.name)
            mask = self._mask(op, op.count, op.value.width)
            f.call("void", f"llvm.masked.store.{mangled(value.type)}.p0", value, aligned, mask)

    def emit_atomic(self, op: ops.Atomic) -> None:
        f, value, at, dtype = (
            self.f,
            self.get(op.value),
            self.pointer(op.memory, op.offset),
            op.out.dtype,
        )

        order = f"{self.atomic_scope} monotonic"

        def update() -> Typed:
            if op.expected:
                exchange = f"cmpxchg {at}, {self.get(op.expected)}, {value}{order} monotonic"
                return f.let(
                    value.type, f"extractvalue {f.let(f'{{{value.type}, i1}}', exchange)}, 0"
                )
            prefix = (
                "u" * (dtype.kind == "uint" and op.kind in ("min", "max")) + "f" * dtype.is_float
            )
            name = "xchg" if op.kind == "exchange" else prefix + op.kind
            return f.let(value.type, f"atomicrmw {name} {at}, {value}{order}")

        zero = constant(ir.const(0, dtype))
        self.set(op.out, self.guarded(op.guard, update, zero) or zero)

    def emit_if(self, op: ops.If) -> None:
        f, (then, otherwise, end) = self.f, map(self.f.fresh, ("then", "else", "end"))
        f.do(f"br {self.get(op.condition)}, label %{then}, label %{otherwise}")
        f.start(then)
        self.region(op.then)
        f.jump(end, otherwise)
        self.region(op.otherwise)
        f.jump(end)

    def emit_for(self, op: ops.For) -> None:
        f, (test, body, step, end) = self.f, map(self.f.fresh, ("for", "body", "next", "end"))
        counter, sign = self.slot("counter", op.index), "s" if op.index.dtype.kind == "int" else "u"
        f.do(f"store {self.get(op.start)}, {counter}")
        f.jump(test)
        index = self.read(counter, op.index)
        going = f.let("i1", f"icmp {sign}lt {index}, {self.get(op.stop).name}")
        f.do(f"br {going}, label %{body}, label %{end}")
        f.start(body)
        self.set(op.index, index)
        self._body(op.body, step, end)
        following = f.let(
            index.type, f"add {self.read(counter, op.index)}, {self.get(op.step).name}"
        )
        f.do(f"store {following}, {counter}")
        f.jump(test, end)

    def emit_loop(self, op: ops.Loop) -> None:
        top, again, end = map(self.f.fresh, ("loop", "next", "end"))
        self.f.jump(top)
        self._body(op.body, again, end)
        self.f.jump(top, end)

    def _body(self, body: ops.Region, again: str, end: str) -> None:
        self._loops.append({"continue": again, "break": end})
        self.region(body)
        self._loops.pop()
        self.f.jump(again)

    def emit_assert(self, op: ops.Assert) -> None:
        f, (fails, holds) = self.f, map(self.f.fresh, ("fails", "holds"))
        f.do(f"br {self.get(op.condition)}, label %{holds}, label %{fails}")
        f.start(fails)
        self.record_failure(op.message)
        f.do(self.exit_instruction)
        f.start(holds)

    def record_failure(self, message: str) -> None:
        """Tells the host of a failed assertion, before the thread ends."""
        raise NotImplementedError

    def emit_jump(self, op: ops.Jump) -> None:
        f = self.f
        f.do(
            self.exit_instruction
            if op.kind == "return"
            else f"br label %{self._loops[-1][op.kind]}"
        )
        f.start(f.fresh("unreached"))

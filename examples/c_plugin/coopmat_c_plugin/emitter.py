"""Writes a lowered kernel as C. Every value is an array, and every op a loop over it."""

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops, walk
from coopmat_c_plugin.runtime import RUNTIME

# fmt: off
_FORMULAS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}",
    "div": "{0} / {1}", "quot": "{0} / {1}", "rem": "{0} % {1}", "abs": "{0} < 0 ? -{0} : {0}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}",
    "eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}",
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}", "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "shl": "(uint64_t){1} < {bits} ? {0} << {1} : 0",
    "shr": "(uint64_t){1} < {bits} ? {0} >> {1} : {0} >> ({bits} - 1) >> 1",
    "select": "{0} ? {1} : {2}", "convert": "{0}", "exchange": "{1}",
    "compare_exchange": "{0} == {2} ? {1} : {0}",
}
# fmt: on
_LIBRARY = {name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "rint")}
_LIBRARY["abs"] = "fabs"


def c_type(dtype: cm.DType) -> str:
    """A narrow float is only ever moved, so it is held as its bits."""
    plain = {cm.f32: "float", cm.f64: "double", cm.boolean: "_Bool"}
    return plain.get(dtype) or f"{'u' * (dtype.kind != 'int')}int{8 * dtype.itemsize}_t"


def at(item: ir.Operand | ir.Variable, index: int | str = 0) -> str:
    """One element. A scalar stands for any."""
    if isinstance(item, ir.Const):
        return f"BITS({c_type(item.dtype)}, uint{8 * item.dtype.itemsize}_t, {item.bits}u)"
    return f"v{item.id}[{index if item.width > 1 else 0}]"


def text(words: str) -> str:
    """A string literal, in which nothing that the user wrote is syntax."""
    return '"' + "".join(f"\\{byte:03o}" for byte in words.encode()) + '"'


def declared(item: ir.Value | ir.Variable) -> str:
    return f"{c_type(item.dtype)} v{item.id}[{item.width}];"


def assign(to: ir.Value | ir.Variable, formula: str) -> str:
    return f"EACH({to.width}) {at(to, 'i')} = {formula};"


class Emitter:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel

    def source(self) -> str:
        kernel, head = self.kernel, []
        for i, param in enumerate(kernel.params):
            item = param if isinstance(param, ir.Memory) else param.value
            head.append(f"{c_type(item.dtype)} *v{item.id} = arguments[{i}];")
        for memory in kernel.shared_layout()[0]:
            head.append(f"static {c_type(memory.dtype)} v{memory.id}[{memory.size}];")
        named = (x for op in walk.walk(kernel.body) for x in (*walk.uses(op), *walk.writes(op)))
        head += map(declared, dict.fromkeys(x for x in named if isinstance(x, ir.Variable)))
        sizes = f"enum {{ LANES = {kernel.lanes}, THREADS = {kernel.threads} }};"
        body = self.region(kernel.body)
        return "\n".join([sizes, RUNTIME, "static void kernel(void) {", *head, body, "}\n"])

    def region(self, region: ops.Region) -> str:
        lines = []
        for op in region:
            lines += [declared(x) for x in walk.results(op) if isinstance(x, ir.Value)]
            lines.append(self.statement(op))
        return "{\n" + "\n".join(lines) + "\n}"

    def statement(self, op: ops.AnyOp) -> str:
        match op:
            case ops.Compute(opcode="pick"):
                cells = [at(arg, i) for arg in op.args for i in range(arg.width)]
                return " ".join(f"{at(op.out, i)} = {cells[n]};" for i, n in enumerate(op.picks))
            case ops.Compute(opcode="bitcast", out=out):
                return f"memcpy(v{out.id}, {self.whole(op.args[0])}, sizeof v{out.id});"
            case ops.Compute():
                return assign(op.out, self.formula(op))
            case ops.Position():
                return assign(op.out, f"{op.coordinate}[{op.axis}]")
            case ops.Read():
                return assign(op.out, at(op.variable, "i"))
            case ops.Write():
                return assign(op.variable, at(op.value, "i"))
            case ops.Load():
                cell = f"v{op.memory.id}[{at(op.offset)} + i]"
                return assign(op.out, f"{at(op.guard)} ? {cell} : {at(op.fill, 'i')}")
            case ops.Store(value=value):
                cell = f"v{op.memory.id}[{at(op.offset)} + i]"
                return f"if ({at(op.guard)}) EACH({value.width}) {cell} = {at(value, 'i')};"
            case ops.Atomic():  # threads take turns, so nothing comes between these two steps
                cell = f"v{op.memory.id}[{at(op.offset)}]"
                new = _FORMULAS[op.kind].format(cell, at(op.value), op.expected and at(op.expected))
                old = assign(op.out, f"{at(op.guard)} ? {cell} : 0")
                return f"{old} if ({at(op.guard)}) {cell} = {new};"
            case ops.Barrier():
                return f"{op.scope}_barrier();"
            case ops.Shuffle(out=out):
                work = assign(out, f"OFFERED({c_type(out.dtype)}, {at(op.lane)})[i]")
                return f"offer({self.whole(op.value)}); {work} warp_barrier();"
            case ops.Mma(acc=acc):  # element i is in column i, and lane i holds that column of B
                product = f"{at(op.a, 'k')} * OFFERED({c_type(op.b.dtype)}, i)[k]"
                work = f"EACH(8) for (int k = 0; k < 8; k++) {at(acc, 'i')} += {product};"
                return f"offer({self.whole(op.b)}); {work} warp_barrier();"
            case ops.If():
                sides = self.region(op.then), self.region(op.otherwise)
                return f"if ({at(op.condition)}) {sides[0]} else {sides[1]}"
            case ops.For():
                i, start, stop, step = map(at, (op.index, op.start, op.stop, op.step))
                head = f"for ({i} = {start}; {i} < {stop}; {i} += {step})"
                return f"{declared(op.index)} {head} {self.region(op.body)}"
            case ops.Loop():
                return f"for (;;) {self.region(op.body)}"
            case ops.Jump():
                return f"{op.kind};"
            case ops.Assert():
                return f"if (!{at(op.condition)}) {{ failure = {text(op.message)}; return; }}"
            case ops.Print():
                parts = [text(x) if isinstance(x, str) else at(x) for x in (*op.parts, "\n")]
                return " ".join(f"PRINT({part});" for part in parts) + " fflush(stdout);"
        raise cm.UnsupportedError(f"the target c has no {op.op}", op.location)

    def whole(self, item: ir.Operand) -> str:
        """A pointer to all of an operand's elements."""
        if isinstance(item, ir.Value):
            return f"v{item.id}"
        return f"({c_type(item.dtype)}[]){{{', '.join([at(item)] * item.width)}}}"

    def formula(self, op: ops.Compute) -> str:
        args, source, to = [at(arg, "i") for arg in op.args], op.args[0].dtype, op.out.dtype
        if source.is_float and op.opcode in _LIBRARY:
            return f"__builtin_{_LIBRARY[op.opcode]}{'f' * (source is cm.f32)}({', '.join(args)})"
        if op.opcode == "convert" and source.is_float and to.is_integer:
            return f"SATURATED({c_type(to)}, {args[0]}, {to.min}.0, {to.max}u)"
        if op.opcode == "not" and source is cm.boolean:
            return f"!{args[0]}"
        return _FORMULAS[op.opcode].format(*args, bits=source.bits)

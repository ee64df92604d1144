"""Writes a flattened kernel as WGSL."""

from __future__ import annotations

import math

import coopmat as cm
from coopmat import DType, Role, ir
from coopmat.ir import ops
from coopmat.sdk import Opaque
from coopmat_wgsl_spirv.shader import identifier
from coopmat_wgsl_spirv.shader.flatten import Shader
from coopmat_wgsl_spirv.shader.storage import Storage
from coopmat_wgsl_spirv.wgsl.uniformity import check_barriers

# fmt: off
_EXPRESSIONS = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "quot": "{} / {}",
    "rem": "{} % {}", "neg": "-{}", "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}",
    "not": "~{}", "shl": "{} << u32({})", "shr": "{} >> u32({})", "eq": "{} == {}",
    "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "select": "select({2}, {1}, {0})",
    "rint": "round({})",
}
# fmt: on
_ON_BOOLEANS = {"xor": "{} != {}", "not": "!{}"}
_MATRICES = {Role.A: "left", Role.B: "right", Role.ACC: "result"}
_ORDERS = ("col_major", "row_major")

# Each WebGPU feature, with what a shader that uses it begins with. Our uniformity is the warp's,
# which WGSL's analysis cannot see.
_DIRECTIVES = {
    "shader-f16": ["enable f16;"],
    "subgroups": ["enable subgroups;", "diagnostic(off, subgroup_uniformity);"],
    "chromium-experimental-subgroup-matrix": [
        "enable chromium_experimental_subgroup_matrix;",
        "diagnostic(off, chromium.subgroup_matrix_uniformity);",
    ],
}


def emit(shader: Shader) -> str:
    check_barriers(shader)
    emitter, interface = _Emitter(shader), shader.interface
    emitter.region(shader.body)
    arrays = [emitter.array(key, storage) for key, storage in shader.storages.items()]
    built_ins = {"workgroup_id": "block: vec3<u32>", "local_invocation_index": "thread: u32"}
    if interface.subgroup_size:
        emitter.features.add("subgroups")
        built_ins |= {"subgroup_id": "warp: u32", "subgroup_invocation_id": "lane: u32"}
        del built_ins["local_invocation_index"]
    features = [name for name in _DIRECTIVES if name in emitter.features]
    if "wgpu" in shader.profile.features:
        emitter.features.discard("subgroups")  # wgpu has them, but rejects the directive
    fields = [f"  {emitter.name(value)}: {value.dtype}," for value in shader.arguments]
    parameters = ", ".join(f"@builtin({name}) {text}" for name, text in built_ins.items())
    return "\n".join(
        [
            interface.model_copy(update={"features": features}).header("//"),
            *(line for name in features if name in emitter.features for line in _DIRECTIVES[name]),
            *("", "struct Arguments {", *fields, "}", ""),
            "@group(0) @binding(0) var<uniform> arguments: Arguments;",
            *arrays,
            *("", f"@compute @workgroup_size({interface.threads})", f"fn main({parameters}) {{"),
            # So that a layout which is derived from the shader has every binding.
            *(f"  _ = &{emitter.array_name(key)};" for key in emitter.unused()),
            *(f"  let {name} = arguments.{name};" for name in map(emitter.name, shader.arguments)),
            *emitter.variables.values(),
            *emitter.lines,
            "}\n",
        ]
    )


class _Emitter:
    def __init__(self, shader: Shader) -> None:
        self.shader = shader
        self.features: set[str] = set()
        self.variables: dict[object, str] = {}
        self.lines: list[str] = []
        self._indent = ""
        self._accessed: set[int] = set()
        self._is_wgpu = "wgpu" in shader.profile.features

    def unused(self) -> list[int]:
        storages = self.shader.storages
        return [key for key in storages if key not in self._accessed and storages[key].binding]

    def array_name(self, key: int) -> str:
        return identifier(self.shader.storages[key].name, key)

    def array(self, key: int, storage: Storage) -> str:
        item = self.scalar(storage.cell)
        item = (
            f"atomic<{item}>" if storage.atomic else f"vec4<{item}>" if storage.width > 1 else item
        )
        if storage.length:
            return f"var<workgroup> {self.array_name(key)}: array<{item}, {storage.length}>;"
        space = f"var<storage, {'read_write' if storage.written else 'read'}>"
        return (
            f"@group(0) @binding({storage.binding}) {space} {self.array_name(key)}: array<{item}>;"
        )

    def scalar(self, dtype: DType) -> str:
        if dtype is cm.f16:
            self.features.add("shader-f16")
        return str(dtype)

    def matrix(self, rules: Opaque) -> str:
        self.features.add("chromium-experimental-subgroup-matrix")
        rows, cols = rules.shape.of(rules.role)
        return (
            f"subgroup_matrix_{_MATRICES[rules.role]}<{self.scalar(rules.dtype)}, {cols}, {rows}>"
        )

    def name(self, item: ir.Operand | ir.Variable) -> str:
        if isinstance(item, ir.Value):
            return identifier(self.shader.names.get(item.id, ""), item.id)
        if isinstance(item, ir.Const):
            return self._constant(item)
        name, rules = identifier(item.name, item.id), self.shader.matrices.get(item.id)
        self.variables[item.id] = f"  var {name}: {self.matrix(rules) if rules else item.dtype};"
        return name

    def _constant(self, item: ir.Const) -> str:
        number, dtype = item.number, item.dtype
        if item.width > 1:
            return f"vec{item.width}({self._constant(ir.Const(dtype, item.bits))})"
        if dtype is cm.boolean:
            return str(number).lower()
        if not math.isfinite(number):  # which no constant expression may be
            name = f"bits{item.bits:x}"
            self.variables[name] = f"  var {name} = {item.bits:#x}u;"
            return f"bitcast<f32>({name})"
        return f"{dtype}({number!r})" if repr(number)[0] == "-" else f"{number!r}{str(dtype)[0]}"

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def define(self, out: ir.Value, expression: str) -> None:
        self.line(f"let {self.name(out)} = {expression};")

    def region(self, region: ops.Region) -> None:
        self._indent += "  "
        for op in region:
            getattr(self, f"_{op.op}")(op)
            if isinstance(op, ops.Jump):
                break
        self._indent = self._indent[2:]

    def _compute(self, op: ops.Compute) -> None:
        args, dtype = list(map(self.name, op.args)), op.out.dtype
        if op.opcode == "pick":
            laid_out = [
                f"{name}[{i}]" if arg.width > 1 else name
                for name, arg in zip(args, op.args)
                for i in range(arg.width)
            ]
            cells = ", ".join(laid_out[pick] for pick in op.picks)
            self.define(op.out, f"vec{op.out.width}({cells})" if op.out.width > 1 else cells)
            return
        forms = {"convert": f"{dtype}({{}})", "bitcast": f"bitcast<{dtype}>({{}})"} | _EXPRESSIONS
        forms |= _ON_BOOLEANS if dtype is cm.boolean else {}
        form = forms.get(op.opcode, f"{op.opcode}({', '.join(['{}'] * len(args))})")
        self.define(op.out, form.format(*args))

    def _position(self, op: ops.Position) -> None:
        lanes = self.shader.profile.lanes
        thread = f"warp * {lanes}u + lane" if lanes > 1 else "thread"
        self.define(op.out, f"block.{'xyz'[op.axis]}" if op.coordinate == "block_id" else thread)

    def _read(self, op: ops.Read) -> None:
        self.define(op.out, self.name(op.variable))

    def _write(self, op: ops.Write) -> None:
        self.line(f"{self.name(op.variable)} = {self.name(op.value)};")

    def _item(self, memory: ir.Memory, offset: ir.Operand) -> str:
        self._accessed.add(memory.id)
        name = self.name(offset)
        if isinstance(offset, ir.Const):  # out of range, it would be an error even if it is guarded
            self.variables[name] = f"  var at{offset.bits:x}{offset.dtype} = {name};"
            name = f"at{offset.bits:x}{offset.dtype}"
        return f"{self.array_name(memory.id)}[{name}]"

    def _from_bits(self, bits: ir.Operand, dtype: DType) -> str:
        """A real f16, from the u32 that carries it."""
        if dtype is not cm.f16:
            return self.name(bits)
        word = self.name(bits)
        if isinstance(bits, ir.Const):  # it may be a NaN
            word = f"bits{bits.bits:x}"
            self.variables[word] = f"  var {word} = {bits.bits:#x}u;"
        # wgpu has no bitcast between sizes. The way through f32 is exact but for a NaN's payload.
        return f"f16(unpack2x16float({word}).x)" if self._is_wgpu else f"bitcast<vec2h>({word}).x"

    def _load(self, op: ops.Load) -> None:
        storage, item = self.shader.storages[op.memory.id], self._item(op.memory, op.offset)
        if storage.cell is cm.f16:
            item = f"pack2x16float(vec2(f32({item}), 0))"
        self.define(op.out, f"atomicLoad(&{item})" if storage.atomic else item)

    def _store(self, op: ops.Store) -> None:
        storage, item = self.shader.storages[op.memory.id], self._item(op.memory, op.offset)
        value = self._from_bits(op.value, storage.cell)
        self.line(f"atomicStore(&{item}, {value});" if storage.atomic else f"{item} = {value};")

    def _atomic(self, op: ops.Atomic) -> None:
        item, value = self._item(op.memory, op.offset), self.name(op.value)
        if not op.expected:
            self.define(op.out, f"atomic{op.kind.capitalize()}(&{item}, {value})")
            return
        out, expected = self.name(op.out), self.name(op.expected)
        self.line(f"var {out}: u32;")
        self.line("loop {")  # WGSL's may fail although the word was as expected
        self.line(f"  let tried = atomicCompareExchangeWeak(&{item}, {expected}, {value});")
        self.line(f"  {out} = tried.old_value;")
        self.line(f"  if tried.exchanged || {out} != {expected} {{ break; }}")
        self.line("}")

    def _barrier(self, op: ops.Barrier) -> None:
        if op.scope == "warp" and "subgroup_barrier" in self.shader.profile.features:
            self.line("subgroupBarrier();")
            return
        if any(x.written and x.binding for x in self.shader.storages.values()):
            self.line("storageBarrier();")
        self.line("workgroupBarrier();")

    def _shuffle(self, op: ops.Shuffle) -> None:
        self.define(op.out, f"subgroupShuffle({self.name(op.value)}, {self.name(op.lane)})")

    def _matrix_place(self, op: ops.OpaqueLoad | ops.OpaqueStore) -> str:
        storage = self.shader.storages[op.memory.id]
        if storage.atomic:
            raise cm.UnsupportedError(
                f"WGSL cannot move a matrix to or from {storage.name}, which atomics also use",
                op.location,
                "Copy through another array.",
            )
        self._accessed.add(op.memory.id)
        return f"&{self.array_name(op.memory.id)}, {self.name(op.offset)}"

    def _opaque_load(self, op: ops.OpaqueLoad) -> None:
        kind = f"{self.matrix(self.shader.matrices[op.out.id])}, {_ORDERS[op.axis]}"
        given = f"{self._matrix_place(op)}, {self.name(op.stride)}"
        self.define(op.out, f"subgroupMatrixLoad<{kind}>({given})")

    def _opaque_store(self, op: ops.OpaqueStore) -> None:
        given = f"{self._matrix_place(op)}, {self.name(op.value)}, {self.name(op.stride)}"
        self.line(f"subgroupMatrixStore<{_ORDERS[op.axis]}>({given});")

    def _mma(self, op: ops.Mma) -> None:
        a, b, acc = map(self.name, (op.a, op.b, op.acc))
        self.line(f"{acc} = subgroupMatrixMultiplyAccumulate({a}, {b}, {acc});")

    def _intrinsic(self, op: ops.Intrinsic) -> None:
        out, given = op.outs[0], op.args[0]
        if op.name == "fill":
            rules = self.shader.matrices[out.id]
            self.define(out, f"{self.matrix(rules)}({self._from_bits(given, rules.dtype)})")
        else:
            self.define(out, f"unpack2x16float({self.name(given)}).x")

    def _if(self, op: ops.If) -> None:
        self.line(f"if {self.name(op.condition)} {{")
        self.region(op.then)
        if op.otherwise:
            self.line("} else {")
            self.region(op.otherwise)
        self.line("}")

    def _loop(self, op: ops.Loop) -> None:
        self.line("loop {")
        self.region(op.body)
        self.line("}")

    def _jump(self, op: ops.Jump) -> None:
        self.line(f"{op.kind};")

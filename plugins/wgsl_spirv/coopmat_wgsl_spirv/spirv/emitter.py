"""Writes a flattened kernel as SPIR-V 1.6, in the text that `spirv-as` reads."""

from __future__ import annotations

import math

import coopmat as cm
from coopmat import DType, ir, u32
from coopmat.ir import ops
from coopmat.sdk import UNSIGNED
from coopmat_wgsl_spirv import table
from coopmat_wgsl_spirv.shader import identifier
from coopmat_wgsl_spirv.shader.flatten import Shader
from coopmat_wgsl_spirv.spirv.module import QUEUE_FAMILY, SUBGROUP, WORKGROUP, Module

# For floats, signed integers, unsigned ones and booleans. A dot marks one of GLSL.std.450.
_INSTRUCTIONS = {
    "add": ("FAdd", "IAdd", "IAdd"),
    "sub": ("FSub", "ISub", "ISub"),
    "mul": ("FMul", "IMul", "IMul"),
    "neg": ("FNegate",),
    "abs": (".FAbs", ".SAbs"),
    "min": (".FMin", ".SMin", ".UMin"),
    "max": (".FMax", ".SMax", ".UMax"),
    "div": ("FDiv",),
    "fma": (".Fma",),
    "sqrt": (".Sqrt",),
    "floor": (".Floor",),
    "ceil": (".Ceil",),
    "trunc": (".Trunc",),
    "rint": (".RoundEven",),
    "quot": ("", "SDiv", "UDiv"),
    "rem": ("", "SRem", "UMod"),
    "and": ("", "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    "or": ("", "BitwiseOr", "BitwiseOr", "LogicalOr"),
    "xor": ("", "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    "not": ("", "Not", "Not", "LogicalNot"),
    "shl": ("", "ShiftLeftLogical", "ShiftLeftLogical"),
    "shr": ("", "ShiftRightArithmetic", "ShiftRightLogical"),
    "eq": ("FOrdEqual", "IEqual", "IEqual"),
    "ne": ("", "INotEqual", "INotEqual"),
    "lt": ("FOrdLessThan", "SLessThan", "ULessThan"),
    "le": ("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual"),
    "select": ("Select",) * 4,
    "bitcast": ("Bitcast",) * 3,
}
_KINDS = ("float", "int", "uint", "bool")
_ATOMICS = {"add": "IAdd", "min": "UMin", "max": "UMax"}
# AcquireRelease, UniformMemory, WorkgroupMemory, MakeAvailable and MakeVisible.
_BARRIER_SEMANTICS = 0x8 | 0x40 | 0x100 | 0x2000 | 0x4000


def emit(shader: Shader) -> str:
    emitter, interface = _Emitter(shader), shader.interface
    m = emitter.m
    if emitter.region(shader.body):
        m.op("Return")
    modes = sorted(shader.profile.float_modes)
    m.capabilities |= {mode for mode, _ in modes}
    lines = m.lines([f"LocalSize {interface.threads} 1 1", *(f"{a} {b}" for a, b in modes)])
    header = interface.model_copy(update={"features": sorted(m.capabilities)}).header(";")
    return "\n".join([header, *lines])


class _Emitter:
    def __init__(self, shader: Shader) -> None:
        self.shader = shader
        self.m = m = Module()
        self.ids: dict[int, str] = {}
        self.loops: list[dict[str, str]] = []
        self.products = table.products(shader.profile)

        offsets = [f"{i} Offset {x.offset}" for i, x in enumerate(shader.interface.arguments)]
        members = " ".join(m.type(value.dtype) for value in shader.arguments)
        block = m.declare("Arguments", f"TypeStruct {members}", "Block", *offsets)
        arguments = m.variable("arguments", "Uniform", block, "DescriptorSet 0", "Binding 0")
        for i, value in enumerate(shader.arguments):
            pointer = m.pointer("Uniform", m.type(value.dtype))
            self.define(value, "Load", m.value("AccessChain", pointer, arguments, m.number(i)))

    def type(self, item: ir.Operand | ir.Variable) -> str:
        rules = self.shader.matrices.get(getattr(item, "id", 0))
        return self.m.matrix(rules) if rules else self.m.type(item.dtype, item.width)

    def get(self, item: ir.Operand | ir.Variable) -> str:
        m = self.m
        if isinstance(item, ir.Variable) and item.id not in self.ids:
            self.ids[item.id] = m.local(f"%{identifier(item.name, item.id)}", self.type(item))
        if not isinstance(item, ir.Const):
            return self.ids[item.id]
        if item.width > 1:
            cells = [m.number(item.number, item.dtype)] * item.width
            return m.value("CompositeConstruct", self.type(item), *cells)
        if math.isfinite(item.number):
            return m.number(item.number, item.dtype)
        bits = m.number(item.bits, UNSIGNED[item.dtype.itemsize])
        return m.value("Bitcast", self.type(item), bits)

    def define(self, out: ir.Value, name: str, *operands: object) -> str:
        result = self.ids[out.id] = f"%{identifier(self.shader.names.get(out.id, ''), out.id)}"
        return self.m.value(name, self.type(out), *operands, result=result)

    def region(self, region: ops.Region) -> bool:
        """Returns whether its end is reached."""
        for op in region:
            getattr(self, f"_{op.op}")(op)
            if isinstance(op, ops.Jump):
                return False
        return True

    def _compute(self, op: ops.Compute) -> None:
        if op.opcode == "pick":
            self._pick(op)
            return
        dtype, args = op.args[-1].dtype, list(map(self.get, op.args))
        if op.opcode == "convert":
            self._convert(op.out, args[0], dtype)
            return
        name = _INSTRUCTIONS[op.opcode][_KINDS.index(dtype.kind)]
        if op.opcode == "fma" and "fma" in self.shader.profile.features:
            self.m.capabilities.add("FMAKHR")
            name = "FmaKHR"
        head = ("ExtInst", "%glsl", name[1:]) if name[0] == "." else (name,)
        result = self.define(op.out, *head, *args)
        if dtype.is_float and op.opcode in ("add", "sub", "mul", "fma"):
            self.m.decorations.append(f"OpDecorate {result} NoContraction")

    def _pick(self, op: ops.Compute) -> None:
        m, dtype = self.m, op.out.dtype
        laid_out = [(arg, i) for arg in op.args for i in range(arg.width)]
        cells = [
            m.value("CompositeExtract", m.type(dtype), self.get(arg), i)
            if arg.width > 1
            else self.get(arg)
            for arg, i in map(laid_out.__getitem__, op.picks)
        ]
        if len(cells) == 1:
            self.ids[op.out.id] = cells[0]
        else:
            self.define(op.out, "CompositeConstruct", *cells)

    def _convert(self, out: ir.Value, value: str, source: DType) -> None:
        old, new = ({"float": "F", "int": "S", "uint": "U"}[x.kind] for x in (source, out.dtype))
        if "F" in (old, new):
            self.define(out, "FConvert" if old == new else f"Convert{old}To{new}", value)
            return
        if source.bits != out.dtype.bits:
            value = self.m.value(f"{old}Convert", self.m.type(UNSIGNED[out.dtype.itemsize]), value)
            if new == "U":
                self.ids[out.id] = value
                return
        self.define(out, "Bitcast", value)

    def _from_bits(self, value: str, dtype: DType) -> str:
        """A real f16 or byte, from the u32 that carries it."""
        m = self.m
        if dtype.bits >= 32:
            return value
        vector = m.value("Bitcast", m.type(dtype, 32 // dtype.bits), value)
        return m.value("CompositeExtract", m.type(dtype), vector, 0)

    def _to_bits(self, value: str, dtype: DType) -> str:
        m, count = self.m, 32 // dtype.bits
        if count <= 1:
            return value
        vector = m.value("CompositeConstruct", m.type(dtype, count), *[value] * count)
        word = m.value("Bitcast", m.type(u32), vector)
        return m.value("BitwiseAnd", m.type(u32), word, m.number((1 << dtype.bits) - 1))

    def _built_in(self, name: str, width: int = 1) -> str:
        kind = self.m.type(u32, width)
        return self.m.value("Load", kind, self.m.variable(name, "Input", kind, f"BuiltIn {name}"))

    def _position(self, op: ops.Position) -> None:
        m, lanes = self.m, self.shader.profile.lanes
        if op.coordinate == "block_id":
            self.define(op.out, "CompositeExtract", self._built_in("WorkgroupId", 3), op.axis)
        elif lanes == 1:
            self.ids[op.out.id] = self._built_in("LocalInvocationIndex")
        else:  # Vulkan does not say which invocations make up a subgroup
            m.capabilities.add("GroupNonUniform")
            first = m.value("IMul", m.type(u32), self._built_in("SubgroupId"), m.number(lanes))
            self.define(op.out, "IAdd", first, self._built_in("SubgroupLocalInvocationId"))

    def _read(self, op: ops.Read) -> None:
        self.define(op.out, "Load", self.get(op.variable))

    def _write(self, op: ops.Write) -> None:
        self.m.op("Store", self.get(op.variable), self.get(op.value))

    def _item(self, memory: ir.Memory, offset: ir.Operand) -> str:
        m, storage = self.m, self.shader.storages[memory.id]
        array = m.array(identifier(storage.name, memory.id), storage)
        space, member = ("Workgroup", []) if storage.length else ("StorageBuffer", [m.number(0)])
        pointer = m.pointer(space, m.type(storage.cell, storage.width))
        return m.value("AccessChain", pointer, array, *member, self.get(offset))

    def _access(self, memory: ir.Memory) -> str:
        """Barriers order only the accesses that say so."""
        return "NonPrivatePointer" if self.shader.storages[memory.id].written else "None"

    def _relaxed(self, memory: ir.Memory) -> tuple[str, str]:
        m, storage = self.m, self.shader.storages[memory.id]
        if storage.cell is cm.u64:
            m.capabilities.add("Int64Atomics")
        return m.number(WORKGROUP if storage.length else QUEUE_FAMILY), m.number(0)

    def _load(self, op: ops.Load) -> None:
        storage, item = self.shader.storages[op.memory.id], self._item(op.memory, op.offset)
        if storage.atomic:
            self.define(op.out, "AtomicLoad", item, *self._relaxed(op.memory))
            return
        kind = self.m.type(storage.cell, storage.width)
        loaded = self.m.value("Load", kind, item, self._access(op.memory))
        self.ids[op.out.id] = self._to_bits(loaded, storage.cell)

    def _store(self, op: ops.Store) -> None:
        storage, item = self.shader.storages[op.memory.id], self._item(op.memory, op.offset)
        value = self._from_bits(self.get(op.value), storage.cell)
        if storage.atomic:
            self.m.op("AtomicStore", item, *self._relaxed(op.memory), value)
        else:
            self.m.op("Store", item, value, self._access(op.memory))

    def _atomic(self, op: ops.Atomic) -> None:
        item, (scope, order) = self._item(op.memory, op.offset), self._relaxed(op.memory)
        if op.expected:
            values = self.get(op.value), self.get(op.expected)
            self.define(op.out, "AtomicCompareExchange", item, scope, order, order, *values)
        else:
            name = _ATOMICS.get(op.kind, op.kind.capitalize())
            self.define(op.out, f"Atomic{name}", item, scope, order, self.get(op.value))

    def _barrier(self, op: ops.Barrier) -> None:
        scope = self.m.number(WORKGROUP if op.scope == "block" else SUBGROUP)
        ordering = scope, self.m.number(_BARRIER_SEMANTICS)
        if op.scope == "warp" and "lockstep" in self.shader.profile.features:
            self.m.op("MemoryBarrier", *ordering)
        else:
            self.m.op("ControlBarrier", scope, *ordering)

    def _shuffle(self, op: ops.Shuffle) -> None:
        self.m.capabilities.add("GroupNonUniformShuffle")
        given = self.m.number(SUBGROUP), self.get(op.value), self.get(op.lane)
        self.define(op.out, "GroupNonUniformShuffle", *given)

    def _matrix_layout(self, op: ops.OpaqueLoad | ops.OpaqueStore) -> tuple[str, ...]:
        return self.m.number(1 - op.axis), self.get(op.stride), self._access(op.memory)

    def _opaque_load(self, op: ops.OpaqueLoad) -> None:
        item = self._item(op.memory, op.offset)
        self.define(op.out, "CooperativeMatrixLoadKHR", item, *self._matrix_layout(op))

    def _opaque_store(self, op: ops.OpaqueStore) -> None:
        item = self._item(op.memory, op.offset)
        self.m.op("CooperativeMatrixStoreKHR", item, self.get(op.value), *self._matrix_layout(op))

    def _mma(self, op: ops.Mma) -> None:
        m, product, acc = self.m, self.products[op.instruction], self.get(op.acc)
        types = {"A": product.a, "B": product.b, "C": product.acc, "Result": product.acc}
        flags = [f"Matrix{x}SignedComponentsKHR" for x, t in types.items() if t.kind == "int"]
        flags += ["SaturatingAccumulationKHR"] * product.saturating
        # The device may sum in u32 what the row sums in i32.
        ours, its = self.type(op.acc), m.matrix(self.shader.matrices[op.acc.id], product.acc)
        old = m.value("Load", ours, acc)
        old = old if ours == its else m.value("Bitcast", its, old)
        given = self.get(op.a), self.get(op.b), old, "|".join(flags) or "NoneKHR"
        new = m.value("CooperativeMatrixMulAddKHR", its, *given)
        m.op("Store", acc, new if ours == its else m.value("Bitcast", ours, new))

    def _intrinsic(self, op: ops.Intrinsic) -> None:
        m, out, first, args = self.m, op.outs[0], op.args[0], list(map(self.get, op.args))
        if op.name == "widen":
            pair = m.value("ExtInst", m.type(cm.f32, 2), "%glsl", "UnpackHalf2x16", args[0])
            self.define(out, "CompositeExtract", pair, 0)
        elif op.name == "fill":
            cell = self._from_bits(args[0], self.shader.matrices[out.id].dtype)
            self.define(out, "CompositeConstruct", cell)
        elif op.name == "convert":
            self.define(out, "FConvert", args[0])
        elif op.name == "length":
            length = m.value("CooperativeMatrixLengthKHR", m.type(u32), self.type(first))
            self.define(out, "Bitcast", length)
        else:  # only a variable's elements can be indexed at run time
            assert isinstance(first, ir.Value)
            dtype = self.shader.matrices[first.id].dtype
            copy = m.local(m.fresh("elements"), self.type(first))
            m.op("Store", copy, args[0])
            element = m.value("AccessChain", m.pointer("Function", m.type(dtype)), copy, args[1])
            if op.name == "get":
                self.ids[out.id] = self._to_bits(m.value("Load", m.type(dtype), element), dtype)
            else:
                m.op("Store", element, self._from_bits(args[2], dtype))
                self.define(out, "Load", copy)

    def _if(self, op: ops.If) -> None:
        m, condition = self.m, self.get(op.condition)
        then, end = m.fresh("then"), m.fresh("endif")
        otherwise = m.fresh("else") if op.otherwise else end
        m.op("SelectionMerge", end, "None")
        m.op("BranchConditional", condition, then, otherwise)
        for label, region in ((then, op.then), (otherwise, op.otherwise)):
            if label != end:
                m.label(label)
                if self.region(region):
                    m.op("Branch", end)
        m.label(end)

    def _loop(self, op: ops.Loop) -> None:
        m = self.m
        head, body, again, end = map(m.fresh, ("loop", "body", "again", "endloop"))
        m.op("Branch", head)
        m.label(head)
        m.op("LoopMerge", end, again, "None")
        m.op("Branch", body)
        m.label(body)
        self.loops.append({"break": end, "continue": again})
        if self.region(op.body):
            m.op("Branch", again)
        self.loops.pop()
        m.label(again)
        m.op("Branch", head)
        m.label(end)

    def _jump(self, op: ops.Jump) -> None:
        if op.kind == "return":
            self.m.op("Return")
        else:
            self.m.op("Branch", self.loops[-1][op.kind])

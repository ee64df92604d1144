"""The sections of a module's text, and the types, constants and variables that it declares."""

from __future__ import annotations

import coopmat as cm
from coopmat import DType, Role
from coopmat.sdk import Opaque
from coopmat_wgsl_spirv.shader.storage import Storage

# Operands that are constants, and so have no names in the text.
WORKGROUP, SUBGROUP, QUEUE_FAMILY = 2, 3, 5
_USES = {Role.A: 0, Role.B: 1, Role.ACC: 2}

_CAPABILITIES = {
    cm.f16: "Float16",
    cm.f64: "Float64",
    cm.i64: "Int64",
    cm.u64: "Int64",
    cm.i8: "Int8",
    cm.u8: "Int8",
}
_EXTENSIONS = {
    "CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix",
    "FMAKHR": "SPV_KHR_fma",
    "BFloat16TypeKHR": "SPV_KHR_bfloat16",
}


class Module:
    def __init__(self) -> None:
        self.capabilities = {"Shader", "VulkanMemoryModel"}
        self.decorations: list[str] = []
        self.locals: list[str] = []
        self.code: list[str] = []
        self._declarations: dict[str, str] = {}
        self._globals: list[str] = []
        self._count = 0

    def fresh(self, stem: str = "t") -> str:
        self._count += 1
        return f"%{stem}{self._count}"

    def op(self, name: str, *operands: object) -> None:
        self.code.append(" ".join([f"    Op{name}", *map(str, operands)]))

    def value(self, name: str, kind: str, *operands: object, result: str = "") -> str:
        result = result or self.fresh()
        self.code.append(" ".join([f"    {result} = Op{name}", kind, *map(str, operands)]))
        return result

    def label(self, label: str) -> None:
        self.code.append(f"  {label} = OpLabel")

    def declare(self, name: str, definition: str, *decorations: str) -> str:
        """`%name`, declared if it is new. A decoration that begins with a number is a member's."""
        result = f"%{name}"
        if result not in self._declarations:
            self._declarations[result] = f"{result} = Op{definition}"
            self.decorations += [
                f"Op{'Member' * text[0].isdigit()}Decorate {result} {text}" for text in decorations
            ]
        return result

    def type(self, dtype: DType, width: int = 1) -> str:
        if width > 1:
            return self.declare(f"{dtype}x{width}", f"TypeVector {self.type(dtype)} {width}")
        if dtype is cm.bf16:  # only matrices have it
            self.capabilities |= {"BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"}
            return self.declare("bf16", "TypeFloat 16 BFloat16KHR")
        if dtype in _CAPABILITIES:
            self.capabilities.add(_CAPABILITIES[dtype])
        if dtype.is_integer:
            return self.declare(str(dtype), f"TypeInt {dtype.bits} {int(dtype.kind == 'int')}")
        return self.declare(str(dtype), f"TypeFloat {dtype.bits}" if dtype.is_float else "TypeBool")

    def matrix(self, rules: Opaque, dtype: DType | None = None) -> str:
        self.capabilities.add("CooperativeMatrixKHR")
        (rows, cols), dtype = rules.shape.of(rules.role), dtype or rules.dtype
        operands = " ".join(map(self.number, (SUBGROUP, rows, cols, _USES[rules.role])))
        definition = f"TypeCooperativeMatrixKHR {self.type(dtype)} {operands}"
        return self.declare(f"{rules.role.name}{rows}x{cols}{dtype}", definition)

    def pointer(self, space: str, kind: str) -> str:
        return self.declare(f"{space}_{kind[1:]}", f"TypePointer {space} {kind}")

    def number(self, number: float, dtype: DType = cm.u32) -> str:
        """A finite constant."""
        if dtype is cm.boolean:
            return self.declare(str(number).lower(), f"Constant{number} {self.type(dtype)}")
        name = repr(number).replace("-", "m").replace("+", "").replace(".", "p")
        return self.declare(f"{name}{dtype}", f"Constant {self.type(dtype)} {number!r}")

    def local(self, result: str, kind: str) -> str:
        self.locals.append(f"    {result} = OpVariable {self.pointer('Function', kind)} Function")
        return result

    def variable(self, name: str, space: str, kind: str, *decorations: str) -> str:
        if f"%{name}" not in self._declarations:
            self._globals.append(f"%{name}")
        return self.declare(name, f"Variable {self.pointer(space, kind)} {space}", *decorations)

    def array(self, name: str, storage: Storage) -> str:
        item = self.type(storage.cell, storage.width)
        if storage.length:
            definition = f"TypeArray {item} {self.number(storage.length)}"
            kind = self.declare(f"array{storage.length}{item[1:]}", definition)
            return self.variable(name, "Workgroup", kind)
        if storage.cell is cm.f16:
            self.capabilities.add("StorageBuffer16BitAccess")
        stride = f"ArrayStride {storage.item_bytes}"
        items = self.declare(f"array{item[1:]}", f"TypeRuntimeArray {item}", stride)
        block = self.declare(f"buffer{item[1:]}", f"TypeStruct {items}", "Block", "0 Offset 0")
        decorations = ["DescriptorSet 0", f"Binding {storage.binding}"]
        decorations += ["Aliased"]  # a launch may pass one array twice
        decorations += ["NonWritable"] * (not storage.written)
        return self.variable(name, "StorageBuffer", block, *decorations)

    def lines(self, modes: list[str]) -> list[str]:
        capabilities, void = sorted(self.capabilities), self.declare("void", "TypeVoid")
        signature = self.declare("signature", f"TypeFunction {void}")
        return [
            *(f"OpCapability {name}" for name in capabilities),
            *(f'OpExtension "{_EXTENSIONS[name]}"' for name in capabilities if name in _EXTENSIONS),
            '%glsl = OpExtInstImport "GLSL.std.450"',
            "OpMemoryModel Logical Vulkan",
            " ".join(['OpEntryPoint GLCompute %main "main"', *self._globals]),
            *(f"OpExecutionMode %main {mode}" for mode in modes),
            *self.decorations,
            "",
            *self._declarations.values(),
            "",
            f"%main = OpFunction {void} None {signature}",
            "  %entry = OpLabel",
            *self.locals,
            *self.code,
            "OpFunctionEnd",
            "",
        ]

"""Types, constants and instructions as LLVM spells them."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.ir import Const


class Typed(NamedTuple):
    """An LLVM value. In an f-string it reads as an operand: its type, then its name."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_of(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def type_of(dtype: DType, width: int = 1) -> str:
    """Narrow floats are held as their bits."""
    named = {dtypes.boolean: "i1", dtypes.f32: "float", dtypes.f64: "double"}
    return vector_of(named.get(dtype, f"i{8 * dtype.itemsize}"), width)


def mangled(llvm_type: str) -> str:
    """How a type appears in the name of an intrinsic."""
    names = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}
    short = re.sub("|".join(names), lambda found: names[found[0]], llvm_type)
    return re.sub(r"<(\d+) x (\w+)>", r"v\1\2", short)


def constant(item: Const) -> Typed:
    element = type_of(item.dtype)
    text = str(item.bits)
    if element in ("float", "double"):  # both are written as the bits of a double
        text = "0x" + struct.pack(">d", item.number).hex()
    return Typed(
        type_of(item.dtype, item.width), text if item.width == 1 else f"splat ({element} {text})"
    )


def identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:48]


class Function:
    """The body of one function, and what it needs declared in its module."""

    def __init__(self) -> None:
        self.entry: list[str] = []  # lines that come before all others
        self.lines: list[str] = []
        self.globals: dict[str, None] = {}
        self.block = "start"
        self._count = 0

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}.{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, result: str, instruction: str) -> Typed:
        """Writes an instruction whose result has that type."""
        name = "%" + self.fresh("t")
        self.do(f"{name} = {instruction}")
        return Typed(result, name)

    def cast(self, opcode: str, value: Typed, to: str) -> Typed:
        return value if value.type == to else self.let(to, f"{opcode} {value} to {to}")

    def call(self, result: str, function: str, *args: Typed) -> Typed:
        types = ", ".join(arg.type.partition(" align")[0] for arg in args)
        self.globals[f"declare {result} @{function}({types})"] = None
        instruction = f"call {result} @{function}({', '.join(map(str, args))})"
        if result == "void":
            self.do(instruction)
            return Typed(result, "")
        return self.let(result, instruction)

    def splat(self, value: Typed, width: int) -> Typed:
        if width == 1:
            return value
        vector = vector_of(value.type, width)
        first = self.let(vector, f"insertelement {vector} poison, {value}, i32 0")
        return self.let(
            vector, f"shufflevector {first}, {vector} poison, <{width} x i32> zeroinitializer"
        )

    def vector(self, elements: Sequence[Typed]) -> Typed:
        if len(elements) == 1:
            return elements[0]
        vector = Typed(vector_of(elements[0].type, len(elements)), "poison")
        for position, element in enumerate(elements):
            vector = self.let(vector.type, f"insertelement {vector}, {element}, i32 {position}")
        return vector

    def elements(self, vector: Typed, width: int) -> list[Typed]:
        if width == 1:
            return [vector]
        element = vector.type.partition(" x ")[2][:-1]
        return [self.let(element, f"extractelement {vector}, i32 {i}") for i in range(width)]

    def string(self, text: str) -> Typed:
        name, data = "@" + self.fresh("text"), text.encode(errors="replace") + b"\0"
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        self.globals[f'{name} = private constant [{len(data)} x i8] c"{escaped}"'] = None
        return Typed("ptr", name)

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str, then: str | None = None) -> None:
        """Ends the block, and starts the next: `then`, or else `label` itself."""
        self.do(f"br label %{label}")
        self.start(then or label)

    def body(self) -> str:
        return "\n".join(
            ["{", "entry:", *self.entry, "  br label %start", "start:", *self.lines, "}"]
        )

"""PTX text: registers, labels and lines, and how values sit in registers.

A 32- or 64-bit element has a register of its own, and a bool has a predicate. Narrower elements
are packed into 32-bit registers from the low end. What a last register has to spare is undefined.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import coopmat as cm
from coopmat import ir
from coopmat_cuda_ptx.names import identifier

Part = tuple[str, int]  # a register, and the byte at which a narrow element starts in it

# No prefix ends in a digit: ptxas refuses a range such as %a1<3>.
_PREFIXES = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%rd"}


def register_type(dtype: cm.DType) -> str:
    return "pred" if dtype is cm.boolean else "b64" if dtype.bits == 64 else "b32"


def type_name(dtype: cm.DType) -> str:
    """The suffix of an instruction that computes in `dtype`."""
    return {"int": "s", "uint": "u", "float": "f"}[dtype.kind] + str(dtype.bits)


def is_packed(dtype: cm.DType) -> bool:
    return dtype.itemsize < 4 and dtype is not cm.boolean


def register_count(dtype: cm.DType, width: int) -> int:
    return int(cm.cdiv(width * dtype.itemsize, 4)) if is_packed(dtype) else width


def braces(registers: Sequence[str]) -> str:
    return "{" + ", ".join(registers) + "}"


class Writer:
    def __init__(self, names: dict[int, str]) -> None:
        self.lines: list[str] = []
        self.globals: list[str] = []  # declarations that go before the entry
        self._names = names
        self._declarations: list[str] = []
        self._counts: collections.Counter[str] = collections.Counter()
        self._registers: dict[int, list[str]] = {}

    def __call__(self, opcode: str, *operands: object, guard: str | None = None) -> None:
        prefix = f"@{guard} " if guard else ""
        self.lines.append(f"\t{prefix}{opcode} {', '.join(map(str, operands))}".rstrip() + ";")

    def temporary(self, kind: str = "b32") -> str:
        self._counts[kind] += 1
        return f"{_PREFIXES[kind]}{self._counts[kind] - 1}"

    def result(self, opcode: str, *operands: object, kind: str = "b32") -> str:
        """Writes an instruction whose result goes to a new register, and returns that."""
        register = self.temporary(kind)
        self(opcode, register, *operands)
        return register

    def label(self, name: str) -> str:
        self._counts["label"] += 1
        return f"${name}_{self._counts['label']}"

    def place(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def string(self, text: str) -> str:
        """A register that holds the generic address of `text`, which is stored as numbers."""
        name, data = self.label("text"), [*text.encode(errors="replace"), 0]
        self.globals.append(
            f".global .align 1 .b8 {name}[{len(data)}] = {braces([*map(str, data)])};"
        )
        return self.result("cvta.global.u64", self.result("mov.u64", name, kind="b64"), kind="b64")

    def declarations(self) -> list[str]:
        counted = [(kind, prefix, self._counts[kind]) for kind, prefix in _PREFIXES.items()]
        ranges = [f"\t.reg .{kind} {prefix}<{count}>;" for kind, prefix, count in counted if count]
        return ranges + self._declarations

    def new(self, item: ir.Value | ir.Variable) -> list[str]:
        """Registers for `item`, under the user's name for it if it has one."""
        kind, count = register_type(item.dtype), register_count(item.dtype, item.width)
        name = item.name if isinstance(item, ir.Variable) else self._names.get(item.id)
        if name is None:
            registers = [self.temporary(kind) for _ in range(count)]
        else:
            registers = [f"%{identifier(name)}_{item.id}_{i}" for i in range(count)]
            self._declarations.append(f"\t.reg .{kind} {', '.join(registers)};")
        return self.alias(item, registers)

    def alias(self, item: ir.Value | ir.Variable, registers: list[str]) -> list[str]:
        self._registers[item.id] = registers
        return registers

    def operands(self, item: ir.Operand | ir.Variable) -> list[str]:
        """The registers of `item`, or for a constant, immediates."""
        if not isinstance(item, ir.Const):
            return self._registers.get(item.id) or self.new(item)
        dtype = item.dtype
        if dtype is cm.boolean:
            text = self.result("setp.ne.u32", item.bits, 0, kind="pred")
        elif is_packed(dtype):
            text = hex(item.bits * (0x01010101 if dtype.itemsize == 1 else 0x00010001))
        elif dtype.is_float:
            text = f"0d{item.bits:016X}" if dtype.bits == 64 else f"0f{item.bits:08X}"
        else:
            text = str(item.number) if abs(item.number) < 1 << 31 else hex(item.bits)
        return [text] * register_count(dtype, item.width)

    def operand(self, item: ir.Operand) -> str:
        return self.operands(item)[0]

    def registers(self, item: ir.Operand | ir.Variable) -> list[str]:
        """As `operands`, for where an immediate is not allowed."""
        operands, kind = self.operands(item), register_type(item.dtype)
        if isinstance(item, ir.Const) and kind != "pred":
            return [self.result(f"mov.{kind}", operands[0], kind=kind)] * len(operands)
        return operands

    def move(self, to: Sequence[str], item: ir.Operand | ir.Variable) -> None:
        for register, source in zip(to, self.operands(item)):
            self(f"mov.{register_type(item.dtype)}", register, source)

    def parts(self, item: ir.Operand) -> list[Part]:
        """Where each element is."""
        registers, size = self.registers(item), item.dtype.itemsize
        if not is_packed(item.dtype):
            return [(register, 0) for register in registers]
        return [(registers[i * size // 4], i * size % 4) for i in range(item.width)]

    def pack(self, parts: Sequence[Part], dtype: cm.DType) -> list[str]:
        """Registers that hold those elements in order. Those that already do are not copied."""
        if not is_packed(dtype):
            return [register for register, _ in parts]
        every = [(register, start + i) for register, start in parts for i in range(dtype.itemsize)]
        return [self._word(every[first : first + 4]) for first in range(0, len(every), 4)]

    def _word(self, wanted: list[Part]) -> str:
        first, *others = dict.fromkeys(register for register, _ in wanted)
        if not others and all(byte == i for i, (_, byte) in enumerate(wanted)):
            return first
        # Each prmt takes bytes from the word so far (0 to 3) and from one more register (4 to 7).
        word, so_far = first, [byte for _, byte in wanted]
        for other in others or [first]:
            chosen = [4 + byte if r == other else at for at, (r, byte) in zip(so_far, wanted)]
            word = self.result(
                "prmt.b32", word, other, hex(sum(c << 4 * i for i, c in enumerate(chosen)))
            )
            so_far = list(range(len(wanted)))
        return word

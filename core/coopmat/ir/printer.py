"""IR as text. Every field shows, so the text also serves as the input of a kernel's hash."""

from __future__ import annotations

from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from coopmat.ir import walk
from coopmat.ir.ops import AnyOp, CellFunction, Compute, Region, Scaling, Stage
from coopmat.ir.values import Const, Fragment, Memory, Origin, Value, Variable, View

if TYPE_CHECKING:
    from coopmat.ir.kernel import Kernel


def kernel_text(kernel: Kernel, *, locations: bool) -> str:
    printer = _Printer(kernel.names, locations)
    lines = printer.lines
    lines.append(
        f"kernel {kernel.name!r} for {kernel.target}: "
        f"{kernel.warps} warps of {kernel.lanes} lanes, {kernel.index} indices"
    )
    for param in kernel.params:
        if isinstance(param, Memory):
            lines.append(f"  param {printer.declaration(param)}")
            continue
        promise = f" in [{param.low}, {param.high}]" if param.low is not None else ""
        promise += f", a multiple of {param.multiple_of}" if param.multiple_of > 1 else ""
        promise += f", an extent of array {param.extent_of}" if param.extent_of else ""
        lines.append(f"  param {printer.declaration(param.value)}{promise}")
    printer.region(kernel.body, "  ")
    return "\n".join(lines)


def _type(item: Value | Variable | Const) -> str:
    return f"{item.dtype}x{item.width}" if item.width > 1 else str(item.dtype)


class _Printer:
    def __init__(self, names: dict[int, str], locations: bool) -> None:
        self.names = names
        self.locations = locations
        self.declared: set[int] = set()
        self.lines: list[str] = []

    def declaration(self, item: walk.Entity) -> str:
        self.declared.add(item.id)
        if isinstance(item, Memory):
            size = "" if item.size is None else item.size
            kind = f"{item.space} {item.dtype}[{size}], aligned to {item.align}"
            kind += ", packed" if item.packed else ""
        elif isinstance(item, Fragment):
            kind = f"fragment {item.role} {item.rows}x{item.cols} {item.dtype}"
            kind += f" for {item.instruction}" if item.instruction else ""
            kind += " in runs" if item.k_order == "runs" else ""
        else:
            kind = _type(item)
        return f"{self.text(item)}: {kind}"

    def text(self, item: Any) -> str:
        match item:
            case Value():
                return (
                    f"%{self.names[item.id]}.{item.id}" if item.id in self.names else f"%{item.id}"
                )
            case Const():
                number = item.number
                return f"{number if number == number else f'nan({item.bits:#x})'}:{_type(item)}"
            case Variable() | Memory() | Fragment():
                return f"@{item.name}.{item.id}"
            case tuple():
                return f"({', '.join(map(self.text, item))})"
            case View():
                memory, offset = self.text(item.memory), self.text(item.offset)
                shape, strides, guard = map(self.text, (item.shape, item.strides, item.guard))
                origin = f" {self.text(item.origin)}" if item.origin else ""
                return f"{memory}[{offset} + {shape} by {strides} if {guard}]{origin}"
            case Origin():
                axes = ", ".join(f"{n}{':' * whole}" for n, whole in zip(item.axes, item.to_edge))
                array = f"{self.text(item.shape)} by {self.text(item.strides)}"
                return f"from {self.text(item.corner)} along ({axes}) of {array}"
            case Stage():
                tile = self.text((item.memory, item.offset, item.strides))
                return f"{self.text(item.source)} in {item.rows}x{item.cols} tiles as {tile}"
            case Scaling():
                return f"{self.text(item.view)} for blocks of {item.block}"
            case CellFunction():
                cells = ", ".join(map(self.declaration, (*item.cells, item.row, item.col)))
                return f"({cells}) -> {self.text(item.result)}"
        return repr(item)

    def region(self, region: Region, indent: str) -> None:
        for op in region:
            for used in walk.uses(op):
                if not isinstance(used, Value) and used.id not in self.declared:
                    self.lines.append(f"{indent}declare {self.declaration(used)}")
            line = indent + self.op(op)
            if self.locations and op.location:
                line = f"{line:<76} # {PurePath(op.location.file).name}:{op.location.line}"
            self.lines.append(line)
            for position, inner in enumerate(walk.regions(op)):
                if position and inner:
                    self.lines.append(f"{indent}else")
                self.region(inner, indent + "  ")

    def op(self, op: AnyOp) -> str:
        defined = ", ".join(map(self.declaration, walk.results(op)))
        if isinstance(op, Compute):
            picks = f" {list(op.picks)}" if op.picks else ""
            return f"{defined} = {op.opcode} {', '.join(map(self.text, op.args))}{picks}"
        fields = [(name, getattr(op, name)) for name in op.traits.binds]
        fields += [(name, getattr(op, name)) for name in walk.operand_fields(op)]
        shown = ", ".join(f"{name}={self.text(item)}" for name, item in fields if item is not None)
        return f"{defined}{' = ' if defined else ''}{op.op} {shown}".rstrip()

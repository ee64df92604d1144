"""Checks that IR is well formed: what pydantic's check of each field cannot see."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from coopmat.dtypes import boolean
from coopmat.errors import KernelError
from coopmat.ir import opcodes, ops, walk
from coopmat.ir.values import Memory, Operand, Value, Variable
from coopmat.layout import Role

if TYPE_CHECKING:
    from coopmat.ir.kernel import Kernel


def verify(kernel: Kernel, *, lowered: bool = False) -> None:
    """Raises `KernelError` at the first op that is wrong. `lowered` forbids fragment ops."""
    params = [param if isinstance(param, Memory) else param.value for param in kernel.params]
    _Verifier(lowered).region(kernel.body, params, in_loop=False)


class _Verifier:
    def __init__(self, lowered: bool) -> None:
        self.lowered = lowered
        self.visible: dict[int, walk.Entity] = {}
        self.defined: set[int] = set()

    def region(
        self,
        region: ops.Region,
        bound: Iterable[walk.Entity],
        in_loop: bool,
        result: Operand | None = None,
    ) -> None:
        outside = len(self.visible)
        self.define(bound)
        for op in region:
            problem = self.unknown(walk.uses(op)) or _mistyped(op)
            if self.lowered and not op.traits.lowered:
                problem = "it should have been lowered"
            if isinstance(op, ops.Jump) and op.kind != "return" and not in_loop:
                problem = "it is not in a loop"
            if problem:
                raise KernelError(f"invalid IR in a {op.op} op: {problem}", op.location)
            self.inner_regions(op, in_loop)
            self.define(walk.results(op))
        if isinstance(result, Value) and (problem := self.unknown([result])):
            raise KernelError(f"invalid IR in a cell function: {problem}")
        while len(self.visible) > outside:
            self.visible.popitem()

    def inner_regions(self, op: ops.AnyOp, in_loop: bool) -> None:
        match op:
            case ops.If():
                self.region(op.then, (), in_loop)
                self.region(op.otherwise, (), in_loop)
            case ops.For():
                self.region(op.body, (op.index,), True)
            case ops.Loop():
                self.region(op.body, (), True)
            case ops.Tiles():
                self.region(op.body, op.corner, False)
            case ops.Pipeline():
                tiles = [item for s in (op.a, op.b) for item in (s.memory, s.offset, *s.strides)]
                self.region(op.body, tiles, False)
            case (
                ops.FragmentMap(function=f)
                | ops.FragmentStore(function=f)
                | ops.FragmentReduce(function=f)
            ) if f:
                self.region(f.body, (*f.cells, f.row, f.col), False, f.result)

    def define(self, entities: Iterable[walk.Entity]) -> None:
        for entity in entities:
            if entity.id in self.defined:
                raise KernelError(f"invalid IR: %{entity.id} is defined twice")
            self.defined.add(entity.id)
            self.visible[entity.id] = entity

    def unknown(self, used: Iterable[walk.Entity]) -> str | None:
        for entity in used:
            is_bound = isinstance(entity, Memory) and entity.space != "shared"
            if isinstance(entity, Value) or is_bound:
                known = self.visible.get(entity.id)
                if known is not entity and known != entity:
                    return f"%{entity.id} is not defined at this point"
        return None


def _same(*items: Operand | Variable) -> bool:
    return all(item.dtype is items[0].dtype and item.width == items[0].width for item in items)


def _is_index(item: Operand | None) -> bool:
    return item is None or (item.dtype.is_integer and item.width == 1)


def _is_condition(item: Operand) -> bool:
    return item.dtype is boolean and item.width == 1


def _mistyped(op: ops.AnyOp) -> str | None:
    match op:
        case ops.Compute():
            right = _computes(op)
        case ops.Read():
            right = _same(op.out, op.variable)
        case ops.Write():
            right = _same(op.value, op.variable)
        case ops.Load(out=value) | ops.Store(value=value) | ops.Atomic(value=value):
            right = value.dtype is op.memory.dtype and _is_condition(op.guard)
            right &= _is_index(op.offset) and _is_index(getattr(op, "count", None))
        case ops.Shuffle():
            right = _same(op.out, op.value) and _is_index(op.lane)
        case ops.If() | ops.Assert():
            right = _is_condition(op.condition)
        case ops.For():
            right = _is_index(op.index) and _same(op.index, op.start, op.stop, op.step)
        case ops.FragmentLoad() | ops.FragmentStore():
            right = len(op.view.shape) == len(op.view.strides) == 2
        case ops.FragmentCast():
            right = (op.fragment.rows, op.fragment.cols) == (op.source.rows, op.source.cols)
        case ops.FragmentTranspose():
            right = (op.fragment.rows, op.fragment.cols) == (op.source.cols, op.source.rows)
        case ops.FragmentReduce():
            line = (op.source.rows, 1) if op.axis else (1, op.source.cols)
            right = (op.fragment.rows, op.fragment.cols) == line and len(op.function.cells) == 2
        case ops.Execute(a=a, b=b, acc=acc):
            right = (a.role, b.role, acc.role) == (Role.A, Role.B, Role.ACC)
            right &= (a.rows, b.cols, a.cols) == (acc.rows, acc.cols, b.rows)
        case _:
            right = True
    return None if right else "the types of its operands do not fit"


def _computes(op: ops.Compute) -> bool:
    out, args, opcode = op.out, op.args, op.opcode
    if opcode == "pick":
        total = sum(arg.width for arg in args)
        in_range = len(op.picks) == out.width and all(0 <= pick < total for pick in op.picks)
        return in_range and all(arg.dtype is out.dtype for arg in args)
    if opcode in ("convert", "bitcast"):
        size = (lambda x: x.width * x.dtype.itemsize) if opcode == "bitcast" else lambda x: x.width
        return len(args) == 1 and size(args[0]) == size(out)  # type: ignore[no-untyped-call]
    if len(args) != opcodes.ELEMENTWISE[opcode][0]:
        return False
    if opcode == "select":
        return (
            args[0].dtype is boolean and args[0].width in (1, out.width) and _same(out, *args[1:])
        )
    dtype = args[0].dtype
    if opcode in opcodes.BITWISE:
        return _same(out, *args) and (dtype is boolean or (dtype.is_integer and dtype.bits >= 32))
    if dtype.bits < 32 or dtype.is_narrow_float:
        return False
    if opcode in opcodes.COMPARISONS:
        return _same(*args) and out.dtype is boolean and out.width == args[0].width
    forbidden = opcodes.INTEGER_ONLY if dtype.is_float else opcodes.FLOAT_ONLY
    return opcode not in forbidden and _same(out, *args)

"""From a Python function and the types of its arguments to a kernel's IR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from coopmat import dtypes, ir
from coopmat.capability import Target
from coopmat.errors import KernelError
from coopmat.ir import Expr, Memory, Parameter
from coopmat.language import source
from coopmat.language.builtins import as_text
from coopmat.language.captures import Captures, Describe
from coopmat.language.context import ACTIVE, Trace
from coopmat.language.interpreter import Interpreter
from coopmat.language.signature import (
    ALIGNMENT,
    NARROW_LIMIT,
    WIDE_LIMIT,
    Known,
    ScalarType,
    TensorType,
)
from coopmat.language.tensor import Cut, Tensor
from coopmat.lock import exclusive


class Binding(NamedTuple):
    """Where a launch finds the value of one of the IR's params."""

    argument: int  # among the run-time arguments, which the captured arrays follow
    part: str  # "value", or of an array: "offset", "shape" or "strides"
    axis: int = 0


@dataclass(frozen=True)
class Traced:
    kernel: ir.Kernel
    bindings: tuple[Binding, ...]
    captures: Captures


def require_source(function: FunctionType) -> source.FunctionNode:
    node = source.syntax_tree(function.__code__)
    if node is None:
        raise KernelError(
            f"cannot read the source of the kernel {function.__name__}",
            hint="Define it in a file or a notebook cell. Python keeps no source for exec(), "
            "standard input or, before 3.13, its prompt. If the file was edited, import it again.",
        )
    return node


@exclusive
def trace(
    function: FunctionType,
    types: dict[str, TensorType | ScalarType],
    constants: dict[str, Any],
    target: Target,
    warps: int,
    describe: Describe,
) -> tuple[Traced, list[Any]]:
    """The trace, and the arrays that it captured.

    The roots of its captures are the function and then the constants.
    """
    known = list(types.values())
    while True:
        wide = any(kind.wide for kind in known)
        double = any(kind.dtype is dtypes.f64 for kind in known if isinstance(kind, TensorType))
        b = Trace(
            target,
            warps,
            dtypes.i64 if wide else target.index,
            dtypes.f64 if double else dtypes.f32,
        )
        params = _Parameters(b)
        captures = Captures([function, *constants.values()], describe)
        captures.declare = params.declare
        interpreter = Interpreter(b, captures)
        b.call = interpreter.call
        active = ACTIVE.set(b)
        try:
            names = {name: params.declare(name, kind) for name, kind in types.items()}
            captures.root(0, function.__name__)
            names |= {name: captures.root(i, name) for i, name in enumerate(constants, 1)}
            interpreter.enter(function, require_source(function), names)
        finally:
            ACTIVE.reset(active)
        # A captured array may call for wider types than this trace was made with.
        if not any(_widens(kind, known) for kind in params.types):
            break
        known = params.types
    kernel = ir.Kernel(
        function.__name__,
        target.name,
        target.lanes,
        warps,
        b.index,
        tuple(params.params),
        tuple(b.ops),
        b.names,
    )
    return Traced(kernel, tuple(params.bindings), captures), captures.finish()


def _widens(kind: TensorType | ScalarType, known: Sequence[TensorType | ScalarType]) -> bool:
    return kind not in known and (kind.wide or kind.dtype is dtypes.f64)


class _Parameters:
    def __init__(self, builder: Trace) -> None:
        self.builder = builder
        self.types: list[TensorType | ScalarType] = []
        self.params: list[Memory | Parameter] = []
        self.bindings: list[Binding] = []
        self.limit = (NARROW_LIMIT if builder.index.bits == 32 else WIDE_LIMIT) - 1

    def declare(self, name: str, kind: TensorType | ScalarType) -> Tensor | Expr:
        self.types.append(kind)
        b, name = self.builder, as_text(name)  # a captured array's may be the key of a dict
        if isinstance(kind, TensorType):
            return self._tensor(name, kind)
        if kind.dtype is int and not kind.wide:
            return self._integer(name, "value", 0, -self.limit, 1)
        dtype = {int: b.index, float: b.real}.get(kind.dtype, kind.dtype)  # type: ignore[arg-type]
        # Emitters take 32- and 64-bit params only.
        passed = b.value(dtypes.accumulator(dtypes.as_dtype(dtype)))
        return self._add(name, Parameter(passed), "value", 0).to(dtypes.as_dtype(dtype))

    def _tensor(self, name: str, kind: TensorType) -> Tensor:
        b, itemsize = self.builder, kind.dtype.itemsize
        step = ALIGNMENT * (1 + kind.packed) // itemsize
        align = ALIGNMENT if kind.aligned else itemsize
        memory = Memory(b.new_id(), name, "global", kind.dtype, align, packed=kind.packed)
        self.params.append(memory)
        self.bindings.append(Binding(len(self.types) - 1, "value"))

        def integer(part: str, axis: int, known: Known, low: int, aligned: int) -> Expr:
            if known in (Known.ZERO, Known.ONE):
                return b.expr(int(known))
            in_bytes = kind.whole_bytes and part != "shape"
            multiple_of = aligned if known is Known.ALIGNED else 1 + in_bytes
            array = memory.id if part == "shape" else None
            return self._integer(f"{name}_{part}{axis}", part, axis, low, multiple_of, array)

        lowest = -self.limit if kind.backwards else 0
        shape = [integer("shape", i, known, 0, ALIGNMENT) for i, known in enumerate(kind.extents)]
        strides = [
            integer("strides", i, known, lowest, step) for i, known in enumerate(kind.strides)
        ]
        offset = (
            integer("offset", 0, Known.ALIGNED if kind.aligned else Known.NOTHING, 0, step)
            if kind.backwards
            else 0
        )
        cut = None if kind.backwards else Cut.whole(tuple(shape), tuple(strides))
        return Tensor(memory, tuple(shape), tuple(strides), offset, cut=cut)

    def _integer(
        self, name: str, part: str, axis: int, low: int, multiple_of: int, array: int | None = None
    ) -> Expr:
        value = self.builder.value(self.builder.index)
        parameter = Parameter(value, low, self.limit, multiple_of, array)
        return self._add(name, parameter, part, axis)

    def _add(self, name: str, parameter: Parameter, part: str, axis: int) -> Expr:
        self.params.append(parameter)
        self.bindings.append(Binding(len(self.types) - 1, part, axis))
        self.builder.names[parameter.value.id] = name
        return self.builder.expr(parameter.value)

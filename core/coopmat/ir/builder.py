"""Writes IR with Python's operators and `with` blocks. The language and all lowerings use it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from coopmat import dtypes
from coopmat.dtypes import DType, boolean
from coopmat.errors import KernelError, Location
from coopmat.ir import opcodes, ops
from coopmat.ir.opcodes import Opcode
from coopmat.ir.values import Const, Memory, Operand, Value, Variable, const

MAX_OPS = 200_000

_OPERANDS = (Value, Const)


def _operator(opcode: Opcode, swap: bool = False) -> Callable[[Expr, Any], Expr]:
    def method(self: Expr, other: Any) -> Expr:
        if not isinstance(other, SCALARS):
            return NotImplemented  # type: ignore[no-any-return]
        return self.builder.apply(opcode, *((other, self) if swap else (self, other)))

    return method


class Expr:
    """A scalar or vector that is known only when the kernel runs."""

    __slots__ = ("builder", "operand")
    __array_ufunc__ = None  # makes `np.float32(2) * x` come to our operator

    def __init__(self, builder: Builder, operand: Operand) -> None:
        self.builder = builder
        self.operand = operand

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    @property
    def width(self) -> int:
        return self.operand.width

    @property
    def constant(self) -> Any:
        """Its value if the builder has worked that out, else None."""
        return self.operand.number if isinstance(self.operand, Const) else None

    def to(self, dtype: DType) -> Expr:
        """Converted: to nearest even, or for a float to an integer, truncated and saturated."""
        if dtype is self.dtype:
            return self
        if dtype is boolean:
            return self != 0
        return self.builder.compute("convert", (self.operand,), dtype, self.width)

    def bitcast(self, dtype: DType) -> Expr:
        """The same bits as another type. The width changes if the item size does."""
        width, rest = divmod(self.width * self.dtype.itemsize, dtype.itemsize)
        if rest or boolean in (dtype, self.dtype):
            raise KernelError(f"cannot view the bits of {self!r} as {dtype}")
        if dtype is self.dtype:
            return self
        return self.builder.compute("bitcast", (self.operand,), dtype, width)

    def __repr__(self) -> str:
        return f"a run-time {self.dtype}" + (f" vector of {self.width}" if self.width > 1 else "")

    def __getitem__(self, index: int | slice) -> Expr:
        chosen = range(self.width)[index]
        return self.builder.pick([self], [chosen] if isinstance(chosen, int) else chosen)

    def __len__(self) -> int:
        return self.width

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise KernelError(
            f"{self!r} is used where Python needs a value at compile time",
            hint="Pass it as a cm.Const argument, or compute with cm's own functions.",
        )

    __bool__ = __index__ = __int__ = __float__ = __array__ = refuse
    __hash__ = object.__hash__

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swap=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swap=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)

    def __eq__(self, other: object) -> Expr:  # type: ignore[override]
        return _operator("eq")(self, other)

    def __ne__(self, other: object) -> Expr:  # type: ignore[override]
        return _operator("ne")(self, other)

    def __neg__(self) -> Expr:
        return self.builder.apply("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return self.builder.apply("abs", self)

    def __invert__(self) -> Expr:
        return self.builder.apply("not", self)


Scalar = Expr | int | float
SCALARS: tuple[Any, ...] = (Expr, int, float, np.number, np.bool_)


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """The type in which `a` and `b` meet in arithmetic. It has at least 32 bits."""
    a, b = dtypes.accumulator(a), dtypes.accumulator(b)
    if a.is_float or b.is_float:
        return dtypes.f64 if dtypes.f64 in (a, b) else dtypes.f32
    if a is b:
        return a
    return dtypes.u64 if dtypes.u64 in (a, b) else dtypes.i64


def _indices(a: Scalar, b: Scalar) -> tuple[Operand, Operand] | None:
    """The operands of index arithmetic, which is most of a lowering and needs no promotion."""
    if type(a) is not Expr:
        return None
    first = a.operand
    dtype = first.dtype
    if first.width > 1 or (dtype is not dtypes.i32 and dtype is not dtypes.i64):
        return None
    if type(b) is int:
        return (first, const(b, dtype)) if dtype.min <= b <= dtype.max else None
    if type(b) is Expr and b.operand.dtype is dtype and b.operand.width == 1:
        return first, b.operand
    return None


class Builder:
    """Appends ops to the innermost open region.

    A Python number takes the type of the values that it meets if it can. Otherwise an `int` is
    of type `index` and a `float` of type `real`.
    """

    def __init__(self, index: DType, real: DType = dtypes.f32) -> None:
        self.index = index
        self.real = real
        self.location: Location | None = None
        self.names: dict[int, str] = {}
        self.ops: list[ops.AnyOp] = []
        self._ids = 0

    def new_id(self) -> int:
        self._ids += 1
        if self._ids > MAX_OPS:
            raise KernelError(
                f"the kernel has grown past {MAX_OPS:,} operations",
                self.location,
                "Loop with range() in place of cm.unroll(), or use smaller fragments.",
            )
        return self._ids

    def value(self, dtype: DType, width: int = 1) -> Value:
        return Value(self.new_id(), dtype, width)

    def variable(self, name: str, dtype: DType, width: int = 1) -> Variable:
        return Variable(self.new_id(), name, dtype, width)

    def emit(self, kind: Callable[..., ops.AnyOp], *fields: Any) -> None:
        """Appends an op, placed at the current line. An `Expr` stands for its operand."""
        given = [field.operand if type(field) is Expr else field for field in fields]
        self.ops.append(kind(*given, location=self.location))

    def define(
        self, kind: Callable[..., ops.AnyOp], dtype: DType, width: int, *fields: Any
    ) -> Expr:
        """Appends an op whose first field is its result."""
        out = self.value(dtype, width)
        self.emit(kind, out, *fields)
        return Expr(self, out)

    def compute(
        self,
        opcode: Opcode,
        args: tuple[Operand, ...],
        dtype: DType,
        width: int,
        picks: tuple[int, ...] = (),
    ) -> Expr:
        """A pure op on operands that already have the right types."""
        return self.define(ops.Compute, dtype, width, opcode, args, picks)

    def expr(self, item: Scalar | Operand, dtype: DType | None = None, width: int = 1) -> Expr:
        """`item` as an `Expr`: converted to `dtype`, and a scalar repeated to `width`."""
        if isinstance(item, _OPERANDS):
            item = Expr(self, item)
        if not isinstance(item, Expr):
            natural = self.type_of(item)
            if dtype is None or dtype is natural or (dtype.is_float and not dtype.is_narrow_float):
                return Expr(self, const(item, dtype or natural, width))
            if dtype.is_integer and not natural.is_float:
                return Expr(self, const(item, dtype, width))
            item = Expr(self, const(item, dtypes.f64))
        if dtype is not None:
            item = item.to(dtype)
        if width in (1, item.width):
            return item
        if item.width != 1:
            raise KernelError(f"{item!r} meets a vector of {width}")
        return self.pick([item], [0] * width)

    def type_of(self, item: Any) -> DType:
        """The type that `item` has when it stands alone."""
        if isinstance(item, Expr):
            return item.dtype
        if isinstance(item, bool):
            return boolean
        if isinstance(item, int):
            for dtype in (self.index, dtypes.i64, dtypes.u64):
                if dtype.min <= item <= dtype.max:
                    return dtype
            raise KernelError(f"{item} does not fit in 64 bits")
        if isinstance(item, np.generic):
            return dtypes.as_dtype(item.dtype)
        if isinstance(item, float):
            return self.real
        raise KernelError(f"expected a number, not a {type(item).__name__}")

    def meet(self, *items: Any) -> DType:
        """The type that all of `items` can be brought to. Values of one type keep it."""
        plain = [item for item in items if type(item) in (int, float)]
        typed = [self.type_of(item) for item in items if type(item) not in (int, float)]
        dtype = typed[0] if typed else self.type_of(plain[0])
        for other in typed:
            dtype = dtype if other is dtype else promote(dtype, other)
        for number in plain:
            if dtype.is_float:
                dtype = promote(dtype, dtype)
            elif type(number) is float or dtype is boolean or not dtype.min <= number <= dtype.max:
                dtype = promote(dtype, self.type_of(number))
        return dtype

    def apply(self, opcode: Opcode, *items: Scalar) -> Expr:
        """An elementwise opcode on anything numeric, promoted to one type and width."""
        if len(items) == 2 and opcode not in opcodes.FLOAT_ONLY and (pair := _indices(*items)):
            dtype = boolean if opcode in opcodes.COMPARISONS else pair[0].dtype
            return self.compute(opcode, pair, dtype, 1)
        dtype = self.meet(*items)
        if dtype is not boolean or opcode not in opcodes.BITWISE:
            dtype = promote(dtype, dtype)
        if not dtype.is_float and opcode in opcodes.FLOAT_ONLY:
            dtype = self.real
        elif dtype.is_float and opcode in ("floordiv", "mod"):
            raise KernelError("// and % take integers in a kernel", hint="Use cm.floor(x / y).")
        elif dtype.is_float and (opcode in opcodes.INTEGER_ONLY or opcode in opcodes.BITWISE):
            raise KernelError(f"a bit operation takes integers, not {dtype}")
        width = max(item.width if type(item) is Expr else 1 for item in items)
        args = tuple(self.expr(item, dtype, width).operand for item in items)
        return self.compute(
            opcode, args, boolean if opcode in opcodes.COMPARISONS else dtype, width
        )

    def min(self, a: Scalar, b: Scalar) -> Expr:
        return self.apply("min", a, b)

    def max(self, a: Scalar, b: Scalar) -> Expr:
        return self.apply("max", a, b)

    def select(self, condition: Scalar, a: Scalar, b: Scalar) -> Expr:
        """`a` where `condition` holds, else `b`."""
        test, dtype = self.expr(condition, boolean), self.meet(a, b)
        width = max(item.width if type(item) is Expr else 1 for item in (test, a, b))
        choices = [self.expr(item, dtype, width).operand for item in (a, b)]
        return self.compute("select", (test.operand, *choices), dtype, width)

    def pick(self, parts: Sequence[Expr], picks: Sequence[int] | None = None) -> Expr:
        """A vector of the chosen elements of `parts` laid end to end: by default, all of them."""
        chosen = tuple(range(sum(part.width for part in parts)) if picks is None else picks)
        if not chosen:
            raise KernelError("a vector needs at least one element")
        args = tuple(part.operand for part in parts)
        return self.compute("pick", args, parts[0].dtype, len(chosen), chosen)

    def position(self, coordinate: ops.Coordinate, axis: int = 0) -> Expr:
        return self.define(ops.Position, self.index, 1, coordinate, axis)

    def read(self, variable: Variable) -> Expr:
        return self.define(ops.Read, variable.dtype, variable.width, variable)

    def write(self, variable: Variable, item: Scalar) -> None:
        self.emit(ops.Write, variable, self.expr(item, variable.dtype, variable.width))

    def load(
        self,
        memory: Memory,
        offset: Scalar,
        width: int = 1,
        guard: Scalar = True,
        fill: Scalar = 0,
        count: Scalar | None = None,
    ) -> Expr:
        """`width` neighbouring elements. See `ops.Load` for the masks."""
        at, masks = self.expr(offset, self.index), self._masks(guard, count)
        filler = self.expr(fill, memory.dtype)
        return self.define(ops.Load, memory.dtype, width, memory, at, masks[0], filler, masks[1])

    def store(
        self,
        memory: Memory,
        offset: Scalar,
        item: Scalar,
        guard: Scalar = True,
        count: Scalar | None = None,
    ) -> None:
        at, stored = self.expr(offset, self.index), self.expr(item, memory.dtype)
        self.emit(ops.Store, memory, at, stored, *self._masks(guard, count))

    def shuffle(self, item: Expr, lane: Scalar) -> Expr:
        return self.define(ops.Shuffle, item.dtype, item.width, item, self.expr(lane, self.index))

    def barrier(self, scope: str = "block") -> None:
        self.emit(ops.Barrier, scope)

    @contextlib.contextmanager
    def region(self, *, repeats: bool = False) -> Iterator[list[ops.AnyOp]]:
        """Collects ops for a region. `repeats` says that it is a loop's body."""
        outer, self.ops = self.ops, []
        try:
            yield self.ops
        finally:
            self.ops = outer

    def branch(
        self, condition: Expr, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None
    ) -> None:
        """An `if`, whose two sides the functions write."""
        if condition.constant is not None:
            (then if condition.constant else otherwise)()
            return
        sides, location = [], self.location
        for write_side in (then, otherwise):
            with self.region() as side:
                write_side()
            sides.append(tuple(side))
        self.location = location
        self.emit(ops.If, condition, *sides)

    @contextlib.contextmanager
    def loop(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> Iterator[Expr]:
        """A counted loop with a positive step. Gives its index."""
        dtype, location = promote(self.meet(start, stop, step), self.index), self.location
        bounds = [self.expr(bound, dtype) for bound in (start, stop, step)]
        with self.region(repeats=True) as body:
            index = self.loop_index(*bounds)
            yield index
        self.location = location
        self.emit(ops.For, index, *bounds, tuple(body))

    def loop_index(self, start: Expr, stop: Expr, step: Expr) -> Expr:
        return Expr(self, self.value(start.dtype))

    def _masks(self, guard: Scalar, count: Scalar | None) -> tuple[Expr, Expr | None]:
        return self.expr(guard, boolean), None if count is None else self.expr(count, self.index)

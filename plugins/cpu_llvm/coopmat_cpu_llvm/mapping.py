"""A function of one cell, applied to rows a vector at a time.

LLVM's own vectoriser would test each lane's index against the extent of each array, in 64 bits.
Here a load whose index rises with the column is tested at the two ends of the row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import Lowering

Function = Callable[[Sequence[ir.Expr], ir.Expr, ir.Expr], ir.Expr]  # of cells, row and column
Ramp = tuple[ir.Expr, ir.Expr | None]  # rises by one in each lane, up to a limit if it has one
Values = dict[ir.Operand, ir.Expr]


def in_vectors(
    b: Lowering, length: ir.Expr, width: int, body: Callable[[ir.Expr, ir.Expr | None], None]
) -> None:
    """Calls `body(start, count)` for each vector. Only a last one that is short has a count."""
    whole = b.max(length, 0) & -width
    if whole.constant != 0:
        with b.loop(0, whole, width) as start:
            body(start, None)
    b.branch(whole < length, lambda: body(whole, length - whole))


def apply(b: Lowering, to: ir.Window, sources: Sequence[ir.Window], function: Function) -> None:
    """Sets each cell of `to`. A source may repeat a row or a column by a stride of zero."""

    def cell(row: ir.Expr, col: ir.Expr) -> ir.Expr:
        return function([b.load(x.memory, x.at(row, col)) for x in sources], row, col)

    width = b.target.vector_bytes // max(4, *(x.memory.dtype.itemsize for x in sources))
    with b.loop(0, b.select(to.guard & (to.shape[1] > 0), to.shape[0], 0)) as row:

        def one_by_one() -> None:
            with b.loop(0, to.shape[1]) as col:
                b.store(to.memory, to.at(row, col), cell(row, col))

        with b.region() as body:
            b.stop_hoisting()
            col = b.assume(b.expr(b.value(b.index)), 0)
            result = cell(row, col)
        trace = _Trace(b, body, col.operand)
        plain = to.strides[1].constant == 1 and to.memory.dtype is not cm.boolean
        if not (plain and trace.is_regular):
            one_by_one()
            return
        steady = trace.steady()

        def vector(start: ir.Expr, count: ir.Expr | None) -> None:
            values = trace.vectors(steady, start, width, count)
            cells = b.expr(values.get(result.operand, result), width=width)
            b.store(to.memory, to.at(row, start), cells, count=count)

        inside = trace.loads_inside(steady, b.expr(0)) & trace.loads_inside(steady, to.shape[1] - 1)
        b.branch(inside, lambda: in_vectors(b, to.shape[1], width, vector), one_by_one)


class _Trace:
    """The ops for one cell, and how each of their values changes along a row."""

    def __init__(self, b: Lowering, body: Sequence[ops.AnyOp], col: ir.Operand) -> None:
        self.b, self.col = b, col
        self.body = [op for op in body if isinstance(op, ops.Compute | ops.Load)]
        # A "span" is true in one run of columns, so it is true throughout if it is at both ends.
        self.kinds: dict[ir.Operand, str] = {col: "ramp"}
        self.is_regular = len(self.body) == len(body)
        for op in self.body:
            if kind := self._kind(op):
                self.kinds[op.out] = kind

    def _kind(self, op: ops.Compute | ops.Load) -> str | None:
        if isinstance(op, ops.Load):
            offset, guard, *rest = map(self.kinds.get, (op.offset, op.guard, op.fill))
            if not (offset or guard or any(rest) or op.count):
                return None
            is_run = offset == "ramp" and guard in (None, "span") and op.out.width == 1
            self.is_regular &= is_run and not any(rest) and op.count is None
            return "any"
        kinds = [self.kinds.get(arg) for arg in op.args]
        if not any(kinds):
            return None
        self.is_regular &= op.opcode != "pick" and all(x.width == 1 for x in (op.out, *op.args))
        match op.opcode, kinds:
            case ("add" | "min" | "sub", ["ramp", None]) | ("add" | "min", [None, "ramp"]):
                return "ramp"
            case "lt" | "le", ["ramp", None] | [None, "ramp"]:
                return "span"
            case "and", ["span" | None, "span" | None]:
                return "span"
        return "any"

    def _get(self, values: Values, operand: ir.Operand) -> ir.Expr:
        return values[operand] if operand in values else self.b.expr(operand)

    def _repeat(self, op: ops.Compute | ops.Load, values: Values, width: int = 1) -> None:
        b, out = self.b, op.out
        if isinstance(op, ops.Load):
            at, guard, fill = (self._get(values, x) for x in (op.offset, op.guard, op.fill))
            values[out] = b.load(op.memory, at, out.width, guard, fill)
        else:
            args = tuple(b.expr(self._get(values, x), width=width).operand for x in op.args)
            values[out] = b.compute(op.opcode, args, out.dtype, out.width * width, op.picks)

    def steady(self) -> Values:
        """What is the same for the whole row."""
        values: Values = {}
        for op in self.body:
            if op.out not in self.kinds:
                self._repeat(op, values)
        return values

    def loads_inside(self, steady: Values, col: ir.Expr) -> ir.Expr:
        values, inside = steady | {self.col: col}, self.b.expr(True)
        for op in self.body:
            if self.kinds.get(op.out) in ("ramp", "span"):
                self._repeat(op, values)
            elif isinstance(op, ops.Load) and op.out in self.kinds:
                inside &= self._get(values, op.guard)
        return inside

    def vectors(self, steady: Values, start: ir.Expr, width: int, count: ir.Expr | None) -> Values:
        b = self.b
        values = steady | {self.col: start + b.pick([b.expr(lane) for lane in range(width)])}
        ramps: dict[ir.Operand, Ramp] = {self.col: (start, None)}
        for op in (op for op in self.body if op.out in self.kinds):
            if isinstance(op, ops.Load):
                values[op.out] = self._load(op.memory, ramps[op.offset], width, count)
                continue
            self._repeat(op, values, width)
            if self.kinds[op.out] == "ramp":
                ramp, other = sorted(op.args, key=lambda arg: arg not in ramps)
                (first, limit), by = ramps[ramp], self._get(steady, other)
                if op.opcode == "min":
                    ramps[op.out] = first, by if limit is None else b.min(limit, by)
                else:
                    by = -by if op.opcode == "sub" else by
                    ramps[op.out] = first + by, None if limit is None else limit + by
        return values

    def _load(self, memory: ir.Memory, ramp: Ramp, width: int, count: ir.Expr | None) -> ir.Expr:
        b, (first, limit) = self.b, ramp
        if memory.dtype is cm.boolean:
            return self._load(replace(memory, dtype=cm.u8), ramp, width, count) != 0
        if limit is None:
            return b.load(memory, first, width, count=count)
        lanes = b.expr(width) if count is None else count
        last = b.load(memory, b.min(limit, first + lanes - 1))
        return b.load(memory, first, width, True, last, b.min(limit - first, lanes))

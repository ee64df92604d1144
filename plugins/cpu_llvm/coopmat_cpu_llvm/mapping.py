"""A function of one cell, applied to rows a vector at a time.

LLVM's own vectoriser would test each lane's index against the extent of each array, in 64 bits.
Here a load whose index rises with the column is tested at the two ends of the row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import Lowering

Function = Callable[[Sequence[ir.Expr], ir.Expr, ir.Expr], ir.Expr]  # of cells, row and column
Ramp = tuple[ir.Expr, ir.Expr | None]  # rises by one in each lane, up to a limit if it has one
Values = dict[ir.Operand, ir.Expr]


def apply(b: Lowering, to: ir.Window, sources: Sequence[ir.Window], function: Function) -> None:
    """Sets each cell of `to`. A source may repeat a row or a column by a stride of zero."""

    def cell(row: ir.Expr, col: ir.Expr) -> ir.Expr:
        return function([b.load(x.memory, x.at(row, col)) for x in sources], row, col)

    rows, cols = b.select(to.guard & (to.shape[1] > 0), to.shape[0], 0), to.shape[1]
    width = b.target.vector_bytes // max(4, *(x.memory.dtype.itemsize for x in sources))
    with b.region() as body:
        b.stop_hoisting()
        row, col = (b.assume(b.expr(b.value(b.index)), 0) for _ in range(2))
        result = cell(row, col)
    trace, down = _Trace(b, body, col.operand), _Trace(b, body, row.operand)
    is_dense, done, whole = to.strides[1].constant == 1, b.expr(0), b.max(cols, 0) & -width

    def in_vectors(first: ir.Expr, end: ir.Expr, count: ir.Expr | None) -> None:
        with b.loop(0, b.select(first < end, done, 0)) as at:
            steady = trace.steady({row.operand: at})
            with b.loop(first, end, width) if count is None else nullcontext(first) as start:
                values = trace.vectors(steady, start, width, count)
                cells = b.expr(values.get(result.operand, result), width=width)
                if is_dense:
                    b.store(to.memory, to.at(at, start), cells, count=count)
                else:
                    cells = cells.to(to.memory.dtype)
                    for lane in range(width):
                        b.store(to.memory, to.at(at, start + lane), cells[lane])

    def is_inside(at: ir.Expr) -> ir.Expr:
        steady = trace.steady({row.operand: at})
        return trace.loads_inside(steady, b.expr(0)) & trace.loads_inside(steady, cols - 1)

    if to.memory.dtype is not cm.boolean and trace.is_regular:
        done = _leading(b, rows, is_inside, down.has_spans) if trace.guards else rows
        if whole.constant != 0:
            in_vectors(b.expr(0), whole, None)
        if is_dense and (cols - whole).constant != 0:
            in_vectors(whole, cols, cols - whole)
    if not (is_dense and done is rows):
        with (
            b.loop(done if is_dense else 0, rows) as i,
            b.loop(0 if is_dense else b.select(i < done, whole, 0), cols) as j,
        ):
            b.store(to.memory, to.at(i, j), cell(i, j))


def _leading(
    b: Lowering, rows: ir.Expr, holds: Callable[[ir.Expr], ir.Expr], is_span: bool
) -> ir.Expr:
    """How many rows come before the first for which something does not hold."""
    count, at_ends = b.variable("leading", rows.dtype), b.variable("at_ends", cm.boolean)
    b.write(count, rows)
    b.write(at_ends, False)
    b.branch((rows > 0) & is_span, lambda: b.write(at_ends, holds(b.expr(0)) & holds(rows - 1)))
    with b.loop(0, b.select(b.read(at_ends), 0, rows)) as row:
        b.write(count, b.select(holds(row), b.read(count), b.min(b.read(count), row)))
    return b.assume(b.read(count), 0)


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

    @property
    def guards(self) -> list[ir.Operand]:
        """Of the loads that change along the way, and may be outside their array."""
        loads = (op for op in self.body if isinstance(op, ops.Load) and op.out in self.kinds)
        return [op.guard for op in loads if self.b.expr(op.guard).constant != 1]

    @property
    def has_spans(self) -> bool:
        """Whether each load is inside its array throughout if it is at both ends."""
        return all(self.kinds.get(guard, "span") == "span" for guard in self.guards)

    def steady(self, given: Values) -> Values:
        """What is the same for the whole row."""
        values = dict(given)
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

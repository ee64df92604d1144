"""Writes the ops that emitters know once more, through the optimising builder."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from coopmat import ir
from coopmat.compiler import matrix_moves
from coopmat.dtypes import UNSIGNED
from coopmat.errors import UnsupportedError
from coopmat.ir import Expr, Memory, Value, ops, walk
from coopmat.language.inspecting import printable

if TYPE_CHECKING:
    from coopmat.compiler.lowering import Lowering


def replay(b: Lowering, op: ops.AnyOp) -> None:
    get = b.get
    match op:
        case ops.Compute(out=out):
            args = tuple(get(arg).operand for arg in op.args)
            b.bind(out, b.compute(op.opcode, args, out.dtype, out.width, op.picks))
        case ops.Position():
            b.bind(op.out, b.position(op.coordinate, op.axis))
        case ops.Read():
            b.bind(op.out, b.read(b.get_storage(op.variable)))
        case ops.Write():
            b.write(b.get_storage(op.variable), get(op.value))
        case ops.Load(out=out):
            memory, count = b.get_storage(op.memory), get(op.count) if op.count else None
            at, guard, fill = get(op.offset), get(op.guard), get(op.fill)
            b.bind(out, b.load(memory, at, out.width, guard, fill, count))
        case ops.Store():
            memory, count = b.get_storage(op.memory), get(op.count) if op.count else None
            b.store(memory, get(op.offset), get(op.value), get(op.guard), count)
        case ops.Shuffle():
            b.bind(op.out, b.shuffle(get(op.value), get(op.lane)))
        case ops.LoadMatrix(out=out):
            memory, matrices = b.get_storage(op.memory), out.width * out.dtype.itemsize // 4
            rows = memory, get(op.offset), get(op.guard)
            b.bind(out, matrix_moves.load_matrix(b, *rows, matrices, op.transposed))
        case ops.StoreMatrix():
            memory, at = b.get_storage(op.memory), get(op.offset)
            matrix_moves.store_matrix(b, memory, at, get(op.value), get(op.guard), op.transposed)
        case ops.Barrier():
            b.barrier(op.scope)
        case ops.If():
            b.branch(get(op.condition), lambda: b.lower(op.then), lambda: b.lower(op.otherwise))
        case ops.For():
            with _counting(b, get(op.start), get(op.stop), get(op.step)) as index:
                b.bind(op.index, index)
                b.lower(op.body)
        case ops.Loop():
            with b.region(repeats=True) as body:
                b.lower(op.body)
            b.emit(ops.Loop, tuple(body))
        case ops.Assert() if get(op.condition).constant:
            pass
        case ops.CheckIndex() if not b.checks:
            pass
        case ops.Probe() if not b.checks:
            _print_probe(b, op)
        case _:
            _copy(b, op)


@contextlib.contextmanager
def _counting(b: Lowering, start: Expr, stop: Expr, step: Expr) -> Iterator[Expr]:
    """A loop's index. If the step past `stop` could wrap around, the turns are counted instead."""
    dtype = start.dtype
    if b.facts(stop).high - 1 + b.facts(step).high <= dtype.max:
        with b.loop(start, stop, step) as index:
            yield index
        return
    unsigned = UNSIGNED[dtype.itemsize]
    last = ((stop - start - 1).to(unsigned) // step.to(unsigned)).to(dtype)
    first = max(int(dtype.min), -1)  # there may be one more turn than the largest number
    with b.loop(b.expr(first, dtype), b.select(start < stop, last + (first + 1), first)) as turn:
        index = start + (turn - first) * step
        # After one turn at most it is `start` itself, of which this is not true outside the loop.
        inside = b.level(index) == b.level(turn)
        yield b.assume(index, b.facts(start).low, below=stop) if inside else index


def _print_probe(b: Lowering, op: ops.Probe) -> None:
    """Away from the simulator, a fragment is printed a cell at a time."""
    parts: list[Any] = [b.get(x) if isinstance(x, Value | ir.Const) else x for x in op.parts]
    if op.action == "print":
        line = tuple(x for x in parts if not isinstance(x, int))
        b.branch(b.lane_id == 0, lambda: _print(b, line))
    elif op.action == "cell" and isinstance(parts[0], int):
        _, name, _, _, row, col, value = parts
        _print(b, (f"{name}[", row, ", ", col, "] = ", value))
    else:
        hint = f"Launch with device='sim:{b.target}', or take it out."
        raise UnsupportedError("only the simulator can stop at breakpoint()", hint=hint)


def _print(b: Lowering, parts: Sequence[str | Expr]) -> None:
    wide = (x if isinstance(x, str) else printable(x, b.target).operand for x in parts)
    b.emit(ops.Print, tuple(wide))


def _copy(b: Lowering, op: ops.AnyOp) -> None:
    """Writes an op that lowering has no rule for, with its operands replaced."""

    def replaced(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(replaced, item))
        if isinstance(item, Memory | ir.Variable):
            return b.get_storage(item)
        return b.get(item).operand if isinstance(item, Value) else item

    for result in walk.results(op):
        assert isinstance(result, Value)
        b.bind(result, Expr(b, b.value(result.dtype, result.width)))
    names = [field.name for field in dataclasses.fields(op) if not field.kw_only]
    b.emit(type(op), *(replaced(getattr(op, name)) for name in names))

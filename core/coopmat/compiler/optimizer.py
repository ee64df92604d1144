"""A builder that folds, numbers and hoists each op as it is written.

Doing so on the way, and not in passes afterwards, keeps compile time linear. It also lets a
lowering ask what is known about an offset before it chooses an instruction.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from coopmat.compiler import facts, fold
from coopmat.compiler.facts import Facts
from coopmat.dtypes import DType
from coopmat.ir import Builder, Const, Expr, Operand, Scalar, Value, Variable, const, opcodes, ops
from coopmat.ir.opcodes import Opcode


@dataclass
class _Scope:
    """A region that is still open."""

    ops: list[ops.AnyOp]
    hoists: bool = False  # it is a loop that invariants should leave
    fence: bool = False  # nothing may leave it
    numbered: list[Hashable] = field(default_factory=list)
    # What variables and memory are known to hold at the end of `ops`.
    variables: dict[int, Expr] = field(default_factory=dict)
    loads: dict[Hashable, Expr] = field(default_factory=dict)


class Optimizer(Builder):
    """A builder that folds, reuses and hoists each op as it is given it."""

    def __init__(self, index: DType) -> None:
        super().__init__(index)
        self._scopes = [_Scope(self.ops)]
        self._numbered: dict[Hashable, Expr] = {}
        self._definitions: dict[int, ops.Compute] = {}
        self._depths: dict[int, int] = {}  # how many regions enclose each definition
        self._levels: dict[int, int] = {}
        self._facts: dict[int, Facts] = {}
        self._bounds: dict[int, Operand] = {}  # a value that each is known to be below

    def value(self, dtype: DType, width: int = 1) -> Value:
        value = super().value(dtype, width)
        self._depths[value.id] = self._levels[value.id] = len(self._scopes) - 1
        return value

    def level(self, item: Expr) -> int:
        """The depth of the innermost region that `item` depends on, wherever it is computed."""
        return self._levels[item.operand.id] if isinstance(item.operand, Value) else 0

    def operands(self, item: Expr, opcode: Opcode) -> list[Expr] | None:
        """The operands of `item`, if it is the result of that opcode."""
        definition = self._definitions.get(getattr(item.operand, "id", -1))
        if definition is None or definition.opcode != opcode:
            return None
        return [Expr(self, arg) for arg in definition.args]

    def split(self, item: Expr) -> tuple[Expr, int]:
        """An integer as the sum of a run-time part and a constant."""
        operand = item.operand
        if isinstance(operand, Const):
            return Expr(self, const(0, operand.dtype)), operand.number
        definition = self._definitions.get(operand.id)
        if definition and definition.opcode == "add":
            rest, last = definition.args
            if type(last) is Const and last.number:
                return Expr(self, rest), last.number
        return item, 0

    def element_source(self, vector: Operand, index: int) -> tuple[Operand, int]:
        """Where an element was picked from, if it was."""
        if isinstance(vector, Const):
            return Const(vector.dtype, vector.bits), 0
        definition = self._definitions.get(vector.id)
        if definition is None or definition.opcode != "pick":
            return vector, index
        index = definition.picks[index]
        for source in definition.args:
            if index < source.width:
                break
            index -= source.width
        return source, index

    def facts(self, item: Expr) -> Facts:
        if isinstance(item.operand, Const):
            return facts.exactly(item.operand.number)
        return self._facts.get(item.operand.id) or facts.anything(item.dtype)

    def assume(
        self,
        item: Expr,
        low: int | None = None,
        high: int | None = None,
        multiple_of: int = 1,
        below: Expr | None = None,
    ) -> Expr:
        """Promises something about an integer that is true wherever it is visible."""
        if isinstance(item.operand, Value):
            known = self.facts(item)
            if below is not None:
                self._bounds[item.operand.id] = below.operand
                high = self.facts(below).high - 1
            low = known.low if low is None else max(low, known.low)
            high = known.high if high is None else min(high, known.high)
            # An empty range means that the code is never reached, and any facts will do.
            new = facts.bounded(item.dtype, low, max(low, high), known.bits & -multiple_of)
            self._facts[item.operand.id] = new
            if new.low == new.high:
                return self.expr(new.low, item.dtype)
        return item

    def below(self, a: Expr, b: Expr) -> bool:
        """Whether `a < b` is certain."""
        bound = self._bounds.get(getattr(a.operand, "id", -1))
        return bound is b.operand or self.facts(a).high < self.facts(b).low

    def at_most(self, a: Expr, b: Expr) -> bool:
        return a.operand is b.operand or self.facts(a).high <= self.facts(b).low or self.below(a, b)

    def compute(
        self,
        opcode: Opcode,
        args: tuple[Operand, ...],
        dtype: DType,
        width: int,
        picks: tuple[int, ...] = (),
    ) -> Expr:
        if opcode == "pick":
            return self._pick(args, picks)
        first, last = args[0], args[-1]
        if type(first) is Const and all(type(arg) is Const for arg in args):
            if result := fold.evaluated(opcode, args, dtype, width):
                return Expr(self, result)
        elif (
            opcode in opcodes.COMMUTATIVE
            and type(last) is Value
            and (isinstance(first, Const) or first.id > last.id)
        ):
            args = last, first
        key = (opcode, args, dtype)
        if (known := self._numbered.get(key)) is not None:
            return known
        given = [Expr(self, arg) for arg in args]
        if opcode in ("floordiv", "mod"):
            return fold.divided(self, opcode, *given)
        if (simpler := fold.simplified(self, opcode, given, dtype)) is not None:
            return simpler
        known_facts = None
        inputs = given[1:] if opcode == "select" else given
        if dtype.is_integer and width == 1 and inputs[0].dtype.is_integer:
            known_facts = facts.of_result(opcode, [self.facts(arg) for arg in inputs], dtype)
            if known_facts.low == known_facts.high:
                return Expr(self, const(known_facts.low, dtype))
        if (expanded := self.expand(opcode, given, dtype)) is not None:
            return expanded
        return self._place(key, opcode, args, dtype, width, (), known_facts)

    def expand(self, opcode: Opcode, args: list[Expr], dtype: DType) -> Expr | None:
        """The op in terms of simpler ones, if the target lacks it."""
        return None

    def _pick(self, args: tuple[Operand, ...], picks: tuple[int, ...]) -> Expr:
        elements = fold.picked(self, args, picks)
        starts: dict[Operand, int] = {}
        end = 0
        for source, _ in elements:
            if source not in starts:
                starts[source], end = end, end + source.width
        args, picks = tuple(starts), tuple(starts[source] + index for source, index in elements)
        first = args[0]
        if len(args) == 1 and isinstance(first, Const):
            return Expr(self, Const(first.dtype, first.bits, len(picks)))
        if len(args) == 1 and picks == tuple(range(first.width)):
            return Expr(self, first)
        key = (args, picks)
        known = self._numbered.get(key)
        if known is not None:
            return known
        return self._place(key, "pick", args, first.dtype, len(picks), picks, None)

    def _place(
        self,
        key: Hashable,
        opcode: Opcode,
        args: tuple[Operand, ...],
        dtype: DType,
        width: int,
        picks: tuple[int, ...],
        known: Facts | None,
    ) -> Expr:
        """Writes a pure op, in front of the outermost loop that does not change its operands."""
        ids = [arg.id for arg in args if type(arg) is Value]
        needs = max(map(self._depths.__getitem__, ids), default=0)
        depth = len(self._scopes) - 1
        for inner in range(depth, needs, -1):
            if self._scopes[inner].fence:
                break
            if self._scopes[inner].hoists:
                depth = inner - 1
        out = self.value(dtype, width)
        op = ops.Compute(out, opcode, args, picks, location=self.location)
        self._scopes[depth].ops.append(op)
        self._scopes[depth].numbered.append(key)
        self._depths[out.id], self._definitions[out.id] = depth, op
        self._levels[out.id] = max(map(self._levels.__getitem__, ids), default=0)
        if known:
            self._facts[out.id] = known
        result = self._numbered[key] = Expr(self, out)
        return result

    def emit(self, kind: Callable[..., ops.AnyOp], *fields: Any) -> None:
        super().emit(kind, *fields)
        op = self.ops[-1]
        if op.traits.orders_memory:
            for scope in self._scopes:
                scope.loads.clear()
        for name in op.traits.writes:
            changed = getattr(op, name)
            for entity in changed if type(changed) is tuple else (changed,):
                for scope in self._scopes:
                    scope.variables.pop(entity.id, None)

    def define(
        self, kind: Callable[..., ops.AnyOp], dtype: DType, width: int, *fields: Any
    ) -> Expr:
        if kind is not ops.Load:
            return super().define(kind, dtype, width, *fields)
        key = (width, fields[0].id, *(x if x is None else x.operand for x in fields[1:]))
        loads = self._scopes[-1].loads
        if key not in loads:
            loads[key] = super().define(kind, dtype, width, *fields)
        return loads[key]

    def read(self, variable: Variable) -> Expr:
        known = self._scopes[-1].variables
        if variable.id not in known:
            known[variable.id] = super().read(variable)
        return known[variable.id]

    def write(self, variable: Variable, item: Scalar) -> None:
        value = self.expr(item, variable.dtype, variable.width)
        super().write(variable, value)
        self._scopes[-1].variables[variable.id] = value

    @contextlib.contextmanager
    def region(self, *, repeats: bool = False) -> Iterator[list[ops.AnyOp]]:
        outer = self._scopes[-1]
        with super().region() as body:
            # What a loop will overwrite is not known yet, so nothing is carried into one.
            scope = _Scope(body, repeats, variables={} if repeats else dict(outer.variables))
            self._scopes.append(scope)
            try:
                yield body
            finally:
                self._scopes.pop()
                for key in scope.numbered:
                    self._numbered.pop(key, None)  # Ctrl-C may have come before it was entered

    def stop_hoisting(self) -> None:
        """Keeps ops inside the open region.

        For a loop that is long and seldom repeats, where what was hoisted would only occupy
        registers that its inner loops need.
        """
        self._scopes[-1].fence = True

    def loop_index(self, start: Expr, stop: Expr, step: Expr) -> Expr:
        index, first = super().loop_index(start, stop, step), self.facts(start)
        multiple_of = min(first.multiple_of, self.facts(step).multiple_of)
        self.assume(index, first.low, multiple_of=multiple_of, below=stop)
        return index

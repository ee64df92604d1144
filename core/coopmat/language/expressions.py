"""Evaluates expressions, mostly as plain Python: run-time values write IR by their operators."""

from __future__ import annotations

import abc
import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from coopmat.errors import KernelError, Location
from coopmat.ir import Expr
from coopmat.language import flow
from coopmat.language.builtins import Text, is_run_time, truth
from coopmat.language.captures import Captures, cell_of, global_of
from coopmat.language.comparisons import compare
from coopmat.language.context import Trace
from coopmat.language.frames import Frame, Undefined
from coopmat.language.loops import unroll

# fmt: off
BINARY = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.MatMult: "matmul",
}
_UNARY: dict[type, Callable[..., Any]] = {
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Not: operator.not_,
}
_KEYWORDS = {
    "ClassDef": "class", "ImportFrom": "import", "Delete": "del", "YieldFrom": "yield",
    "AsyncFunctionDef": "async def", "TryStar": "try",
}
# fmt: on
MAX_NESTING = 128  # each `elif`, `and` and `or` is a level too
MAX_STEPS = 1_000_000
MAX_CALLS = 100_000  # a call costs many statements' time, so `MAX_STEPS` would come too late

_CHOICE = "the result of a conditional expression"


def unsupported(node: ast.AST) -> NoReturn:
    name = type(node).__name__
    raise KernelError(
        f"a kernel cannot hold `{_KEYWORDS.get(name, name.lower())}`",
        hint="Do that before the launch, and pass in what it gives.",
    )


def too_deep(location: Location | None = None) -> KernelError:
    return KernelError(
        f"the code is nested too deeply: {MAX_NESTING} levels at most, and within Python's "
        "recursion limit",
        location,
        hint="Each elif, and, or and operator adds a level. Use a loop, or several statements.",
    )


class Evaluator(abc.ABC):
    def __init__(self, builder: Trace, captures: Captures) -> None:
        self.builder = builder
        self.captures = captures
        self.frames: list[Frame] = []
        self.iterators: dict[int, int] = {}  # `branches` where each was given a name, by id
        self.branches = 0  # how many run-time branches and loops are open
        self.rebound: dict[ast.stmt, set[Any]] = {}  # for `OpenLoop.trace`, by the loop
        self._steps = self._calls = 0

    @abc.abstractmethod
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None: ...

    @abc.abstractmethod
    def define(self, node: ast.FunctionDef | ast.Lambda) -> Any: ...

    def evaluate(self, node: ast.expr) -> Any:
        return getattr(self, f"_{type(node).__name__}", unsupported)(node)

    def step(self) -> None:
        """Counts work that may write no op, so that unrolled loops in one another still end."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise KernelError(
                f"more than {MAX_STEPS:,} statements have run at compile time",
                hint="Loop with range(), or work that out before the launch.",
            )

    def count_calls(self, count: int) -> None:
        """A branch or loop saves the names of every open call, which costs as much as calling."""
        self._calls += count
        if self._calls > MAX_CALLS:
            raise KernelError(
                f"more than {MAX_CALLS:,} calls, and branches and loops in them, have been traced",
                hint="Calls are inlined. Loop with range(), or work that out before the launch.",
            )

    def branch(self, condition: Any, then: flow.Path, otherwise: flow.Path) -> flow.Exit | None:
        if hasattr(condition, "__bool__") or hasattr(condition, "__len__"):
            self.captures.watch(condition)
        test = truth(condition)
        if not isinstance(test, Expr):
            return then() if test else otherwise()
        if self.branches >= MAX_NESTING:
            raise too_deep()
        self.count_calls(len(self.frames) - 1)
        self.branches += 1
        try:
            return flow.branch(self.frames, test, then, otherwise)
        finally:
            self.branches -= 1

    def _choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Evaluates only the side that is taken, so that `i < n and t[i]` is safe."""
        names = self.frames[-1].names
        self.branch(
            condition,
            lambda: names.update({_CHOICE: then()}),
            lambda: names.update({_CHOICE: otherwise()}),
        )
        return defined(names.pop(_CHOICE), _CHOICE)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        name, function = node.id, self.frames[-1].function
        frame: Frame | None = self.frames[-1]
        while frame:
            if name in frame.names:
                return self._usable(defined(frame.names[name], name), name)
            if name in frame.own:
                raise KernelError(f"{name} is used before it is assigned")
            frame = frame.parent
        if name in (free := function.__code__.co_freevars):
            return self.captures.read(function, cell_of, free.index(name), name)
        return self.captures.read(function, global_of, name)

    def _usable(self, value: Any, name: str) -> Any:
        if isinstance(value, Iterator) and self.branches > self.iterators.get(id(value), 0):
            cause = f"the iterator {name} would advance inside a run-time branch or loop"
            raise KernelError(cause, hint="It exists only at compile time. Make a list of it.")
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.captures.read(self.evaluate(node.value), getattr, node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.item(self.evaluate(node.value), self.evaluate(node.slice))

    def item(self, container: Any, key: Any) -> Any:
        if isinstance(key, Expr) and isinstance(container, list | tuple | dict | Expr):
            raise KernelError(
                "a list, tuple, dict or vector needs an index that is known at compile time",
                hint="Loop with cm.unroll(n) in place of range(n), or use cm.shared.",
            )
        if isinstance(key, int | str):
            return defined(self.captures.read(container, operator.getitem, key), f"item {key!r}")
        return self.captures.watch(container)[key]

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(
            *(part and self.evaluate(part) for part in (node.lower, node.upper, node.step))
        )

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += (
                self.captures.watch(self.evaluate(node.value))
                if isinstance(node, ast.Starred)
                else [self.evaluate(node)]
            )
        return items

    def _List(self, node: ast.List) -> list[Any]:
        return self._items(node.elts)

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._items(node.elts))

    def _Set(self, node: ast.Set) -> set[Any]:
        return set(self._items(node.elts))

    def _Dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values):
            result |= {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
        return result

    def _BinOp(self, node: ast.BinOp) -> Any:
        function = getattr(operator, f"__{BINARY[type(node.op)]}__")
        return self.call(function, self.evaluate(node.left), self.evaluate(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.call(_UNARY[type(node.op)], self.evaluate(node.operand))

    def _BoolOp(self, node: ast.BoolOp, start: int = 0) -> Any:
        first = self.evaluate(node.values[start])
        if start + 1 == len(node.values):
            return first
        sides = [lambda: self._BoolOp(node, start + 1), lambda: first]
        return self._choose(first, *(sides if isinstance(node.op, ast.And) else sides[::-1]))

    def _Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, position: int) -> Any:
            right = self.evaluate(node.comparators[position])
            if not isinstance(node.ops[position], ast.Is | ast.IsNot):
                left, right = map(self.captures.watch, (left, right))
            holds = compare(node.ops[position], left, right)
            if position + 1 == len(node.ops):
                return holds
            return self._choose(holds, lambda: chain(right, position + 1), lambda: False)

        return chain(self.evaluate(node.left), 0)

    def _IfExp(self, node: ast.IfExp) -> Any:
        test = self.evaluate(node.test)
        return self._choose(
            test, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse)
        )

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def _Lambda(self, node: ast.Lambda) -> Any:
        return self.define(node)

    def _Call(self, node: ast.Call) -> Any:
        function, args = self.evaluate(node.func), self._items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            kwargs |= {keyword.arg: value} if keyword.arg else value
        return self.call(function, *args, **kwargs)

    def _JoinedStr(self, node: ast.JoinedStr) -> str | Text:
        parts = [self.evaluate(part) for part in node.values]
        return Text(parts) if is_run_time(parts) else "".join(parts)

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        if isinstance(value, Expr) or (type(value) in (tuple, list) and is_run_time(value)):
            if node.format_spec:
                raise KernelError("a run-time value is printed in full: it takes no format")
            return value
        converted = {ord("r"): repr, ord("s"): str, ord("a"): ascii}.get(node.conversion)
        spec = self.evaluate(node.format_spec) if node.format_spec else ""
        return format(converted(value) if converted else value, spec)

    def _bindings(self, generators: list[ast.comprehension]) -> Iterator[None]:
        if not generators:
            yield
            return
        first = generators[0]
        for item in unroll(iter(self.captures.watch(self.evaluate(first.iter)))):
            self.step()
            self.assign(first.target, item)
            if all(self.evaluate(test) for test in first.ifs):
                yield from self._bindings(generators[1:])

    def _comprehension(self, node: Any, element: Callable[[], Any]) -> list[Any]:
        self.frames.append(Frame(self.frames[-1].function, {}, self.frames[-1]))
        try:
            return [element() for _ in self._bindings(node.generators)]
        finally:
            self.frames.pop()

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp) -> list[Any]:
        return self._comprehension(node, lambda: self.evaluate(node.elt))

    _GeneratorExp = _ListComp

    def _SetComp(self, node: ast.SetComp) -> set[Any]:
        return set(self._ListComp(node))

    def _DictComp(self, node: ast.DictComp) -> dict[Any, Any]:
        return dict(
            self._comprehension(node, lambda: (self.evaluate(node.key), self.evaluate(node.value)))
        )


def defined(value: Any, name: str) -> Any:
    if isinstance(value, Undefined):
        raise value.error(name)
    return value

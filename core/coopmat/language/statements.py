"""Runs statements: as Python where all is known, and as IR where it is not."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from coopmat.errors import CoopmatError, KernelError, Location
from coopmat.ir import Expr, Value, ops
from coopmat.language import habits
from coopmat.language.builtins import Text, as_text, pieces, truth
from coopmat.language.expressions import BINARY, Evaluator, too_deep, unsupported
from coopmat.language.flow import Exit, OpenLoop
from coopmat.language.frames import RESULT, RETURNED, UNSET
from coopmat.language.loops import MAX_UNROLL, Forever, Range, RunTimeLoop, unroll
from coopmat.language.merge import Snapshot


class _Unrolled(NamedTuple):
    branches: int  # how many run-time branches were open where it began


class _NeedsRunTime(BaseException):
    """A loop that was tried at compile time has turned out to do run-time work."""


@functools.lru_cache(maxsize=4096)
def assigned_names(node: ast.AST) -> frozenset[str]:
    """The names that the statements in `node` bind, not counting those of inner scopes."""
    names: set[str] = set()
    children = list(ast.iter_child_nodes(node))
    for child in children:  # which grows meanwhile
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            names.add(child.id)
        elif isinstance(child, ast.FunctionDef):
            names.add(child.name)
        elif not isinstance(child, ast.Lambda | ast.comprehension):
            children += ast.iter_child_nodes(child)
    return frozenset(names)


class Executor(Evaluator):
    def run(self, statements: Sequence[ast.stmt]) -> Exit | None:
        frame = self.frames[-1]
        for position, node in enumerate(statements):
            if isinstance(frame.names.get(RETURNED), Expr):
                return self._unless_returned(statements[position:])
            location = self.builder.location = Location(
                frame.function.__code__.co_filename, node.lineno
            )
            try:
                self.step()
                ended: Exit | None = getattr(self, f"_{type(node).__name__}", unsupported)(node)
            except CoopmatError as error:
                error.location = error.location or location
                raise
            except RecursionError:
                raise too_deep(location) from None
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise KernelError(cause, location, habits.advice(error)) from error
            if ended:
                return ended
        return None

    def _unless_returned(self, rest: Sequence[ast.stmt]) -> Exit | None:
        """Goes on with a helper that some threads may have left by `return`."""
        names = self.frames[-1].names

        def left() -> Exit:
            return self._leave(names[RESULT])

        def stayed() -> Exit | None:
            names[RETURNED], names[RESULT] = False, UNSET
            return self.run(rest)

        return self.branch(names[RETURNED], left, stayed)

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(id=name):
                self.frames[-1].names[name] = value
                if isinstance(value, Iterator):
                    self.iterators[id(value)] = self.branches
                if isinstance(value, Expr) and isinstance(value.operand, Value):
                    self.builder.names.setdefault(value.operand.id, name)
            case ast.Subscript():
                self.evaluate(target.value)[self.evaluate(target.slice)] = value
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part, item in _unpacked(parts, unroll(iter(self.captures.watch(value)))):
                    self.assign(part, item)
            case _:
                raise KernelError(
                    "a kernel cannot assign to an attribute", hint="Use a local name."
                )

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value:
            self.builder.assigning = getattr(targets[0], "id", "unnamed")
            value = self.evaluate(node.value)
            for target in targets:
                self.assign(target, value)

    _AnnAssign = _Assign

    def _AugAssign(self, node: ast.AugAssign) -> None:
        function, target = getattr(operator, f"__i{BINARY[type(node.op)]}__"), node.target
        if isinstance(target, ast.Subscript):
            container, key = self.evaluate(target.value), self.evaluate(target.slice)
            container[key] = self.call(
                function, self.item(container, key), self.evaluate(node.value)
            )
        else:
            self.assign(
                target, self.call(function, self.evaluate(target), self.evaluate(node.value))
            )

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        function = self.define(node)
        for decorator in reversed(node.decorator_list):
            function = self.call(self.evaluate(decorator), function)
        self.frames[-1].names[node.name] = function

    def _Assert(self, node: ast.Assert) -> None:
        b, holds = self.builder, truth(self.evaluate(node.test))
        if holds is True:
            return
        message = self.evaluate(node.msg) if node.msg else ast.unparse(node.test)
        if isinstance(message, Text):  # a device reports only which assert has failed
            message = "".join("?" if isinstance(x, Expr) else str(x) for x in pieces(message))
        if not isinstance(message, str):
            raise KernelError("the message of an assert must be a string known at compile time")
        if holds is False and not self.branches:
            raise KernelError(f"assertion failed: {message}")
        text = as_text(f"assertion failed: {message}\n  {b.location}")
        b.emit(ops.Assert, b.expr(holds), text)

    def _Raise(self, node: ast.Raise) -> None:
        if self.branches or not node.exc:
            raise KernelError("a kernel cannot raise at run time", hint="Use assert.")
        raise self.evaluate(node.exc)

    def _If(self, node: ast.If) -> Exit | None:
        test = self.evaluate(node.test)
        return self.branch(test, lambda: self.run(node.body), lambda: self.run(node.orelse))

    def _Return(self, node: ast.Return) -> Exit:
        value = self.evaluate(node.value) if node.value else None
        if len(self.frames) > 1:
            return self._leave(value)
        if value is not None:
            raise KernelError("a kernel returns nothing", hint="Store its result in a tensor.")
        for loop in self._run_time_loops():
            loop.require_jumps("return")
        self.builder.emit(ops.Jump, "return")
        return Exit.JUMPED

    def _leave(self, result: Any) -> Exit:
        names, loops = self.frames[-1].names, self._run_time_loops()
        names[RETURNED], names[RESULT] = True, result
        return loops[-1].jump("break", "return") if loops else Exit.RETURN

    def _run_time_loops(self) -> list[OpenLoop]:
        return [loop for loop in self.frames[-1].loops if isinstance(loop, OpenLoop)]

    def _Break(self, node: ast.Break | ast.Continue) -> Exit:
        kind, loop = type(node).__name__.lower(), self.frames[-1].loops[-1]
        if isinstance(loop, OpenLoop):
            return loop.jump(kind, kind)
        if loop.branches != self.branches:
            raise KernelError(
                f"`{kind}` under a run-time condition cannot leave a loop that is unrolled",
                hint="Loop with range(), or put the rest of the body under an `if`.",
            )
        return Exit[kind.upper()]

    _Continue = _Break

    def _For(self, node: ast.For) -> Exit | None:
        items = self.captures.watch(self.evaluate(node.iter))

        def body(item: Any) -> Exit | None:
            self.assign(node.target, item)
            return self.run(node.body)

        if isinstance(items, range):
            kind = Range(items.start, items.stop, items.step)
            if self.frames[-1].compile_time:
                return self._either_loop(node, iter(items), kind, body)
            return self._run_time_loop(node, kind, body)
        if isinstance(items, RunTimeLoop):
            return self._run_time_loop(node, items, body)
        return self._unrolled_loop(node, iter(unroll(iter(items))), body)

    def _While(self, node: ast.While) -> Exit | None:
        def body(_: None) -> Exit | None:
            test = self.evaluate(node.test)
            if isinstance(test, Expr) and isinstance(self.frames[-1].loops[-1], _Unrolled):
                raise _NeedsRunTime
            ended = self.branch(test, lambda: None, lambda: self._Break(ast.Break()))
            return ended or self.run(node.body)

        return self._either_loop(node, iter(lambda: None, ...), Forever(), body)

    def _either_loop(
        self, node: Any, items: Iterator[Any], kind: RunTimeLoop, body: Callable[[Any], Exit | None]
    ) -> Exit | None:
        """Runs a loop as plain Python if it writes no IR, and otherwise at run time."""
        self.count_calls(len(self.frames) - 1)
        b, before = self.builder, Snapshot(self.frames)
        start, location = len(b.ops), b.location

        def silent() -> Iterator[Any]:
            for trip, item in enumerate(items):
                if len(b.ops) > start or trip > MAX_UNROLL:
                    raise _NeedsRunTime
                yield item

        try:
            return self._unrolled_loop(node, silent(), body)
        except (_NeedsRunTime, KernelError):  # a real error is raised again by the second try
            del b.ops[start:]
            before.restore()
            b.location = location
        return self._run_time_loop(node, kind, body)

    def _unrolled_loop(
        self, node: Any, items: Iterator[Any], body: Callable[[Any], Exit | None]
    ) -> Exit | None:
        loops = self.frames[-1].loops
        loops.append(_Unrolled(self.branches))
        try:
            for item in items:
                ended = body(item)
                if ended is Exit.BREAK:
                    return None
                if ended in (Exit.RETURN, Exit.JUMPED):
                    return ended
        finally:
            loops.pop()
        return self.run(node.orelse)

    def _run_time_loop(
        self, node: Any, kind: RunTimeLoop, body: Callable[[Any], Exit | None]
    ) -> Exit | None:
        if node.orelse:
            raise KernelError("a run-time loop cannot have an `else`", hint="Keep a flag.")
        self.count_calls(len(self.frames) - 1)
        frame, loop = self.frames[-1], OpenLoop(self.frames, kind, assigned_names(node))

        def whole_body(item: Any) -> Exit | None:
            ended = body(item)
            # A `return` in an inner loop has left only that one so far.
            if ended is None and isinstance(frame.names.get(RETURNED), Expr):
                return self._unless_returned([])
            return ended

        frame.loops.append(loop)
        self.branches += 1
        try:
            loop.trace(whole_body, self.rebound.setdefault(node, set()))
        finally:
            frame.loops.pop()
            self.branches -= 1
        return None


def _unpacked(parts: list[ast.expr], items: list[Any]) -> list[tuple[ast.expr, Any]]:
    for position, part in enumerate(parts):
        if isinstance(part, ast.Starred) and len(items) >= len(parts) - 1:
            end = len(items) - (len(parts) - 1 - position)
            items = [*items[:position], items[position:end], *items[end:]]
    if len(items) != len(parts):
        raise KernelError(f"cannot unpack {len(items)} values into {len(parts)} names")
    return [(p.value if isinstance(p, ast.Starred) else p, item) for p, item in zip(parts, items)]

"""Calls: which functions are read as source, which are replaced, and which are just run."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from coopmat import dtypes
from coopmat.errors import KernelError
from coopmat.ir import Expr
from coopmat.language import manual, source
from coopmat.language.builtins import REPLACEMENTS, is_run_time, kernel_print
from coopmat.language.captures import Captures, is_library
from coopmat.language.context import Trace
from coopmat.language.expressions import defined
from coopmat.language.flow import Exit
from coopmat.language.fragment import cast
from coopmat.language.frames import RESULT, RETURNED, UNSET, Frame
from coopmat.language.inspecting import kernel_breakpoint
from coopmat.language.source import FunctionNode
from coopmat.language.statements import Executor, assigned_names
from coopmat.language.untraced import Untraced, is_kernel_code

MAX_CALL_DEPTH = 32

_PLAIN_PYTHON_ONLY = (
    *(ast.Try, ast.With, ast.Yield, ast.YieldFrom, ast.Import, ast.ImportFrom),
    *(ast.ClassDef, ast.Match, ast.Global, ast.Nonlocal, ast.Delete),
)


class InnerFunction:
    """A `def` or `lambda` inside a kernel."""

    def __init__(
        self, interpreter: Interpreter, node: FunctionNode, signature: inspect.Signature
    ) -> None:
        self.interpreter, self.node, self.__signature__ = interpreter, node, signature
        self.defined_in = interpreter.frames[-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names, frame = _bind(self.__signature__, args, kwargs), self.defined_in
        return self.interpreter.enter(frame.function, self.node, names, frame)


class Interpreter(Executor):
    def __init__(self, builder: Trace, captures: Captures) -> None:
        super().__init__(builder, captures)
        self._untraced = Untraced(captures, self.call)

    def define(self, node: FunctionNode) -> InnerFunction:
        given = node.args
        keyword_defaults = zip(given.kwonlyargs, given.kw_defaults)
        keywords = {arg.arg: self.evaluate(default) for arg, default in keyword_defaults if default}
        defaults = [self.evaluate(default) for default in given.defaults]
        return InnerFunction(self, node, _signature(node, defaults, keywords))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        read, kind = self.captures.read, type(function)
        if function is print:
            return kernel_print(*args, **kwargs)
        if function is breakpoint:
            return kernel_breakpoint(self.frames[-1].names)
        if kind is types.FunctionType and is_kernel_code(function):
            return self._call_source(function, args, kwargs)
        if kind is dtypes.DType:
            return cast(args[0], function, **kwargs)
        if kind is functools.partial:
            inner, first, keywords = (
                read(function, getattr, x) for x in ("func", "args", "keywords")
            )
            return self.call(inner, *first, *args, **keywords | kwargs)
        if kind is types.MethodType and function.__func__ in manual.METHODS:
            return manual.METHODS[function.__func__](function.__self__, *args, **kwargs)
        if kind is types.MethodType and not is_library(function.__module__):
            inner, owner = (read(function, getattr, x) for x in ("__func__", "__self__"))
            return self.call(inner, owner, *args, **kwargs)
        if hasattr(function, "kernel_function"):  # one kernel calls another as a helper
            return self.call(read(function, getattr, "kernel_function"), *args, **kwargs)
        if not is_library(kind.__module__) and inspect.isfunction(kind.__call__):
            return self.call(read(function, getattr, "__call__"), *args, **kwargs)
        if is_run_time(args) and isinstance(function, Hashable):
            is_lookup = isinstance(getattr(function, "__self__", None), dict | set)
            if (is_lookup or function in (str, repr, format, hash)) and isinstance(args[0], Expr):
                args[0].refuse()
            if isinstance(function, type) and issubclass(function, np.generic):
                return cast(args[0], dtypes.as_dtype(function))
            function = REPLACEMENTS.get(function, function)
        if kind is InnerFunction:
            return function(*args, **kwargs)
        return self._untraced.call_library(function, args, kwargs)

    def _call_source(self, function: types.FunctionType, args: Any, kwargs: Any) -> Any:
        read, node = self.captures.read, source.syntax_tree(function.__code__)
        if node is None or (
            _needs_plain_python(node) and not is_run_time([*args, *kwargs.values()])
        ):
            return self._untraced.call_helper(function, args, kwargs)
        defaults, keywords = (
            read(function, getattr, x) for x in ("__defaults__", "__kwdefaults__")
        )
        given = node.args
        if len(given.args) == len(args) and not (
            kwargs or given.posonlyargs or given.vararg or given.kwonlyargs or given.kwarg
        ):  # the usual call, which `inspect` would take longer to bind than we take to trace
            return self.enter(function, node, {p.arg: x for p, x in zip(given.args, args)})
        signature = _signature(node, defaults or (), keywords or {})
        return self.enter(function, node, _bind(signature, args, kwargs))

    def enter(
        self,
        function: types.FunctionType,
        node: FunctionNode,
        names: dict[str, Any],
        parent: Frame | None = None,
    ) -> Any:
        """Traces a function's body with its parameters bound to `names`."""
        if len(self.frames) > MAX_CALL_DEPTH:
            hint = "Calls are inlined, so a recursion must end at compile time."
            raise KernelError(f"calls are nested more than {MAX_CALL_DEPTH} deep", hint=hint)
        self.count_calls(bool(self.frames))
        b, location, assigning = self.builder, self.builder.location, self.builder.assigning
        frame = Frame(
            function, names | {RETURNED: False, RESULT: UNSET}, parent, assigned_names(node)
        )
        self.iterators |= {id(x): self.branches for x in names.values() if isinstance(x, Iterator)}
        frame.compile_time = bool(self.frames) and not is_run_time(list(names.values()))
        body = (
            node.body
            if isinstance(node.body, list)
            else [ast.copy_location(ast.Return(node.body), node)]
        )
        self.frames.append(frame)
        try:
            ended = self.run(body)
        finally:
            self.frames.pop()
        b.location, b.assigning = location, assigning
        name, result = getattr(node, "name", "the lambda"), frame.names[RESULT]
        may_fall_off = ended is not Exit.RETURN and not _is_endless(body[-1])
        if isinstance(frame.names[RETURNED], Expr) and may_fall_off and result is not None:
            raise KernelError(f"{name} returns a value on some run-time paths and none on others")
        return None if result is UNSET else defined(result, f"the result of {name}")


@functools.lru_cache(maxsize=4096)
def _needs_plain_python(node: FunctionNode) -> bool:
    return any(isinstance(inner, _PLAIN_PYTHON_ONLY) for inner in ast.walk(node))


def _is_endless(node: ast.stmt) -> bool:
    """Whether this is a `while True` that only `return` leaves."""
    is_forever = isinstance(node, ast.While) and getattr(node.test, "value", None) is True
    return is_forever and not any(isinstance(inner, ast.Break) for inner in ast.walk(node))


def _signature(node: FunctionNode, defaults: Any, keywords: dict[str, Any]) -> inspect.Signature:
    given, parameter = node.args, inspect.Parameter
    positional = [arg.arg for arg in given.posonlyargs + given.args]
    values = dict(zip(positional[::-1], defaults[::-1])) | keywords
    groups = [
        (given.posonlyargs, parameter.POSITIONAL_ONLY),
        (given.args, parameter.POSITIONAL_OR_KEYWORD),
        ([given.vararg] if given.vararg else [], parameter.VAR_POSITIONAL),
        (given.kwonlyargs, parameter.KEYWORD_ONLY),
        ([given.kwarg] if given.kwarg else [], parameter.VAR_KEYWORD),
    ]
    return inspect.Signature(
        [
            parameter(arg.arg, kind, default=values.get(arg.arg, parameter.empty))
            for group, kind in groups
            for arg in group
        ]
    )


def _bind(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)

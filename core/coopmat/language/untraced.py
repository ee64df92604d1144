"""Runs code as plain Python during a trace, so that a launch still knows what it has read."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Collection
from typing import Any

from coopmat.language import source
from coopmat.language.captures import Captures, cell_of, global_of, is_library

# Python's own functions that call a function which they are given.
_HIGHER_ORDER = {
    *map(id, (map, filter, sorted, min, max, functools.reduce, itertools.accumulate)),
    *map(id, (itertools.starmap, itertools.takewhile, itertools.dropwhile, itertools.groupby)),
}


def is_kernel_code(function: Any) -> bool:
    module = function.__module__ or ""
    return module.startswith("coopmat.ops") or not is_library(module)


class Untraced:
    def __init__(self, captures: Captures, trace: Callable[..., Any]) -> None:
        self._captures, self._trace = captures, trace

    def call_library(self, function: Any, args: Any, kwargs: Any) -> Any:
        if (function is getattr or function is hasattr) and len(args) > 1:
            return self._attribute(function, *args, **kwargs)
        if id(function) in _HIGHER_ORDER or getattr(function, "__qualname__", "") == "list.sort":
            return self._call(function, args, kwargs, ())
        if function is not isinstance:
            # Our own functions trace what they are given to call.
            ours = str(getattr(function, "__module__", "")).startswith("coopmat.")
            for item in (*args, *kwargs.values()):
                if not (ours and callable(item)):
                    self._captures.watch(item)
        return function(*args, **kwargs)

    def call_helper(self, function: types.FunctionType, args: Any, kwargs: Any) -> Any:
        """Runs a copy of a user's function, which sees its surroundings as a kernel would."""
        code, read = function.__code__, self._captures.read
        names = source.global_names(code)

        def seen(step: Any, key: Any, name: str) -> Any:
            return self._handed(read(function, step, key, name), names)

        used = sorted(names & function.__globals__.keys())
        scope = function.__globals__ | {name: seen(global_of, name, name) for name in used}
        cells = [types.CellType(seen(cell_of, i, name)) for i, name in enumerate(code.co_freevars)]
        copy = types.FunctionType(code, scope, closure=tuple(cells))
        copy.__defaults__ = read(function, getattr, "__defaults__")
        copy.__kwdefaults__ = read(function, getattr, "__kwdefaults__")
        return self._call(copy, args, kwargs, names)

    def _call(self, function: Any, args: Any, kwargs: Any, names: Collection[str]) -> Any:
        handed = {key: self._handed(item, names) for key, item in kwargs.items()}
        return function(*(self._handed(item, names) for item in args), **handed)

    def _handed(self, item: Any, names: Collection[str]) -> Any:
        """An object is watched, and a user's function is traced whoever calls it."""
        is_code = type(item) in (types.FunctionType, types.MethodType) and is_kernel_code(item)
        if is_code or type(item) is functools.partial:
            return functools.wraps(item, updated=())(functools.partial(self._trace, item))
        return self._captures.watch(item, names)

    def _attribute(self, function: Any, owner: Any, name: str, *default: Any) -> Any:
        if function is hasattr:
            return self._captures.read(owner, hasattr, name)
        if default and not self._captures.read(owner, hasattr, name):
            return default[0]
        return self._captures.read(owner, getattr, name)

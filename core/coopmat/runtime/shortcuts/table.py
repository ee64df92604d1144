"""Finds the shortcut for a call, and decides when to write one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from coopmat.runtime.shortcuts import keys, player
from coopmat.runtime.shortcuts.script import Script
from coopmat.runtime.shortcuts.tree import Tree
from coopmat.runtime.shortcuts.writer import Irregular

# Joining the tree takes about as long as that many calls then save.
NATIVE_AFTER = 64

_MOST_KEYS = 4096
_MOST_FOR_A_KEY = 8  # they differ in their guards
_PAUSE = 256  # calls without a try, after one that failed or found that many

# Loops over the values would take as long again.
_SOURCE = """
def factory(find, promote, {tables}):
    def key_of({values}):
        return {key}

    def run({values}):
        try:
            key = {key}
            known = find(key, ())
        except UNKNOWN:
            return None
        for shortcut in known:
            if (result := shortcut.run({values})) is not None:
                shortcut.wait -= 1
                if not shortcut.wait:
                    promote(shortcut, key, ({values}))
                return result

    return key_of, run
"""


class _Shortcut:
    __slots__ = ("patience", "run", "script", "wait")

    def __init__(self, script: Script) -> None:
        self.script, self.run = script, script.in_python()
        self.wait = self.patience = NATIVE_AFTER


class Shortcuts:
    """Those of one function, whose values are one for each table, then `device` and `stream`.

    `run(*values)` gives the call's result. If it gives None, take the long way and call `learn`.
    """

    def __init__(self, tables: Sequence[keys.Table]) -> None:
        self._tables = (*tables, keys.OPTION, keys.PRESENT)
        self._known: dict[Hashable, Sequence[_Shortcut]] = {}
        self._pauses: dict[Hashable, int] = {}
        self._tree: Tree | None = None
        functions = _factory(len(self._tables))(self._known.get, self._promote, *self._tables)
        self._key_of, self._in_python = functions
        self.run: Callable[..., Any] = self._in_python

    def learn(self, values: Sequence[Any], write: Callable[[], Script]) -> None:
        """Only when a key comes again, as many never do."""
        try:
            key = self._key_of(*values)
            pause = self._pauses.get(key)
        except keys.UNKNOWN:
            return
        if pause:
            self._pauses[key] = pause - 1
            return
        if (earlier := self._known.get(key)) is None:
            if len(self._known) >= _MOST_KEYS:
                self.forget()
            self._known[key] = ()
            return
        try:
            self._known[key] = _Shortcut(write()), *earlier[: _MOST_FOR_A_KEY - 1]
        except Irregular:
            self._pauses[key] = _PAUSE
        if len(earlier) + 1 >= _MOST_FOR_A_KEY:
            self._pauses[key] = _PAUSE

    def forget(self) -> None:
        self._known.clear()
        self._pauses.clear()
        self._tree, self.run = None, self._in_python

    def _promote(self, shortcut: _Shortcut, key: tuple[Any, ...], values: Sequence[Any]) -> None:
        # It may go on being called by a way that the tree lacks, or cannot have.
        shortcut.wait = shortcut.patience = 2 * shortcut.patience
        if player.address is None:
            return
        tree = self._tree
        if tree is None or tree.is_full:
            tree = self._tree = Tree(self._tables, self._in_python)
        with contextlib.suppress(TypeError):  # the tree cannot hold a constant that has no hash
            if tree.add(values, key, shortcut.script):
                self.run = tree.run


@functools.cache
def _factory(count: int) -> Any:
    tables, values = (", ".join(f"{stem}{i}" for i in range(count)) for stem in "tx")
    parts = [f"x{i} is None or t{i}[type(x{i})](x{i})" for i in range(count)]
    parts.append(f"x{count - 2} is None and environment(DEFAULT_DEVICE)")
    scope = {name: getattr(keys, name) for name in ("UNKNOWN", "environment", "DEFAULT_DEVICE")}
    exec(_SOURCE.format(tables=tables, values=values, key=", ".join(parts)), scope)
    return scope["factory"]

"""Finds the syntax tree of a Python function."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

FunctionNode = ast.FunctionDef | ast.Lambda

_IMPORTED_AT = time.time()
_STRING = "<string>"  # the file of `python -c`, but of every exec() too


def syntax_tree(code: CodeType) -> FunctionNode | None:
    """None if there is no source, or if the file no longer holds the code that Python runs."""
    return _syntax_tree(code, code.co_filename)  # equal code objects may come from two files


@functools.lru_cache(maxsize=4096)
def _syntax_tree(code: CodeType, file: str) -> FunctionNode | None:
    linecache.checkcache(file)
    text = _text(code)
    try:
        functions = _functions(text)
    except (SyntaxError, ValueError):
        return None
    matching = [
        node
        for node in functions.get(code.co_firstlineno, ())
        if getattr(node, "name", "<lambda>") == code.co_name and _encloses(node, code)
    ]
    if not matching or _was_edited(code, text):
        return None
    return matching[-1]  # of nested lambdas on one line, the innermost


def _text(code: CodeType) -> str:
    if code.co_filename == _STRING:
        return sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-c"] else ""
    # From 3.13 on, Python keeps what was typed at its prompt, but not under a file's name.
    typed: Any = getattr(linecache, "_getlines_from_code", lambda code: [])
    return "".join(linecache.getlines(code.co_filename) or typed(code))


@functools.lru_cache(maxsize=32)
def _functions(text: str) -> dict[int, list[FunctionNode]]:
    """The functions in a file, by their first line, outer ones first."""
    found: dict[int, list[FunctionNode]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, FunctionNode):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _encloses(node: FunctionNode, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return True
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [p for p in code.co_positions() if p[3] and p[2] != p[3]]
    return all(start <= (line, col) and (last, stop) <= end for line, last, col, stop in spans)


def _was_edited(code: CodeType, text: str) -> bool:
    path = Path(code.co_filename)
    # A notebook's cell has no time in the cache, though a debugger may write it to a file.
    is_file = path.is_file() and linecache.cache[code.co_filename][1:2] != (None,)
    if code.co_filename != _STRING and (not is_file or path.stat().st_mtime < _IMPORTED_AT):
        return False
    if "@pytest_ar" in code.co_names:  # its asserts were rewritten, so it never matches its text
        return False
    now = _nested(compile(text, code.co_filename, "exec", dont_inherit=True))
    return _essence(code) not in map(_essence, now)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _essence(code: CodeType) -> tuple[Any, ...]:
    constants = [_essence(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_firstlineno, code.co_code, code.co_names, constants


def global_names(code: CodeType) -> set[str]:
    """Every name that `code`, or a function inside it, might look up as a global."""
    return {name for inner in _nested(code) for name in inner.co_names}

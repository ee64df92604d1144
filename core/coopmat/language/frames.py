"""The names of a function that is being traced."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from coopmat.errors import KernelError

# A helper's return under a run-time condition is kept in two names that no user can write.
RETURNED, RESULT = "<returned>", "<result>"


class _Unset:
    """A value that is never read, so that any other can stand in for it."""


UNSET = _Unset()


@dataclass(frozen=True)
class Undefined:
    """What a name holds when run-time control flow left it without one meaning."""

    reason: str
    hint: str | None = None

    def error(self, name: str) -> KernelError:
        return KernelError(f"{name} cannot be used here: {self.reason}", hint=self.hint)


@dataclass(eq=False)
class Frame:
    function: FunctionType  # whose globals and closure lie outside
    names: dict[str, Any]
    parent: Frame | None = None  # the frame that an inner function was defined in
    own: frozenset[str] = frozenset()  # names that it assigns, so never looks up outside
    loops: list[Any] = field(default_factory=list)  # those that are open, innermost last
    compile_time: bool = False  # a helper that was given no run-time value

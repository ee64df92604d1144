"""The kernel that is being traced, which the language's functions write to."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from coopmat.capability import Target
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import Builder


class Trace(Builder):
    call: Callable[..., Any]  # calls a user's function, reading its source if it has one

    def __init__(self, target: Target, warps: int, index: DType, real: DType) -> None:
        super().__init__(index, real)
        self.target = target
        self.warps = warps
        self.assigning = "unnamed"  # the name that the current statement binds


ACTIVE: contextvars.ContextVar[Trace] = contextvars.ContextVar("coopmat.trace")


def current() -> Trace:
    trace = ACTIVE.get(None)
    if trace is None:
        raise KernelError(
            "this function works only inside a kernel",
            hint="Mark the caller with @cm.kernel, and run it with .launch().",
        )
    return trace

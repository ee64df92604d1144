"""The one lock, which all compiling holds. A warm launch never takes it."""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The compiling thread might itself be waiting for a lock that another hook of `fork` has taken.
_FORK_WAITS_SECONDS = 30

_lock = threading.RLock()


def exclusive(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `function` wait for other threads' compiling, and makes `fork` wait for it.

    So a child finds no half-made state and no inner lock held, be it LLVM's or an import's.
    """

    @functools.wraps(function)
    def alone(*args: P.args, **kwargs: P.kwargs) -> T:
        with _lock:
            # Compiling keeps what it allocates, so collecting would find nothing. It would walk
            # the program's whole heap, though, and that can take longer than compiling does.
            collecting = gc.isenabled()
            try:
                gc.disable()
                return function(*args, **kwargs)
            finally:
                if collecting:
                    gc.enable()

    return alone


class MadeOnce(Generic[T]):
    """A `cached_property` that is made under the lock. Python 3.11's has a lock of its own."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    @exclusive
    def __get__(self, owner: object, kind: type | None = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        made: dict[str, T] = vars(owner)
        if (name := self._make.__name__) not in made:
            made[name] = self._make(owner)
        return made[name]


def _release() -> None:
    with contextlib.suppress(RuntimeError):  # the wait ran out
        _lock.release()


def _renew() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(timeout=_FORK_WAITS_SECONDS),
        after_in_parent=_release,
        after_in_child=_renew,
    )

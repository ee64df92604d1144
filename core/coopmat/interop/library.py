"""What coopmat must know about the library that an array came from."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from coopmat.dtypes import DType
    from coopmat.runtime.array import Array

# Each has a module of its name here, whose `reader(kind)` gives what reads that class of array.
_ARRAY_CLASSES = {"torch": "Tensor", "jax": "Array", "cupy": "ndarray"}

# An array whose memory was freed may have the address 0 plus its offset, but none this high. A
# shortcut for an array that lies here or above is never given one below.
FAR = 1 << 40


class Test(NamedTuple):
    function: Callable[..., Any]
    given: Sequence[int]  # which of the arrays it is called with
    expected: Hashable


class Library:
    """One library on one device. The defaults suit a library of which nothing is known."""

    name = ""
    # Memory that it frees is reused only by later work on its current stream.
    frees_in_stream_order = False
    immutable = False
    # With these, repeated calls take a shortcut: what reads a key from an array, and its address.
    key: Callable[[Any], Hashable] | None = None
    address: Callable[[Any], int] | None = None
    # Arrays with equal keys differ only in their address, unless there is this. It then gives the
    # tests that other arrays must pass to be like these, whatever their keys.
    guard: Callable[[Sequence[Any]], list[Test]] | None = None

    def stream(self) -> int | None:
        """The handle of the stream that its next operation would run on, if it has streams."""
        return None

    def empty(self, beside: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        """A new row-major array of its own, or None if it makes none that we may write."""
        return None

    def scratch(self, beside: Any, shape: tuple[int, ...], dtype: DType) -> Array | None:
        """The same for a temporary on `stream()`, if a captured graph could go on using it."""
        return None

    def maker(self, result: Any) -> tuple[Any, ...] | None:
        """The function and arguments that most quickly make more row-major arrays like `result`.

        They must not keep that alive.
        """
        return None

    def adopt(self, beside: Any, result: Array) -> Any:
        """Our finished array as one of its own, without a copy. None if it has no way."""
        return None

    def keep(self, owner: Any) -> Any:
        """What keeps the memory that `owner` has now alive, whatever becomes of `owner`."""
        return owner

    def has_moved(self, owner: Any) -> bool:
        """Whether the memory of what `keep` gave has been taken away even so."""
        return False

    def wrote(self, owner: Any) -> None:
        """Is told that an array's values change."""


def reader(item: Any) -> Callable[[Any], Array] | None:
    """What reads arrays of the class of `item`, if that is of a library that we know."""
    for name, array_class in _ARRAY_CLASSES.items():
        if isinstance(item, getattr(sys.modules.get(name), array_class, ())):
            module = importlib.import_module(f"coopmat.interop.{name}")
            read: Callable[[Any], Array] = module.reader(type(item))
            return read
    return None

"""Which stream a launch runs on, and how it is ordered with the libraries that own its arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from coopmat.interop.library import Library
from coopmat.runtime.array import Array
from coopmat.runtime.device import Accelerator


@dataclass(frozen=True)
class OnStream(Library):
    """For an array whose work is queued on one stream."""

    handle: int

    def stream(self) -> int:
        return self.handle


def current(array: Array) -> int | None:
    """The stream that the library of `array` is working on, if it has streams."""
    return None if array.library is None else array.library.stream()


def choose(device: Accelerator, arrays: Sequence[Array], asked: Any) -> Any:
    """The stream that was `asked` for, else that of the first array that has one."""
    if asked is not None:
        return asked
    return next((x for x in map(current, arrays) if x is not None), device.default_stream)


def in_common(arrays: Sequence[Array]) -> Callable[[], int | None] | None:
    """What gives the stream for `arrays`, if a launch there needs nothing else of `launch`."""
    first = arrays[0].library if arrays else None
    alone = first and first.frees_in_stream_order and all(x.library is first for x in arrays)
    return first.stream if first and alone and not arrays[0].on_host else None


def launch(
    device: Accelerator, arrays: Sequence[Array], asked: Any, start: Callable[[Any], None]
) -> None:
    """Calls `start(stream)`, for work on `arrays` that are on `device`.

    The work follows what each library has queued. If no stream was `asked` for, what each queues
    next follows the work.
    """
    theirs, default = list(map(current, arrays)), device.default_stream
    stream = choose(device, arrays, asked)
    handle = device.stream_handle(stream)
    # Arrays without streams are on the default one, unless the caller is seeing to the order.
    others = {default if x is None else x for x in theirs if x is not None or asked is None}
    others.discard(handle)
    for other in others:
        device.order(other, stream)
    start(stream)
    if asked is None:
        for other in others:
            device.order(stream, other)
        if any(array.foreign and own is None for array, own in zip(arrays, theirs)):
            device.synchronize(stream)  # there is no stream on which that library could wait
            return
    # Our own arrays wait before they free their memory.
    loose = [
        array.kept_owner()
        for array, own in zip(arrays, theirs)
        if array.foreign
        and not (array.library and own == handle and array.library.frees_in_stream_order)
    ]
    if loose:
        device.hold(stream, loose)

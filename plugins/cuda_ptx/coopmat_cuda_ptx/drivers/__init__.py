"""What a device needs from a binding of the CUDA driver."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from coopmat.sdk import Parameters, Program

PLAIN_SHARED_LIMIT = 48 * 1024  # a kernel must opt in to more


class Image(NamedTuple):
    """All that it takes to load and launch one kernel."""

    ptx: bytes  # ends in a zero byte
    entry: str
    parameters: Parameters
    threads: int
    shared_bytes: int


class Driver(Protocol):
    """One GPU. Any thread may call any method, and keeps its own current context.

    Each failure of the driver is a `DeviceError`.
    """

    model: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_limit: int  # for a block that opts in

    def load(self, image: Image) -> Program: ...

    def allocate(self, size: int) -> tuple[int, object]: ...

    def allocate_on(self, stream: Any, size: int) -> tuple[int, object]: ...

    def capturing(self, handle: int) -> bool: ...

    def order(self, first: Any, then: Any) -> None: ...

    def mark(self, stream: Any) -> Callable[[], bool]:
        """What tells whether the work so far on `stream` has ended."""

    def upload(self, address: int, host_address: int, size: int) -> None: ...

    def download(self, host_address: int, address: int, size: int) -> None: ...

    def synchronize(self, stream: Any) -> None:
        """Waits for one stream, or for them all if it is None."""

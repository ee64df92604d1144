"""Orders streams by events, and lends memory in stream order. Nothing here waits on the host."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from coopmat.sdk import Owner
from coopmat_cuda_ptx.drivers.streams import handle_of

Ended = Callable[[], bool]  # whether some work has


class Ordering:
    """For cuda-bindings. `call` raises the driver's errors, and `answer` returns them."""

    def __init__(self, call: Callable[..., Any], answer: Callable[..., tuple[Any, ...]]) -> None:
        self._call, self._answer = call, answer

    def capturing(self, handle: int) -> bool:
        # The default stream cannot be captured, and to ask about it during a capture is an error.
        return bool(handle and self._call("look at a stream", cu.cuStreamIsCapturing, handle))

    def _recorded(self, stream: Any) -> tuple[Any, Owner]:
        flags = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        event = self._call("make an event", cu.cuEventCreate, flags)
        owner = Owner(self._answer, cu.cuEventDestroy, event)
        self._call("record an event", cu.cuEventRecord, event, handle_of(stream))
        return event, owner

    def order(self, first: Any, then: Any) -> None:
        event, _owner = self._recorded(first)
        self._call("order two streams", cu.cuStreamWaitEvent, handle_of(then), event, 0)

    def mark(self, stream: Any) -> Ended:
        recorded, pending = self._recorded(stream), cu.CUresult.CUDA_ERROR_NOT_READY
        return lambda: bool(self._answer(cu.cuEventQuery, recorded[0])[0] != pending)

    def allocate(self, stream: Any, size: int) -> tuple[int, object]:
        handle = handle_of(stream)
        pointer = self._call(f"allocate {size:,} bytes", cu.cuMemAllocAsync, size, handle)
        # Inside a capture, both become steps of the graph. `stream` lives at least until then.
        return int(pointer), Owner(
            lambda _: self._answer(cu.cuMemFreeAsync, pointer, handle), stream
        )


class Held:
    """Other libraries' arrays, while work that they do not know of may still use them."""

    def __init__(self) -> None:
        self._queues: dict[int, collections.deque[tuple[Ended, object]]] = {}
        self._lock = threading.RLock()

    def add(self, stream: int, ended: Ended, owners: object) -> None:
        with self._lock:
            self._queues.setdefault(stream, collections.deque()).append((ended, owners))
        self.release()

    def release(self) -> None:
        """Lets go of those whose work has ended."""
        done = []  # dropped outside the lock, since that runs their libraries' code
        with self._lock:
            for stream, queue in list(self._queues.items()):
                while queue and queue[0][0]():
                    done.append(queue.popleft())
                if not queue:
                    self._queues.pop(stream, None)

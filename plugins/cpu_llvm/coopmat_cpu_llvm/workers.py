"""The threads that help with a launch. They hold the GIL only to pick up a job."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable

import numpy as np

import coopmat as cm

Job = Callable[[bool], None]  # its argument says whether to wait for the other threads' blocks

_HUGE_PAGE = 2 << 20


def thread_count() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    cap = os.environ.get("COOPMAT_THREADS")
    if cap and (not cap.strip().isdecimal() or int(cap) < 1):
        raise cm.ArgumentError(f"COOPMAT_THREADS must be a positive integer, not {cap!r}")
    return min(int(cap), cores) if cap else cores


class _Scratch(threading.local):
    """Each thread's memory for the block that it is running."""

    size = 0
    address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            # On huge pages, which NumPy asks for, packed panels spread evenly over the cache.
            self.size = cm.cdiv(size, _HUGE_PAGE) * _HUGE_PAGE
            self.buffer = np.empty(self.size + _HUGE_PAGE, np.uint8)
            self.address = cm.cdiv(self.buffer.ctypes.data, _HUGE_PAGE) * _HUGE_PAGE
        return self.address


scratch = _Scratch()


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []
        self.job: Job | None = None  # a helper that wakes late joins the newest

    def run(self, job: Job, helpers: int) -> None:
        """The caller works too, and waits only for blocks that a helper has really begun."""
        while len(self.threads) < helpers:
            self.threads.append(threading.Thread(target=self._help, name="coopmat", daemon=True))
            self.threads[-1].start()
        try:
            self.job = job
            for _ in range(helpers - self.calls.qsize()):
                self.calls.put(None)
        finally:  # even after Ctrl-C, no helper may go on writing once the caller has left
            job(True)
            if self.job is job:
                self.job = None

    def _help(self) -> None:
        while True:
            self.calls.get()
            if job := self.job:
                job(False)


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.forget)

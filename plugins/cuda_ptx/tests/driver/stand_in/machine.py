"""The stand-in's GPUs: contexts, memory, and streams whose work runs as late as CUDA allows."""

import contextlib
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Refusal(Exception):
    """The driver's answer is this error: its name, after CUDA_ERROR_."""

    def __init__(self, name, log=""):
        self.name, self.log = name, log


def require(condition, name):
    if not condition:
        raise Refusal(name)


class Chip(NamedTuple):
    model: str
    major: int
    minor: int
    multiprocessors: int
    shared_limit: int


CHIPS = (
    Chip("Stand-in A100", 8, 0, 108, 163 << 10),
    Chip("Stand-in H100", 9, 0, 132, 227 << 10),
    Chip("Stand-in GTX 1080", 6, 1, 20, 48 << 10),
    Chip("Stand-in Orin", 8, 7, 16, 163 << 10),
)
MEMORY_BYTES = 64 << 20  # of each context

# No process has such addresses, so the host cannot read the device's memory by mistake.
_addresses = itertools.count(1 << 52, 1 << 32)


@dataclass(eq=False)
class Stream:
    context: "Context"
    blocking: bool = True  # it takes turns with the default stream
    captured: list | None = None  # the work so far, while it records a graph


@dataclass(eq=False)
class Event:
    context: "Context"
    pending: bool = False

    def __call__(self):
        self.pending = False


class Wait(NamedTuple):
    """Work that follows the work of another stream up to an event."""

    event: Event

    def __call__(self):
        assert not self.event.pending


@dataclass(eq=False)
class Context:
    index: int
    memory: dict = field(default_factory=dict)  # bytes, by address
    queue: list = field(default_factory=list)  # (stream, work), oldest first
    fault: str | None = None  # once a kernel has failed, every call does

    def __post_init__(self):
        self.default = Stream(self)

    def allocate(self, size):
        require(size, "INVALID_VALUE")
        used = sum(data.size for data in self.memory.values())
        require(used + size <= MEMORY_BYTES, "OUT_OF_MEMORY")
        address = next(_addresses)
        self.memory[address] = np.full(size, 0xFF, np.uint8)  # NaN, in every float
        return address

    def bytes_at(self, address, size):
        start = address >> 32 << 32
        require(start in self.memory, "INVALID_VALUE")
        require(address - start + size <= self.memory[start].size, "INVALID_VALUE")
        return self.memory[start][address - start :][:size]

    def enqueue(self, stream, work):
        if stream.captured is None:
            self.queue.append((stream, work))
        else:
            stream.captured.append(work)

    def wait(self, stream=None):
        """Runs what `stream` must wait for and no more. For None, runs all, in the worst order."""
        if stream is None:
            for last, _ in self.queue[::-1]:
                self.wait(last)
            return
        due, needed, awaited = [], {stream}, []
        for item in self.queue[::-1]:
            if item[1] in awaited or any(self._ordered(item[0], later) for later in needed):
                needed.add(item[0])
                awaited += item[1] if isinstance(item[1], Wait) else ()
                due.append(item)
        for item in due[::-1]:
            self.queue.remove(item)
            with self._faults():
                item[1]()

    def _ordered(self, one, other):
        return one is other or (self.default in (one, other) and one.blocking and other.blocking)

    @contextlib.contextmanager
    def _faults(self):
        try:
            yield
        except Refusal as refusal:
            self.fault = refusal.name
            self.queue.clear()
            raise

"""Times contenders in turns, so that a change in the machine's load or clock meets them all."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable

from benchmarks.contenders import Ready

_SAMPLES = 16  # in a turn, if the calls are short enough
_TURN = 0.06  # seconds
SLOW = 1.0  # a call that takes longer is made no more often than checking it needs
VERY_SLOW = 5.0  # and one that would take longer than this is not made


def settle() -> None:
    """Waits until no thread is busy. Those of OpenBLAS and OpenMP spin long after a call."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def sample(ready: Ready, calls: int = 1) -> float:
    """Seconds for each call."""
    start = time.perf_counter()
    for _ in range(calls):
        ready.call()
    ready.wait()
    return (time.perf_counter() - start) / calls


def outlasts(call: Callable[[], object], seconds: float) -> bool:
    """Whether each of three calls takes longer than that."""
    return all(timeit.timeit(call, number=1) > seconds for _ in range(3))


def _turn(ready: Ready, seconds: float) -> list[float]:
    settle()
    # Warming up wakes the threads, brings the arrays back to the cache and sizes a sample.
    calls, end = 1, time.perf_counter() + seconds / 4
    while True:
        calls = min(int(seconds / _SAMPLES / sample(ready, calls)) + 1, 4 * calls)
        if time.perf_counter() > end:
            break
    samples: list[float] = []
    while sum(samples) * calls < seconds:
        samples.append(sample(ready, calls))
    return samples


def interleaved(
    contenders: dict[str, Ready], rounds: int, turn: float = _TURN
) -> dict[str, list[float]]:
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for position in range(len(names)):
            name = names[(first + position) % len(names)]
            samples[name] += _turn(contenders[name], turn)
    return samples

"""One case on a device: every contender is checked, and those that are right are timed."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

import coopmat as cm
from benchmarks import timing
from benchmarks.cases import Case, Inputs
from benchmarks.contenders import OURS, Contender, Ready


def measure(
    case: Case, contenders: dict[str, Contender], target: cm.Target, rounds: int
) -> dict[str, Any]:
    exact, random = Inputs(case, exact=True), Inputs(case, exact=False)
    failures: dict[str, str] = {}
    rms_errors: dict[str, float | None] = {}
    quick: dict[str, Ready] = {}
    samples: dict[str, list[float]] = {}
    for name, contender in contenders.items():
        checked = None
        with noting(failures, name):
            if name != OURS:
                _refuse_if_hopeless(contender, case)
            checked = _checked(contender, exact, random, target if name == OURS else None)
        if checked:
            ready, seconds, rms_errors[name] = checked
            if seconds > timing.SLOW:
                samples[name] = [seconds]
            else:
                quick[name] = ready
    samples |= timing.interleaved(quick, rounds)
    return summary(case, samples, rms_errors, failures)


@contextlib.contextmanager
def noting(failures: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a peer may raise anything for a case that it lacks
        failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]


def _refuse_if_hopeless(contender: Contender, case: Case) -> None:
    small = case.shrunk(4)
    probe = contender(Inputs(small, exact=False))
    allowed = timing.VERY_SLOW * small.operations / case.operations
    if probe and not probe.starts_slowly and timing.outlasts(probe.call, allowed):
        raise TimeoutError(f"by a smaller case, a call would take over {timing.VERY_SLOW:g} s")


def summary(
    case: Any,
    samples: dict[str, list[float]],
    rms_errors: dict[str, float | None],
    failures: dict[str, str],
) -> dict[str, Any]:
    """A row of the table, from the seconds that each contender took."""
    figures: dict[str, dict[str, Any]] = {
        name: {
            "seconds": min(times),
            "median_seconds": statistics.median(times),
            "samples": len(times),
            "gflops": case.operations / min(times) / 1e9,
            "rms_error": rms_errors.get(name),
        }
        for name, times in samples.items()
    }
    peers = [figure["seconds"] for name, figure in figures.items() if name != OURS]
    ratio = min(peers) / figures[OURS]["seconds"] if peers and OURS in figures else None
    return {"case": str(case), "figures": figures, "ratio": ratio, "failures": failures}


def _checked(
    contender: Contender, exact: Inputs, random: Inputs, target: cm.Target | None
) -> tuple[Ready, float, float | None] | None:
    """The contender on its last inputs, that call's time, and its RMS error on random inputs."""
    first = contender(exact)
    if first is None:
        return None
    timing.sample(first)  # whoever compiles or tunes does so here
    exact.check(first.result(), target)
    ready = contender(random)
    assert ready
    timing.settle()
    seconds = timing.sample(ready)
    result = ready.result()
    random.check(result, target)
    return ready, seconds, random.rms_error(result)

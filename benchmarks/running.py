"""One case on a device: every contender is checked, and those that are right are timed."""

from __future__ import annotations

import statistics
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
        try:
            checked = _checked(contender, exact, random, target if name == OURS else None)
        except Exception as error:  # a peer may raise anything for a case that it lacks
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        if checked:
            ready, seconds, rms_errors[name] = checked
            if seconds > timing.SLOW:
                samples[name] = [seconds]
            else:
                quick[name] = ready
    samples |= timing.interleaved(quick, rounds)
    return summary(case, samples, rms_errors, failures)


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
            "rms_error": rms_errors[name],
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
    seconds = timing.sample(first)  # whoever compiles or tunes does so here
    exact.check(first.result(), target)
    if seconds > timing.VERY_SLOW and not first.starts_slowly:
        return first, seconds, None
    ready = contender(random)
    assert ready
    timing.settle()
    seconds = timing.sample(ready)
    result = ready.result()
    random.check(result, target)
    return ready, seconds, random.rms_error(result)

"""Draws the cases, and checks and times one."""

from __future__ import annotations

import random
from typing import Any

import coopmat as cm
from benchmarks import running, timing
from benchmarks.contenders import OURS, Ready
from benchmarks.sweep.attending import draw_attending
from benchmarks.sweep.drawing import Drawn
from benchmarks.sweep.products import draw_product
from benchmarks.sweep.quantizing import draw_quantizing

_ROUNDS, _TURN = 2, 0.015
_DOUBTFUL = 0.8  # a lower ratio may be noise, so the case gets more turns


def drawn(count: int, seed: int) -> list[Drawn]:
    """A longer sweep begins with the cases of a shorter one."""
    draw = random.Random(seed)
    kinds: list[Any] = [draw_product, draw_attending, draw_quantizing]
    return [draw.choices(kinds, [15, 4, 1])[0](draw) for _ in range(count)]


def measure(case: Drawn, device: cm.Device) -> dict[str, Any]:
    """The peers are timed without a check, so that a peer that rounds more is not left out."""
    calls, check = case.prepare(device)
    failures: dict[str, str] = {}
    for name, call in calls.items():
        with running.noting(failures, name):
            result = call()
            if name == OURS:
                check(result)
    ready = {
        name: Ready(call, lambda: None, call)
        for name, call in calls.items()
        if name not in failures
    }
    samples = timing.interleaved(ready, _ROUNDS, _TURN)
    if (running.summary(case, samples, {}, failures)["ratio"] or 1) < _DOUBTFUL:
        for name, more in timing.interleaved(ready, _ROUNDS, _TURN).items():
            samples[name] += more
    row = running.summary(case, samples, {}, failures)
    # Only torch takes tensors, so for those it is also a yardstick of its own.
    figures, of_tensors = row["figures"], case.interface != "numpy"
    like = row["ratio"]
    if of_tensors and figures.keys() >= {OURS, "torch"}:
        like = figures["torch"]["seconds"] / figures[OURS]["seconds"]
    return {**row, "ratio_on_like_arrays": like, "group": case.group}

"""The command line, and what it prints."""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import coopmat as cm
from benchmarks import attention, compiling, contenders, running
from benchmarks.cases import ON_GPU, cases
from benchmarks.contenders import OURS
from benchmarks.sweep import measuring

_SHRINK = {"hardware": 1, "software driver": 4}  # for anything else, 32
_CASE_WIDTH = 31
_WORST = 12  # cases that a sweep prints again at its end


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Times the library calls beside their peers, or reports what they compile to.",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", help="such as cpu or cuda:0; by default, the default device")
    where.add_argument("--target", help="such as sm_80: compile figures, without a device")
    parser.add_argument("--quick", action="store_true", help="smaller or fewer cases")
    parser.add_argument("--only", default="", metavar="TEXT", help="cases with this in their name")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to stderr")
    parser.add_argument("--threads", metavar="T", help="the most that anyone uses on the CPU")
    parser.add_argument("--sweep", type=int, metavar="N", help="N random cases, on the CPU")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    options = parser.parse_args()
    if options.threads:
        os.environ["COOPMAT_THREADS"] = options.threads
    output = sys.stdout
    if options.json:
        sys.stdout = sys.stderr
    try:
        if options.sweep is not None:
            results = sweep(cm.device(options.device), options.sweep, options.seed, options.only)
        elif options.target:
            results = on_target(cm.target(options.target), options.quick, options.only)
        else:
            results = on_device(cm.device(options.device), options.quick, options.only)
    except cm.CoopmatError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    if options.json:
        print(json.dumps(results, indent=2), file=output)
    if failed := [row["case"] for row in results["cases"] if OURS in row.get("failures", ())]:
        sys.exit(f"{OURS} failed on: {'; '.join(failed)}")


def _select(known: Sequence[Any], only: str) -> list[Any]:
    chosen = [case for case in dict.fromkeys(known) if only in str(case)]
    if not chosen:
        hint = f"The cases are: {'; '.join(map(str, known))}."
        raise cm.ArgumentError(f"no case has {only!r} in its name", hint=hint)
    return chosen


def _print_row(name: str, cells: Sequence[object], width: int) -> None:
    texts = ("-" if x is None else f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells)
    print(name.ljust(_CASE_WIDTH) + "".join(text.rjust(width) for text in texts), flush=True)


def on_device(device: cm.Device, quick: bool, only: str) -> dict[str, Any]:
    on_gpu = device.evidence == "hardware" and device.name.partition(":")[0] != "cpu"
    shrink = _SHRINK.get(device.evidence, 32) * (4 if quick else 1)
    possible = [case for case in cases(on_gpu) if case.dtype not in device.target.missing_types]
    known: list[Any] = [*possible, *attention.CASES]
    if on_gpu:  # first, as a check of the GPU has a limit on its time
        known = [*ON_GPU, *attention.ON_GPU, *known]
    chosen = _select([case.shrunk(shrink) for case in known], only)
    lineup, facts = _introduced(device)
    print("\nGFLOP/s and time of the best sample. The ratio is our speed over the best peer's.")
    _print_row("case", [*lineup, "ratio"], 22)
    rows = []
    for case in chosen:
        rounds = 2 if quick else 5
        if isinstance(case, attention.Case):
            row = attention.measure(case, device, "torch" in lineup, rounds)
        else:
            row = running.measure(case, lineup, device.target, rounds)
        cells = [_speed(row["figures"].get(name)) for name in lineup]
        _print_row(row["case"], [*cells, row["ratio"]], 22)
        for name, failure in row["failures"].items():
            print(f"  {name} is not timed: {failure}")
        rows.append(row)
    return {**facts, "cases": rows}


def _introduced(device: cm.Device) -> tuple[dict[str, contenders.Contender], dict[str, Any]]:
    lineup, facts = contenders.lineup(device)
    about = {"device": device.name, "description": device.description, "evidence": device.evidence}
    for name, fact in (about | facts).items():
        print(f"{name}: {'; '.join(fact) if isinstance(fact, list) else fact}")
    return lineup, about | facts


def sweep(device: cm.Device, count: int, seed: int, only: str) -> dict[str, Any]:
    if device.name.partition(":")[0] != "cpu":
        raise cm.ArgumentError(f"a sweep runs on the CPU, not on {device.name}")
    if not importlib.util.find_spec("torchao"):
        raise cm.ArgumentError("a sweep needs torch and torchao", hint="Run `make tools`.")
    chosen = _select(measuring.drawn(count, seed), only)
    facts = _introduced(device)[1]

    def show(row: dict[str, Any]) -> None:
        times = [f"{name} {x['seconds'] * 1e6:.1f} us" for name, x in row["figures"].items()]
        notes = [f"{name} is not timed: {why}" for name, why in row["failures"].items()]
        ratio = "-" if row["ratio"] is None else f"{row['ratio']:.2f}"
        print(f"{ratio:>7}  {row['case']}: {', '.join(times + notes)}", flush=True)

    print("\nOur speed over the best peer's, and the time of each one's best sample.")
    rows = []
    for case in chosen:
        rows.append(measuring.measure(case, device))
        show(rows[-1])
    rows.sort(key=lambda row: row["ratio"] or math.inf)
    print("\nThe worst:")
    for row in rows[:_WORST]:
        show(row)
    for kind, title in (("ratio", "the best peer"), ("ratio_on_like_arrays", "torch, for tensors")):
        if ratios := [row[kind] for row in rows if row[kind]]:
            under = ", ".join(f"{sum(x < n for x in ratios)} under {n}" for n in (1, 0.6))
            middle, lowest = statistics.median(ratios), min(ratios)
            print(f"Beside {title}: median {middle:.2f}, {under}, lowest {lowest:.2f}")
    return {**facts, "seed": seed, "cases": rows}


def _speed(figure: dict[str, float] | None) -> str | None:
    if figure is None:
        return None
    micro = figure["seconds"] * 1e6
    time = f"{micro:.1f} us" if micro < 1000 else f"{micro / 1000:.2f} ms"
    return f"{figure['gflops']:.{1 if figure['gflops'] >= 1 else 4}f} {time:>11}"


def on_target(target: cm.Target, quick: bool, only: str) -> dict[str, Any]:
    columns = {
        "registers": "registers",
        "spills": "spills",
        "shared": "shared_bytes",
        "in all": "instructions",
        "loop": "loop_instructions",
        "matrix": "matrix_instructions",
        "each": "per_matrix_instruction",
        "source s": "source_seconds",
        "binary s": "assembler_seconds",
    }
    chosen = _select([*compiling.CASES, *compiling.WHOLE_CALLS, *attention.COMPILED], only)[
        : 1 if quick else None
    ]
    print(f"target: {target.name}\nevidence: compiled")
    print("\nThe main loop's instructions: all, the matrix ones, and all for each matrix one.")
    _print_row("case", list(columns), 10)
    rows = []
    with tempfile.TemporaryDirectory() as empty:
        os.environ["COOPMAT_CACHE_DIR"] = empty
        for row in (row for case in chosen for row in compiling.measure(case, target)):
            _print_row(row["case"], [row[key] for key in columns.values()], 10)
            for warning in row["warnings"]:
                print(f"  {warning}")
            rows.append(row)
    return {"target": target.name, "evidence": "compiled", "cases": rows}

"""`coopmat demo`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import typer

import coopmat as cm
from coopmat import dtypes, testing
from coopmat.cli.installed import Installed
from coopmat.cli.output import JsonFlag, json_text, print_table
from coopmat.plugin.missing import what_to_install

_SIZES = {"hardware": 1024, "software driver": 256}  # anything else is slow, and gets 64
_SECONDS = 0.3  # that each side is timed for
_SETTLE = 0.3  # BLAS's threads spin for a while after a call, on the cores that we need


def demo(
    device: Annotated[str | None, typer.Option(help="By default, the best at hand.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The inputs' type. By default f16 on a GPU, else f32.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=1, max=16384, help="The side of the matrices.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Multiply two matrices, check the result and time it."""
    installed = Installed()
    asked = device or os.environ.get("COOPMAT_DEVICE")
    chosen = cm.device(asked) if asked else min(installed.devices, key=_rank)
    on_gpu = _rank(chosen) == 0
    element = dtypes.as_dtype(dtype or (cm.f16 if on_gpu else cm.f32))
    side = size or (4096 if on_gpu else _SIZES.get(chosen.evidence, 64))
    result = _multiply(chosen, element, side)
    shown = cm.f16 if dtype is None else element
    choices = {target.name: _choice(target, shown) for target in installed.targets}
    if as_json:
        rest = {"instructions_for": str(shown), "instructions": choices, "broken": installed.broken}
        print(json_text(result | rest))
    else:
        _print_result(result)
        print(f"\nThe same source compiles for every installed target. For {shown} it would use:")
        rows = [(name, row["shape"], row["instruction"]) for name, row in choices.items()]
        print_table(["target", "shape", "instruction"], rows)
        installed.print_broken()
    if result["failure"]:
        sys.exit(f"The result on {chosen.name} is wrong: {result['failure']}")


def _rank(device: cm.Device) -> int:
    """GPUs, then the CPU, then whatever only imitates one."""
    if device.evidence == "hardware":
        return int(device.name.partition(":")[0] == "cpu")
    return 2 if device.evidence == "software driver" else 3


def _multiply(device: cm.Device, dtype: cm.DType, side: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    if dtype.is_float:
        values: Any = random.uniform(-1, 1, (2, side, side)).astype(np.float32)
    else:
        values = random.integers(
            max(int(dtype.min), -128), min(int(dtype.max), 127), (2, side, side)
        )
    a, b = values.astype(dtype.numpy)
    precision = "tf32" if dtype is cm.tf32 else None
    x, y = device.array(a), device.array(b)
    out = cm.matmul(x, y, precision=precision)

    def ours() -> None:
        cm.matmul(x, y, out=out, precision=precision)
        device.synchronize()

    time.sleep(_SETTLE)
    seconds = _best_time(ours)
    # NumPy has BLAS only for these two types, and is far slower in the others.
    peer = cm.f64 if dtype is cm.f64 else cm.f32
    p, q = a.astype(peer.numpy), b.astype(peer.numpy)
    r = np.empty_like(p)
    numpy_seconds = _best_time(lambda: np.matmul(p, q, out=r))

    got, expected = out.numpy(), testing.reference(a, b)
    bound = testing.error_bound(a, b, precision=precision, target=device.target)
    error = np.abs(got.astype(np.float64) - expected)
    failure = None
    try:
        testing.assert_within(got, expected, bound)
        a, b, _ = testing.exact_inputs(side, side, min(side, 2048), dtype)
        testing.assert_matmul_equal(cm.matmul(a, b, precision=precision, device=device), a, b)
    except AssertionError as wrong:
        failure = str(wrong)
    worst = np.unravel_index(error.argmax(), error.shape)
    return {
        "device": device.name,
        "description": device.description,
        "evidence": device.evidence,
        "dtype": str(dtype),
        "size": side,
        "largest_error": float(error[worst]) if np.isfinite(error[worst]) else None,
        "bound": float(bound[worst]),
        "failure": failure,
        "gflops": 2e-9 * side**3 / seconds,
        "numpy_dtype": str(peer),
        "numpy_gflops": 2e-9 * side**3 / numpy_seconds,
    }


def _best_time(call: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + _SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _choice(target: cm.Target, dtype: cm.DType) -> dict[str, Any]:
    spec = target.choose_mma(dtype, dtype, dtypes.accumulator(dtype), cm.Shape(128, 128, 128))
    if spec is None:
        return {"shape": None, "instruction": "plain multiply-adds", "native": False}
    return {"shape": str(spec.shape), "instruction": spec.instruction, "native": spec.native}


def _print_result(result: dict[str, Any]) -> None:
    print("cm.matmul of two {size}x{size} matrices of {dtype} on {device}".format(**result))
    print("  device   {description} ({evidence})".format(**result))
    if not result["failure"]:
        print(
            "  check    passed: the largest error against float64 is {largest_error:.2g}, "
            "where the bound is {bound:.2g};\n"
            "           whole numbers come out exactly".format(**result)
        )
    print(f"  coopmat  {_speed(result['gflops'])}")
    print(f"  NumPy    {_speed(result['numpy_gflops'])} in {result['numpy_dtype']} on the host")
    if result["evidence"] == "simulated":
        print("The simulator is for checking. The device cpu is for speed.")
        if install := what_to_install("cpu"):
            print(install)


def _speed(gflops: float) -> str:
    return f"{gflops:,.0f} GFLOP/s" if gflops >= 100 else f"{gflops:.3g} GFLOP/s"

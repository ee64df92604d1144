"""How long coopmat keeps a program waiting: to import, to compile, and to find a cached kernel.

Run it as `python -m benchmarks.startup`. It needs no GPU. Each figure is the least of several new
processes. They keep bytecode, as an installed package does.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

Laps = dict[str, float]

SIZES = (64, 256, 1024)
# A process compiles for one chip and then for a sibling, which shows the cost of a later kernel.
AMD_PAIRS = (("gfx1100", "gfx1101"), ("gfx1201", "gfx1200"), ("gfx942", "gfx90a"))
HAS_TRITON = importlib.util.find_spec("triton") is not None


def _seconds(call: Callable[..., object], *args: object, **kwargs: object) -> float:
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def to_ptx(*targets: str) -> Laps:
    """The f16 4096-cubed matmul for each target in turn. The last one's times are given."""
    import coopmat as cm

    square, laps = cm.TensorSpec((4096, 4096), cm.f16), {}
    for name in targets:
        laps["open"] = _seconds(cm.target, name)
        laps["ptx"] = _seconds(cm.matmul.compile, square, square, target=name)
    return laps


def to_code_object(*targets: str) -> Laps:
    """The same as far as AMD's machine code, by target."""
    import coopmat as cm

    def build(name: str) -> bytes:
        return cm.matmul.compile(square, square, target=name).binary

    square = cm.TensorSpec((4096, 4096), cm.f16)
    return {name: _seconds(build, name) for name in targets}


def _triton_compiler() -> Callable[[str], object]:
    """What compiles Triton's f16 matmul for one of our targets, whatever is in its cache."""
    import triton
    from triton.backends.compiler import GPUTarget

    from benchmarks import triton_matmul

    def build(name: str) -> object:
        if name.startswith("sm_"):
            chip, stages = GPUTarget("cuda", int(name.removeprefix("sm_")), 32), 3
        else:
            chip, stages = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32), 2
        options = {"num_warps": 4, "num_stages": stages}
        return triton.compile(triton_matmul.f16_source(), chip, options)

    triton.knobs.compilation.always_compile = True
    return build


def triton_to_ptx(*targets: str) -> Laps:
    """By Triton's own clock, without its `ptxas` stage and its writing of the cache."""
    import triton

    build, laps = _triton_compiler(), {}

    def listen(times: triton.knobs.CompileTimes, **_: object) -> None:
        stages = sum(micro for stage, micro in times.lowering_stages if stage != "cubin")
        laps["ptx"] = (times.ir_initialization + stages) / 1e6

    triton.knobs.compilation.listener = listen
    for name in targets:
        build(name)
    return laps


def triton_to_code_object(*targets: str) -> Laps:
    build = _triton_compiler()
    return {name: _seconds(build, name) for name in targets}


def first_result(device: str) -> Laps:
    laps = {"numpy": _seconds(importlib.import_module, "numpy")}
    laps["import"] = laps["numpy"] + _seconds(importlib.import_module, "coopmat")
    import numpy as np

    import coopmat as cm

    a = np.ones((256, 256), np.float32)
    laps["result"] = laps["import"] + _seconds(cm.matmul, a, a, device=device)
    return laps


def growth(target: str) -> Laps:
    import coopmat as cm
    from benchmarks.growing import KERNELS

    x, laps = cm.TensorSpec((4096, 4096), cm.f16), {}
    for kernel in KERNELS:
        for n in (8, *SIZES):
            anew = cm.kernel(kernel.kernel_function)  # so that no earlier size stays in memory
            name = kernel.kernel_function.__name__
            laps[f"{name} {n}"] = _seconds(anew.compile, x, n, target=target)
    return laps


class Processes:
    """Runs the functions above, each time in a new process, and keeps their least times."""

    def __init__(self, scratch: Path) -> None:
        self.best: dict[str, Laps] = {}
        self.scratch = scratch

    def run(self, row: str, call: str, *, warm: bool = False) -> None:
        environment = os.environ | {
            "COOPMAT_CACHE_DIR": str(self.scratch / "warm") if warm else self._empty(),
            "TRITON_CACHE_DIR": str(self.scratch / "triton"),
            "TRITON_DEFAULT_FP_FUSION": "1",
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(self.scratch / "bytecode"),
        }
        script = f"from benchmarks import startup as s; print(s.json.dumps(s.{call}))"
        laps = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
        best = self.best.setdefault(row, laps)
        best |= {name: min(seconds, best[name]) for name, seconds in laps.items()}

    def _empty(self) -> str:
        return tempfile.mkdtemp(dir=self.scratch)


def _print_startup(processes: Processes, rounds: int) -> None:
    for _ in range(rounds + 1):  # the first writes the bytecode and fills the warm cache
        for order, targets in (("first", ("sm_80",)), ("second", ("sm_86", "sm_80"))):
            processes.run(order, f"to_ptx(*{targets})")
            processes.run(f"{order} hit", f"to_ptx(*{targets})", warm=True)
        if HAS_TRITON:
            processes.run("triton", "triton_to_ptx('sm_86', 'sm_80')")
        processes.run("cold", "first_result('cpu')")
        processes.run("warm", "first_result('cpu')", warm=True)
    best = processes.best
    rows = [
        ("import coopmat", "warm", "import"),
        ("  of which NumPy", "warm", "numpy"),
        ("import and a first f32 matmul on the CPU, warm cache", "warm", "result"),
        ("  with an empty cache", "cold", "result"),
        ("find the plugins and open sm_80", "first", "open"),
        ("Python to PTX for the f16 GEMM, first kernel of a process", "first", "ptx"),
        ("  second kernel", "second", "ptx"),
        ("  Triton, second kernel", "triton", "ptx"),
        ("that PTX from the disk cache, first kernel of a process", "first hit", "ptx"),
        ("  second kernel", "second hit", "ptx"),
    ]
    for title, row, lap in rows:
        figure = f"{best[row][lap] * 1e3:7.1f} ms" if row in best else "not installed"
        if HAS_TRITON and row in ("first", "second") and lap == "ptx":
            figure += f"   {best['triton'][lap] / best[row][lap]:.1f}x as fast as Triton's second"
        print(f"{title:60}{figure}", flush=True)


def _print_amd(processes: Processes, rounds: int) -> None:
    print("Seconds from source to code object for the f16 GEMM, with an empty cache.")
    for pair in AMD_PAIRS:
        for _ in range(rounds + 1):  # the first writes the bytecode
            processes.run(pair[0], f"to_code_object(*{pair})")
            if HAS_TRITON:
                processes.run(f"triton {pair[0]}", f"triton_to_code_object(*{pair})")
        for order, name in zip(("first", "second"), pair):
            ours, peer = processes.best[pair[0]][name], processes.best.get(f"triton {pair[0]}")
            beside = f", Triton {peer[name]:.2f}, {peer[name] / ours:.1f}x" if peer else ""
            print(f"{name}, {order} kernel of a process: {ours:.2f}{beside}", flush=True)


def _print_growth(processes: Processes, rounds: int, target: str) -> None:
    for _ in range(rounds):
        processes.run("growth", f"growth({target!r})")
    laps = processes.best["growth"]
    print(f"\nms to source for {target}, as a kernel grows. In proportion, the last column is 1.")
    print(f"{'':20}{'1x':>8}{'4x':>8}{'16x':>8}{'16x / 1x / 16':>16}")
    for name in dict.fromkeys(lap.split()[0] for lap in laps):
        times = [laps[f"{name} {n}"] for n in SIZES]
        cells = "".join(f"{seconds * 1e3:8.0f}" for seconds in times)
        print(f"{name:20}{cells}{times[-1] / times[0] / 16:16.2f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--only", choices=["startup", "growth", "amd"], help="amd needs ld.lld")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each figure")
    parser.add_argument("--target", default="sm_80", help="that the growing kernels compile for")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        processes = Processes(Path(scratch))
        if options.only in (None, "startup"):
            _print_startup(processes, options.rounds)
        if options.only in (None, "growth"):
            _print_growth(processes, options.rounds, options.target)
        if options.only == "amd":
            _print_amd(processes, options.rounds)


if __name__ == "__main__":
    main()

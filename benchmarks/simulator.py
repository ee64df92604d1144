"""An f16 matmul on the simulator, with its checks on, beside Triton's interpreter.

Run it as `python -m benchmarks.simulator`. Each gets one thread, and is timed by the CPU's clock.
"""

import functools
import os
import resource
import time
from collections.abc import Callable

# Both are read as the libraries load.
os.environ |= {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"}

import numpy as np

import coopmat as cm

SIZES = (512, 1024)
TILES = ((64, 64, 32), (128, 128, 32), (128, 256, 64))  # the interpreter's speed depends on them


def best_seconds(call: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    rng, ours = np.random.default_rng(0), {}
    operands = {n: rng.integers(-1, 2, (2, n, n)).astype(np.float16) for n in SIZES}
    exact = {n: a.astype(np.float32) @ b.astype(np.float32) for n, (a, b) in operands.items()}
    for n, (a, b) in operands.items():
        out = np.zeros_like(a)
        ours[n] = best_seconds(functools.partial(cm.matmul, a, b, out=out, device="sim:sm_80"), 3)
        np.testing.assert_array_equal(out, exact[n])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{n:5} sim:sm_80 {ours[n]:25.2f} s   the process has peaked at {peak} MiB")

    import torch  # only now, so that its memory is not counted as ours

    from benchmarks import triton_matmul

    for n, (a, b) in operands.items():
        for rows, cols, depth in TILES:
            result = torch.zeros(n, n, dtype=torch.float16)
            given = torch.from_numpy(a), torch.from_numpy(b), None, result, triton_matmul.product
            tile = {"rows": rows, "cols": cols, "depth_bytes": 2 * depth}
            seconds = best_seconds(functools.partial(triton_matmul.multiply, *given, **tile), 2)
            np.testing.assert_array_equal(result.numpy(), exact[n])
            name = f"Triton, tiles of {rows}x{cols}x{depth}"
            print(f"{n:5} {name:28} {seconds:6.2f} s   {seconds / ours[n]:.1f}x ours", flush=True)


if __name__ == "__main__":
    main()

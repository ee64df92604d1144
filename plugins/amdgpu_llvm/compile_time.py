"""Seconds from source to code object for an f16 4096-cubed matmul, beside Triton's. No GPU needed.

Run it from the repository's root: python -m plugins.amdgpu_llvm.compile_time
Each figure is the least of several new processes with empty caches, and leaves out `import`.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable

# A process compiles for one chip and then for a sibling, which shows the cost of a later kernel.
TARGETS = (("gfx1100", "gfx1101"), ("gfx1201", "gfx1200"), ("gfx942", "gfx90a"))
REPEATS = 5


def _coopmat() -> Callable[[str], object]:
    import coopmat as cm

    def build(target: str) -> bytes:
        square = cm.TensorSpec((4096, 4096), cm.f16)
        return cm.matmul.compile(square, square, target=target).binary

    return build


def _triton() -> Callable[[str], object]:
    import triton
    from triton.backends.compiler import GPUTarget

    from benchmarks.triton_matmul import f16_source

    def build(target: str) -> object:
        chip = GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)
        return triton.compile(f16_source(), chip, {"num_warps": 4, "num_stages": 2})

    return build


def _seconds(
    prepare: Callable[[], Callable[[str], object]], targets: tuple[str, ...]
) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(COOPMAT_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"
        build, spent = prepare(), []
        for target in targets:
            start = time.perf_counter()
            build(target)
            spent.append(time.perf_counter() - start)
        return spent


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for targets in TARGETS:
            runs = [
                [pool.apply(_seconds, (prepare, targets)) for prepare in (_coopmat, _triton)]
                for _ in range(REPEATS)
            ]
            for i, target in enumerate(targets):
                ours, theirs = (min(run[side][i] for run in runs) for side in (0, 1))
                print(f"{target}: {ours:.2f} s, Triton {theirs:.2f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()

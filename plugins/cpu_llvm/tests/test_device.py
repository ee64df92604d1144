import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import coopmat as cm
from coopmat_cpu_llvm import workers


@cm.kernel
def meet(flags: cm.Tensor, seen: cm.Tensor):
    """Each block raises its flag and then waits, for a bounded time, to see the last one's."""
    cm.atomic_exchange(flags, cm.block_id(), 1)
    for _ in range(2_000_000_000):
        if cm.atomic_add(flags, len(flags) - 1, 0):
            seen[cm.block_id()] = 1
            break


def test_blocks_run_side_by_side():
    if cm.device("cpu").workers < 2:
        pytest.skip("needs two cores")
    flags, seen = np.zeros((2, 2), np.int32)

    meet.launch(flags, seen, grid=2, device="cpu")

    assert seen.tolist() == [1, 1]


def test_python_goes_on_while_a_kernel_runs():
    flags, seen = np.zeros((2, 2), np.int32)
    thread = threading.Thread(target=meet.launch, args=(flags, seen), kwargs={"device": "cpu"})

    thread.start()
    while not flags[0] and thread.is_alive():
        pass
    flags[1] = 1
    thread.join()

    assert seen[0] == 1


def test_every_block_of_a_large_grid_runs_once():
    @cm.kernel
    def count(out: cm.Tensor):
        cm.atomic_add(out, (cm.block_id(0), cm.block_id(1), cm.block_id(2)), cm.grid_size(1))

    out = np.zeros((41, 7, 13), np.int32)
    count.launch(out, grid=out.shape, warps=3, device="cpu")

    assert (out == 21).all()


def test_the_environment_caps_the_threads(monkeypatch):
    monkeypatch.setenv("COOPMAT_THREADS", "1")
    assert workers.thread_count() == 1
    monkeypatch.setenv("COOPMAT_THREADS", "none")
    with pytest.raises(cm.ArgumentError, match="COOPMAT_THREADS"):
        workers.thread_count()


FORKS = """
import os, numpy as np, coopmat as cm
a = np.ones((600, 600), np.float32)
cm.matmul(a, a)
if os.fork() == 0:
    os._exit(0 if (cm.matmul(a, a.T) == 600).all() else 1)
print(os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_compile_and_launch():
    assert (
        subprocess.check_output(
            [sys.executable, "-W", "ignore", "-c", FORKS], text=True, timeout=120
        )
        == "0\n"
    )


FRAGMENTED = """
import ctypes, mmap, coopmat as cm
from coopmat_cpu_llvm import machine

def address(pages):
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))

a = cm.TensorSpec((64, 64), cm.f32)
code = cm.matmul.compile(a, a, target="host", epilogue=lambda x: cm.gelu(x)).binary
kept = [machine.link(code, "run")]
for size in (1, 2, 4, 8):
    hole = mmap.mmap(-1, size * mmap.PAGESIZE)
    kept.append(mmap.mmap(-1, 8 << 30, flags=mmap.MAP_PRIVATE, prot=0))
    while address(page := mmap.mmap(-1, mmap.PAGESIZE)) > address(hole) - (8 << 30):
        kept.append(page)
    hole.close()
    kept.append(library := machine.link(code, "run", "scratch_bytes"))
    print(abs(library["run"] - library["scratch_bytes"]) < 1 << 20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's order of mappings")
def test_code_and_constants_stay_together_when_only_a_small_hole_is_free():
    assert subprocess.check_output([sys.executable, "-c", FRAGMENTED]).split() == [b"True"] * 4

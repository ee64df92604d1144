import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coopmat as cm
from coopmat_cpu_llvm import machine, processors, starter, workers


@cm.kernel
def count(out: cm.Tensor, size: cm.Const):
    """Goes through scratch memory, so two threads that shared theirs would be caught."""
    own = cm.shared((size,), cm.i32)
    for i in range(size):
        own[i] = cm.block_id() + 1
    cm.barrier()
    out[cm.block_id()] += own[cm.block_id() % size]


@pytest.fixture
def crowded(monkeypatch):
    """More threads than cores, so that helpers are often late or stopped half way."""
    monkeypatch.setattr(workers, "thread_count", lambda: 7)
    return type(cm.device("cpu"))("cpu")


def test_callers_share_the_helpers_and_no_block_is_lost_or_repeated(crowded):
    def call(seed):
        rng, out = np.random.default_rng(seed), np.zeros(40, np.int32)
        grids = rng.integers(1, 41, 400)
        for turn, grid in enumerate(grids):
            count.launch(out, (64, 600_000)[turn % 100 == 50], grid=int(grid), device=crowded)
            if turn % 80 == 0:
                time.sleep(0.005)  # long enough for the helpers to fall asleep
        return out.tolist() == [(i + 1) * (grids > i).sum() for i in range(40)]

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(call, range(3)))


def test_the_launcher_compiles_for_arm():
    arm = processors.named("neon")

    assert machine.assemble(f'target triple = "{arm.triple}"\n{starter.text(arm.triple)}', arm).code


def lets_another_thread_run(call):
    """The interpreter is told never to switch by itself."""
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    for _ in range(100):
        call()
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        return any((call(), ran)[1] for _ in range(50_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs a GIL")
def test_only_a_launch_that_must_be_brief_keeps_the_gil():
    small, large = np.ones((8, 8), np.float32), np.ones((100, 100), np.float32)
    out = np.zeros(1, np.int32)

    assert not lets_another_thread_run(lambda: cm.matmul(small, small))
    assert lets_another_thread_run(lambda: cm.matmul(large, large))
    assert lets_another_thread_run(lambda: count.launch(out, 60_000))

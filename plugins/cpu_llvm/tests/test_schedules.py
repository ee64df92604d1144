import itertools

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing
from coopmat.sdk import MatmulProblem
from coopmat_cpu_llvm import processors, schedules


def schedule(m, n, k, workers=2, batch=1, k_strides=(1, 0)):
    types = cm.f32, cm.f32, (cm.f32, cm.f32), cm.f32
    problem = MatmulProblem(batch, m, n, k, *types, True, workers, k_strides=k_strides)
    return schedules.matmul_schedule(problem, 1, processors.named("avx512"))


def with_workers(count):
    """A device whose work is cut up as if it had that many threads."""
    device = type(cm.device("cpu"))("cpu")
    device.workers = count
    return device


def test_all_sizes_of_a_layer_share_a_few_kernels():
    sizes = itertools.product(range(1, 300, 3), (192, 576, 1536, 49152), (576, 1536), (1, 2, 16))

    assert len({schedule(*size, k_strides=(1, 1)).tile for size in sizes}) <= 5


def test_small_work_stays_on_one_thread_and_large_work_reaches_all():
    assert schedule(32, 32, 32).grid == (1, 1, 1)
    assert np.prod(schedule(256, 256, 256).grid) % 2 == 0
    assert np.prod(schedule(2048, 2048, 2048, workers=64).grid) >= 64
    assert np.prod(schedule(4, 4, 4, batch=100_000).grid) >= 2


@pytest.mark.parametrize("shape", [(300, 200, 700), (16, 1000, 700), (1, 1000, 700)], ids=str)
def test_the_bits_do_not_depend_on_how_many_threads_share_the_work(shape):
    m, n, k = shape
    random = np.random.default_rng(0)
    a, w = (random.standard_normal((rows, k), np.float32) for rows in (m, n))

    found = {cm.matmul(a, w.T, device=with_workers(count)).tobytes() for count in (1, 2, 7, 64)}

    assert len(found) == 1


@pytest.mark.parametrize("workers", [1, 2, 64])
@pytest.mark.parametrize("shape", [(1001, 5, 3, 7), (3, 300, 290, 40), (1, 9, 7, 70_001)], ids=str)
def test_every_cell_is_computed_however_the_work_is_shared_out(shape, workers):
    a, b, _ = testing.exact_inputs(*shape[1:], cm.f32, batch=shape[:1])

    testing.assert_matmul_equal(cm.matmul(a, b, device=with_workers(workers)), a, b)

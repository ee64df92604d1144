import copy

import numpy as np
import pytest

import coopmat as cm
from coopmat.ops import realign
from coopmat.runtime.variant import Variant


@pytest.fixture(params=["sim:sm_80", "emu:sm_90a"])
def gpu(request, monkeypatch):
    """A device that says how large it is, with the threshold at a size that is quick to emulate."""
    monkeypatch.setattr(realign, "_LEAST_SIDE", 64)
    device = copy.copy(cm.device(request.param))
    device.workers = 1
    return device


def whole(shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float16)


@pytest.mark.parametrize(
    ("a", "b", "copies"),
    [
        (whole((67, 131)), whole((131, 69), 1), 2),
        (whole((131, 67)).T, whole((131, 72), 1), 1),
        (whole((2, 67, 272))[:, ::-1, ::2], whole((69, 136), 1).T, 1),
        (whole((63, 131)), whole((131, 69), 1), 0),
    ],
)
def test_only_large_operands_that_are_not_aligned_are_copied(gpu, monkeypatch, a, b, copies):
    names, run = [], Variant.run
    monkeypatch.setattr(
        Variant, "run", lambda x, *rest: (names.append(x.compiled.ir.name), run(x, *rest))
    )

    result = cm.matmul(a, b, out_dtype=cm.f32, device=gpu)

    assert np.array_equal(result, a.astype(np.float32) @ b)
    assert names == ["copy"] * copies + ["matmul"]


def test_a_repeated_call_copies_its_own_operands(gpu):
    for seed in range(5):
        a, b = whole((67, 131), seed), whole((131, 69), seed + 9)

        result = cm.matmul(gpu.array(a), gpu.array(b), out_dtype=cm.f32, device=gpu)

        assert np.array_equal(result.numpy(), a.astype(np.float32) @ b)

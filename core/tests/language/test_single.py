"""The f32 forms, densely, with an `exp2` in software and with the worst that hardware may have."""

import math

import numpy as np
import pytest

import coopmat as cm
from coopmat.ir import opcodes

from .test_math import FUNCTIONS, erfc, run

_SIZES = np.concatenate(
    [np.linspace(0, 2, 4096), np.linspace(2, 16, 3072), np.arange(16, 110, 0.1)]
)
XS = np.concatenate([_SIZES, -_SIZES]).astype(np.float32)


@pytest.fixture(params=[None, 2, -2], ids=["software", "high", "low"])
def device(request, monkeypatch, need):
    if request.param is None:
        return "sim:generic"
    need("sm_80" in map(str, cm.targets()), "the NVIDIA plugin")

    def exp2(x):
        nearest = np.exp2(x.astype(np.float64)).astype(np.float32)
        moved = (nearest.view(np.int32) + request.param).view(np.float32)
        return np.where(nearest < 2.0**-126, np.float32(0), moved)

    monkeypatch.setitem(opcodes.ELEMENTWISE, "exp2", (1, exp2))
    return "sim:sm_80"


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "erf"])
def test_a_function_keeps_its_bound_and_its_sign(name, device):
    reference, ulps = FUNCTIONS[name]
    exact = reference(XS.astype(np.float64))

    found = run(getattr(cm, name), XS, device)

    assert (abs(found - exact) <= ulps * np.spacing(np.float32(abs(exact)))).all()
    assert (np.signbit(found) == np.signbit(exact)).all()


def test_gelu_keeps_its_bound_down_to_the_least_subnormal(device):
    xs = XS.astype(np.float64)
    exact = xs * erfc(-xs / math.sqrt(2)) / 2

    found = run(cm.gelu, XS, device)

    unit = np.maximum(abs(exact) * 2.0**-23, cm.f32.tiny)
    assert (abs(found - exact) <= 4 * (1 + np.minimum(xs, 0) ** 2) * unit).all()
    assert (np.signbit(found) == np.signbit(exact)).all()

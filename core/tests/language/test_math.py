import math

import numpy as np
import pytest

import coopmat as cm

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]

# The reference, and the bound that the manual states, in units of the last place.
FUNCTIONS = {
    "exp": (np.exp, 2),
    "exp2": (np.exp2, 2),
    "log": (np.log, 3),
    "log2": (np.log2, 4),
    "tanh": (np.tanh, 4),
    "sigmoid": (lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), 4),
    "erf": (lambda x: erf(x.astype(np.float64)), 4),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
}


@cm.kernel
def apply(xs: cm.Tensor, out: cm.Tensor, function: cm.Const):
    for i in range(cm.thread_id(), len(xs), cm.num_warps() * cm.warp_size()):
        out[i] = function(xs[i])


def run(function, xs, device):
    out = np.empty_like(xs)
    apply.launch(xs, out, function, warps=32, device=device)
    return out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_its_bound(name, dtype, device):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    top = 30 if name in ("sin", "cos") else info.maxexp - 1
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant, top, 600)) * rng.choice([-1, 1], 600)
    xs = np.concatenate(
        [SPECIAL, sizes, rng.normal(0, 2, 900), rng.uniform(-760, 760, 540)]
    ).astype(dtype)
    reference, ulps = FUNCTIONS[name]

    found = run(getattr(cm, name), xs, device)

    with np.errstate(all="ignore"):
        exact = reference(xs.astype(np.longdouble))
        nearest = exact.astype(dtype)
        finite = np.isfinite(nearest)
        errors = abs(found - exact)[finite] / np.spacing(abs(nearest[finite]))
    np.testing.assert_array_equal(found[~finite], nearest[~finite])
    assert errors.max() <= ulps, xs[finite][errors.argmax()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_is_the_exact_form(dtype, device):
    xs = np.concatenate([np.linspace(-12, 12, 1000), [1e30, -1e30]]).astype(dtype)
    exact = xs * erfc(-xs.astype(np.float64) / math.sqrt(2)) / 2

    # Far down the left tail the result is as sensitive as exp(-x * x / 2) is to its argument.
    bound = (6 + 2 * np.minimum(xs.astype(np.float64) ** 2, 144)) * np.finfo(dtype).eps * abs(exact)
    assert (abs(run(cm.gelu, xs, device) - exact) <= bound).all()
    assert run(cm.gelu, np.array([np.inf, -np.inf], dtype), device).tolist() == [np.inf, 0]


@pytest.mark.parametrize("power", [0, 3, -2, 0.5, -3.0, 2.5, np.inf])
def test_powers_follow_numpy(power, device):
    xs = np.array([*SPECIAL, 0.3, -2.5, 7, 1e10], np.float32)

    with np.errstate(all="ignore"):
        exact = np.power(xs.astype(np.float64), np.full(len(xs), power, np.float64))
    np.testing.assert_allclose(run(lambda x: x**power, xs, device), exact, rtol=2.0**-22)


def test_pythons_and_numpys_functions_work_on_run_time_values(device):
    def mixed(x):
        return math.floor(x) + np.sqrt(abs(x)) + float(np.float16(x)) + np.clip(x, 0, 1) + int(x)

    xs = np.array([-2.25, 0.25, 6.25], np.float32)
    assert run(mixed, xs, device).tolist() == [mixed(float(x)) for x in xs]

import importlib.util

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing
from coopmat.testing import assert_matmul_close, assert_matmul_equal, assert_within, error_bound

FMA = cm.Numerics()


def random(shape, dtype, seed=0, spread=0):
    draw = np.random.default_rng(seed)
    values = draw.standard_normal(shape) * 2.0 ** draw.integers(-spread, 1, shape)
    return values.astype(dtype.numpy)


def chain(a, b):
    """Rounds each product, and each sum."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(len(b)):
        total += a[:, k, None].astype(np.float32) * b[k].astype(np.float32)
    return total


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16, cm.f32, cm.e4m3], ids=str)
@pytest.mark.parametrize("k", [0, 1, 7, 300])
def test_a_plain_sum_is_within_the_bound(dtype, k):
    a, b = random((9, k), dtype, 1, spread=20), random((k, 5), dtype, 2, spread=20)
    c = random((5,), cm.f32)
    result = np.float32(0.3) * chain(a, b) + np.float32(-1.7) * c
    for out in (cm.f32, cm.f16, cm.bf16):
        assert_matmul_close(result.astype(out.numpy), a, b, c=c, alpha=0.3, beta=-1.7, numerics=FMA)


def test_the_bound_is_nearly_reached_by_the_worst_sum():
    a, b = np.array([[1] + [2**-24] * 99], np.float32), np.ones((100, 1), np.float32)
    error = abs(chain(a, b) - testing.reference(a, b))
    assert 0.95 < (error / error_bound(a, b, numerics=FMA)).item() <= 1


def test_f32_is_held_to_f32_unless_tf32_is_allowed():
    a, b = random((8, 64), cm.f32, 1), random((64, 8), cm.f32, 2)
    rounded = chain(a.astype(np.float16), b.astype(np.float16))
    assert_matmul_close(rounded, a, b, precision="tf32")
    with pytest.raises(AssertionError):
        assert_matmul_close(rounded, a, b)


def test_a_sum_in_f16_is_refused():
    a, b = abs(random((8, 256), cm.f16, 1)), abs(random((256, 8), cm.f16, 2))
    with pytest.raises(AssertionError):
        assert_matmul_close(np.add.accumulate(a[:, :, None] * b, axis=1)[:, -1], a, b)


def test_a_subnormal_may_vanish_only_on_a_unit_that_flushes():
    a, b = np.full((1, 1), 2**-20, np.float16), np.full((1, 1), 1000, np.float16)
    zero = np.zeros((1, 1), np.float32)
    assert_matmul_close(zero, a, b, numerics=cm.Numerics(flushes_subnormals=True))
    assert_matmul_close(zero, a, b)
    with pytest.raises(AssertionError):
        assert_matmul_close(zero, a, b, target="generic")


def test_integers_are_exact_until_a_float_joins_them():
    a, b, c = testing.exact_inputs(3, 4, 50, cm.i8, b_dtype=cm.u8)
    assert not error_bound(a, b, c=c, alpha=2).any()
    assert error_bound(a, b, alpha=0.1, out_dtype=cm.f32).all()


def test_the_bound_follows_numpy_s_rules_for_batches_and_vectors():
    a, b = random((2, 1, 3, 4), cm.f32), random((5, 4, 6), cm.f32)
    assert error_bound(a, b).shape == (2, 5, 3, 6)
    assert error_bound(a[0, 0, 0], b).shape == (5, 6)
    assert_matmul_close(a[0, 0, 0] @ a[0, 0, 1], a[0, 0, 0], a[0, 0, 1])


def test_c_is_not_read_when_beta_is_zero():
    a = random((3, 3), cm.f32)
    assert_matmul_close(a @ a, a, a, c=np.full((3, 3), np.nan), beta=0)


@pytest.mark.parametrize(
    ("got", "want", "bound", "right"),
    [
        (np.nan, 1, 1, False),
        (1, np.nan, 1, False),
        (np.nan, np.nan, np.nan, True),
        (np.inf, np.inf, np.nan, True),
        (-np.inf, np.inf, np.inf, False),
        (1, np.inf, np.inf, False),
        (np.inf, 70000, 1, True),
        (-np.inf, 70000, 1, False),
        (np.inf, 60000, 1, False),
        (2, 1, 1, True),
        (2, 1, 0.99, False),
    ],
)
def test_nan_and_infinity_must_be_where_they_belong(got, want, bound, right):
    arguments = np.array([0, got], np.float16), np.array([0.0, want]), bound
    if right:
        assert_within(*arguments)
    else:
        with pytest.raises(AssertionError, match=r"1 of 2 cells are wrong; \[1\]"):
            assert_within(*arguments)


def test_a_result_of_another_shape_is_refused():
    with pytest.raises(AssertionError, match="shape"):
        assert_within(np.zeros((1, 3)), np.zeros((3, 3)), 1)


TYPES = [cm.f16, cm.bf16, cm.f32, cm.tf32, cm.f64, cm.e4m3, cm.e5m2, cm.e2m1, cm.i8, cm.u8, cm.i4]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(40, 33, 9), (12, 12, 2048)])
def test_exact_inputs_are_exact_and_tell_all_lines_apart(dtype, m, n, k):
    if k > 1000 and dtype.is_float and dtype.bits <= 8:
        m = n = 24  # only two values are left, and 2048 lines need more than 12 of them
    a, b, c = testing.exact_inputs(m, n, k, dtype, batch=(2,))
    assert a.dtype == b.dtype == dtype.numpy
    result = a.astype(c.dtype) @ b.astype(c.dtype) + c
    assert_matmul_equal(result, a, b, c=c)
    for matrix in (a[1], b[1], c[1]):
        values = matrix.astype(np.float64)
        assert values.all()
        assert len(np.unique(values, axis=0)) == len(values)
        assert len(np.unique(values.T, axis=0)) == len(values.T)


def test_exact_inputs_show_two_swapped_steps_that_the_bound_cannot():
    a, b, _ = testing.exact_inputs(16, 16, 16000, cm.f16)
    wrong = a[:, [1, 0, *range(2, 16000)]].astype(np.float32) @ b.astype(np.float32)
    assert_matmul_close(wrong, a, b)
    with pytest.raises(AssertionError):
        assert_matmul_equal(wrong, a, b)


def test_exact_inputs_fit_a_narrow_accumulator_or_are_refused():
    a, b, c = testing.exact_inputs(8, 8, 16, cm.f16, acc=cm.f16)
    assert c.dtype == np.float16
    assert testing.reference(a, b, c=c).max() <= 2048
    with pytest.raises(cm.ArgumentError, match="511 at most"):
        testing.exact_inputs(8, 8, 600, cm.f16, acc=cm.f16)


@pytest.mark.parametrize("shape", [(0, 3, 2), (3, 2, 0), (1, 1, 1), (500, 1, 1)])
def test_exact_inputs_have_any_shape(shape):
    m, n, k = shape
    a, b, c = testing.exact_inputs(m, n, k, cm.i8)
    assert (a.shape, b.shape, c.shape) == ((m, k), (k, n), (m, n))


def test_results_measured_on_gpus_are_within_the_bound(shared):
    found = importlib.util.spec_from_file_location("dot_model", shared / "reference/dot_model.py")
    model = importlib.util.module_from_spec(found)
    found.loader.exec_module(model)
    folder = shared / "data/hardware_vectors"
    sets = [*model.load_npz(folder), *model.load_npz(folder / "amd")]
    assert len(sets) > 40
    for gpu, given, summed, *bits in sets:
        names = [*model.split(given), summed, summed]
        a, b, c, d = (x.view(model.FORMATS[name][0]) for x, name in zip(bits, names))
        finite = np.isfinite(np.column_stack([x.astype(np.float64) for x in (a, b, c, d)])).all(1)
        a, b, c, d = a[finite, None], b[finite, :, None], c[finite, None, None], d[finite]
        types = dict(zip(("a", "b", "acc"), (getattr(cm, name) for name in names)))
        row = cm.target("generic").mma[0].model_copy(update=types | {"numerics": None})
        known = [None]
        if not gpu.startswith(("MI", "W", "R")):
            unit = model.unit(gpu, given, summed)
            known.append(cm.Numerics(block=unit.block, fraction_bits=unit.frac))
        for numerics in known:
            assert_matmul_close(d[:, None, None], a, b, c=c, spec=row, numerics=numerics)

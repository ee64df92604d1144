import importlib.util

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

pytestmark = pytest.mark.slow

VALUES = np.array([[0.5, 1, 1.5, 2], [3, 4, 6, -1]])


@pytest.fixture
def jax(need):
    need(importlib.util.find_spec("jax"), "JAX")
    return importlib.import_module("jax")


@pytest.mark.parametrize("dtype", [cm.f32, cm.bf16, cm.e4m3, cm.e5m2, cm.e2m1], ids=str)
def test_arrays_are_read_in_place_and_give_an_array(jax, dtype):
    a = jax.numpy.array(VALUES, dtype.numpy)

    result = cm.matmul(a, a.T)

    assert cm.Array.of(a).address == a.unsafe_buffer_pointer()
    assert isinstance(result, jax.Array)
    assert_array_equal(np.float64(result), (VALUES @ VALUES.T).astype(result.dtype))


def test_a_result_is_not_copied(jax):
    from coopmat.ops import results

    given = jax.numpy.ones(3)
    for size in range(1, 20):
        array, finish = results.new_output(given, cm.Array.of(given), (size,), cm.bf16)
        assert finish().unsafe_buffer_pointer() == array.address


def test_work_that_jax_has_queued_ends_first(jax):
    ones = jax.numpy.ones((600, 600))

    assert (cm.matmul(ones @ ones, ones[0]) == 360_000).all()


def test_quantised_parts_and_attention_are_arrays(jax):
    w = cm.quantize(jax.numpy.array(VALUES, "float32"), "mxfp4")
    q = jax.numpy.ones((1, 1, 2, 8))

    results = w.data, w.scales, w.dequantize(), *cm.attention(q, q, q, return_lse=True)

    assert all(isinstance(x, jax.Array) for x in results)
    assert_array_equal(w.dequantize(), VALUES)


def test_a_callback_runs_it_under_jit(jax):
    a = jax.numpy.ones((4, 4))

    assert (jax.jit(lambda x: jax.pure_callback(cm.matmul, x, x, x) + 1)(a) == 5).all()


def test_an_array_is_never_written(jax):
    @cm.kernel
    def clear(x: cm.Tensor):
        x[0, 0] = 0

    a = jax.numpy.ones((4, 4))
    for write in (lambda: cm.matmul(a, a, out=a), lambda: clear.launch(cm.Array.of(a).T)):
        with pytest.raises(cm.ArgumentError, match="as JAX's arrays are"):
            write()
    assert (a == 1).all()


def test_tracers_deleted_arrays_and_narrowing_are_refused(jax):
    a = jax.numpy.ones((4, 4))
    for transform in (jax.jit, jax.vmap, jax.grad):
        with pytest.raises(cm.ArgumentError, match="being traced"):
            transform(lambda x: cm.matmul(x, x).sum())(a)
    with pytest.raises(cm.ArgumentError, match="would narrow"):
        cm.matmul(a, a, out_dtype=cm.f64)
    a.delete()
    with pytest.raises(cm.ArgumentError, match="deleted"):
        cm.matmul(a, a)

"""This path on a real H100 or H200, at sizes that fill it. Select them with `-m gpu`.

A failed check of the first use is a warning, which is an error here.
"""

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing

from .kernels import gemm, run
from .test_schedules import SIZES
from .test_sweep import Case

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture
def device():
    found = cm.device("cuda:0")
    if found.driver.capability != (9, 0):
        pytest.skip("needs an H100 or H200")
    yield found
    assert found.target.group_mma, "the device has fallen back to mma.sync"


@pytest.mark.parametrize("size", SIZES.values(), ids=str)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
def test_every_tile_is_exact_time_after_time(device, size, orders):
    a, b, _ = testing.exact_inputs(size[0] - 8, size[1], 520, cm.bf16)
    expected = a.astype(np.float32) @ b.astype(np.float32)
    a, b = (device.array(x.T).T if o == "F" else device.array(x) for x, o in zip((a, b), orders))

    for _ in range(5):  # a race need not show at once
        np.testing.assert_array_equal(cm.matmul(a, b, out_dtype=cm.f32).numpy(), expected)


@pytest.mark.parametrize("seed", range(100))
def test_a_random_product_is_exact_and_writes_only_its_result(device, seed):
    Case(seed).check(device)


@pytest.mark.parametrize("spec", cm.target("sm_90a").group_mma[2::6], ids=str)
def test_every_pair_of_types_is_exact(device, spec):
    a, b, out = testing.exact_inputs(500, 256, 256, spec.a, b_dtype=spec.b, acc=spec.acc)
    arguments = a, np.asfortranarray(b), out, cm.Shape(128, 128, 4 * spec.k), (spec.a, spec.b)

    assert "with wgmma" in run(gemm, *arguments, warps=8, device=device)
    testing.assert_matmul_equal(out, a, b)


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16, cm.tf32, cm.e4m3], ids=str)
def test_the_chip_rounds_as_the_emulator_does(device, dtype):
    random, stored = np.random.default_rng(0), np.float32 if dtype is cm.tf32 else dtype.numpy
    a, w = (random.standard_normal((64, 256)).astype(stored) for _ in range(2))
    results, tile = np.zeros((2, 64, 64), np.float32), cm.Shape(64, 64, 128 // dtype.itemsize)

    for out, where in zip(results, (device, cm.device("emu:sm_90a", bit_exact=True))):
        run(gemm, a, w.T, out, tile, dtype, warps=4, device=where)

    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", [cm.i8, cm.e4m3, cm.f32], ids=str)
def test_large_row_major_operands_are_exact(device, dtype):
    a, b, _ = testing.exact_inputs(1100, 1040, 1040, dtype)

    testing.assert_matmul_equal(cm.matmul(a, b, precision="tf32", device=device), a, b)


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16], ids=str)
@pytest.mark.parametrize("rows", [100, 1000])
@pytest.mark.parametrize("spread", [3, 60])
def test_many_rows_times_quantised_weights_are_within_their_bound(device, dtype, rows, spread):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, 2048)).astype(dtype.numpy)
    data, scales = (
        random.integers(0, n, (2000, k), np.uint8) for n, k in ((256, 1024), (spread, 64))
    )
    w = cm.Quantized.from_parts("mxfp4", data, scales + 100)

    found = cm.matmul(x, w.T, out_dtype=cm.f32, device=device)

    testing.assert_matmul_close(found, x, w.dequantize(device=device).T)


@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": "bottom_right"}, {"kv_lengths": np.array([777, 0], np.int32)}],
    ids=["full", "causal", "lengths"],
)
def test_attention_is_within_its_bound(device, size, options):
    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((2, 12, n, size)).astype(np.float16) for n in (1000, 1100, 1100)
    )
    expected = testing.attention_reference(q, k, v, **options)

    out = cm.attention(q, k, v, device=device, **options)

    testing.assert_within(out, expected.out, expected.out_bound)

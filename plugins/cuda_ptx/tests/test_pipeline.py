"""Each way that tiles take to the matrix units gives the right sums, in few instructions."""

import numpy as np
import pytest

import coopmat as cm
from coopmat import Role, testing

DEVICES = ["sim:sm_80", "emu:sm_80"]
FEW = cm.Schedule(cm.Shape(4, 32, 512), 4, 3, splits=1)
MANY = cm.Schedule(cm.Shape(64, 64, 64), 4, 3, splits=1)


def weights(name, n, k):
    """Zeros of that size, which are never read."""
    data = np.zeros((n, k // 2 if name.endswith("4") else k), np.uint8)
    return cm.Quantized.from_parts(name, data, np.zeros((n, k // 32), np.uint8))


def spec(dtype, rows, cols, turned=False):
    return cm.TensorSpec((rows, cols), dtype, (1, rows) if turned else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "size", "turned", "most"),
    [
        (cm.i8, 4096, False, 2.5),
        (cm.i8, 4096, True, 2.0),
        (cm.e4m3, 4096, False, 5),
        (cm.f16, 4099, False, 5.5),
    ],
    ids=str,
)
def test_a_main_loop_has_few_instructions_for_each_product(dtype, size, turned, most):
    a, b = spec(dtype, size, size), spec(dtype, size, size, turned)

    report = cm.matmul.compile(a, b, target="sm_80").report

    loop = report.main_loop
    assert (report.warnings, report.spills) == ([], 0)
    assert sum(loop.values()) / (loop.get("HMMA") or loop["IMMA"]) <= most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "dtype", "most"),
    [(1, cm.bf16, 4.6), (16, cm.bf16, 4.6), (1, cm.f16, 5.2), (16, cm.f16, 5.2)],
    ids=str,
)
def test_a_decode_has_few_instructions_for_each_weight(rows, dtype, most):
    """At 3 TB/s, an H100 can issue about 5.2 for each MXFP4 weight."""
    w = weights("mxfp4", 8192, 8192)

    report = cm.matmul.compile(spec(dtype, rows, 8192), w.T, target="sm_90a").report

    loop = report.main_loop
    in_a_lane = 8 * loop["HMMA"] // cm.cdiv(rows, 8)
    assert (report.warnings, report.spills) == ([], 0)
    assert sum(loop.values()) / in_a_lane <= most
    assert f"m16n8k16.row.col.f32.{dtype}.{dtype}" in report.notes[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("schedule", [FEW, MANY], ids=["few", "many"])
@pytest.mark.parametrize(("name", "dtype"), [("mxfp4", cm.bf16), ("nvfp4", cm.f16)], ids=str)
def test_every_fp4_value_is_right_under_every_scale(device, schedule, name, dtype):
    # Row s of the weights has scale s. Row c of x picks out a cell with code c, high or low.
    block = 16 if name == "nvfp4" else 32
    data = np.zeros((256, 16), np.uint8)
    data[:, :8] = np.arange(0, 16, 2) + 16 * np.arange(1, 16, 2)
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(32 // block, 1)
    scales = scales[: 128 if block == 16 else 256]
    w = cm.Quantized.from_parts(
        name, data[: len(scales)], scales, global_scale=1.0 if block == 16 else None
    )
    x = np.eye(16, 32).astype(dtype.numpy)

    found = cm.matmul(x, w.T, out_dtype=cm.f32, schedule=schedule, device=device)

    with np.errstate(all="ignore"):
        wanted = x.astype(float) @ w.dequantize().astype(float).T
    np.testing.assert_array_equal(found, wanted)
    assert np.isnan(found[:, -1]).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mxfp6_e2m3", "mxfp6_e3m2"])
def test_every_fp6_value_is_right(device, name):
    codes = np.arange(64, dtype=np.uint8).reshape(2, 32)
    w = cm.Quantized.from_parts(name, codes, np.full((2, 1), 130, np.uint8))
    x = np.eye(32).astype(cm.bf16.numpy)

    found = cm.matmul(x, w.T, out_dtype=cm.f32, schedule=MANY, device=device)

    np.testing.assert_array_equal(found, w.dequantize().T)


@pytest.mark.parametrize("device", DEVICES)
def test_f16_rows_keep_all_their_digits_under_scales_far_outside_their_range(device):
    codes = np.tile(np.arange(0, 16, 2) + 16 * np.arange(1, 16, 2), (256, 2)).astype(np.uint8)
    w = cm.Quantized.from_parts("mxfp4", codes, np.arange(256, dtype=np.uint8)[:, None])
    x = np.zeros((4, 32), np.float16)
    x[range(4), [7, 25, 3, 18]] = 2047, 2.0**-24, 65504, np.inf

    found = cm.matmul(x, w.T, out_dtype=cm.f32, schedule=FEW, device=device)

    with np.errstate(all="ignore"):
        scales = np.append(2.0 ** np.arange(-127, 128), np.nan)
        wanted = np.float32(np.outer([2047 * 6, 2.0**-24 * -0.5, 65504 * 1.5, np.inf], scales))
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, cm.bf16) for name in ("mxfp4", "nvfp4", "mxfp8", "mxfp6_e3m2")),
        *(pytest.param(name, cm.f16, marks=pytest.mark.slow) for name in ("mxfp4", "mxfp8")),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["few rows", "few columns", "many"])
def test_quantised_weights_with_ragged_edges_give_the_exact_product(name, dtype, form):
    rng, (m, n, k) = np.random.default_rng(0), (7, 41, 1120)
    x = rng.integers(-2, 3, (m, k)).astype(dtype.numpy)
    sizes = np.repeat(2.0 ** rng.integers(-2, 3, (n, k // 32)), 32, 1)
    w = cm.quantize(np.float32(rng.integers(-6, 7, (n, k)) * sizes), name, device="sim:generic")
    w = cm.Quantized.from_parts(name, w.data, w.scales, global_scale=w.global_scale and 1.0)
    options = {"out_dtype": cm.f32, "device": "emu:sm_80"}

    if form == "few columns":
        schedule = cm.Schedule(cm.Shape(32, 4, 512), 4, 3, splits=1)
        found = cm.matmul(w, x.T, schedule=schedule, **options).T
    else:
        found = cm.matmul(x, w.T, schedule=FEW if form == "few rows" else MANY, **options)

    np.testing.assert_array_equal(found, x.astype(float) @ w.dequantize().T)


@cm.kernel
def _onto(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, steps: cm.Tensor, tile: cm.Const):
    acc, count = cm.Fragment.load(Role.ACC, tile, c), 0
    for a_tile, b_tile in cm.pipeline(a, b, tile=tile):
        cm.block_mma(a_tile, b_tile, acc)
        count += 1
    cm.store(c, acc)
    steps[0] = count


@pytest.mark.parametrize("orders", ["CC", "FC", "FF"])
@pytest.mark.parametrize(
    ("arch", "dtype", "k"),
    [
        ("sm_80", cm.i8, 208),
        ("sm_75", cm.i8, 208),
        ("sm_89", cm.e4m3, 208),
        ("sm_80", cm.e5m2, 208),
        ("sm_80", cm.f16, 201),
        ("sm_80", cm.i8, 201),
        ("sm_80", cm.i8, 0),
    ],
    ids=str,
)
def test_a_pipeline_adds_to_its_accumulator_and_runs_its_body_once_a_step(arch, dtype, k, orders):
    a, b, c = testing.exact_inputs(48 + k % 2, 48 + k % 2, k, dtype)
    a, b = (np.array(x, order=order) for x, order in zip((a, b), orders))
    out, steps = c.copy(), np.full(1, -1, np.int32)

    _onto.launch(a, b, out, steps, cm.Shape(64, 64, 64), warps=4, stages=3, device=f"emu:{arch}")

    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float) + c)
    assert steps == cm.cdiv(k, 64)


def test_tiles_for_a_wider_wmma_keep_their_rows_aligned():
    a, b, _ = testing.exact_inputs(16, 16, 64, cm.f16)
    schedule = cm.Schedule(cm.Shape(16, 16, 16), 1, 3)

    found = cm.matmul(a, b.astype(cm.bf16.numpy), schedule=schedule, device="emu:sm_80+wmma")

    np.testing.assert_array_equal(found, a.astype(float) @ b.astype(float))


def test_narrow_weights_for_few_rows_add_to_the_accumulator_too():
    a, b, c = testing.exact_inputs(5, 32, 400, cm.e4m3)
    out, steps, tile = c.copy(), np.zeros(1, np.int32), cm.Shape(8, 32, 128)

    _onto.launch(
        a.astype(np.float16), np.asfortranarray(b), out, steps, tile, warps=4, device="emu:sm_80"
    )

    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float) + c)
    assert steps == 4

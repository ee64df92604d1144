import copy

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing
from coopmat.ops import realign, results
from coopmat.ops.quant_formats import FORMATS
from coopmat.runtime.variant import Variant


def sized(name, monkeypatch, workers=1):
    """A device that says how large it is, with thresholds at sizes that are quick to emulate."""
    for limit, value in (("SIDE", 64), ("SIDE_TO_WIDEN", 64), ("WORK", 1)):
        monkeypatch.setattr(realign, f"_LEAST_{limit}", value)
    device = copy.copy(cm.device(name))
    device.workers = workers
    return device


@pytest.fixture(params=["sim:sm_80", "emu:sm_90a"])
def gpu(request, monkeypatch):
    return sized(request.param, monkeypatch)


@pytest.fixture
def hopper(monkeypatch):
    return sized("emu:sm_90a", monkeypatch)


class Launches(list):
    @property
    def names(self):
        return [compiled.ir.name for compiled in self]

    @property
    def instruction(self):
        """That of the first product."""
        return self[self.names.index("matmul")].notes[0].split(" by ")[1]


@pytest.fixture
def launches(monkeypatch):
    found, run = Launches(), Variant.run
    monkeypatch.setattr(Variant, "run", lambda x, *rest: (found.append(x.compiled), run(x, *rest)))
    return found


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
def test_only_large_operands_that_are_not_aligned_are_copied(gpu, launches, a, b, copies):
    result = cm.matmul(a, b, out_dtype=cm.f32, device=gpu)

    assert np.array_equal(result, a.astype(np.float32) @ b)
    assert launches.names == ["copy"] * copies + ["matmul"]


def test_a_repeated_call_copies_its_own_operands(gpu):
    for seed in range(5):
        a, b = whole((67, 131), seed), whole((131, 69), seed + 9)

        result = cm.matmul(gpu.array(a), gpu.array(b), out_dtype=cm.f32, device=gpu)

        assert np.array_equal(result.numpy(), a.astype(np.float32) @ b)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "sizes", "orders", "turns"),
    [
        (cm.i8, (64, 144, 272), "CC", 1),
        (cm.e4m3, (67, 131, 144), "FC", 2),
        pytest.param(cm.f32, (70, 64, 131), "FC", 2, marks=slow),
        pytest.param(cm.u8, (80, 64, 128), "FF", 1, marks=slow),
        (cm.i8, (64, 64, 128), "CF", 0),
        (cm.f16, (64, 64, 128), "FC", 0),
    ],
    ids=str,
)
def test_operands_are_turned_where_wgmma_needs_that(hopper, launches, dtype, sizes, orders, turns):
    a, b = (np.array(x, order=o) for x, o in zip(testing.exact_inputs(*sizes, dtype), orders))

    result = cm.matmul(a, b, precision="tf32", device=hopper)

    testing.assert_matmul_equal(result, a, b)
    assert launches.names == ["turn"] * turns + ["matmul"]
    assert launches.instruction.startswith("wgmma")


def test_a_batch_counts_towards_turning_the_operand_that_it_shares(hopper, launches):
    a, b, _ = testing.exact_inputs(32, 64, 128, cm.i8, batch=(2,))

    for right in (b[0], b):
        testing.assert_matmul_equal(cm.matmul(a, right, device=hopper), a, right)

    assert launches.names == ["turn", "matmul", "matmul"]


def weights(name, shape, spread=2, seed=0):
    """Finite cells, under scales that differ by `spread` in a line and by more among lines."""
    form, random = FORMATS[name], np.random.default_rng(seed)
    of_data, of_scales = form.part_shapes(shape)
    data = random.integers(0, 1 << form.element.bits * form.per_byte, of_data, np.uint8)
    data &= 0xFB if form.element.bits == 8 else 0xFF
    lines = random.integers(-40, 40, (*shape[:-1], 1)) + 127 if form.scale is cm.e8m0 else 56
    scales = np.uint8(lines + random.integers(0, spread + 1, of_scales))
    overall = 0.5 if form.has_global_scale else None
    return cm.Quantized.from_parts(name, data, scales, shape=shape, global_scale=overall)


def values(w):
    return w.dequantize(device="sim:generic").astype(np.float64)


@pytest.mark.parametrize("name", FORMATS)
def test_every_code_is_widened_to_its_value_under_every_scale(monkeypatch, launches, name):
    form, codes = FORMATS[name], np.arange(256, dtype=np.uint8)
    data = np.tile(codes % np.uint16(1 << form.element.bits * form.per_byte), (256, 1))
    scales = codes[:, None].repeat(256 * form.per_byte // form.block, 1)
    w = cm.Quantized.from_parts(
        name, np.uint8(data), scales, global_scale=1.0 if form.has_global_scale else None
    )
    made, scratch = [], results.scratch
    monkeypatch.setattr(
        results, "scratch", lambda *x, **y: made.append(scratch(*x, **y)) or made[-1]
    )
    x = np.zeros((64, w.shape[1]), cm.bf16.numpy)

    cm.matmul(x, w.T, device=sized("sim:sm_80", monkeypatch))

    assert launches.names == ["widen", "matmul"]
    with np.errstate(all="ignore"):
        wanted = values(w).astype(cm.bf16.numpy)
    np.testing.assert_array_equal(np.float32(made[0].numpy()), np.float32(wanted))


def assert_close(result, x, w, **terms):
    """To the bound of 16-bit operands that hold the weights exactly."""
    wide = np.float32(values(w))
    numerics = cm.target("sm_80").find_mma(a=cm.f16, acc=cm.f32).numerics
    testing.assert_matmul_close(result, x, wide, numerics=numerics, **terms)


REBASED = ["expect_narrow", "rebase"]


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "before"),
    [
        ("mxfp4", cm.bf16, 70, ["widen"]),
        ("mxfp4", cm.f16, 70, [*REBASED, "widen"]),
        ("mxfp4", cm.f16, 40, REBASED),
        pytest.param("nvfp4", cm.f16, 70, ["widen"], marks=slow),
        pytest.param("mxfp8", cm.f16, 70, [*REBASED, "widen"], marks=slow),
        pytest.param("mxfp8", cm.f16, 40, REBASED, marks=slow),
        pytest.param("mxfp6_e3m2", cm.f16, 40, REBASED, marks=slow),
        pytest.param("mxfp4", cm.bf16, 40, [], marks=slow),
    ],
    ids=str,
)
def test_many_rows_meet_weights_in_their_own_type(gpu, launches, name, dtype, rows, before):
    x = np.random.default_rng(0).standard_normal((rows, 168)).astype(dtype.numpy)
    w = weights(name, (41, 168), spread=12).T

    result = cm.matmul(x, w, out_dtype=cm.f32, device=gpu)

    assert launches.names == before + ["matmul"] * (1 + ("rebase" in before))
    assert f".{dtype}.{dtype}" in launches.instruction
    assert ("wgmma" in launches.instruction) == ("widen" in before and gpu.name == "emu:sm_90a")
    assert_close(result, x, w)


@pytest.mark.parametrize(
    ("name", "gap", "is_zero", "fits"),
    [
        ("mxfp4", 26, False, True),
        ("mxfp4", 27, False, False),
        ("mxfp4", 200, True, True),
        ("mxfp4", 200, False, False),
        ("mxfp8", 12, False, True),
        ("mxfp8", 13, False, False),
    ],
)
def test_f16_rows_lose_no_weight_however_far_apart_its_scales(
    gpu, monkeypatch, name, gap, is_zero, fits
):
    # Row i picks out cell i. The codes 1 and 0x77 are the least cell and nearly the greatest.
    x, step = np.eye(64, 128, dtype=np.float16) * 2047, 32 // FORMATS[name].per_byte
    data, scales = np.full((40, 4 * step), 0x77, np.uint8), np.full((40, 4), 220, np.uint8)
    data[5, step : 2 * step], scales[5, 1], scales[7], scales[9, 3] = not is_zero, 220 - gap, 2, 255
    w = cm.Quantized.from_parts(name, data, scales).T
    made, scratch = [], results.scratch
    monkeypatch.setattr(
        results, "scratch", lambda *x, **y: made.append(scratch(*x, **y)) or made[-1]
    )

    result = cm.matmul(x, w, out_dtype=cm.f32, device=gpu)

    np.testing.assert_array_equal(result, np.float32(x @ values(w)))
    assert [x.numpy().tolist() for x in made if x.dtype is cm.i32] == [[fits, not fits]]


@pytest.mark.parametrize("form", ["split", "weights first", "batched", "one line"])
def test_only_one_of_the_two_products_adds_to_its_own_output(monkeypatch, launches, form):
    gpu, k = sized("sim:sm_80", monkeypatch, 64 if form == "split" else 1), 128
    shape = {"split": (33, 512), "batched": (2, 33, k), "one line": (1, k)}.get(form, (33, k))
    x = whole((40, shape[-1]))

    for turn, spread in enumerate((2, 60, 2, 60, 2)):  # the last take a shortcut
        w = weights("mxfp4", shape, spread, seed=turn)
        a, b = (w, x.T) if form in ("weights first", "one line") else (x, w.mT)
        wide = [np.float32(values(y)) if type(y) is cm.Quantized else y for y in (a, b)]
        c = np.float32(testing.reference(*wide))
        out = np.array(c, order="F" if form == "split" else "C")

        cm.matmul(a, b, c=out, out=out, alpha=2, device=gpu)

        testing.assert_matmul_close(out, *wide, c=c, alpha=2)
    assert ("join" in launches.names) == (form == "split") and "rebase" in launches.names


def test_an_epilogue_sees_the_sums_with_their_factors(hopper):
    x, w, bias = whole((64, 128)), weights("mxfp4", (48, 128)).T, np.arange(48, dtype=np.float32)

    found = cm.matmul(
        x, w, out_dtype=cm.f32, epilogue=lambda v, _, col: v + bias[col], device=hopper
    )

    np.testing.assert_array_equal(found, np.float32(x @ values(w)) + bias)

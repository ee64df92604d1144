import ml_dtypes
import numpy as np
import pytest

NAN, INF = float("nan"), float("inf")
NARROW = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


@pytest.fixture
def values():
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(1000) * 2.0 ** rng.integers(-28, 18, 1000)
    return np.float32([*spread, 0, -0.0, INF, -INF, 65520, 1 + 2**-11, 1 + 2**-8, 2**-25, 3.4e38])


def nearest(values, dtype):
    with np.errstate(over="ignore"):
        return values.astype(dtype)


@pytest.mark.parametrize("name", NARROW)
def test_narrowing_rounds_to_even_and_widening_is_exact(apply, values, name):
    expected = nearest(values, NARROW[name])
    assert apply(f"cvt.rn.{name}.f32", "u2", values).tobytes() == expected.tobytes()
    assert apply(f"cvt.f32.{name}", "f4", expected).tobytes() == expected.astype("f4").tobytes()


def test_directed_roundings_bracket_the_value(apply, values):
    down, up, inwards = (apply(f"cvt.{mode}.f16.f32", "f2", values) for mode in ("rm", "rp", "rz"))
    assert ((down <= values) & (values <= up)).all()
    with np.errstate(over="ignore"):
        assert (np.nextafter(down, up) == up).all()
    assert (inwards == np.where(values > 0, down, up)).all()


@pytest.mark.parametrize("name", NARROW)
def test_the_first_source_of_a_pair_goes_high(apply, values, name):
    expected = nearest(np.stack([values[::-1], values], 1), NARROW[name])
    assert apply(f"cvt.rn.{name}x2.f32", "u4", values, values[::-1]).tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", FP8)
def test_fp8_pairs_widen_exactly_and_narrow_with_saturation(apply, values, name):
    every = np.arange(256, dtype=np.uint8)
    halves = apply(f"cvt.rn.f16x2.{name}x2", "u4", every.view("u2")).view("f2")
    np.testing.assert_array_equal(halves, every.view(FP8[name]).astype("f2"))

    top = float(ml_dtypes.finfo(FP8[name]).max)
    expected = np.clip(np.stack([-values, values], 1), -top, top).astype(FP8[name])
    found = apply(f"cvt.rn.satfinite.{name}x2.f32", "u2", values, -values)
    assert found.tobytes() == expected.tobytes()


def test_tf32_rounds_ties_away_from_zero(apply):
    given = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-11 - 2**-23, INF, NAN])
    expected = [1 + 2**-10, -1 - 2**-10, 1, INF, NAN]
    np.testing.assert_array_equal(apply("cvt.rna.tf32.f32", "f4", given), expected)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("rni", [2, -2, 4]), ("rzi", [2, -2, 3]), ("rmi", [2, -3, 3]), ("rpi", [3, -2, 4])],
)
def test_rounding_to_whole_numbers(apply, mode, expected):
    given = np.float32([2.5, -2.5, 3.5])
    assert apply(f"cvt.{mode}.s32.f32", "i4", given).tolist() == expected
    assert apply(f"cvt.{mode}.f32.f32", "f4", given).tolist() == expected


@pytest.mark.parametrize(
    ("types", "dtype", "expected"),
    [
        ("s32.f32", "i4", [2**31 - 1, -(2**31), 0]),
        ("u32.f32", "u4", [2**32 - 1, 0, 0]),
        ("s8.f32", "i4", [127, -128, 0]),
        ("s32.f64", "i4", [2**31 - 1, -(2**31), -(2**31)]),
        ("s64.f32", "i8", [2**63 - 1, -(2**63), -(2**63)]),
        ("u64.f64", "u8", [2**64 - 1, 0, 2**63]),
    ],
)
def test_floats_saturate_and_nan_is_zero_only_below_64_bits(apply, types, dtype, expected):
    given = np.array([1e30, -INF, NAN], f"f{int(types[-2:]) // 8}")
    assert apply(f"cvt.rzi.{types}", dtype, given).tolist() == expected


def test_a_wide_source_rounds_once(apply):
    assert apply("cvt.rn.f32.s64", "f4", np.int64([2**60 + 2**36 + 1])) == 2.0**60 + 2**37
    assert apply("cvt.rn.bf16.f64", "u2", np.float64([1 + 2**-8 + 2**-40])) == 0x3F81


def test_integers_are_chopped_extended_or_clamped(apply):
    given = np.int32([0x1FF, -129, 5])
    assert apply("cvt.s32.s8", "i4", given).tolist() == [-1, 127, 5]
    assert apply("cvt.s8.s32", "i4", given).tolist() == [-1, 127, 5]
    assert apply("cvt.u8.s32", "i4", given).tolist() == [255, 127, 5]
    assert apply("cvt.sat.u8.s32", "i4", given).tolist() == [255, 0, 5]
    assert apply("cvt.u64.s32", "i8", given).tolist() == [0x1FF, -129, 5]
    assert apply("cvt.s64.u32", "i8", given).tolist() == [0x1FF, 2**32 - 129, 5]

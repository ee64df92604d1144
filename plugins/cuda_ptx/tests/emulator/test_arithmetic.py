"""Integer instructions against Python's own integers, and floats at their edges."""

import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest

NAN, INF = float("nan"), float("inf")


def dtype_of(name):
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}")


def wrapped(numbers, dtype):
    size = np.dtype(dtype).itemsize
    return np.array([n % (1 << 8 * size) for n in numbers], f"u{size}").view(dtype)


def columns(*choices):
    return list(zip(*itertools.product(*choices)))


def edges(name):
    bits = int(name[1:])
    numbers = [0, 1, 3, -1, -7, 1 << bits - 1, (1 << bits - 1) - 1, 0x9E3779B97F4A7C15, 0x1234]
    return wrapped(numbers, dtype_of(name)).tolist()


def quotient(a, b):
    return int(Fraction(a, b))


@pytest.mark.parametrize("name", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic_wraps_and_truncates(apply, name):
    bits, dtype = int(name[1:]), dtype_of(name)
    a, b = columns(edges(name), edges(name)[1:])
    exact = {
        "add": operator.add,
        "sub": operator.sub,
        "min": min,
        "max": max,
        "mul.lo": operator.mul,
        "mul.hi": lambda x, y: x * y >> bits,
        "div": quotient,
        "rem": lambda x, y: x - quotient(x, y) * y,
    }
    for opcode, function in exact.items():
        found = apply(f"{opcode}.{name}", dtype, wrapped(a, dtype), wrapped(b, dtype))
        np.testing.assert_array_equal(found, wrapped(map(function, a, b), dtype), opcode)


@pytest.mark.parametrize("name", ["s16", "s32", "u32"])
def test_a_wide_product_keeps_every_bit(apply, name):
    dtype, wide = dtype_of(name), f"{name[0]}{2 * int(name[1:])}"
    a, b, c = columns(edges(name), edges(name), edges(wide))
    given = wrapped(a, dtype), wrapped(b, dtype), wrapped(c, dtype_of(wide))
    expected = wrapped([x * y + z for x, y, z in zip(a, b, c)], dtype_of(wide))
    np.testing.assert_array_equal(apply(f"mad.wide.{name}", dtype_of(wide), *given), expected)


@pytest.mark.parametrize(
    "opcode", ["shl.b16", "shl.b32", "shl.b64", "shr.s16", "shr.s32", "shr.u64"]
)
def test_a_shift_past_the_width_shifts_everything_out(apply, opcode):
    name, shift = opcode[4:], operator.lshift if "shl" in opcode else operator.rshift
    a, n = columns(edges(name), [0, 1, 15, 16, 31, 32, 63, 64, 65537])
    found = apply(opcode, dtype_of(name), wrapped(a, dtype_of(name)), np.uint32(n))
    np.testing.assert_array_equal(found, wrapped(map(shift, a, n), dtype_of(name)))


@pytest.mark.parametrize("name", ["u32", "s32", "u64", "s64"])
def test_bit_fields_follow_the_isa_bit_by_bit(apply, name):
    top, dtype = int(name[1:]) - 1, dtype_of(name)
    places = [0, 1, 8, 31, 32, 63, 64, 200, 260]
    a, start, length = columns(edges(name), places, places)

    def extract(x, at, n):
        sign = name[0] == "s" and n > 0 and x >> min(at + n - 1, top) & 1
        return sum(
            (x >> at + i & 1 if i < n and at + i <= top else sign) << i for i in range(top + 1)
        )

    def insert(x, at, n):
        return sum(
            (x >> i - at & 1 if at <= i < at + n else ~x >> i & 1) << i for i in range(top + 1)
        )

    x, places = wrapped(a, dtype), (np.uint32(start), np.uint32(length))
    cases = a, [at % 256 for at in start], [n % 256 for n in length]
    assert (apply(f"bfe.{name}", dtype, x, *places) == wrapped(map(extract, *cases), dtype)).all()
    assert (
        apply(f"bfi.b{top + 1}", dtype, x, ~x, *places) == wrapped(map(insert, *cases), dtype)
    ).all()


def test_prmt_picks_bytes_or_spreads_their_signs(apply):
    selectors = np.uint32([0x3210, 0x7654, 0x6420, 0x0007, 0x8880, 0xF9B1, 0xFFFF0123])
    low, high = np.full(7, 0x83027180, np.uint32), np.full(7, 0x17161514, np.uint32)
    expected = [0x83027180, 0x17161514, 0x16140280, 0x80808017, 0xFFFFFF80, 0xFF71, 0x80710283]
    assert apply("prmt.b32", np.uint32, low, high, selectors).tolist() == expected


def test_comparisons_know_signs_and_nan(apply):
    a, b = np.float32([1, 1, 2, NAN]), np.float32([1, 2, 1, 1])
    table = {"eq": "1000", "ne": "0110", "neu": "0111", "lt": "0100", "geu": "1011", "nan": "0001"}
    for name, expected in table.items():
        assert apply(f"setp.{name}.f32", bool, a, b).tolist() == [c == "1" for c in expected]
    a, b = np.int32([-1, 1]), np.int32([1, -1])
    assert apply("setp.lt.s32", bool, a, b).tolist() == [True, False]
    assert apply("setp.lo.u32", bool, a, b).tolist() == [False, True]
    assert apply("setp.ne.and.b32", bool, a, b, np.array([True, False])).tolist() == [True, False]


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [
        ("min.f32", [1, 2, -0.0, -0.0, -INF]),
        ("max.f32", [1, 2, 0.0, 0.0, 3]),
        ("min.NaN.f32", [NAN, NAN, -0.0, -0.0, -INF]),
        ("max.NaN.f32", [NAN, NAN, 0.0, 0.0, 3]),
    ],
)
def test_min_and_max_order_zeros_and_drop_nan_unless_told(apply, opcode, expected):
    a, b = np.float32([NAN, 2, 0.0, -0.0, 3]), np.float32([1, NAN, -0.0, 0.0, -INF])
    assert list(map(str, apply(opcode, "f4", a, b))) == list(map(str, np.float32(expected)))


def test_an_f32_nan_has_the_bits_that_a_gpu_gives(apply):
    assert apply("sub.f32", "u4", np.float32([INF]), np.float32([INF])) == 0x7FFFFFFF


def test_subnormals_are_flushed_only_on_request(apply):
    tiny, one = np.float32([1e-40]), np.float32([1])
    assert apply("mul.rn.f32", "f4", tiny, one) == tiny
    assert apply("mul.rn.ftz.f32", "f4", tiny, one) == 0


def test_an_f32_fma_rounds_once(apply):
    # The product is halfway between two f32, and the addend too small for an f64 sum to keep.
    x = np.float32([1 + 2**-12] * 2)
    found = apply("fma.rn.f32", "f4", x, x, np.float32([2**-80, -(2**-80)]))
    assert found.tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11]


def test_an_f64_fma_rounds_once(apply):
    a, b, c = np.random.default_rng(0).standard_normal((3, 1000))
    c[:500] = -(a * b)[:500]
    a[0], b[0], c[0] = 1.5e308, 2, -1.5e308
    expected = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c)]
    assert apply("fma.rn.f64", "f8", a, b, c).tolist() == expected


def test_mov_packs_and_unpacks_from_the_low_end(run):
    data = np.arange(128, dtype=np.uint16).reshape(32, 4)
    expected = data[:, [1, 0, 2, 3]]
    body = """ld.global.b64 %d0, [%at0]; mov.b64 {%r0, %r1}, %d0; mov.b32 {%h0, %h1}, %r0;
        mov.b32 {%h2, _}, %r1; mov.b32 {_, %h3}, %r1;
        mov.b64 %d1, {%h1, %h0, %h2, %h3}; st.global.b64 [%at0], %d1;"""
    run(body, data)
    np.testing.assert_array_equal(data, expected)


def test_a_multiply_add_of_bf16_pairs_rounds_once_and_keeps_subnormals(apply):
    # Low halves: (1 + 2**-7)**2 - (1 + 2**-6) is 2**-14. High halves: 2**-127 * 2**126 - 0.
    a, b, c = np.uint32([[0x0040_3F81], [0x7E80_3F81], [0x8000_BF82]])
    assert apply("fma.rn.bf16x2", np.uint32, a, b, c).tolist() == [0x3F00_3880]

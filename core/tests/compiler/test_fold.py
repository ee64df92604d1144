"""Folding and the facts behind it change no result: random programs agree with NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coopmat as cm

OPERATORS = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift")
}
IN_KERNEL = OPERATORS | {
    "min": cm.minimum,
    "max": cm.maximum,
    "lt": lambda a, b: cm.where(a < b, a, b + 1),
    "le": lambda a, b: cm.where(a <= b, 8, a),
    "eq": lambda a, b: cm.where(a == b, b, 3),
}
IN_NUMPY = OPERATORS | {
    "min": np.minimum,
    "max": np.maximum,
    "lt": lambda a, b: np.where(a < b, a, b + 1),
    "le": lambda a, b: np.where(a <= b, np.int32(8), a),
    "eq": lambda a, b: np.where(a == b, b, np.int32(3)),
}
NUMBERS = st.sampled_from([0, 1, -1, 2, 3, 4, 7, 16, -16, 31, 32, 96, 2**30, 2**31 - 1, -(2**31)])
STEPS = st.lists(
    st.tuples(st.sampled_from(sorted(IN_KERNEL)), st.integers(0, 99), st.integers(0, 99)),
    min_size=8,
    max_size=30,
)


@cm.kernel
def program(data: cm.Tensor, out: cm.Tensor, numbers: cm.Const, steps: cm.Const):
    for thread in range(cm.thread_id(), 32, cm.warp_size()):
        for i in range(4, 20, 8):
            values = [cm.cast(x, cm.i32) for x in (thread, i, data[thread], len(data), *numbers)]
            for name, left, right in steps:
                values.append(
                    IN_KERNEL[name](values[left % len(values)], values[right % len(values)])
                )
            for position, value in enumerate(values):
                out[position, i // 8, thread] = value


@settings(max_examples=40)
@given(st.lists(NUMBERS, min_size=3, max_size=3), STEPS)
def test_a_random_integer_program_gives_numpys_result(device, numbers, steps):
    data = np.random.default_rng(0).integers(-40, 40, 32).astype(np.int32)
    data[:3] = -(2**31), 2**31 - 1, -1
    start = (np.arange(32), [[4], [12]], data, 32, *numbers)
    values = [np.broadcast_to(x, (2, 32)).astype(np.int32) for x in start]
    with np.errstate(all="ignore"):
        for name, left, right in steps:
            values.append(IN_NUMPY[name](values[left % len(values)], values[right % len(values)]))
    out = np.zeros((len(values), 2, 32), np.int32)

    program.launch(data, out, numbers, steps, device=device)

    np.testing.assert_array_equal(out, values)


@pytest.mark.parametrize(
    ("source", "by", "dtype"),
    [(np.int16, cm.f32, np.uint8), (np.int32, cm.f64, np.int8), (np.int16, cm.f32, np.uint32)],
)
def test_an_integer_that_passes_through_a_float_saturates(device, source, by, dtype):
    @cm.kernel
    def through(x: cm.Tensor, out: cm.Tensor):
        for i in range(len(x)):
            out[i] = cm.cast(cm.cast(x[i], by), out.dtype)

    x, out = np.array([300, -200, 7], source), np.zeros(3, dtype)
    through.launch(x, out, device=device)

    assert out.tolist() == np.clip(x.tolist(), np.iinfo(dtype).min, np.iinfo(dtype).max).tolist()


def test_constants_of_64_bits_wrap_around_as_they_are_joined(device):
    @cm.kernel
    def mix(x: cm.Tensor):
        if cm.thread_id() == 0:
            x[0] = x[0] - 0x9E3779B97F4A7C15
            x[1] = x[1] + 0x9E3779B97F4A7C15 + 0xBF58476D1CE4E5B9

    x = np.array([3, 5], np.uint64)
    mix.launch(x, device=device)

    expected = [3 - 0x9E3779B97F4A7C15, 5 + 0x9E3779B97F4A7C15 + 0xBF58476D1CE4E5B9]
    assert x.tolist() == [n % 2**64 for n in expected]

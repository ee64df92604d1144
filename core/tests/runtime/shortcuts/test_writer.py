"""A call takes a shortcut from its third time on, so each test repeats it well past that."""

import enum
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coopmat as cm
from coopmat import testing
from coopmat.runtime.variant import Variant

WARM = 5
FACTOR = 2


def whole(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def warm(function, *args, **kwargs):
    return [function(*args, **kwargs) for _ in range(WARM)][-1]


@pytest.fixture
def long_ways(monkeypatch):
    """Gets an item for each launch that takes no shortcut."""
    runs, run = [], Variant.run
    monkeypatch.setattr(Variant, "run", lambda *args: (runs.append(1), run(*args)))
    return runs


@cm.kernel
def scale(x: cm.Tensor, out: cm.Tensor, by, plus: int = 0, times: cm.Const = 1):
    for i in range(cm.thread_id(), len(x), cm.warp_size()):
        out[i] = (x[i] * by + plus) * times * FACTOR


@pytest.mark.parametrize("device", ["cpu", "sim:generic"])
def test_a_repeated_launch_is_given_its_own_arrays_and_numbers(device, long_ways):
    on = cm.device(device)
    warm(scale.launch, on.array(whole(9)), on.array(whole(9)), 0.5, plus=1)
    long_ways.clear()
    x, out = whole(9, seed=1), on.array(whole(9))

    scale.launch(on.array(x), out, -1.5, plus=-7)

    assert not long_ways
    assert np.array_equal(out.numpy(), (x * -1.5 - 7) * 2)


@pytest.mark.parametrize(
    "by", [3, True, 2.5, np.float32(0.25), np.float64(4), np.int64(-5), np.float16(8), 2**40]
)
def test_a_number_of_another_type_or_range_is_not_taken_for_the_last(by):
    x, out = whole(9), np.zeros(9, np.float32)
    warm(scale.launch, x, out, 7)

    warm(scale.launch, x, out, by)

    assert np.array_equal(out, x * float(by) * 2)


def test_a_changed_constant_or_global_is_noticed(monkeypatch):
    x, out = whole(9), np.zeros(9, np.float32)
    warm(scale.launch, x, out, 1.0, times=1)

    scale.launch(x, out, 1.0, times=3)
    assert np.array_equal(out, x * 6)
    monkeypatch.setitem(globals(), "FACTOR", 5)
    scale.launch(x, out, 1.0, times=1)
    assert np.array_equal(out, x * 5)


def test_a_list_that_changes_in_place_is_noticed():
    @cm.kernel
    def total(out: cm.Tensor, terms: cm.Const):
        out[0] = sum(terms)

    out, terms = np.zeros(1, np.int32), [1, 2]
    warm(total.launch, out, terms)
    terms[1] = 40

    total.launch(out, terms)

    assert out[0] == 41


def test_an_array_that_became_read_only_is_refused():
    x, out = whole(9), np.zeros(9, np.float32)
    warm(scale.launch, x, out, 1.0)
    out.flags.writeable = False

    with pytest.raises(cm.ArgumentError, match="read-only"):
        scale.launch(x, out, 3.0)


def test_a_failed_assert_is_raised_from_a_shortcut():
    @cm.kernel
    def positive(x: cm.Tensor):
        assert x[0] > 0, "x is not positive"

    warm(positive.launch, np.ones(1))

    with pytest.raises(cm.DeviceError, match="x is not positive"):
        positive.launch(np.zeros(1))


def test_a_changed_default_device_is_noticed(monkeypatch):
    a = whole((4, 4))
    warm(cm.matmul, a, a)
    monkeypatch.setenv("COOPMAT_DEVICE", "nowhere")

    with pytest.raises(cm.DeviceError, match="nowhere"):
        cm.matmul(a, a)


def test_operands_that_were_one_array_may_be_two(long_ways):
    a, b = whole((6, 6)), whole((6, 6), seed=1)
    warm(cm.matmul, a, a)
    long_ways.clear()

    first, second = cm.matmul(a, b), cm.matmul(b, a)

    assert not long_ways
    assert np.array_equal(first, a @ b) and np.array_equal(second, b @ a)


def test_misaligned_arrays_and_swapped_bytes_are_not_taken_for_plain_ones():
    a = whole((6, 6))
    warm(cm.matmul, a, a)
    odd = np.zeros(a.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(6, 6)
    odd[...] = a

    for same in (odd, a.astype(">f4")):
        assert np.array_equal(warm(cm.matmul, same, a), a @ a)


def test_vectors_give_a_scalar_every_time():
    results = [cm.matmul(whole(5), whole(5)) for _ in range(WARM)]

    assert {type(result) for result in results} == {np.float32}


def test_factors_are_not_taken_for_equal_ones_that_act_differently():
    a = np.ones((2, 2), np.float32)
    warm(cm.matmul, a, a, alpha=0.0)

    assert np.signbit(cm.matmul(a, a, alpha=-0.0)).all()
    assert (cm.matmul(a, a, alpha=3.0) == 6).all()


@pytest.mark.parametrize(("device", "splits"), [("cpu", 1), ("cpu", 2), ("sim:generic", 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fractions_may_change_at_every_call(device, dtype, splits, long_ways):
    a, b, c = whole((3, 128), 0, dtype), whole((128, 3), 1, dtype), whole((3, 3), 2, dtype)
    schedule = cm.Schedule(cm.Shape(16, 16, 16), 1, splits=splits)
    x, y, z = map(cm.device(device).array, (a, b, c))
    warm(cm.matmul, x, y, c=z, alpha=0.5, beta=0.25, schedule=schedule)
    long_ways.clear()

    for alpha, beta in ((-1.75, 3.5), (1 + 2.0**-30, 0.125)):
        result = cm.matmul(x, y, c=z, alpha=alpha, beta=beta, schedule=schedule)
        assert np.array_equal(result.numpy(), dtype(alpha) * (a @ b) + dtype(beta) * c)

    assert not long_ways


def test_a_whole_or_huge_factor_is_not_taken_for_a_fraction():
    a, nan = np.ones((2, 2), np.float32), np.full((2, 2), np.nan, np.float32)
    warm(cm.matmul, a, a, c=nan, alpha=0.5, beta=0.5)

    assert (cm.matmul(a, a, c=nan, alpha=0.5, beta=0.0) == 1).all()
    with pytest.raises(cm.ArgumentError, match="out of the range"):
        cm.matmul(a, a, c=nan, alpha=1e300, beta=0.5)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_new_fraction_is_used_with_quantised_weights(format):
    x, w = whole((2, 64)), cm.quantize(whole((8, 64)), format)

    half = warm(cm.matmul, x, w.T, alpha=0.5)

    assert np.array_equal(cm.matmul(x, w.T, alpha=0.25) * 2, half)


@settings(max_examples=200)
@given(st.lists(st.integers(0, 400), min_size=4, max_size=4), st.booleans(), st.booleans())
def test_out_may_overlap_any_input_anywhere(starts, backwards, c_is_out):
    def views(memory, starts):
        a, b, c, out = (memory[start : start + 64].reshape(8, 8) for start in starts)
        return (a[::-1] if backwards else a), b, (out if c_is_out else c), out

    a, b, c, out = views(whole(464), [0, 100, 200, 300])
    warm(cm.matmul, a, b, c=c, out=out)
    a, b, c, out = views(whole(464), starts)
    expected = a @ b + c

    assert cm.matmul(a, b, c=c, out=out) is out
    assert np.array_equal(out, expected)


def test_an_epilogue_sees_new_arrays_and_new_numbers(long_ways):
    a = whole((6, 6))

    def biased(bias, factor):
        return cm.matmul(a, a, epilogue=lambda x, row, col: x * factor + bias[col])

    for factor in (2, 3):
        warm(biased, whole(6), factor)
    long_ways.clear()
    bias = whole(6, seed=3)

    assert np.array_equal(biased(bias, 2), a @ a * 2 + bias)
    assert np.array_equal(biased(bias, 3), a @ a * 3 + bias)
    assert not long_ways
    assert np.array_equal(biased(whole(12)[::2], 2), a @ a * 2 + whole(12)[::2])
    with pytest.raises(cm.ArgumentError, match="which has 5"):
        biased(whole(5), 2)


def test_out_may_come_to_overlap_what_an_epilogue_reads():
    a = whole((40, 40))

    def biased(bias, out):
        return cm.matmul(a, a, out=out, epilogue=lambda x, row, col: x + bias[col])

    warm(biased, whole((40, 40))[0], whole((40, 40)))
    out = whole((40, 40), seed=5)
    expected = a @ a + out[0]

    assert np.array_equal(biased(out[0], out), expected)


def test_other_quantised_weights_of_the_same_shape_are_used(long_ways):
    x = whole((2, 64))
    first, second = (cm.quantize(whole((8, 64), seed), "mxfp4") for seed in (1, 2))
    warm(cm.matmul, x, first.T)
    long_ways.clear()

    result = cm.matmul(x, second.T)

    assert not long_ways
    assert np.array_equal(result, x @ second.dequantize().T)


def test_the_global_scale_of_other_weights_is_used():
    x, values = whole((2, 64)), whole((8, 64))
    small, large = (cm.quantize(values * factor, "nvfp4") for factor in (1, 1024))

    assert np.array_equal(warm(cm.matmul, x, small.T) * 1024, cm.matmul(x, large.T))


def test_attention_in_shares_repeats_and_still_checks_its_lengths(long_ways):
    q, k, v = (whole((2, 2, length, 16), seed) / 4 for seed, length in enumerate((1, 600, 600)))
    schedule = cm.Schedule(cm.Shape(1, 64, 16), warps=1, splits=3)

    def attend(*lengths):
        return cm.attention(
            q, k, v, kv_lengths=np.array(lengths), return_lse=True, schedule=schedule
        )

    warm(attend, 600, 600)
    long_ways.clear()
    out, lse = attend(17, 450)

    assert not long_ways
    expected = testing.attention_reference(q, k, v, kv_lengths=[17, 450])
    assert np.allclose(out, expected.out, atol=1e-5) and np.allclose(lse, expected.lse, atol=1e-5)
    with pytest.raises(cm.ArgumentError, match="from 0 to 600"):
        attend(17, 601)


def test_a_shortcut_keeps_no_array_alive():
    a, bias, out = whole((7, 7)), whole(7), whole((7, 7))
    warm(cm.matmul, a, a, out=out, epilogue=lambda x, row, col, bias=bias: x + bias[col])
    warm(scale.launch, bias, out[0], 1.0)
    result = warm(cm.matmul, a, a)
    watched = list(map(weakref.ref, (a, bias, out, result)))

    del a, bias, out, result
    gc.collect()

    assert [ref() for ref in watched] == [None] * 4


@pytest.mark.parametrize("number", [1.0, 1, True, np.float32(1)], ids=lambda x: type(x).__name__)
def test_a_number_may_stand_for_an_array_every_time(number):
    a, q = whole((3, 3)), np.ones((1, 1, 2, 16), np.float32)

    assert np.array_equal(warm(cm.matmul, a, a, c=number), a @ a + 1)
    assert np.allclose(warm(cm.attention, q, q, q, mask=True, bias=0.5), q)


def test_a_default_is_not_taken_for_an_argument_that_was_the_same_object():
    ones = [np.ones(1)]

    @cm.kernel
    def digits(out: cm.Tensor, tens: cm.Const, units: cm.Const = ones):
        out[0] = 10 * tens[0][0] + units[0][0]

    out = np.zeros(1)
    warm(digits.launch, out, ones)

    digits.launch(out, [np.full(1, 2.0)])

    assert out[0] == 21


def test_a_grid_that_changes_in_place_is_noticed():
    class Count:  # as a tensor without axes is
        value = 1

        def __index__(self):
            return self.value

        def __ge__(self, other):
            return self.value >= other

    @cm.kernel
    def mark(out: cm.Tensor):
        out[cm.block_id()] = 1

    out, count = np.zeros(2), Count()
    warm(mark.launch, out, grid=count)
    count.value = 2

    mark.launch(out, grid=count)

    assert out.all()


@pytest.mark.parametrize("device", ["cpu", "sim:generic-1"])
@pytest.mark.parametrize(
    "number",
    [-3, True, np.True_, -1e300, np.nan, np.float64(1e300), np.int32(-4), np.int64(-(2**62))],
    ids=repr,
)
def test_a_number_arrives_alike_by_both_ways(device, number):
    @cm.kernel
    def write(out: cm.Tensor, real: float, anything):
        out[0], out[1] = real, anything

    on = cm.device(device)
    with np.errstate(over="ignore"):
        expected = np.full(2, number).astype(np.float32)

    for _ in range(WARM):
        out = on.array(np.zeros(2, np.float32))
        write.launch(out, number, number)
        assert np.array_equal(out.numpy(), expected, equal_nan=True)


def test_a_kernel_that_fails_is_not_run_again_by_a_slower_way():
    @cm.kernel
    def spend(left: cm.Tensor):
        if cm.thread_id() == 0:
            left[0] -= 1
            assert left[0] >= 0, "none is left"

    left = np.array([WARM], np.int32)
    warm(spend.launch, left)

    with pytest.raises(cm.DeviceError, match="none is left"):
        spend.launch(left)

    assert left[0] == -1


def test_views_that_differ_only_in_their_strides_are_told_apart():
    cells, out = whole(27), np.zeros(9, np.float32)
    warm(scale.launch, cells[:18:2], out, 1.0)

    scale.launch(cells[::3], out, 1.0)

    assert np.array_equal(out, cells[::3] * 2)


def test_helpers_that_were_one_function_may_be_two():
    def times(factor):
        return lambda x: x * factor

    @cm.kernel
    def write(out: cm.Tensor):
        out[0] = first(10) + second(1)

    out = np.zeros(1)
    first = second = times(2)
    warm(write.launch, out)
    second = times(3)

    write.launch(out)

    assert out[0] == 23


def test_another_object_of_the_same_class_is_noticed():
    @cm.kernel
    def write(out: cm.Tensor):
        out[0] = 1 if mode is fast else 2

    mode, fast = enum.Enum("Mode", "SLOW FAST")
    out = np.zeros(1)
    warm(write.launch, out)
    mode = fast

    write.launch(out)

    assert out[0] == 1

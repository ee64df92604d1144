"""Many calls share one tree, and each must find its own script there or none."""

import dataclasses
import gc
import random
import sys
import threading
import types

import numpy as np
import pytest

import coopmat as cm
from coopmat.runtime.shortcuts import tree

TYPES = np.float32, np.float64, np.int32


def whole(draw, shape, dtype):
    cells = np.random.default_rng(draw.getrandbits(32)).integers(-4, 5, shape).astype(dtype)
    return draw.choice([cells, np.asfortranarray(cells), cells[::-1].copy()[::-1]])


def new_scale():
    @cm.kernel
    def scale(x: cm.Tensor, out: cm.Tensor, by, times: cm.Const = 1):
        for i in range(cm.thread_id(), len(x), cm.warp_size()):
            out[i] = x[i] * by * times

    return scale


def test_products_of_many_kinds_in_any_order_each_get_their_own_result(way, way_of):
    draw = random.Random(1)
    kinds = [(draw.choice([2, 3, 5]), draw.choice([2, 3, 5]), seed) for seed in range(24)]

    def call(kind, cells):
        m, k, seed = kind
        form = random.Random(seed)
        dtype, alpha = form.choice(TYPES[:2]), form.choice([1, 2, 2.0, -0.5])
        a = np.array(whole(cells, (m, k), dtype), order=form.choice("CF"))
        b = np.array(whole(cells, (k, 3), dtype), order="C")
        out = form.choice([None, np.zeros((m, 3), dtype)])
        went, result = way_of(cm.matmul, a, b, alpha=alpha, out=out)
        assert result.dtype == dtype and np.array_equal(result, alpha * a @ b)
        return went

    for kind in draw.sample(kinds * 3, 3 * len(kinds)):
        call(kind, draw)

    assert {call(kind, draw) for kind in kinds} == {way}


@pytest.mark.parametrize("name", ["cpu", "emu:sm_80"])
def test_our_own_arrays_of_each_layout_and_alignment_are_told_apart(name, way, way_of):
    @cm.kernel
    def copy(x: cm.Tensor, out: cm.Tensor):
        cm.store(out, cm.load_vector(x, 4))

    device, values = cm.device(name), np.arange(24, dtype=np.float32)
    cuts = slice(0, 4), slice(1, 5), slice(4, 8), slice(0, 8, 2), slice(8, 4, -1)

    for turn in range(6):
        for cut in cuts:
            x, out = device.array(values + turn), device.empty((4,), cm.f32)
            went = way_of(copy.launch, x[cut], out)[0]
            assert np.array_equal(out.numpy(), values[cut] + turn)
            assert turn < 5 or went == way
    with pytest.raises(cm.ArgumentError, match="read-only"):
        copy.launch(x[cuts[0]], dataclasses.replace(out, writable=False))


def test_hundreds_of_lengths_are_told_apart(way, way_of):
    scale, lengths = new_scale(), range(2, 300)
    for length in [*lengths] * 3:
        scale.launch(np.ones(length), np.zeros(length), 1.0)

    for length in lengths:
        x, room = np.arange(length, dtype=float), np.zeros(length + 1)
        for _ in range(3):  # a view has other flags
            went = way_of(scale.launch, x, room[:-1], 2.0)[0]
        assert went == "python" and np.array_equal(room, [*2 * x, 0])
        assert way_of(scale.launch, x, np.zeros(length), 2.0)[0] == way


def test_a_full_tree_makes_room_for_what_is_still_in_use(way, way_of, monkeypatch):
    monkeypatch.setattr(tree, "_MOST_SCRIPTS", 3)
    scale = new_scale()

    for length in [n for n in (2, 3, 4, 5, 2) for _ in range(8)]:
        out = np.zeros(length)
        went = way_of(scale.launch, np.ones(length), out, 3.0)[0]
        assert (out == 3).all()

    assert went == way


def test_equal_types_and_constants_need_not_be_the_same_objects(way, way_of):
    scale = new_scale()

    for _ in range(5):
        out = np.zeros(3, np.dtype(np.float32, copy=True))
        went = way_of(scale.launch, np.ones(3), out, 2.0, int("1000"))[0]

    assert went == way and (out == 2000).all()


def test_scripts_that_differ_only_in_their_guards_are_all_kept(way, way_of):
    a = np.ones((2, 2), np.float32)

    def times(factor):
        return way_of(cm.matmul, a, a, epilogue=lambda x: x * factor)

    for factor in (2, 3, 4.5) * 4:
        times(factor)

    for factor in (2, 3, 4.5):
        went, result = times(factor)
        assert went == way and (result == 2 * factor).all()


def test_a_call_with_more_arguments_than_there_are_registers_stays_in_python(kernel_in, way_of):
    names = [f"x{i}" for i in range(300)]
    total = kernel_in(f"def it(out, {', '.join(names)}):\n    out[0] = x0 + x299\n")
    out = np.zeros(1, np.int32)

    for turn in range(5):
        went = way_of(total.launch, out, *range(turn, turn + 300))[0]

    assert went == "python" and out[0] == 4 + 303


@pytest.mark.parametrize("error", [KeyboardInterrupt, AttributeError])
def test_what_a_guard_raises_is_not_lost(error):
    class Settings:
        fails = False

        @property
        def factor(self):
            if self.fails:
                raise error("from the property")
            return 2

    @cm.kernel
    def write(out: cm.Tensor):
        out[0] = settings.factor

    settings, out = Settings(), np.zeros(1)
    for _ in range(5):
        write.launch(out)
    out[0], settings.fails = 0, True

    with pytest.raises((error, cm.KernelError), match="from the property") as raised:
        write.launch(out)
    assert not out[0] and (error is AttributeError or raised.type is error)


def test_no_reference_is_gained_or_lost_on_any_path():
    @cm.kernel
    def checked(x: cm.Tensor):
        assert x[0] + state.bias[0] > 0, "too small"

    good, bad, other = np.ones(2), -np.ones(2), np.ones(3)
    state = types.SimpleNamespace(bias=np.zeros(1))
    a = np.ones((2, 2), np.float32)

    def turn():
        checked.launch(good)
        checked.launch(other)
        with pytest.raises(cm.DeviceError, match="too small"):
            checked.launch(bad)
        assert cm.matmul(a, a, out=a.copy()) is not None
        assert sys.getrefcount(cm.matmul(a, a)) == sys.getrefcount(a.copy())

    def counts():
        for _ in range(50):
            turn()
        gc.collect()  # tracing and raising leave cycles
        return list(map(sys.getrefcount, (good, bad, other, state, state.bias, a)))

    assert counts() == counts()


def test_threads_may_use_a_tree_while_others_add_to_it():
    scale, wrong = new_scale(), []
    scale.launch(np.ones(2), np.ones(2), 1.0)

    def work(seed):
        draw = random.Random(seed)
        for _ in range(600):
            x = np.arange(draw.randrange(2, 40), dtype=float)
            out = np.zeros_like(x)
            scale.launch(x, out, float(seed))
            wrong.extend(np.flatnonzero(out != x * seed))

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(1, 5)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)

    assert not wrong


def test_tuned_calls_find_their_choice_and_notice_a_new_shape(way, way_of):
    tuned = cm.autotune(new_scale(), {"warps": [1, 2]}, quiet=True)
    product = cm.autotune(cm.matmul, [cm.Schedule(cm.Shape(16, 16, 16), 1)], quiet=True)

    def calls(size):
        x, out, a = np.ones(size), np.zeros(size), np.ones((size, size), np.float32)
        launched, (multiplied, result) = way_of(tuned.launch, x, out, 2.0)[0], way_of(product, a, a)
        assert (out == 2).all() and (result == size).all()
        return {launched, multiplied}

    assert [calls(3) for _ in range(5)][-1] == {way}
    assert calls(5) == {"long"}

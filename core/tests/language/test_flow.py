"""Control flow in a kernel means what it means in Python: each helper here runs as both."""

import numpy as np
import pytest

import coopmat as cm

INPUTS = np.array([-7, -1, 0, 1, 2, 3, 5, 6, 12, 27, 100], np.int32)


@cm.kernel
def apply(xs: cm.Tensor, out: cm.Tensor, function: cm.Const):
    for i in range(cm.thread_id(), len(xs), cm.num_warps() * cm.warp_size()):
        out[i] = function(xs[i])


def branches(x):
    y = 1
    if x > 2:
        y = x * 2
    elif x < 0:
        y -= x
    return y


def early_returns(x):
    if x < 0:
        return -1
    if x % 2:
        if x > 4:
            return 10
        x += 100
    return x


def collatz_steps(x):
    steps = 0
    while x > 1:
        x = x // 2 if x % 2 == 0 else 3 * x + 1
        steps += 1
    return steps


def break_and_continue(x):
    total = 0
    for i in range(x):
        if i % 3 == 1:
            continue
        if total > 40:
            break
        total += i
    return total


def return_from_nested_loops(x):
    for i in range(2, 6):
        for j in range(i, 8):
            if i * j == x:
                return 10 * i + j
    return 0


def return_from_an_endless_loop(x):
    n = 0
    while True:
        if n * n >= x:
            return n
        n += 1


def return_from_an_unrolled_loop(x):
    for limit in (0, 3, 12):
        if x <= limit:
            return limit
    return 1000


def int_becomes_float(x):
    total = 0
    for i in range(x):
        total += i / 2
    return total


def swap(x):
    a, b = 0, 1
    for _ in range(min(x, 20)):
        a, b = b, a + b
    return a


def list_items(x):
    sums = [0, 0]
    for i in range(x):
        if i % 2:
            sums[1] += i
        else:
            sums[0] -= 1
    return 1000 * sums[0] + sums[1]


def rebound_list(x):
    state = [x, 1]
    for _ in range(3):
        state = [state[1], state[0] + state[1]]
        state[0] += 1
    return state[0] - state[1]


def shifted_window(x):
    window = [0] * 20
    for i in range(x):
        window = [*window[1:], i / 2]
    return window[0] + 100 * window[-3]


def window_shifted_in_place(x):
    window, untouched = [1] * 20, [1, 1]
    for i in range(x):
        for j in cm.unroll(19):
            window[j] = window[j + 1]
        window[19] = i
    return window[0] + 100 * window[-3] + [5, 6][untouched[0]]


def tuple_result(x):
    def ordered(a, b):
        if a < b:
            return a, b
        return b, a

    low, high = ordered(x, 4)
    return high * 100 + low


def downward_and_run_time_steps(x):
    total = 0
    for i in range(x, -3, -2):
        total += i
    if x != 0:
        for i in range(0, 3 * x + 1, x):
            total += i
    return total


def short_circuits(x):
    return (x != 0 and 12 // x) or (0 <= x < 1 and 77) or -5


def floor_division(x):
    return 1000 * (x // 3) + 100 * (x % -4) + x // -2 + 17 % (abs(x) + 1) + divmod(x, 8)[1]


def compile_time_loop(x):
    def factorial(n):
        result = 1
        for i in range(2, n + 1):
            result *= i
        return result

    n = 1
    while n < 20:
        n *= 2
    return x + [0, 1, 2, 3, 4, 5, 6][factorial(3)] + len([0] * n)


def count_starts_at_zero(x):
    count, mean = 0, 0.0
    for i in range(x):
        if i > 0:
            mean = i / count
        count = i + 1
    return mean


def comprehension(x):
    return sum(w * x**p for p, w in enumerate([3, 2, 1]) if w > 1) + max([x, 2, -x])


@pytest.mark.parametrize(
    "function",
    [
        *(branches, early_returns, collatz_steps, break_and_continue, return_from_nested_loops),
        *(return_from_an_endless_loop, return_from_an_unrolled_loop, int_becomes_float, swap),
        *(list_items, rebound_list, tuple_result, downward_and_run_time_steps, short_circuits),
        *(floor_division, compile_time_loop, count_starts_at_zero, comprehension),
        *(shifted_window, window_shifted_in_place),
    ],
)
def test_a_helper_gives_what_python_gives(function, device):
    out = np.zeros(len(INPUTS), np.float32)

    apply.launch(INPUTS, out, function, warps=2, device=device)

    assert out.tolist() == [function(int(x)) for x in INPUTS]


def test_threads_that_return_early_do_not_hold_up_a_barrier(device):
    @cm.kernel
    def rotate(out: cm.Tensor):
        ring, me = cm.shared(3, cm.i32), cm.warp_id()
        if me == 3:
            return
        value = me * 10
        for _ in range(4):
            if cm.lane_id() == 0:
                ring[me] = value
            cm.barrier()
            value = ring[(me + 1) % 3] + 1
            cm.barrier()
        out[cm.block_id(), me] = value

    out = np.zeros((2, 4), np.int32)
    rotate.launch(out, grid=2, warps=4, device=device)

    assert out.tolist() == [[14, 24, 4, 0]] * 2


def test_a_fragment_rebound_in_a_loop_is_carried(device):
    @cm.kernel
    def power(x: cm.Tensor, out: cm.Tensor, times: int):
        shape = cm.Shape(16, 16, 16)
        a, b = (cm.Fragment.load(cm.Role.ACC, shape, view) for view in (x, x.T))
        for _ in range(times):
            a, b = b, a * 2 + b
        cm.store(out, a)

    x, out = np.arange(256, dtype=np.float32).reshape(16, 16), np.zeros((16, 16), np.float32)
    power.launch(x, out, 3, device=device)

    np.testing.assert_array_equal(out, 2 * x + 3 * x.T)


def test_an_alias_sees_changes_in_place(device):
    @cm.kernel
    def alias(out: cm.Tensor):
        a = cm.Fragment.full(cm.Role.ACC, cm.Shape(4, 4, 4), 1, cm.f32)
        b, c = a, a.copy()
        for _ in range(3):
            b += 1
        cm.store(out[0], a)
        cm.store(out[1], c)

    out = np.zeros((2, 4, 4), np.float32)
    alias.launch(out, device=device)

    assert (out[0] == 4).all()
    assert (out[1] == 1).all()


def test_print_and_assert_work_at_run_time(device, capfd):
    @cm.kernel
    def noisy(x: cm.Tensor):
        if cm.thread_id() == 0:
            print(f'x is {x[0]} "100%d"', x[1] > 0, cm.vector(1, len(x)))
        assert x[1] < 5, "too large"

    noisy.launch(np.array([1.5, 2], np.float32), device=device)
    assert capfd.readouterr().out == 'x is 1.5 "100%d" 1 [1, 2]\n'
    with pytest.raises(cm.CoopmatError, match="too large"):
        noisy.launch(np.array([1.5, 7], np.float32), device=device)


@pytest.mark.parametrize("named_twice", [False, True])
def test_a_loop_that_rebound_a_fragment_once_may_change_it_in_place_the_next_time(named_twice):
    def grown(acc, in_place):
        alias = acc if in_place and named_twice else None
        for _ in range(3):
            if in_place:
                acc += 1 if alias is None else alias * 0 + 1
            else:
                acc = acc + 1
        return acc

    @cm.kernel
    def twice(out: cm.Tensor):
        held = [cm.Fragment.full(cm.Role.ACC, cm.Shape(1, 1, 1), 0, cm.f32)]
        held[0] = grown(held[0], False)
        grown(held[0], True)
        cm.store(out, held[0])

    out = np.zeros((1, 1), np.float32)
    twice.launch(out, device="sim:generic-1")

    assert out[0, 0] == 6

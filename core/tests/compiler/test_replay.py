import numpy as np
import pytest

import coopmat as cm

TOP = 2**31 - 1


@cm.kernel
def visit(bounds: cm.Tensor, out: cm.Tensor, step: cm.Const):
    if cm.thread_id() == 0:
        turns = 0
        for i in range(bounds[0], bounds[1], step):
            if turns == len(out):
                break
            out[turns] = i
            turns += 1  # noqa: SIM113


@pytest.mark.parametrize(
    ("dtype", "start", "stop", "step"),
    [
        (np.int32, TOP - 10, TOP, 4),
        (np.int32, 5, 100, TOP),
        (np.int32, -TOP - 1, TOP, 2),
        (np.int32, -3, 9, 4),
        (np.int32, 9, 9, 4),
        (np.int32, TOP, -TOP, 4),
        (np.int64, 2**63 - 11, 2**63 - 1, 4),
        (np.uint64, 2**64 - 11, 2**64 - 1, 4),
    ],
)
def test_a_range_ends_even_if_its_next_step_would_wrap_around(device, dtype, start, stop, step):
    out = np.ones(6, dtype)

    visit.launch(np.array([start, stop], dtype), out, step, device=device)

    assert out.tolist() == [*range(start, stop, step)[:6], *[1] * 6][:6]


@pytest.mark.parametrize(
    ("dtype", "start", "stop", "step"),
    [
        (np.int32, TOP, -TOP - 1, -1),
        (np.int32, -TOP - 1, TOP, 1),
        (np.int32, TOP, -TOP - 1, -TOP - 1),
        (np.int32, -TOP, TOP, -1),
        (np.uint32, 1, 9, 3),
        (np.uint32, 1, 9, -3),
        (np.int64, 2**63 - 1, -(2**63), -(2**62)),
        (np.uint64, 2**64 - 1, 0, -(2**62)),
        (np.uint64, 0, 2**64 - 1, 1),
    ],
)
def test_a_range_of_any_length_runs_in_either_direction(device, dtype, start, stop, step):
    @cm.kernel
    def by_variable(bounds: cm.Tensor, out: cm.Tensor, steps: cm.Tensor):
        visit(bounds, out, steps[0])

    steps = np.array([step], dtype if step > 0 else f"i{dtype().itemsize}")
    for kernel, given in ((visit, step), (by_variable, steps)):
        out = np.ones(6, dtype)
        kernel.launch(np.array([start, stop], dtype), out, given, device=device)

        assert out.tolist() == [*range(start, stop, step)[:6], *[1] * 6][:6]


def test_a_negative_bound_beside_a_u64_is_refused(device):
    @cm.kernel
    def down(top: cm.Tensor, stop):
        for i in range(top[0], stop, -1):
            top[0] = i

    @cm.kernel
    def down_to_zero(top: cm.Tensor):
        down(top, -1)

    with pytest.raises((cm.DeviceError, cm.SimulationError), match="does not fit in u64"):
        down.launch(np.array([5], np.uint64), -1, device=device)
    with pytest.raises(cm.KernelError, match="does not fit in u64"):
        down_to_zero.launch(np.array([5], np.uint64), device=device)


def test_a_loop_of_one_turn_at_most_proves_nothing_outside_itself(device):
    @cm.kernel
    def once(x: cm.Tensor, out: cm.Tensor):
        start, stop = x[0] & 7, x[1] & 15
        for i in range(start, stop, TOP):
            out[1] = i
        out[0] = cm.where(start < stop, 1, 2)

    out = np.zeros(2, np.int32)
    once.launch(np.array([5, 3], np.int32), out, device=device)

    assert out.tolist() == [2, 0]

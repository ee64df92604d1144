import numpy as np

import coopmat as cm
from coopmat.ir import Const, ops, walk


def lowered(kernel, *arrays):
    return kernel.compile(*arrays, target="generic").lowered.body


def of_kind(region, kind):
    return [op for op in walk.walk(region) if isinstance(op, kind)]


def test_invariants_leave_a_loop_and_repeats_and_dead_code_go():
    @cm.kernel
    def sums(x: cm.Tensor, scale: float):
        unused = 0.0
        for i in range(len(x)):
            unused += x[i]
            x[i] = x[i] * cm.sqrt(scale) + cm.sqrt(scale) * (2 - 1)

    body = lowered(sums, cm.TensorSpec((100,), cm.f32), 2.0)

    (loop,) = of_kind(body, ops.For)
    assert [op.opcode for op in of_kind(body, ops.Compute)] == ["sqrt", "mul", "add"]
    assert [type(op) for op in loop.body] == [ops.Load, ops.Compute, ops.Compute, ops.Store]


def test_only_a_guard_that_is_proved_idle_is_dropped():
    @cm.kernel
    def shift(x: cm.Tensor):
        for i in range(len(x)):
            x[i] = x[i + 1]

    body = lowered(shift, cm.TensorSpec((100,), cm.f32))

    (load,), (store,) = of_kind(body, ops.Load), of_kind(body, ops.Store)
    assert isinstance(store.guard, Const)
    assert not isinstance(load.guard, Const)


def test_vector_widths_follow_alignment():
    @cm.kernel
    def copy(x: cm.Tensor, out: cm.Tensor):
        cm.store(out[:], cm.load_vector(x[cm.block_id()], 8))

    buffer, out = np.zeros(1024, np.float16), cm.TensorSpec((16,), cm.f16)
    aligned, shifted = buffer.reshape(32, 32), buffer[1:513].reshape(16, 32)

    assert [op.out.width for op in of_kind(lowered(copy, aligned, out), ops.Load)] == [8]
    assert [op.out.width for op in of_kind(lowered(copy, shifted, out), ops.Load)] == [1] * 8


def test_a_load_is_repeated_after_a_store_that_may_alias_it(device):
    @cm.kernel
    def twice(x: cm.Tensor, y: cm.Tensor):
        if cm.thread_id() == 0:
            first = x[0]
            if first > 0:
                y[0] = 5
            y[1] = first + x[0]

    x = np.ones(2, np.float32)
    twice.launch(x, x, device=device)

    assert x.tolist() == [5, 6]

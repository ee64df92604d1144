"""Launches inside CUDA graphs, which PyCUDA does not have."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import coopmat as cm

from .stand_in.kernels import Module
from .tools import captured, integers, overwrite, product, side_stream

pytestmark = pytest.mark.parametrize("device", ["cuda:0"], indirect=True)


def test_g5_a_warm_launch_can_be_captured_and_replayed(device):
    a, b = integers(48, 32), integers(32, 64)
    with side_stream(device) as stream:
        held = [device.array(a), device.array(b)]
        out = cm.matmul(*held)
        device.synchronize()
        with captured(stream) as replay:
            cm.matmul(*held, out=out, stream=stream)
        overwrite(held[0], a := integers(48, 32, seed=1))

        replay()

        assert_array_equal(out.numpy(), product(a, b))


def test_a_temporary_is_made_and_freed_inside_the_graph(device):
    a, b = integers(32, 32), np.eye(32, dtype=np.float16)[::-1] * 2
    with side_stream(device) as stream:
        x, y = device.array(a), device.array(b)
        cm.matmul(x, y, out=x)
        device.synchronize()
        with captured(stream) as replay:
            cm.matmul(x, y, out=x, stream=stream)

        replay()
        replay()

        assert_array_equal(x.numpy(), 8 * a[:, ::-1])


def test_attention_over_shared_out_keys_can_be_captured(device):
    q, k, v = integers(1, 1, 1, 16), integers(1, 1, 1024, 16), integers(1, 1, 1024, 16, seed=1)
    with side_stream(device) as stream:
        held = list(map(device.array, (q, k, v)))
        out = cm.attention(*held)
        device.synchronize()
        with captured(stream) as replay:
            cm.attention(*held, out=out, stream=stream)
        overwrite(held[0], np.zeros_like(q))

        replay()

        assert_allclose(out.numpy(), v.astype(np.float64).mean(2, keepdims=True), 2**-10, 2**-20)


@pytest.mark.parametrize("warm_launches", [1, 5])  # the long way, and by a shortcut
def test_a_captured_kernel_stays_loaded_when_it_is_dropped(device, stand_in, warm_launches):
    @cm.kernel
    def count(values: cm.Tensor):
        values[cm.thread_id()] += 1

    with side_stream(device) as stream:
        values = device.array(np.zeros(32, np.int32))
        for _ in range(warm_launches):
            count.launch(values, stream=stream)
        module = stand_in.launches[-1].function.module
        with captured(stream) as replay:
            count.launch(values, stream=stream)

        del count
        gc.collect()

        assert module in stand_in.all(Module)
        replay()
        assert (values.numpy() == warm_launches + 1).all()

"""A repeated launch is native code, or Python if no plugin compiles for the host."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat.runtime.shortcuts import table
from coopmat_cuda_ptx.drivers import starter

from .tools import current_context, primary_context, side_stream

pytestmark = [
    pytest.mark.parametrize("device", ["cuda:0"], indirect=True),
    pytest.mark.parametrize("native", [True, False]),
]


@contextlib.contextmanager
def warm_kernel(device, native, **options):
    @cm.kernel
    def mix(x: cm.Tensor, whole: int, out: cm.Tensor, real: float, wide, flag: bool):
        i = cm.block_id(0) + 2 * cm.block_id(1) + 6 * cm.block_id(2)
        if cm.thread_id() == 63:
            out[i] = x[i] * real + whole + (wide if flag else -wide)

    def launch(whole, real, wide, flag, **others):
        x, out = device.array(np.arange(24.0)), device.array(np.zeros(24))
        arguments = x, whole, out, real, np.float64(wide), flag
        mix.launch(*arguments, grid=(2, 3, 4), warps=2, **options | others)
        device.synchronize()
        assert_array_equal(out.numpy(), np.arange(24) * real + whole - wide * (-1) ** flag)

    address = starter.address()
    assert address
    with (
        mock.patch.object(starter, "address", lambda: address if native else None),
        mock.patch.object(table, "NATIVE_AFTER", 2),
    ):
        for turn in range(6):  # the long way, Python's table, and then the tree
            launch(turn - 3, 0.5 - turn, 2.0**40 + turn, turn % 2 == 0)
        yield launch


def test_it_runs_in_its_own_context_and_leaves_the_callers(device, stand_in, native):
    with warm_kernel(device, native) as launch:
        for index in (0, 1):
            with primary_context(index) as theirs:
                stand_in.calls.clear()

                launch(-7, 1.5, 3, True)

                assert current_context() == theirs
                assert ("cuCtxPushCurrent" in stand_in.calls) == (index == 1)
                assert stand_in.launches[-1].function.context.index == 0


def test_it_runs_on_the_stream_that_it_is_given(device, stand_in, native):
    with (
        side_stream(device) as first,
        side_stream(device) as second,
        warm_kernel(device, native, stream=first) as launch,
    ):
        for stream in (second, int(first)):
            launch(1, 1.0, 1, False, stream=stream)
            assert stand_in.launches[-1].stream == int(stream)
        with pytest.raises(cm.ArgumentError, match="must be a CUDA stream"):
            launch(1, 1.0, 1, False, stream="fast")


def test_a_failure_is_raised_and_the_context_is_put_back(device, stand_in, native):
    with warm_kernel(device, native) as launch:
        stand_in.injected["cuLaunchKernel"] = "LAUNCH_OUT_OF_RESOURCES"

        with pytest.raises(cm.DeviceError, match=r"launch .*mix.*OUT_OF_RESOURCES"):
            launch(1, 1.0, 1, False)

        assert not current_context()

"""Launches inside CUDA graphs, which PyCUDA does not have."""

import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import coopmat as cm

from .tools import call, integers, product, side_stream

pytestmark = pytest.mark.parametrize("device", ["cuda:0"], indirect=True)


def test_a_warm_launch_can_be_captured_and_replayed(device):
    a, b = integers(48, 32), integers(32, 64)
    with side_stream(device) as stream:
        held = [device.array(a), device.array(b)]
        out = cm.matmul(*held)
        device.synchronize()
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            cm.matmul(*held, out=out, stream=stream)
        finally:
            graph = call(cu.cuStreamEndCapture, stream)
        replay = call(cu.cuGraphInstantiate, graph, 0)
        a = integers(48, 32, seed=1)
        device.upload(held[0].address, a.ctypes.data, a.nbytes)

        call(cu.cuGraphLaunch, replay, stream)

        assert_array_equal(out.numpy(), product(a, b))
        call(cu.cuGraphExecDestroy, replay)
        call(cu.cuGraphDestroy, graph)

"""The streams of torch and CuPy, with look-alikes of their arrays."""

import importlib.util
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import coopmat as cm

from . import look_alikes
from .tools import add, call, captured, integers, overwrite, primary_context, product, side_stream

pytestmark = pytest.mark.parametrize("device", ["cuda:0"], indirect=True)

WAITS = {"cuCtxSynchronize", "cuStreamSynchronize", "cuMemAlloc", "cuMemFree"}
ZEROS = np.zeros(32, np.float32)


@pytest.fixture(params=["cupy", pytest.param("torch", marks=pytest.mark.slow)])
def like(request, need):
    need(request.param == "cupy" or importlib.util.find_spec("torch"), "torch")
    return getattr(look_alikes, request.param)


def values(array):
    return cm.Array.of(array).numpy()


def test_g5_work_follows_the_current_stream_and_can_be_captured(device, stand_in, like):
    a, b = integers(48, 32), integers(32, 64)
    with like(device) as library, side_stream(device) as stream:
        x, y = library.array(a), library.array(b)
        for _ in range(3):
            cm.matmul(x, y)
        assert stand_in.launches[-1].stream == 0
        library.stream = int(stream)
        stand_in.calls.clear()

        result = cm.matmul(x, y)

        assert stand_in.launches[-1].stream == int(stream)
        calls = [name for name in stand_in.calls if "Ctx" not in name]
        # Once a graph has the kernel, the launch no longer asks about captures.
        assert calls in (["cuLaunchKernel", "cuStreamIsCapturing"], ["cuLaunchKernel"])
        assert not WAITS.intersection(stand_in.calls)
        assert type(result) is type(x)
        assert_array_equal(values(result), product(a, b))

        with captured(stream) as replay:
            result = cm.matmul(x, y)
        overwrite(x, a := integers(48, 32, seed=1))
        replay()

        assert_array_equal(values(result), product(a, b))


@pytest.mark.parametrize("index", [0, 1], ids=["sm_80", "sm_90a"])
def test_repeated_calls_follow_new_addresses_and_streams(device, stand_in, index):
    gpu, b = cm.device(f"cuda:{index}"), integers(64, 128)
    y, out = gpu.array(b), gpu.empty((128, 128), cm.f16)
    inputs = [integers(128, 64, seed=seed) for seed in range(3)]
    held = list(map(gpu.array, inputs))
    with primary_context(index):
        stream = call(cu.cuStreamCreate, 0)
        for turn in (0, 0, 0, 1, 2, 1):
            cm.matmul(held[turn], y, out=out, stream=stream if turn else 0)

            assert stand_in.launches[-1].stream == (int(stream) if turn else 0)
            assert_array_equal(out.numpy(), product(inputs[turn], b))
        call(cu.cuStreamDestroy, stream)


def test_temporaries_are_on_the_current_stream_and_can_be_captured(device, stand_in, like):
    a, b = integers(32, 32), np.eye(32, dtype=np.float16) * 2
    with like(device) as library, side_stream(device) as stream:
        x, y, library.stream = library.array(a), library.array(b), int(stream)
        cm.matmul(x, y, out=x)
        stand_in.calls.clear()

        with captured(stream) as replay:
            cm.matmul(x, y, out=x)
        replay()

        assert {launch.stream for launch in stand_in.launches} == {int(stream)}
        assert ("cuMemAllocAsync" in stand_in.calls) == (like is look_alikes.cupy)
        assert_array_equal(values(x), 4 * a)


def test_another_stream_follows_the_current_one_and_holds_the_arguments(device, stand_in, like):
    with like(device) as library, side_stream(device) as current, side_stream(device) as other:
        source, out, library.stream = library.array(ZEROS), library.array(ZEROS), int(current)
        alive = weakref.ref(source)
        add.launch(source, source, 1.0)
        stand_in.calls.clear()

        add.launch(source, out, 1.0, stream=other)
        del source

        assert not WAITS.intersection(stand_in.calls)
        assert alive() is not None
        device.synchronize(other)
        assert alive() is None
        assert (values(out) == 2).all()


def test_our_arrays_stay_in_order_when_a_library_moves_the_work(device, stand_in, like):
    ours = device.array(ZEROS)
    with like(device) as library, side_stream(device) as stream:
        theirs, library.stream = library.array(ZEROS), int(stream)

        add.launch(ours, ours, 1.0)
        add.launch(ours, theirs, 1.0)
        add.launch(theirs, ours, 1.0)
        add.launch(ours, ours, 1.0)

        assert [launch.stream for launch in stand_in.launches] == [0, *[int(stream)] * 2, 0]
        assert (ours.numpy() == 4).all()


def test_arrays_on_two_gpus_are_refused(device, like):
    elsewhere = cm.device("cuda:1").array(ZEROS)
    with like(device) as library, pytest.raises(cm.ArgumentError, match=r"cuda:0, but .* cuda:1"):
        add.launch(library.array(ZEROS), elsewhere, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("like", ["torch"], indirect=True)
def test_tensors_on_the_host_and_on_a_gpu_are_refused(device, like):
    import torch

    with like(device) as library:
        there, here = library.array(integers(32, 32)), torch.ones(32, 32, dtype=torch.float16)

        for pair, message in [((there, here), "b is on the host"), ((here, there), "on the host")]:
            with pytest.raises(cm.ArgumentError, match=message):
                cm.matmul(*pair)
        assert values(cm.matmul(there, here.numpy())).shape == (32, 32)

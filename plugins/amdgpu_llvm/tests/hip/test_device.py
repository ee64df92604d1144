"""`hip:N` through the real pyhip, on the stand-in."""

import contextlib
import dataclasses
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat.sdk import OnStream

from ..tools import integers, product


def test_the_gpus_that_have_matrix_units_are_listed_with_their_targets(runtime):
    found = [x for x in cm.devices() if x.name.startswith("hip")]

    assert [(x.name, x.target.name, x.workers) for x in found] == [
        ("hip:0", "gfx942", 304),
        ("hip:2", "gfx1100", 48),
    ]
    assert cm.device("hip") is found[0]
    assert found[0].description == "Stand-in MI300X"


@pytest.mark.parametrize(
    ("name", "complaint"), [("hip:1", "gfx1030"), ("hip:3", "shows 3 GPUs"), ("hip:x", "number")]
)
def test_a_gpu_that_cannot_be_used_says_why(runtime, name, complaint):
    with pytest.raises(cm.DeviceError, match=complaint):
        cm.device(name)


@pytest.mark.parametrize("name", ["hip:0", "hip:2"])
def test_a_product_of_host_arrays_goes_to_the_gpu_and_back(runtime, name):
    a, b = integers(70, 48), integers(48, 33)

    assert_array_equal(cm.matmul(a, b, device=name), product(a, b))


def test_a_thin_product_is_split_among_the_compute_units_also_when_repeated(runtime):
    device = cm.device("hip:2")
    b = integers(1024, 16)
    held = device.array(b)
    for turn in range(5):
        a = (integers(3, 1024) + turn) % 2
        assert_array_equal(cm.matmul(device.array(a), held).numpy(), product(a, b))

    assert any("@cm_join(" in source for source, _ in runtime.built.values())


@cm.kernel
def _record(first: int, out: cm.Tensor, wide: int, small: float, double):
    if cm.thread_id() == 0:
        block = cm.block_id(0) + 2 * cm.block_id(1) + 6 * cm.block_id(2)
        for i, x in enumerate([first, wide, small, double, *map(cm.grid_size, range(3))]):
            out[block, i] = x


def test_arguments_of_every_size_and_the_grid_land_where_the_code_object_wants_them(runtime):
    out = np.zeros((24, 7))

    _record.launch(-3, out, 1 << 40, 0.5, np.float64(0.1), grid=(2, 3, 4), warps=2, device="hip:0")

    assert_array_equal(out, [[-3, 1 << 40, 0.5, 0.1, 2, 3, 4]] * 24)


@cm.kernel
def _double(x: cm.Tensor):
    x[cm.thread_id()] *= 2


class TorchStream:
    def __init__(self, handle):
        self.cuda_stream = handle.value


@pytest.mark.parametrize("wrap", [None, TorchStream])
def test_a_launch_waits_in_its_stream_and_sees_what_was_uploaded(runtime, wrap):
    from pyhip import hip

    device, handle = cm.device("hip:0"), hip.hipStreamCreate()
    stream, x = wrap(handle) if wrap else handle, device.array(np.arange(64, dtype=np.float32))

    _double.launch(x, stream=stream)
    assert [waiting for _, waiting, _ in runtime.queue] == [handle.value]
    device.synchronize(stream)
    assert not runtime.queue
    _double.launch(x, stream=stream)

    assert_array_equal(x.numpy(), np.arange(64) * 4)


def test_a_launch_goes_to_the_current_stream_of_an_array_s_library(runtime):
    from pyhip import hip

    device, stream = cm.device("hip:0"), hip.hipStreamCreate()
    x = device.array(np.arange(64, dtype=np.float32))

    _double.launch(x)
    _double.launch(dataclasses.replace(x, library=OnStream(stream.value)))

    assert [queued for _, queued, _ in runtime.queue] == [None, stream.value]
    assert x.__dlpack_device__() == (10, 0)
    assert (x.numpy() == 4 * np.arange(64)).all()


@pytest.mark.parametrize(
    ("stream", "error"),
    [*((x, cm.ArgumentError) for x in ("default", True, 1 << 70)), (12345, cm.DeviceError)],
)
def test_what_is_no_stream_is_refused_and_nothing_is_written(runtime, stream, error):
    x = np.ones(64, np.float32)

    with pytest.raises(error, match="stream"):
        _double.launch(x, device="hip:0", stream=stream)

    assert_array_equal(x, 1)


def test_memory_is_freed_only_after_the_work_that_uses_it(runtime):
    x = cm.device("hip:2").array(np.ones(32, np.float32))
    _double.launch(x)
    assert runtime.queue

    del x
    gc.collect()

    assert not runtime.queue and not runtime.memory


def test_a_kernel_that_is_dropped_unloads_its_module(runtime):
    device, before = cm.device("hip:0"), set(runtime.objects)
    program = device.load(_double.compile(cm.TensorSpec((64,), cm.f32), target=device.target))
    assert set(runtime.objects) > before

    del program
    gc.collect()

    assert set(runtime.objects) <= before


@pytest.mark.parametrize("size", [1 << 30, (1 << 64) + 1])
def test_too_much_memory_is_an_error_that_leaves_the_gpu_usable(runtime, size):
    device = cm.device("hip:0")

    with pytest.raises(cm.DeviceError, match="OutOfMemory"):
        device.empty(size, cm.u8)

    assert_array_equal(device.array(np.arange(3)).numpy(), np.arange(3))


@pytest.mark.parametrize(
    ("call", "error", "hint"),
    [
        ("hipModuleLaunchKernel", "IllegalAddress", "sim:"),
        ("hipDeviceSynchronize", "IllegalAddress", "sim:"),
        ("hipMemcpy", "Unknown", "rocminfo"),
    ],
)
def test_an_error_of_hips_has_its_name_and_a_way_forward(runtime, call, error, hint):
    runtime.injected[call] = error

    with pytest.raises(cm.DeviceError, match=f"(?s)hipError{error}.*{hint}"):
        _double.launch(np.ones(32, np.float32), device="hip:2")


def test_threads_use_different_gpus_at_once(runtime):
    def doubled(name):
        x = np.ones(cm.device(name).target.lanes, np.float32)
        _double.launch(x, device=name)
        return x[-1], runtime.thread.current

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(doubled, ["hip:0", "hip:2"] * 3)) == [(2, 0)] * 6


@cm.kernel
def _check(x: cm.Tensor):
    if cm.thread_id() == 1:
        print("second", x[1])
    assert x[0] == 0, "the first must be 0"


def test_a_kernel_prints_and_its_failed_assertion_leaves_the_gpu_usable(runtime):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        with pytest.raises(cm.DeviceError, match="the first must be 0"):
            _check.launch(np.array([1, -7], np.int32), device="hip:0")
        _check.launch(np.array([0, 8], np.int32), device="hip:0")

    assert out.getvalue() == "second -7\nsecond 8\n"

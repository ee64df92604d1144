"""What only the stand-in can show: the calls that are made, and the driver's failures."""

import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import coopmat as cm
from coopmat_cuda_ptx.device import open_device, present

from .stand_in.kernels import Module
from .stand_in.machine import MEMORY_BYTES, Context
from .tools import add, current_context, primary_context, side_stream

only_cuda = pytest.mark.parametrize("device", ["cuda:0"], indirect=True)


def sibling(device, index):
    return cm.device(f"{device.name.partition(':')[0]}:{index}")


def new_kernel():
    """One that no device has loaded."""
    return cm.kernel(add.kernel_function)


def test_each_gpu_has_its_own_target_and_figures(device):
    found = [sibling(device, index) for index in (0, 1, 3)]

    hopper = "sm_90" if device.name.startswith("pycuda") else "sm_90a"  # it has no tensor maps
    assert [gpu.target.name for gpu in found] == ["sm_80", hopper, "sm_87"]
    assert [gpu.workers for gpu in found] == [108, 132, 16]
    assert found[1].description == "Stand-in H100"
    assert cm.device(device.name.removesuffix(":0")) is device


@only_cuda
def test_listing_passes_over_old_gpus_and_makes_no_context(device, stand_in):
    assert present() == ["cuda:0", "cuda:1", "cuda:3"]
    assert "cuDevicePrimaryCtxRetain" not in stand_in.calls


@pytest.mark.parametrize(
    ("index", "message"),
    [(2, "GTX 1080.* is sm_61"), (4, "shows 4 GPUs"), (-1, "by number"), ("x", "by number")],
)
def test_a_gpu_that_cannot_be_used_says_why(device, index, message):
    with pytest.raises(cm.DeviceError, match=message):
        sibling(device, index)


def test_a_driver_without_gpus_is_one_clear_error(device, stand_in):
    stand_in.injected["cuInit"] = "NO_DEVICE"

    assert present() == []
    with pytest.raises(cm.DeviceError, match=r"(?s)CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        open_device(device.name)


def test_work_goes_to_its_own_gpu_whatever_context_is_current(device, stand_in):
    with primary_context(0) as context:
        values = sibling(device, 1).array(np.zeros(32, np.float32))
        add.launch(values, values, 3.0)

        assert (values.numpy() == 3).all()
        assert stand_in.launches[-1].function.context.index == 1
        with pytest.raises(cm.ArgumentError, match=r"is on .*cuda:1"):
            add.launch(values, values, 3.0, device=device)
        del values
        assert current_context() == context


@only_cuda
def test_a_warm_launch_neither_waits_nor_allocates(device, stand_in):
    values = device.array(np.zeros(32, np.float32))
    add.launch(values, values, 1.0)
    stand_in.calls.clear()

    add.launch(values, values, 1.0)

    calls = [name for name in stand_in.calls if name != "cuCtxGetCurrent"]
    assert calls == ["cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"]


def test_waiting_for_a_stream_leaves_the_others_running(device, stand_in):
    with side_stream(device) as stream:
        one, other = (device.array(np.zeros(32, np.float32)) for _ in range(2))
        add.launch(one, one, 1.0, stream=stream)
        add.launch(other, other, 1.0)
        context = stand_in.launches[-1].function.context
        assert [bool(launch.stream) for launch in stand_in.launches] == [True, False]

        device.synchronize(stream)
        assert [queued for queued, _ in context.queue] == [context.default]
        device.synchronize()
        assert not context.queue
        del one, other


@only_cuda
def test_every_librarys_stream_reaches_the_driver(device, stand_in):
    values = device.array(np.zeros(32, np.float32))
    with side_stream(device) as stream:
        handle = int(stream)
        kinds = [{"cuda_stream": handle}, {"ptr": handle}, {"handle": handle}]
        kinds.append({"__cuda_stream__": lambda self: (0, handle)})
        streams = [stream, handle, np.uint64(handle), *(type("Stream", (), x)() for x in kinds)]
        for given in streams:
            add.launch(values, values, 1.0, stream=given)

        assert [launch.stream for launch in stand_in.launches] == [handle] * len(streams)
        assert (values.numpy() == len(streams)).all()
        with pytest.raises(cm.ArgumentError, match="must be a CUDA stream"):
            add.launch(values, values, 1.0, stream=SimpleNamespace(ptr=handle))
    with pytest.raises(cm.DeviceError, match=r"(?s)CUDA_ERROR_INVALID_HANDLE.*must be alive"):
        add.launch(values, values, 1.0, stream=handle)


@pytest.mark.parametrize(
    ("call", "error", "action"),
    [
        ("cuMemAlloc", "OUT_OF_MEMORY", "allocate"),
        ("cuMemcpyHtoD", "ECC_UNCORRECTABLE", "copy to"),
        ("cuModuleLoadDataEx", "JIT_COMPILER_NOT_FOUND", "load cm_add"),
        ("cuModuleGetFunction", "NOT_FOUND", "load cm_add"),
        ("cuLaunchKernel", "LAUNCH_OUT_OF_RESOURCES", "launch cm_add"),
        ("cuCtxSynchronize", "LAUNCH_TIMEOUT", "finish"),
        ("cuMemcpyDtoH", "UNKNOWN", "copy from"),
        ("cuCtxPushCurrent", "CONTEXT_IS_DESTROYED", "load cm_add"),
    ],
)
def test_a_failed_call_is_named_and_leaves_out_untouched(device, stand_in, call, error, action):
    kernel, out = new_kernel(), np.ones(32, np.float32)
    stand_in.injected[call] = error

    with pytest.raises(cm.DeviceError, match=f"could not {action}.*CUDA_ERROR_{error} ") as caught:
        kernel.launch(out, out, 1.0, device=device)

    assert caught.value.hint
    assert (out == 1).all()
    stand_in.injected.clear()
    del caught
    gc.collect()
    kernel.launch(out, out, 1.0, device=device)
    assert (out == 2).all()


def test_refused_ptx_comes_with_the_compilers_log(device, stand_in):
    out = np.ones(32, np.float32)
    stand_in.rewrite = lambda text: text.replace(".version 7.0", ".version 99.0")

    with pytest.raises(cm.DeviceError) as caught:
        new_kernel().launch(out, out, 1.0, device=device)

    assert "CUDA_ERROR_UNSUPPORTED_PTX_VERSION" in caught.value.cause
    assert caught.value.cause.endswith("\nptxas fatal: unsupported .version 99.0")
    assert "Update the NVIDIA driver" in caught.value.hint


def test_a_kernel_that_fails_is_reported_by_each_later_call(device, stand_in):
    @cm.kernel
    def checked(values: cm.Tensor):
        assert values[0] == 0
        values[1] = 5

    values = np.ones(2, np.int32)

    with pytest.raises(cm.DeviceError, match=r"(?s)CUDA_ERROR_ASSERT.*restarted"):
        checked.launch(values, device=device)
    with pytest.raises(cm.DeviceError, match="CUDA_ERROR_ASSERT"):
        device.empty(1, cm.f32)

    assert values.tolist() == [1, 1]
    stand_in.launches[-1].function.context.memory.clear()  # as the end of the process would


def test_memory_is_freed_with_its_last_view_on_any_thread(device, stand_in):
    def held():
        return sum(len(context.memory) for context in stand_in.all(Context))

    views = [device.empty((4, 4), cm.f32)[1:].T]
    assert held() == 1

    thread = threading.Thread(target=views.clear)
    thread.start()
    thread.join()

    assert held() == 0


def test_dead_cycles_are_collected_before_memory_runs_out(device, stand_in):
    gc.disable()
    try:
        cycle = [device.empty(MEMORY_BYTES, cm.u8)]
        cycle.append(cycle)
        del cycle

        assert device.empty(MEMORY_BYTES, cm.u8).size == MEMORY_BYTES
    finally:
        gc.enable()


def test_a_dropped_kernel_is_unloaded_once_it_has_run(device, stand_in):
    values, kernel = device.array(np.zeros(32, np.float32)), new_kernel()
    kernel.launch(values, values, 1.0)
    module = stand_in.launches[-1].function.module

    del kernel
    gc.collect()

    assert module not in stand_in.all(Module)
    assert (values.numpy() == 1).all()


def test_a_gpu_with_less_shared_memory_than_its_target_says_so(device):
    @cm.kernel
    def roomy(values: cm.Tensor):
        staged = cm.shared((1024,), cm.i32)
        staged[cm.thread_id()] = 1
        cm.barrier()
        values[cm.thread_id()] = staged[31 - cm.thread_id()]

    small = open_device(device.name)
    small.driver.shared_limit = 1000

    with pytest.raises(cm.UnsupportedError, match=r"needs 4,096 bytes .* has 1,000"):
        roomy.launch(np.zeros(32, np.int32), device=small)

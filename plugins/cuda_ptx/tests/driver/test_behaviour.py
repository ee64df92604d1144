"""What holds on any driver. test_hardware.py runs the same tests on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

from .tools import add, current_context, integers, primary_context, product, side_stream


def test_host_arrays_are_copied_there_and_back(device):
    a, b = integers(48, 32), integers(32, 64)
    a.flags.writeable = b.flags.writeable = False

    result = cm.matmul(a, b, device=device)

    assert type(result) is np.ndarray
    assert_array_equal(result, product(a, b))


def test_strided_host_arrays_leave_their_gaps_alone(device):
    a, b = integers(40, 60)[38:0:-2, 1::3], integers(17, 20).T
    whole = np.full((60, 40), 77, np.float16)
    expected = whole.copy()
    expected[1:58:3, 3:20] = product(a, b)

    cm.matmul(a, b, out=whole[1:58:3, 3:20], device=device)

    assert_array_equal(whole, expected)


def test_a_host_out_may_be_an_input(device):
    a = integers(32, 32)
    expected = product(a, a)

    cm.matmul(a, a, out=a, device=device)

    assert_array_equal(a, expected)


def test_host_arrays_that_alias_still_do_on_the_device(device):
    @cm.kernel
    def through_memory(first: cm.Tensor, second: cm.Tensor):
        if cm.thread_id() == 0:
            first[2] = 5
        cm.barrier()
        if cm.thread_id() == 0:
            second[2] = second[1] + 1

    values = np.zeros(6, np.int32)

    through_memory.launch(values[:4], values[1:], device=device)

    assert values.tolist() == [0, 0, 5, 6, 0, 0]


def test_a_read_only_out_is_refused(device):
    out = np.ones((32, 32), np.float16)
    out.flags.writeable = False

    with pytest.raises(cm.ArgumentError, match="read-only"):
        cm.matmul(integers(32, 32), integers(32, 32), out=out, device=device)
    assert (out == 1).all()


def test_device_arrays_choose_the_device_and_stay_on_it(device):
    a, b = integers(48, 32), integers(32, 64)

    result = cm.matmul(device.array(a), device.array(b))

    assert result.device is device
    assert not result.on_host
    assert_array_equal(result.numpy(), product(a, b))


def test_views_of_device_arrays_are_read_and_written_in_place(device):
    a, b, whole = integers(40, 60), integers(17, 20), np.full((60, 40), 77, np.float16)
    out = device.array(whole)
    whole[1:58:3, 3:20] = product(a[38:0:-2, 1::3], b.T)

    cm.matmul(device.array(a)[38:0:-2, 1::3], device.array(b).T, out=out[1:58:3, 3:20])

    assert_array_equal(out.numpy(), whole)


def test_out_may_overlap_an_input_on_the_device(device):
    whole, b = integers(112, 32), integers(32, 32)
    held = device.array(whole)
    whole[16:] = product(whole[:96], b)

    cm.matmul(held[:96], device.array(b), out=held[16:])

    assert_array_equal(held.numpy(), whole)


def test_empty_arrays_need_no_copy(device):
    a, b = np.empty((32, 0), np.float16), np.empty((0, 32), np.float16)

    assert_array_equal(cm.matmul(a, b, device=device), np.zeros((32, 32)))
    assert cm.matmul(device.array(b), device.array(a)).numpy().shape == (0, 0)


def test_scalars_of_every_width_arrive_in_order(device):
    @cm.kernel
    def record(small, out: cm.Tensor, flag, wide, half, real, unsigned, double, huge):
        if cm.thread_id() == 0:
            for i in cm.unroll(range(8)):
                out[i] = cm.cast((small, flag, wide, half, real, unsigned, double, huge)[i], cm.f64)

    given = [np.int8(-3), np.True_, -(2**40), np.float16(1.5), np.float32(0.25)]
    given += [np.uint32(2**32 - 1), np.float64(0.1), np.uint64(2**63)]
    out = np.zeros(8)

    record.launch(given[0], out, *given[1:], device=device)

    assert out.tolist() == [float(number) for number in given]


def test_a_python_float_beyond_f32_becomes_infinite(device):
    out = np.zeros(32, np.float32)

    add.launch(out, out, -1e300, device=device)

    assert (out == -np.inf).all()


def test_a_grid_has_three_axes(device):
    @cm.kernel
    def number(out: cm.Tensor):
        x, y, z = cm.block_id(0), cm.block_id(1), cm.block_id(2)
        out[x, y, z, cm.thread_id()] = ((x * 3 + y) * 4 + z) * 64 + cm.thread_id()

    out = np.zeros((2, 3, 4, 64), np.int32)

    number.launch(out, grid=(2, 3, 4), warps=2, device=device)

    assert_array_equal(out.ravel(), np.arange(out.size))


def test_a_block_may_use_more_than_48_kib_of_shared_memory(device):
    @cm.kernel
    def reverse(values: cm.Tensor):
        staged = cm.shared((32, 480), cm.i32)
        staged[cm.thread_id(), 479] = values[cm.thread_id()]
        cm.barrier()
        values[cm.thread_id()] = staged[31 - cm.thread_id(), 479]

    values = np.arange(32, dtype=np.int32)

    reverse.launch(values, device=device)

    assert reverse.compile(values, target=device.target).shared_bytes == 60 << 10
    assert_array_equal(values, np.arange(32)[::-1])


def test_copies_and_frees_wait_for_a_stream_that_waits_for_nothing(device):
    a, b, d = integers(48, 32), integers(32, 64), integers(64, 32)
    with side_stream(device) as stream:
        # Each input is dropped as soon as its launch returns.
        first = cm.matmul(device.array(a), device.array(b), stream=stream)
        second = cm.matmul(first, device.array(d), stream=stream)
        assert_array_equal(second.numpy(), product(product(a, b), d))

        values = device.array(np.zeros(32, np.float32))
        add.launch(values, values, 2.0, stream=stream)
        assert (values.numpy() == 2).all()
        del first, second, values


@pytest.mark.parametrize("stream", ["default", 1.5, True, -1, 1 << 64, np.zeros(2)], ids=repr)
def test_what_is_not_a_stream_is_refused(device, stream):
    out = np.ones(32, np.float32)

    with pytest.raises(cm.ArgumentError, match="must be a CUDA stream"):
        add.launch(out, out, 1.0, device=device, stream=stream)
    with pytest.raises(cm.ArgumentError, match="must be a CUDA stream"):
        device.synchronize(stream)
    assert (out == 1).all()


def test_threads_launch_one_kernel_at_once(device):
    def work(amount):
        values = device.array(np.zeros(32, np.float32))
        for _ in range(10):
            add.launch(values, values, float(amount))
        return values, current_context()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))

    for amount, (values, context) in enumerate(results):
        assert (values.numpy() == 10 * amount).all()
        assert context == 0


def test_the_callers_context_is_current_afterwards(device):
    values = np.zeros(32, np.float32)
    with primary_context() as context:
        add.launch(values, values, 1.0, device=device)
        assert current_context() == context
    assert (values == 1).all()


@pytest.mark.parametrize("size", [1 << 50, 1 << 70])
def test_running_out_of_memory_leaves_the_device_usable(device, size):
    with pytest.raises(cm.DeviceError, match=r"(?s)allocate.*CUDA_ERROR_OUT_OF_MEMORY.*smaller"):
        device.empty(size, cm.u8)
    assert device.array([1, 2]).numpy().tolist() == [1, 2]


def test_a_family_can_be_forced_on_the_same_gpu_and_arrays(device):
    forced, a = cm.device(f"{device.name}+wmma"), device.array(np.ones((32, 32), np.float16))

    assert all(spec.instruction.startswith("wmma") for spec in forced.target.mma)
    assert (cm.matmul(a, a, device=forced).numpy() == 32).all()

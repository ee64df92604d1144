"""What every device of this plugin does, on real drivers."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat_wgsl_spirv import webgpu

from .tools import copy, integers, product, tile


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16, cm.i8], ids=str)
@pytest.mark.parametrize("sizes", [(48, 32, 64), (17, 9, 33)], ids=["aligned", "ragged"])
def test_a_matmul_is_exact(driver, dtype, sizes):
    m, n, k = sizes
    a, b = integers(m, k, dtype=dtype, low=-2, high=3), integers(n, k, dtype=dtype, high=3).T

    assert_array_equal(cm.matmul(a, b, device=driver).astype(float), product(a, b))


def test_fragments_are_filled_multiplied_mapped_and_converted(driver):
    a, b, d = integers(16, 16), integers(16, 16).T, np.zeros((16, 16), np.float16)

    tile.launch(a, b, d, cm.Shape(16, 16, 16), device=driver)

    assert_array_equal(d, 2 * product(a, b) - 1)


@pytest.mark.parametrize("dtype", [cm.u8, cm.bf16, cm.f16], ids=str)
def test_threads_that_store_to_one_word_keep_each_others_part(driver, dtype):
    source, out = integers(5001, dtype=dtype, low=1, high=99), np.zeros(5003, dtype.numpy)
    held = driver.array(out)

    copy.launch(source, held[1:-1], grid=16, warps=4, device=driver)

    assert_array_equal(held.numpy(), np.pad(source, 1))


def test_views_of_one_array_may_be_read_and_written_together(driver):
    values = np.arange(200, dtype=np.uint8)
    held = driver.array(values)

    copy.launch(held[:99], held[99:198][::-1])

    assert_array_equal(held.numpy(), [*values[:99], *values[98::-1], 198, 199])


def test_a_host_view_that_ends_inside_a_word_comes_back_alone(driver):
    out = np.full(9, 7, np.uint8)

    copy.launch(np.arange(8, dtype=np.uint8)[1:6], out[1:6], device=driver)

    assert_array_equal(out, [7, 1, 2, 3, 4, 5, 7, 7, 7])


@cm.kernel
def number_blocks(out: cm.Tensor):
    x, y, z = cm.block_id(0), cm.block_id(1), cm.block_id(2)
    if cm.thread_id() == 0:
        cm.atomic_add(out, (z, y, x), 1 + x + cm.grid_size(0) * (y + cm.grid_size(1) * z))


def test_each_block_of_a_grid_beyond_the_drivers_limit_runs_once(driver):
    out = np.zeros((3, 2, 65537), np.int32)

    number_blocks.launch(out, grid=out.shape[::-1], device=driver)

    assert_array_equal(out.ravel(), 1 + np.arange(out.size))


@cm.kernel
def talk(x: cm.Tensor, limit: int):
    if cm.thread_id() == 0:
        print('"%\u2028*/', x[0], limit)
    assert limit < 10, "too much"
    x[1] = 5


def test_print_and_assert_reach_the_host_and_the_device_goes_on(driver, capsys):
    x = np.array([1.5, 0], np.float32)

    with pytest.raises(cm.DeviceError, match=r"too much\n  test_host.py"):
        talk.launch(x, 11, device=driver)
    assert x[1] == 0
    talk.launch(x, -3, device=driver)

    assert x[1] == 5
    assert capsys.readouterr().out == '"%\u2028*/ 1.5 11\n"%\u2028*/ 1.5 -3\n'


def test_an_array_beyond_one_binding_is_refused_but_its_slices_work(driver, monkeypatch):
    monkeypatch.setattr(driver, "limits", driver.limits._replace(binding_bytes=1024))
    held, out = driver.array(np.arange(4000, dtype=np.int32)), driver.empty(100, cm.i32)

    with pytest.raises(cm.UnsupportedError, match=r"source spans 16,000 bytes.* is 1,024"):
        copy.launch(held, out)
    copy.launch(held[3001:3101], out)

    assert_array_equal(out.numpy(), np.arange(3001, 3101))


def test_what_the_device_cannot_hold_or_do_is_refused(driver, monkeypatch):
    x = np.zeros(3, np.uint16)

    with pytest.raises(cm.DeviceError, match=f"limit on {driver.name}"):
        driver.empty(1 << 41, cm.u8)
    with pytest.raises(cm.ArgumentError, match="no streams"):
        copy.launch(x, x.copy(), device=driver, stream=1)
    monkeypatch.setattr(driver, "limits", driver.limits._replace(bindings=1))
    with pytest.raises(cm.UnsupportedError, match="needs 2 storage buffers"):
        copy.launch(x, x.copy(), warps=3, device=driver)


def test_an_array_that_is_dropped_in_flight_lasts_until_its_work_ends(driver):
    source, out = driver.array(np.arange(4096, dtype=np.int32)), driver.empty(4096, cm.i32)
    buffer = weakref.ref(source.owner)

    copy.launch(source, out)
    del source
    driver.array(np.zeros(4096, np.int32))

    assert_array_equal(out.numpy(), np.arange(4096))
    gc.collect()
    assert buffer() is None


def test_threads_may_share_the_device(driver):
    def work(seed):
        source, out = np.arange(64, dtype=np.int32) * seed, np.zeros(64, np.int32)
        copy.launch(source, out, device=driver)
        return np.array_equal(out, source)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 41)))


def test_a_launch_on_the_devices_own_arrays_may_be_repeated(driver):
    for number in range(5):  # the last ones take a shortcut
        out = driver.empty(8, cm.i32)
        copy.launch(driver.array(np.full(8, number, np.int32)), out)
        assert_array_equal(out.numpy(), number)


@cm.kernel
def inspect(x: cm.Tensor):
    assert x[0] == 0, "not zero"


def test_a_kernel_that_writes_nothing_fails_at_its_own_launch(driver):
    with pytest.raises(cm.DeviceError, match="not zero"):
        inspect.launch(np.ones(1, np.int32), device=driver)


def test_nothing_is_compiled_under_the_devices_lock(driver, monkeypatch):
    """A thread that loads a kernel has the compiler's lock, and may be waiting for this one."""
    flatten, free = webgpu.flatten, []

    def try_lock():
        if got := driver.lock.acquire(blocking=False):
            driver.lock.release()
        return got

    def watched(*arguments):
        with ThreadPoolExecutor(1) as other:
            free.append(other.submit(try_lock).result())
        return flatten(*arguments)

    monkeypatch.setattr(webgpu, "flatten", watched)
    held = driver.array(np.arange(8, dtype=np.int32))

    cm.kernel(copy.kernel_function).launch(held[:4], held[4:])

    assert free == [True] * driver.target.name.startswith("wgsl")

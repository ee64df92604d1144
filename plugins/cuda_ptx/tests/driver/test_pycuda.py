"""What PyCUDA's users keep: their contexts, streams and GPUArrays."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

from .tools import add, current_context, integers, product, pycuda_context, side_stream

pytestmark = pytest.mark.parametrize("device", ["pycuda:0"], indirect=True)


def test_gpuarrays_give_a_gpuarray_in_the_users_context(device, stand_in):
    from pycuda import gpuarray

    a, b = integers(48, 32), integers(32, 64)
    with pycuda_context() as context:
        result = cm.matmul(gpuarray.to_gpu(a), gpuarray.to_gpu(b))

        assert type(result) is gpuarray.GPUArray
        assert_array_equal(result.get(), product(a, b))
        assert stand_in.launches[-1].function.context is stand_in.objects[context.handle]
        assert current_context() == context.handle
        assert "cuCtxPushCurrent" not in stand_in.calls


def test_views_of_gpuarrays_are_read_and_written_in_place(device):
    from pycuda import gpuarray

    a, b, whole = integers(40, 60), integers(17, 20), np.full((60, 40), 77, np.float16)
    with pycuda_context():
        out = gpuarray.to_gpu(whole)
        whole[1:58:3, 3:20] = product(a[38:0:-2, 1::3], b.T)

        cm.matmul(gpuarray.to_gpu(a)[38:0:-2, 1::3], gpuarray.to_gpu(b).T, out=out[1:58:3, 3:20])

        assert_array_equal(out.get(), whole)


def test_a_gpuarray_lives_until_the_work_on_its_stream_has_ended(device, stand_in):
    from pycuda import gpuarray

    with side_stream(device) as stream:
        source, out = (gpuarray.to_gpu(np.ones(32, np.float32)) for _ in range(2))
        alive = weakref.ref(source)
        device.synchronize()

        add.launch(source, out, 1.0, stream=stream)
        del source

        assert alive() is not None
        assert stand_in.launches[-1].function.context.queue
        device.synchronize(stream)
        assert alive() is None
        assert (out.get() == 2).all()
        del out


def test_empty_gpuarrays_have_no_memory_but_multiply(device):
    from pycuda import gpuarray

    with pycuda_context():
        a, b = gpuarray.empty((32, 0), np.float16), gpuarray.empty((0, 32), np.float16)

        assert_array_equal(cm.matmul(a, b).get(), np.zeros((32, 32)))
        assert cm.matmul(b, a).shape == (0, 0)


def test_a_kernel_follows_the_user_from_context_to_context(device, stand_in):
    values = np.zeros(32, np.float32)
    with pycuda_context() as outer:
        add.launch(values, values, 1.0, device=device)
        with pycuda_context():
            add.launch(values, values, 1.0, device=device)
        add.launch(values, values, 1.0, device=device)
        with pycuda_context(1):  # on another GPU, so the primary context stands in
            add.launch(values, values, 1.0, device=device)

        contexts = [launch.function.context for launch in stand_in.launches]
        assert contexts[0] is contexts[2] is stand_in.objects[outer.handle] is not contexts[1]
        assert contexts[3] is stand_in.objects[stand_in.primary[0]]
    assert (values == 4).all()


def test_an_array_may_outlive_the_users_context(device, stand_in):
    with pycuda_context():
        values = device.empty(32, cm.f32)
    with pycuda_context() as later:
        del values
        gc.collect()

        assert current_context() == later.handle
    assert not stand_in.refusals


def test_another_librarys_stream_is_refused_with_a_way_forward(device):
    values = np.zeros(32, np.float32)

    with pytest.raises(cm.ArgumentError, match=r"(?s)only on its own streams.*cuda:N"):
        add.launch(values, values, 1.0, device=device, stream=0x1000)
    add.launch(values, values, 1.0, device=device, stream=0)

    assert (values == 1).all()

"""Kernels, inputs, contexts and streams for the driver's tests."""

import contextlib

import numpy as np
from cuda.bindings import driver as cu

import coopmat as cm


@cm.kernel
def add(source: cm.Tensor, out: cm.Tensor, amount):
    i = cm.block_id(0) * 32 + cm.thread_id()
    if i < out.shape[0]:
        out[i] = source[i] + amount


def integers(*shape, dtype=np.float16, seed=0):
    """Small enough that products of them are exact."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def product(a, b):
    return np.asarray(a).astype(np.float64) @ np.asarray(b).astype(np.float64)


def call(function, *arguments):
    status, *values = function(*arguments)
    assert not status, status
    return values[0] if values else None


def current_context():
    return int(call(cu.cuCtxGetCurrent))


@contextlib.contextmanager
def primary_context(index=0):
    context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
    call(cu.cuCtxPushCurrent, context)
    try:
        yield int(context)
    finally:
        call(cu.cuCtxPopCurrent)


@contextlib.contextmanager
def pycuda_context(index=0):
    """One of the user's own, as `pycuda.autoinit` makes."""
    from pycuda import driver

    context = driver.Device(index).make_context()
    try:
        yield context
    finally:
        context.pop()
        context.detach()


@contextlib.contextmanager
def captured(stream):
    """Records the work on `stream`, and gives what replays it there."""
    graphs = []

    def replay():
        ready = call(cu.cuGraphInstantiate, graphs[0], 0)
        call(cu.cuGraphLaunch, ready, stream)
        call(cu.cuStreamSynchronize, stream)
        call(cu.cuGraphExecDestroy, ready)

    call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        yield replay
    finally:
        graphs.append(call(cu.cuStreamEndCapture, stream))


def overwrite(array, values):
    array = cm.Array.of(array)
    array.device.upload(array.address, values.ctypes.data, values.nbytes)


@contextlib.contextmanager
def side_stream(device):
    """A stream of the device's own binding that does not wait for the default one."""
    flag = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
    if device.name.startswith("pycuda"):
        from pycuda import driver

        with pycuda_context():
            yield driver.Stream(flag)
        return
    with primary_context():
        stream = call(cu.cuStreamCreate, flag)
        try:
            yield stream
        finally:
            call(cu.cuStreamDestroy, stream)

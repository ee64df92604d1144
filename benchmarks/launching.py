"""What a call costs beside its kernel: by each interface on the CPU, and with torch's CUDA tensors.

Run it as `python -m benchmarks.launching`. Without a GPU, CPU tensors pose as a GPU's on the tests'
stand-in driver, whose launch is made a native function that does nothing. The figures then have
coopmat and cuda-bindings in them, but not the driver's own time.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import importlib
import itertools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import coopmat as cm
import coopmat.torch as cmt
from coopmat.interop import torch as reading

CALLS, ROUNDS = 200, 100
IDLE = ["cuLaunchKernel", "cuLaunchKernelEx", "cuTensorMapEncodeTiled"]
IDLE += ["cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent"]

Calls = dict[str, Callable[[], object]]


@cm.kernel
def add(x: cm.Tensor, y: cm.Tensor, out: cm.Tensor) -> None:
    out[0, cm.thread_id()] = x[0, cm.thread_id()] + y[0, cm.thread_id()]


def idle_driver() -> Any:
    """Loads the stand-in. Its contexts all have the handle 0, which is then always current."""
    package = importlib.import_module("plugins.cuda_ptx.tests.driver.stand_in")
    driver = package.StandIn()
    nothing = ctypes.CDLL(None).pthread_mutexattr_destroy  # returns 0, and touches nothing
    for name in IDLE:
        driver.addresses[name] = ctypes.cast(nothing, ctypes.c_void_p).value
    package.callback_library.load(
        "libcuda.so.1", {"cuGetProcAddress_v2": driver.addresses["cuGetProcAddress"]}
    )
    atexit.register(setattr, driver, "exiting", True)
    return driver


def pose_as(index: int, driver: Any) -> None:
    """Makes coopmat take CPU tensors for those of that GPU of the stand-in."""
    context = importlib.import_module(f"{type(driver).__module__}.machine").Context(index)
    driver._context = lambda: context
    gpu: Any = cm.device(f"cuda:{index}")
    gpu.driver.context = type(gpu.driver.context)(0)
    gpu._wgmma_works = True  # no kernel runs, so none could pass that check
    place: Any = reading.Torch(torch.empty(0))
    place.on_host, place.device, place.stream = False, gpu, functools.partial(abs, 0)
    reading._PLACES[torch.device("cpu")] = place


def gpu_calls(device: str, size: int) -> Calls:
    a, b, out = (torch.ones(size, size, dtype=torch.float16, device=device) for _ in range(3))
    return {
        "a kernel with three tensors": lambda: add.launch(a, b, out),
        "cm.matmul": lambda: cm.matmul(a, b),
        "cm.matmul with out=": lambda: cm.matmul(a, b, out=out),
        "coopmat.torch.matmul": lambda: cmt.matmul(a, b),
    }


def numpy_calls() -> Calls:
    x, w, out = (np.ones(shape, np.float32) for shape in ((1, 32), (32, 16), (1, 16)))
    bias, tuned, factors = (
        np.ones(16, np.float32),
        cm.autotune(cm.matmul, quiet=True),
        itertools.count(0.5),
    )
    # More than a table of shortcuts holds, so that each is new whenever it comes.
    views = itertools.cycle([np.ones((1, 32 + gap), np.float32)[:, :32] for gap in range(1, 5000)])

    def biased(value: Any, row: Any, col: Any) -> Any:
        return value + bias[col]

    return {
        "numpy.matmul": lambda: np.matmul(x, w),
        "cm.matmul": lambda: cm.matmul(x, w),
        "cm.matmul with out=": lambda: cm.matmul(x, w, out=out),
        "cm.matmul with an epilogue": lambda: cm.matmul(x, w, epilogue=biased),
        "cm.matmul with a new alpha": lambda: cm.matmul(x, w, alpha=next(factors)),
        "cm.autotune(cm.matmul)": lambda: tuned(x, w),
        "a kernel with three arrays": lambda: add.launch(x, w, out),
        "cm.matmul with new strides": lambda: cm.matmul(next(views), w),
    }


def torch_calls() -> Calls:
    x, plain = torch.ones(1, 32), torch.nn.Linear(32, 16).requires_grad_(False)
    w, layer = torch.ones(32, 16), cmt.QuantizedLinear.from_linear(plain)
    parts = layer.weight_data, layer.weight_scales, layer.format
    operator = torch.ops.coopmat.matmul.default
    return {
        "torch.matmul": lambda: torch.matmul(x, w),
        "cm.matmul": lambda: cm.matmul(x, w),
        "coopmat.torch.matmul": lambda: cmt.matmul(x, w),
        "the same through the dispatcher": lambda: operator(x, w, None, 1.0, 1.0, None, None),
        "torch.nn.Linear": lambda: plain(x),
        "QuantizedLinear": lambda: layer(x),
        "coopmat.torch.quantized_matmul": lambda: cmt.quantized_matmul(x, *parts),
    }


def report(title: str, calls: Calls, settle: Callable[[], object] = tuple) -> None:
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            best[name] = min(best[name], timeit.timeit(call, number=CALLS) / CALLS)
            settle()
    print(title, *(f"{1e6 * time:7.2f} µs  {name}" for name, time in best.items()), sep="\n")


def main() -> None:
    calls = numpy_calls()
    cold = dict([calls.popitem()])  # apart, as it makes the table forget the others
    report("cpu, 1 x 32 x 16, NumPy's arrays", calls)
    report("the same, for the first time", cold)
    report("cpu, 1 x 32 x 16, torch's tensors", torch_calls())
    if torch.cuda.is_available():
        report(cm.device("cuda").description, gpu_calls("cuda", 64), torch.cuda.synchronize)
        return
    driver = idle_driver()
    for index, size in enumerate((256, 512)):  # sizes differ so that no shortcut serves both
        pose_as(index, driver)
        report(f"{cm.device(f'cuda:{index}').target}, without a driver", gpu_calls("cpu", size))


if __name__ == "__main__":
    main()

"""Ours and the peers. Each gets arrays that are on its device already, and an `out`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

import coopmat as cm
from benchmarks.cases import Inputs

OURS = "coopmat"


@dataclass(frozen=True)
class Ready:
    call: Callable[[], object]  # may return before the work ends
    wait: Callable[[], object]
    result: Callable[[], NDArray[Any]]
    starts_slowly: bool = True  # its first call may compile, tune or load a library


# It gives None for a case that it has no fast way to do.
Contender = Callable[[Inputs], Ready | None]
# Makes a peer's call from the torch tensors `(a, b, bias, out)`. Like ours, a plain call then runs
# no Python of the benchmark's, which would be a good part of a small one's time.
Bind = Callable[..., Callable[[], object]]


def ours(device: cm.Device, inputs: Inputs) -> Ready:
    case = inputs.case
    b: Any
    a, b = (
        device.array(x.T).T if name in case.transposed else device.array(x)
        for name, x in (("a", inputs.a), ("b", inputs.b))
    )
    if case.weights:
        parts = map(device.array, (inputs.weights.data, inputs.weights.scales))
        b = cm.Quantized.from_parts(case.weights, *parts, shape=inputs.weights.shape).T
    out = device.array(np.full(case.out_shape, -1, case.out_dtype.numpy))
    bias: Any = None if inputs.bias is None else device.array(inputs.bias)

    def bias_and_clamp(x: Any, row: Any, col: Any) -> Any:
        return cm.maximum(x + bias[col], 0)

    epilogue = bias_and_clamp if case.epilogue else None
    call = functools.partial(cm.matmul, a, b, out=out, epilogue=epilogue)
    return Ready(call, device.synchronize, out.numpy)


def numpy(inputs: Inputs) -> Ready | None:
    if inputs.case.dtype not in (cm.f32, cm.f64):
        return None  # it has no BLAS for the others
    a, b, bias = inputs.a, inputs.b, inputs.bias
    out = np.full(inputs.case.out_shape, -1, a.dtype)
    multiply = functools.partial(np.matmul, a, b, out)

    def with_epilogue(bias: NDArray[Any]) -> None:
        np.maximum(np.add(multiply(), bias, out=out), 0, out=out)

    call = multiply if bias is None else functools.partial(with_epilogue, bias)
    return Ready(call, lambda: None, lambda: out, starts_slowly=False)


def on_tensors(bind: Bind, place: str, inputs: Inputs) -> Ready:
    import torch

    case = inputs.case

    def tensor(array: NDArray[Any], dtype: cm.DType) -> Any:
        bits = torch.from_numpy(array.view(f"i{dtype.itemsize}"))  # torch cannot read NumPy's bf16
        return bits.to(place, copy=True).view(getattr(torch, dtype.numpy_name))

    a, b = tensor(inputs.a, case.dtype), tensor(inputs.b, case.dtype)
    bias = None if inputs.bias is None else tensor(inputs.bias, case.dtype)
    out = tensor(np.full(case.out_shape, -1, case.out_dtype.numpy), case.out_dtype)
    return Ready(
        bind(a, b, bias, out),
        (lambda: None) if place == "cpu" else functools.partial(torch.cuda.synchronize, place),
        lambda: out.cpu().view(torch.uint8).numpy().view(case.out_dtype.numpy),
        starts_slowly=place != "cpu",
    )


def torch_call(a: Any, b: Any, bias: Any, out: Any) -> Callable[[], object]:
    import torch

    if bias is not None:
        return lambda: torch.addmm(bias, a, b, out=out).relu_()
    multiply: Any = torch._int_mm if a.dtype is torch.int8 else torch.matmul
    return functools.partial(multiply, a, b, out=out)


def lineup(device: cm.Device) -> tuple[dict[str, Contender], dict[str, Any]]:
    """Who runs on that device, and what a reader of the figures must know about them."""
    contenders: dict[str, Contender] = {OURS: functools.partial(ours, device)}
    facts: dict[str, Any] = {}
    kind, _, index = device.name.partition(":")

    def optional(name: str) -> Any:
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            facts[name] = f"absent: {error}"
            return None
        facts[name] = str(module.__version__)
        return module

    def add(name: str, bind: Bind, place: str) -> None:
        contenders[name] = functools.partial(on_tensors, bind, place)

    if kind == "cpu":
        contenders["numpy"] = numpy
        facts["threads"], facts["numpy"] = device.workers, np.__version__
        if torch := optional("torch"):
            torch.set_num_threads(device.workers)
            add("torch", torch_call, "cpu")
        threadpoolctl.threadpool_limits(device.workers)
        facts["blas"] = [
            "{internal_api} {version}, {architecture} kernel, {num_threads} threads".format(
                **{"architecture": "unnamed", **pool}
            )
            for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "blas"
        ]
    elif kind in ("cuda", "pycuda", "hip") and (torch := optional("torch")):
        if not torch.cuda.is_available():
            facts["torch"] += ", which finds no GPU"
            return contenders, facts
        torch.cuda.set_device(int(index))
        # Like us, the peers sum in f32 throughout.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        add("torch", torch_call, f"cuda:{index}")
        facts["attention"] = "in 16 bits torch is held to FlashAttention-2, without cuDNN's kernel"
        if optional("triton"):
            from benchmarks import triton_matmul

            add(
                "triton",
                functools.partial(functools.partial, triton_matmul.multiply),
                f"cuda:{index}",
            )
    return contenders, facts

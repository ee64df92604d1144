"""`cm.matmul` in all its forms."""

from __future__ import annotations

import dataclasses
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import coopmat as cm
from benchmarks import timing
from benchmarks.contenders import OURS
from benchmarks.sweep import quantizing
from benchmarks.sweep.drawing import (
    INTERFACES,
    OPERATORS,
    Call,
    extent,
    given,
    laid_out,
    noise,
    tensor,
)
from coopmat import testing

_TYPES = {cm.f32: 8, cm.bf16: 5, cm.f16: 2, cm.f64: 2, cm.i8: 2, cm.i32: 0.5, cm.e4m3: 0.5}
_LAYOUTS = {"": 6, ".T": 3, "[::2]": 1}
_MOST_OPERATIONS, _MOST_CELLS = 10**10, 3 * 10**7
_PROBE_OPERATIONS, _LONGEST_CALL = 10**7, 0.1

_ONE, _TINY, _FEW, _USUAL, _LONG = (1, 1), (1, 16), (2, 32), (64, 2048), (10_000, 50_000)
_SHAPES = {  # the ranges of the batch, and of m, n and k in any order
    "tiny": (_ONE, _TINY, _TINY, _TINY),
    "small": (_ONE, (16, 256), (16, 256), (16, 256)),
    "usual": (_ONE, _USUAL, _USUAL, _USUAL),
    "thin": (_ONE, _FEW, _USUAL, (256, 8192)),
    "narrow": (_ONE, _FEW, _FEW, (256, 50_000)),
    "vector": (_ONE, _ONE, (1, 8192), (16, 8192)),
    "long": (_ONE, _LONG, (16, 1024), (16, 1024)),
    "batched": ((2, 256), (1, 256), (16, 256), (16, 256)),
    "many": ((256, 20_000), (1, 32), (2, 32), (2, 32)),
}
# The outputs and inputs of each layer of a small language model.
_LAYERS = [(576, 576), (192, 576), (1536, 576), (576, 1536), (49152, 576)]


@dataclass(frozen=True)
class Product:
    kind: str
    dtype: cm.DType
    batch: int
    m: int
    n: int
    k: int
    layouts: tuple[str, str] = ("", "")
    extra: str = ""  # "c", "epilogue" (a bias, then a clamp at zero), or the format of b
    interface: str = "numpy"
    allocates: bool = False  # nobody is given an `out`

    def __str__(self) -> str:
        sizes = "x".join(map(str, (self.batch, self.m, self.n, self.k)[self.batch == 1 :]))
        views = [name + layout for name, layout in zip("ab", self.layouts) if layout]
        words = self.kind, self.dtype, sizes, *views, self.extra, self.interface
        return " ".join(str(word) for word in (*words, "out" * (not self.allocates)) if word)

    @property
    def group(self) -> str:
        return "quantised matmul" if self.extra in quantizing.FORMATS else f"matmul, {self.kind}"

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def prepare(self, device: cm.Device) -> tuple[dict[str, Call], Callable[[Any], None]]:
        arrays = _Arrays(self)
        calls = {OURS: _ours(arrays, device)}
        for name, peer in (("numpy", _numpy), ("torch", _torch)):
            if not self._is_hopeless(peer) and (call := peer(arrays)):
                calls[name] = call
        return calls, arrays.check

    def _is_hopeless(self, peer: Callable[[_Arrays], Call | None]) -> bool:
        """For some types a peer has only plain loops. A smaller case shows how long they take."""
        if self.dtype in (cm.f32, cm.f64, cm.bf16) or self.operations <= _PROBE_OPERATIONS:
            return False
        probe = self
        while probe.operations > _PROBE_OPERATIONS:
            axis = max(("batch", "m", "n", "k"), key=vars(probe).__getitem__)
            probe = dataclasses.replace(probe, **{axis: getattr(probe, axis) // 2})
        call = peer(_Arrays(probe))
        return not call or timing.outlasts(call, _LONGEST_CALL * probe.operations / self.operations)


def draw_product(draw: random.Random) -> Product:
    def weighted(weights: dict[Any, Any]) -> Any:
        return draw.choices(list(weights), list(weights.values()))[0]

    kind = weighted(dict.fromkeys(_SHAPES, 1) | {"model": 2.5})
    if kind == "model":
        batch, m, (n, k) = 1, extent(draw, 1, 128), draw.choice(_LAYERS)
        dtype, layouts = draw.choice([cm.f32, cm.bf16]), ("", ".T")
        extra = draw.choice(["", "", "mxfp4"])
    else:
        while True:
            batches, *ranges = _SHAPES[kind]
            batch, m, n, k = (extent(draw, *x) for x in (batches, *draw.sample(ranges, 3)))
            cells = batch * (m * k + k * n + m * n)
            if 2 * batch * m * n * k <= _MOST_OPERATIONS and cells <= _MOST_CELLS:
                break
        dtype, layouts = weighted(_TYPES), (weighted(_LAYOUTS), weighted(_LAYOUTS))
        extra = weighted({"": 6, "c": 1, "epilogue": 1, draw.choice(quantizing.FORMATS): 1.5})
        if extra in quantizing.FORMATS:
            dtype, layouts = draw.choice([cm.f32, cm.bf16]), ("", ".T")
    how = draw.choice(INTERFACES), draw.random() < 0.5
    is_layer = extra in quantizing.FORMATS and batch == 1 and (n > 1 or kind != "vector")
    if (extra in ("", "c") or is_layer) and draw.random() < 0.2:
        how = OPERATORS, True
    return Product(kind, dtype, batch, m, n, k, layouts, extra, *how)


class _Arrays:
    """Small whole numbers, which every type and format holds, so the result is exact."""

    def __init__(self, case: Product) -> None:
        self.case, dtype = case, case.dtype
        self.out_dtype = dtype if dtype.bits >= 16 else cm.f32 if dtype.is_float else cm.i32
        batch = (case.batch,) * (case.batch > 1)
        rows = (case.m,) * (case.m > 1 or case.kind != "vector")
        cols = (case.n,) * (case.n > 1 or case.kind != "vector" or case.extra not in ("", "c"))
        self.out_shape = (*batch, *rows, *cols)

        def cells(shape: tuple[int, ...], dtype: cm.DType, seed: int) -> NDArray[Any]:
            return noise(shape, np.array([-2, -1, 1, 2]).astype(dtype.numpy), seed)

        self.a = laid_out(cells((*batch, *rows, case.k), dtype, 1), case.layouts[0])
        self.b = laid_out(cells((*batch, case.k, *cols), dtype, 2), case.layouts[1])
        added = {"c": self.out_shape, "epilogue": cols}.get(case.extra)
        self.added = None if added is None else cells(added, self.out_dtype, 3)

    def out(self, interface: str) -> Any:
        if self.case.allocates or not self.out_shape:
            return None
        return given(np.full(self.out_shape, -1, self.out_dtype.numpy), interface)

    def check(self, result: Any) -> None:
        expected = self.a.astype(np.float32) @ self.b.astype(np.float32)
        if self.added is not None:
            expected = expected + self.added.astype(np.float32)
        expected = np.maximum(expected, 0) if self.case.extra == "epilogue" else expected
        # NVFP4's overall scale is no power of two. A wrong product is off by at least 1.
        slack = 2.0**-7 * np.abs(expected) if self.case.extra == "nvfp4" else 0
        testing.assert_within(result, np.asarray(expected).astype(self.out_dtype.numpy), slack)


def _ours(arrays: _Arrays, device: cm.Device) -> Call:
    case = arrays.case
    a, b = given(arrays.a, case.interface), given(arrays.b, case.interface)
    added: Any = None if arrays.added is None else given(arrays.added, case.interface)
    if case.extra in quantizing.FORMATS:
        b = cm.quantize(b.mT, case.extra).mT
    if case.interface == OPERATORS:
        import coopmat.torch as cmt

        if case.extra in quantizing.FORMATS:
            parts = b.data, b.scales, b.format
            return functools.partial(cmt.quantized_matmul, a, *parts, global_scale=b.global_scale)
        return functools.partial(cmt.matmul, a, b, **({} if added is None else {"c": added}))

    def bias_and_clamp(x: Any, row: Any, col: Any) -> Any:
        return cm.maximum(x + added[col], 0)

    options = {
        "out": arrays.out(case.interface),
        "c": added if case.extra == "c" else None,
        "epilogue": bias_and_clamp if case.extra == "epilogue" else None,
        "device": None if device is cm.device() else device,
    }
    return functools.partial(cm.matmul, a, b, **{k: x for k, x in options.items() if x is not None})


def _numpy(arrays: _Arrays) -> Call | None:
    case, a, b, added, out = arrays.case, arrays.a, arrays.b, arrays.added, arrays.out("numpy")
    if case.dtype in (cm.bf16, cm.e4m3):
        return None
    options = {"dtype": np.int32} if case.dtype is cm.i8 else {}
    multiply = functools.partial(np.matmul, a, b, out, **options)
    if added is None:
        return multiply

    def call() -> Any:
        result = multiply()
        result += added
        return np.maximum(result, 0, out=result) if case.extra == "epilogue" else result

    return call


def _torch(arrays: _Arrays) -> Call | None:
    import torch

    case, a, b, out = arrays.case, tensor(arrays.a), tensor(arrays.b), arrays.out("torch")
    added = None if arrays.added is None else tensor(arrays.added)
    if case.dtype is cm.e4m3:  # it has no fast product of these, so it gets their values as bf16
        a, b, added, out = (None if x is None else x.bfloat16() for x in (a, b, added, out))
    if out is not None and a.ndim < b.ndim:  # for a vector, it would warn that it resizes `out`
        a, out = a[None], out[None]
    plain = a.ndim == b.ndim == 2
    multiply: Call
    if case.dtype is cm.i8:
        if not plain:
            return None
        multiply = functools.partial(torch._int_mm, a, b, out=out)
    elif added is not None and a.ndim == b.ndim > 1:
        fused = torch.addmm if plain else torch.baddbmm
        multiply, added = functools.partial(fused, added, a, b, out=out), None
    else:
        multiply = functools.partial(torch.matmul, a, b, out=out)
    if added is None and case.extra != "epilogue":
        return multiply

    def call() -> Any:
        result = multiply() if added is None else multiply().add_(added)
        return result.relu_() if case.extra == "epilogue" else result

    return call

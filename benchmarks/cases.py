"""What is multiplied, and how a result is checked."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import coopmat as cm
from coopmat import testing

TYPES = (cm.f16, cm.bf16, cm.f32, cm.f64, cm.i8)


@dataclass(frozen=True)
class Case:
    kind: str
    dtype: cm.DType
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()
    transposed: str = ""  # the operands that are column-major
    epilogue: bool = False  # add a bias to each column, then clamp at zero
    weights: str = ""  # our b is in this block-scaled format; the peers get its values in `dtype`

    def __str__(self) -> str:
        sizes = "x".join(map(str, (*self.batch, self.m, self.n, self.k)))
        return f"{self.kind} {self.dtype} {sizes}"

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k * int(np.prod(self.batch))

    @property
    def out_dtype(self) -> cm.DType:
        return self.dtype if self.dtype.is_float else cm.i32

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.batch, self.m, self.n)

    def shrunk(self, by: int) -> Case:
        """Smaller, with its odd extents still odd."""
        m, n, k = (x if x <= 16 else max(x // by, 16) | x & 1 for x in (self.m, self.n, self.k))
        batch = tuple(max(count // by, 2) for count in self.batch)
        return dataclasses.replace(self, m=m, n=n, k=k, batch=batch)


# What a GPU is judged by. The layers are those of a language model of 8 billion weights.
_LAYERS = ((6144, 4096), (14336, 4096), (4096, 14336))
ON_GPU = [
    *(Case("square", cm.bf16, side, side, side) for side in (4096, 8192)),
    *(Case("layer", cm.bf16, m, *x, transposed="b") for m in (128, 2048) for x in _LAYERS),
    Case("mxfp4", cm.bf16, 1, 16384, 8192, transposed="b", weights="mxfp4"),  # more than L2 holds
]


def cases(on_gpu: bool) -> list[Case]:
    sides = (1024, 2048, 4096) if on_gpu else (1024, 2048)
    found = [Case("square", dtype, side, side, side) for side in sides for dtype in TYPES]
    usual, side = (cm.f16, 4096) if on_gpu else (cm.f32, 1024)
    return [
        *found,
        Case("launch", usual, 16, 16, 16),
        Case("small", usual, 64, 64, 64),
        Case("small", usual, 128, 128, 128),
        Case("small", usual, 256, 256, 256),
        Case("odd", usual, 1023, 1025, 1027),
        Case("thin", usual, 1, 4096, 4096),
        Case("thin", usual, 16, 4096, 4096),
        Case("thin", usual, 4096, 16, 4096),
        Case("thin", usual, 2048, 2048, 32),
        Case("thin", usual, 64, 64, 8192),
        Case("a.T", usual, side, side, side, transposed="a"),
        Case("b.T", usual, side, side, side, transposed="b"),
        Case("b.T", cm.bf16, 1, 4096, 4096, transposed="b"),
        Case("b.T", cm.bf16, 16, 1536, 576, transposed="b"),
        Case("b.T", cm.bf16, 128, 1536, 576, transposed="b"),
        Case("mxfp4", cm.bf16, 1, 8192, 8192, transposed="b", weights="mxfp4"),
        Case("mxfp4", cm.bf16, 4, 8192, 8192, transposed="b", weights="mxfp4"),
        Case("mxfp4", cm.bf16, 128, 1536, 576, transposed="b", weights="mxfp4"),
        Case("batched", usual, 128, 128, 128, batch=(64,)),
        Case("epilogue", usual, side, side, side, epilogue=True),
    ]


class Inputs:
    """A case's arrays on the host: whole numbers whose product is exact, or random ones."""

    def __init__(self, case: Case, exact: bool) -> None:
        self.case, self.exact = case, exact
        random = np.random.default_rng(0)
        self.bias: NDArray[Any] | None = None
        if exact or case.dtype.is_integer:
            a, b, _ = testing.exact_inputs(
                case.m, case.n, case.k, case.dtype, batch=case.batch, seed=int(exact)
            )
        else:
            a, b = (
                random.standard_normal((*case.batch, *shape), np.float32).astype(case.dtype.numpy)
                for shape in ((case.m, case.k), (case.k, case.n))
            )
        if case.weights:  # rounded, so that all multiply the same numbers
            self.weights = cm.quantize(np.ascontiguousarray(b.T), case.weights)
            b = self.weights.dequantize().astype(case.dtype.numpy).T
        if case.epilogue:
            # The first row's product is a typical one, so about half of the cells are clamped.
            self.bias = (-testing.reference(a[0], b)).astype(case.dtype.numpy)
        self.a, self.b = (
            np.ascontiguousarray(x.mT).mT if name in case.transposed else x
            for name, x in (("a", a), ("b", b))
        )
        self._bounds: dict[cm.Target | None, Any] = {}

    @cached_property
    def expected(self) -> NDArray[Any]:
        result = testing.reference(self.a, self.b, c=self.bias)
        return np.maximum(result, 0) if self.case.epilogue else result

    def check(self, result: NDArray[Any], target: cm.Target | None) -> None:
        """Raises `AssertionError`. Without a target, the bound is for an unknown unit."""
        if self.exact:
            testing.assert_within(result, self.expected.astype(result.dtype), 0)
            return
        if target not in self._bounds:  # clamping makes no error larger
            self._bounds[target] = testing.error_bound(self.a, self.b, c=self.bias, target=target)
        testing.assert_within(result, self.expected, self._bounds[target])

    def rms_error(self, result: NDArray[Any]) -> float:
        return float(np.sqrt(np.mean((result.astype(np.float64) - self.expected) ** 2)))

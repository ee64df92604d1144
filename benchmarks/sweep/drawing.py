"""What the kinds of case share: their extents, and their arrays for each interface."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import coopmat as cm

Call = Callable[[], Any]
INTERFACES = ("numpy", "torch")
OPERATORS = "coopmat.torch"  # one more, for the calls that it has


class Drawn(Protocol):
    @property
    def group(self) -> str: ...

    @property
    def interface(self) -> str: ...

    @property
    def operations(self) -> int: ...

    def prepare(self, device: cm.Device) -> tuple[dict[str, Call], Callable[[Any], None]]:
        """Each contender's call, and what raises `AssertionError` if our result is wrong."""


def extent(draw: random.Random, low: int, high: int) -> int:
    """Even on a logarithmic scale. A third are powers of two, and a third multiples of 16."""
    size = math.exp(draw.uniform(math.log(low), math.log(high + 1)))
    rounded = draw.choice([int(size), 1 << round(math.log2(size)), round(size / 16) * 16])
    return rounded if low <= rounded <= high else int(size)


def noise(shape: tuple[int, ...], values: NDArray[Any], seed: int) -> NDArray[Any]:
    """Cells chosen at random from at most 256 values, which is quick for any type."""
    return np.asarray(values[np.random.default_rng(seed).integers(0, len(values), shape, np.uint8)])


def normal(shape: tuple[int, ...], dtype: cm.DType, seed: int) -> NDArray[Any]:
    return noise(shape, np.random.default_rng(0).standard_normal(256).astype(dtype.numpy), seed)


def laid_out(array: NDArray[Any], layout: str) -> NDArray[Any]:
    """The same values: by columns (".T"), in every second cell ("[::2]"), or by rows ("")."""
    if layout == ".T" and array.ndim > 1:
        return np.ascontiguousarray(array.mT).mT
    return np.repeat(array, 2, -1)[..., ::2] if layout == "[::2]" else array


def tensor(array: NDArray[Any]) -> Any:
    """A copy with the same strides, in memory that torch has allocated."""
    import torch

    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # torch cannot read NumPy's bf16
    copy = torch.empty_strided(bits.shape, bits.stride(), dtype=bits.dtype).copy_(bits)
    return copy.view(getattr(torch, array.dtype.name))


def given(array: NDArray[Any], interface: str) -> Any:
    return array if interface == "numpy" else tensor(array)

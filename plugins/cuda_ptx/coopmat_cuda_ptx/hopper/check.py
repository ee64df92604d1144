"""Small exact cases, which a device must get right before this path is used on it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import coopmat as cm
from coopmat_cuda_ptx.hopper.patience import has_named_barriers

MOST_BLOCKS = 2  # of a launch on trial, so that each goes on from one tile to another

_GAP = 16  # bytes before each array, where a thread that gives up leaves its mark
_TILE = cm.Shape(128, 128, 64)


@dataclass(frozen=True)
class Trial:
    device: cm.Device
    stream: int
    # Lends a copy of an array in the device's memory, by its address, and copies it back.
    mirrored: Callable[[Any], contextlib.AbstractContextManager[int]]

    def failure(
        self, what: str, inputs: list[NDArray[Any]], expected: NDArray[Any], run: Callable[..., Any]
    ) -> str | None:
        """What went wrong, if anything, as `run` is given the inputs and then an f16 result."""
        arrays = [*inputs, np.full(expected.shape, np.nan, np.float16)]
        parts = [bytes(_GAP) + x.tobytes() + bytes(-x.nbytes % _GAP) for x in arrays]
        data = np.frombuffer(b"".join(parts), np.uint8).copy()
        starts = np.cumsum([_GAP, *map(len, parts[:-1])]).tolist()
        with self.mirrored(data) as address:
            run(*(self._there(x, address + at) for x, at in zip(arrays, starts)))
        if data[starts[-1] - _GAP : starts[-1]].any():
            return f"a wait in {what} did not end"
        found = data[starts[-1] :].view(np.float16)[: expected.size]
        wrong = int((found != expected.ravel()).sum())
        return f"{wrong:,} of {expected.size:,} cells of {what} were wrong" if wrong else None

    def launch(self, kernel: cm.Kernel, *arguments: Any) -> None:
        kernel.launch(
            *arguments, grid=MOST_BLOCKS, warps=8, stages=2, device=self.device, stream=self.stream
        )

    def _there(self, array: NDArray[Any], address: int) -> cm.Array:
        like = cm.Array.of(array)
        return cm.Array(
            address, like.shape, like.strides, like.dtype, None, self.device, on_host=False
        )


@cm.kernel
def first_use(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor, out: cm.Tensor) -> None:
    """`out = a @ b + 2 * c @ d`."""
    for i, j in cm.tiles(out.shape, _TILE):
        acc, k = cm.Fragment.full(cm.Role.ACC, _TILE, 0, cm.f32), 0
        for a_tile, b_tile in cm.pipeline(a[i:, :], b[:, j:], tile=_TILE):
            cm.block_mma(a_tile, b_tile, acc)
        for c_tile, d_tile in cm.pipeline(c[i:, :], d[:, j:], tile=_TILE):
            cm.block_mma(c_tile, d_tile, acc)
            cm.block_mma(cm.Fragment.load(cm.Role.A, _TILE, c[i:, k:]), d_tile, acc)
            k += _TILE.k
        cm.store(out[i:, j:], acc)


def products(trial: Trial) -> str | None:
    """A ring that wraps around, blocks in a pair that shares a tile and alone, operands that lie
    both ways, an A from registers, ragged edges, traded registers and a store by TMA."""
    random, n, k = np.random.default_rng(0), 144, 144

    def run(a: cm.Array, b: cm.Array, c: cm.Array, d: cm.Array, out: cm.Array) -> None:
        trial.launch(first_use, a, b, c.T, d.T, out)

    for m in (240, 16):  # only an even number of rows of tiles makes a cluster
        shapes = (m, k), (k, n), (k, m), (n, k)
        a, b, c, d = inputs = [random.integers(-2, 3, x).astype(np.float16) for x in shapes]
        expected = np.float32(a) @ b + 2 * np.float32(c.T) @ d.T  # below 2048: exact in f16
        if cause := trial.failure("a small product", inputs, expected, run):
            return cause
    return None


def attention(trial: Trial) -> str | None:
    """Warpgroups that take turns, queries in shared memory, two rings, and a tile cut short.

    Each query scores 0 with the four keys of its kind and far less with the rest, so that its
    result is exactly the mean of four whole numbers.
    """
    random, heads, queries, keys, size = np.random.default_rng(0), 2, 248, 200, _TILE.k
    of_keys = random.permutation(keys) // 4
    of_queries = random.integers(0, keys // 4, (1, heads, queries))
    one_hot = np.eye(size, dtype=np.float16)
    k, v = np.full((2, 1, heads, keys + 8, size), np.nan, np.float16)
    k[:, :, :keys], v[:, :, :keys] = one_hot[of_keys], random.integers(-8, 9, (heads, keys, size))
    expected = (of_queries[..., None] == of_keys) @ np.float32(v[:, :, :keys]) / 4

    def run(q: cm.Array, k: cm.Array, v: cm.Array, lengths: cm.Array, out: cm.Array) -> None:
        where: dict[str, Any] = {"device": trial.device, "stream": trial.stream}
        schedule = cm.Schedule(_TILE, warps=8, stages=2, splits=1)
        cm.attention(q, k, v, kv_lengths=lengths, out=out, schedule=schedule, **where)

    inputs = [2048 * (one_hot[of_queries] - 1), k, v, np.array([keys], np.int32)]
    return trial.failure("a small attention", inputs, expected, run)


@cm.kernel
def first_use_of_type(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, dtype: cm.Const) -> None:
    tile = cm.Shape(_TILE.m, _TILE.n, 128 // dtype.itemsize)
    for i, j in cm.tiles(out.shape, tile):
        acc = cm.Fragment.full(cm.Role.ACC, tile, 0, cm.i32 if dtype.is_integer else cm.f32)
        for a_tile, b_tile in cm.pipeline(a[i:, :], b[:, j:], tile=tile):
            cm.block_mma(a_tile, b_tile, acc, dtype)
        cm.store(out[i:, j:], acc)


def _of_type(dtype: cm.DType, trial: Trial) -> str | None:
    """The other widths have tensor maps and instructions of their own, and fp8 its own sums."""
    random = np.random.default_rng(0)
    a, w = (random.integers(-2, 3, (lines, 272)) for lines in (144, 48))

    def run(a: cm.Array, w: cm.Array, out: cm.Array) -> None:
        trial.launch(first_use_of_type, a, w.T, out, dtype)

    inputs = [x.astype(np.float32 if dtype is cm.tf32 else dtype.numpy) for x in (a, w)]
    return trial.failure(f"a small {dtype} product", inputs, a @ w.T, run)


Check = Callable[[Trial], str | None]
_BY_TYPES: dict[str, Check] = {
    rf"wgmma\S*\.{spelling} ": functools.partial(_of_type, dtype)
    for spelling, dtype in (("tf32", cm.tf32), (r"e\dm\d", cm.e4m3), ("[su]8", cm.i8))
}


def needed(source: str) -> list[Check]:
    """Those that have what this kernel has."""
    typed = [check for pattern, check in _BY_TYPES.items() if re.search(pattern, source)]
    return [products, *typed, *[attention] * has_named_barriers(source)]

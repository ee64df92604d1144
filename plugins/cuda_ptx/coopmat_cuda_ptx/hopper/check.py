"""Small exact cases, which a device must get right before this path is used on it."""

from __future__ import annotations

import contextlib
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
        where: dict[str, Any] = {"device": trial.device, "stream": trial.stream}
        first_use.launch(a, b, c.T, d.T, out, grid=MOST_BLOCKS, warps=8, stages=2, **where)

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


Check = Callable[[Trial], str | None]


def needed(source: str) -> list[Check]:
    """Those that have what this kernel has."""
    return [products, attention] if has_named_barriers(source) else [products]

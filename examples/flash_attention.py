"""Causal flash attention in one kernel, for any target.

Run `python examples/flash_attention.py [DEVICE]`, with a device such as cpu or emu:sm_80.
"""

import math
import sys
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import Fragment, Role

QUERIES, KEYS, SIZE = 64, 32, 32  # of one step


@cm.kernel
def flash(q: cm.Tensor, k: cm.Tensor, v: cm.Tensor, out: cm.Tensor) -> None:
    """On `[heads, length, SIZE]`. The matrix of scores never exists: only a tile at a time."""
    scoring, mixing = cm.Shape(QUERIES, KEYS, SIZE), cm.Shape(QUERIES, SIZE, KEYS)
    each_row = cm.Shape(QUERIES, 1, 1)

    def scaled_and_masked(x: Any, row: Any, col: Any) -> Any:
        return cm.where(start + col <= top + row, x / math.sqrt(SIZE), -math.inf)

    for head, top, _ in cm.tiles(out.shape, (QUERIES, SIZE)):
        query = Fragment.load(Role.A, scoring, q[head, top:])
        acc = Fragment.full(Role.ACC, mixing, 0, cm.f32)
        largest = Fragment.full(Role.ACC, each_row, -math.inf, cm.f32)
        total = Fragment.full(Role.ACC, each_row, 0, cm.f32)

        start, end = 0, top + QUERIES  # no query of this tile sees a later key
        keys, values = k[head, :end], v[head, :end]
        for k_tile, v_tile in cm.pipeline(keys.T, values, tile=cm.Shape(SIZE, SIZE, KEYS)):
            scores = Fragment.full(Role.ACC, scoring, 0, cm.f32)
            cm.block_mma(query, k_tile, scores)
            scores = scores.map(scaled_and_masked)

            # What was summed so far fades by as much as the row's maximum has grown.
            new_largest = cm.row_max(scores, seed=largest)
            fade = cm.exp_difference(largest, new_largest)
            weights = cm.exp_difference(scores, new_largest)
            largest, total = new_largest, total * fade + cm.row_sum(weights)
            acc *= fade
            cm.block_mma(cm.cast(weights, v.dtype), v_tile, acc)
            start += KEYS

        cm.store(out[head, top:], acc / total)


def main(device: str | None = None) -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 150, SIZE)).astype(np.float16)
    out = np.empty(q.shape, np.float32)
    grid = cm.tile_count(out.shape, (QUERIES, SIZE))
    flash.launch(q, k, v, out, grid=grid, warps=4, device=device)

    scores = q.astype(np.float64) @ k.swapaxes(1, 2) / math.sqrt(SIZE)
    weights = np.tril(np.exp(scores))
    expected = weights @ v / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(out, expected, atol=2e-3)
    print(f"right: the largest error is {np.abs(out - expected).max():.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])

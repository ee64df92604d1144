"""Causal flash attention: two products with a softmax between them, in one kernel.

The rows' maxima and sums are fragments of one column, which broadcast as in NumPy. The weights go
from the first product into the second without leaving the registers.
"""

import math
from typing import Any

import numpy as np
from ladder import chosen_device, extents, report

import coopmat as cm
from coopmat import Fragment, Role, testing

SIZE = 32  # of a head


@cm.kernel
def flash(q: cm.Tensor, k: cm.Tensor, v: cm.Tensor, out: cm.Tensor, step: cm.Const) -> None:
    """On `[heads, length, SIZE]`. The matrix of scores never exists: only a tile at a time."""
    rows, cols = step  # queries and keys
    scoring, mixing = cm.Shape(rows, cols, SIZE), cm.Shape(rows, SIZE, cols)
    each_row = cm.Shape(rows, 1, 1)

    def scaled_and_masked(x: Any, row: Any, col: Any) -> Any:
        return cm.where(start + col <= top + row, x / math.sqrt(SIZE), -math.inf)

    for head, top, _ in cm.tiles(out.shape, (rows, SIZE)):
        query = Fragment.load(Role.A, scoring, q[head, top:])
        acc = Fragment.full(Role.ACC, mixing, 0, cm.f32)
        largest = Fragment.full(Role.ACC, each_row, -math.inf, cm.f32)
        total = Fragment.full(Role.ACC, each_row, 0, cm.f32)

        start, end = 0, top + rows  # no query of this tile sees a later key
        keys, values = k[head, :end], v[head, :end]
        for k_tile, v_tile in cm.pipeline(keys.T, values, tile=cm.Shape(SIZE, SIZE, cols)):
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
            start += cols

        cm.store(out[head, top:], acc / total)


def main(device: cm.Device) -> None:
    heads, length = 2, extents(device)[0]
    inputs = np.random.default_rng(0).standard_normal((3, heads, length, SIZE)).astype(np.float16)
    q, k, v = map(device.array, inputs)
    out = device.empty(q.shape, cm.f32)
    step = (32, 16) if device.evidence == "software driver" else (64, 32)  # it compiles slowly
    grid = cm.tile_count(out.shape, (step[0], SIZE))

    def launch() -> None:
        flash.launch(q, k, v, out, step, grid=grid, warps=4, device=device)

    launch()
    expected = testing.attention_reference(*inputs[:, None], causal=True)
    testing.assert_within(out, expected.out[0], expected.out_bound[0])
    report(device, launch, 2 * heads * length * length * SIZE)  # two products, half of each


if __name__ == "__main__":
    main(chosen_device(__doc__))

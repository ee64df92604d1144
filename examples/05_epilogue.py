"""An epilogue adds a bias and applies an activation, while the sums are still in registers.

It is a function of a cell's value and position, so it needs no knowledge of which lane holds what.
The activation is a `cm.Const`: an argument that is known at compile time, and may be anything.
"""

from typing import Any

import numpy as np
from ladder import chosen_device, extents, report

import coopmat as cm
from coopmat import Fragment, Role, testing

TILE = cm.Shape(32, 32, 16)


@cm.kernel
def linear(x: cm.Tensor, w: cm.Tensor, bias: cm.Tensor, out: cm.Tensor, activate: cm.Const) -> None:
    """`activate(x @ w.T + bias)`, as in a layer of a network."""
    top, left = cm.block_id(0) * TILE.m, cm.block_id(1) * TILE.n
    acc = Fragment.full(Role.ACC, TILE, 0, cm.f32)
    for k in range(0, x.shape[1], TILE.k):
        lhs = Fragment.load(Role.A, TILE, x[top:, k:])
        rhs = Fragment.load(Role.B, TILE, w[left:, k:].T)
        cm.execute(lhs, rhs, acc)

    # It sees only the cells that are stored. `row` and `col` count from the fragment's corner.
    def finish(total: Any, row: Any, col: Any) -> Any:
        return activate(total + bias[left + col])

    cm.store(out[top:, left:], acc, epilogue=finish)  # then it is rounded to the type of `out`


def relu(x: Any) -> Any:
    return cm.maximum(x, 0)


def main(device: cm.Device) -> None:
    m, n, k = extents(device)
    x, columns, _ = testing.exact_inputs(m, n, k, cm.f16)
    sums = testing.reference(x, columns)
    bias = -np.median(sums, axis=0).round().astype(np.float32)  # half of the cells become negative
    arrays = [device.array(array) for array in (x, columns.T.copy(), bias)]
    out = device.empty((m, n), cm.f16)
    grid = cm.cdiv(m, TILE.m), cm.cdiv(n, TILE.n)

    def launch() -> None:
        linear.launch(*arrays, out, relu, grid=grid, device=device)

    launch()
    np.testing.assert_array_equal(out.numpy(), np.maximum(sums + bias, 0).astype(np.float16))
    report(device, launch, 2 * m * n * k)


if __name__ == "__main__":
    main(chosen_device(__doc__))

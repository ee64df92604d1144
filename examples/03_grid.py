"""A grid of blocks covers a result of any size, with one tile for each block.

This is a whole matmul, but a slow one: each block fetches its own operands from global memory.
"""

from ladder import chosen_device, extents, report

import coopmat as cm
from coopmat import Fragment, Role, testing

TILE = cm.Shape(32, 32, 16)  # larger than an instruction: coopmat covers it with several


@cm.kernel
def gridded(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor) -> None:
    top, left = cm.block_id(0) * TILE.m, cm.block_id(1) * TILE.n
    acc = Fragment.full(Role.ACC, TILE, 0, cm.f32)
    for k in range(0, a.shape[1], TILE.k):
        lhs = Fragment.load(Role.A, TILE, a[top:, k:])
        rhs = Fragment.load(Role.B, TILE, b[k:, left:])
        cm.execute(lhs, rhs, acc)
    cm.store(out[top:, left:], acc)


def main(device: cm.Device) -> None:
    m, n, k = extents(device)
    # A device's own arrays stay there between launches, so no copy is timed.
    a, b, _ = map(device.array, testing.exact_inputs(m, n, k, cm.f16))
    out = device.empty((m, n), cm.f32)

    def launch() -> None:
        gridded.launch(a, b, out, grid=(cm.cdiv(m, TILE.m), cm.cdiv(n, TILE.n)), device=device)

    launch()
    testing.assert_matmul_equal(out, a, b)
    report(device, launch, 2 * m * n * k)


if __name__ == "__main__":
    main(chosen_device(__doc__))

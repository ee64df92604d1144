"""`cm.tiles`, `cm.pipeline` and `cm.block_mma` do what example 4 did by hand, and do it better.

The source names no buffer, barrier or warp, so each target stages the tiles in its own way: with
asynchronous copies on NVIDIA, through registers on AMD, and as packed panels on a CPU.
`cm.matmul` is this kernel with batches and an epilogue.
"""

from ladder import chosen_device, extents, report

import coopmat as cm
from coopmat import Fragment, Role, testing

TILE = cm.Shape(64, 64, 32)


@cm.kernel
def pipelined(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor) -> None:
    for top, left in cm.tiles(out.shape, TILE):  # each tile runs once, whatever the grid
        acc = Fragment.full(Role.ACC, TILE, 0, cm.f32)  # the whole block holds this one
        for a_tile, b_tile in cm.pipeline(a[top:, :], b[:, left:], tile=TILE):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(out[top:, left:], acc)


def main(device: cm.Device) -> None:
    m, n, k = extents(device)
    a, b, _ = map(device.array, testing.exact_inputs(m, n, k, cm.f16))
    out = device.empty((m, n), cm.f32)

    def launch() -> None:
        pipelined.launch(a, b, out, grid=cm.tile_count((m, n), TILE), warps=4, device=device)

    launch()
    testing.assert_matmul_equal(out, a, b)
    report(device, launch, 2 * m * n * k)


if __name__ == "__main__":
    main(chosen_device(__doc__))

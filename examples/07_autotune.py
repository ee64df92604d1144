"""`cm.autotune` picks the tile by timing, since the best one depends on the device and the sizes.

The first launch tries each config on copies of the arrays, skips those that the device refuses,
and checks that the rest agree. The choice is kept on disk, so a second run of this script tries
nothing. On a simulator the times say nothing about a GPU.
"""

from typing import Any

from ladder import chosen_device, extents, report

import coopmat as cm
from coopmat import Fragment, Role, testing


# Lists stand for every combination. `warps` and `stages` are tuned like any compile-time argument.
@cm.autotune(configs={"tile": [cm.Shape(32, 32, 32), cm.Shape(64, 64, 64)], "warps": [4, 8]})
@cm.kernel
def gemm(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, tile: cm.Const) -> None:
    for top, left in cm.tiles(out.shape, tile):
        acc = Fragment.full(Role.ACC, tile, 0, cm.f32)
        for a_tile, b_tile in cm.pipeline(a[top:, :], b[:, left:], tile=tile):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(out[top:, left:], acc)


def main(device: cm.Device) -> None:
    m, n, k = extents(device)
    a, b, _ = map(device.array, testing.exact_inputs(m, n, k, cm.f16))
    out = device.empty((m, n), cm.f32)

    def grid(config: dict[str, Any]) -> Any:
        return cm.tile_count((m, n), config["tile"])

    def launch() -> None:
        gemm.launch(a, b, out, grid=grid, device=device)

    launch()
    testing.assert_matmul_equal(out, a, b)
    report(device, launch, 2 * m * n * k)
    print("with", gemm.choose(a, b, out, grid=grid, device=device))


if __name__ == "__main__":
    main(chosen_device(__doc__))

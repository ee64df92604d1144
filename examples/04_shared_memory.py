"""Four warps share their operands through shared memory.

All threads of a block copy a tile of A and one of B, and each warp multiplies a quarter of the
result. That halves what a GPU fetches. A CPU has caches for this, so there it only costs time.

Remove either barrier and run with `--device sim:generic`: the simulator names the race.
"""

from typing import Any

from ladder import chosen_device, extents, report

import coopmat as cm
from coopmat import Fragment, Role, testing

BLOCK, WARP = cm.Shape(64, 64, 16), cm.Shape(32, 32, 16)


def copy(tile: Any, view: cm.Tensor) -> None:
    """A helper is plain Python, and is inlined. Neighbouring threads take neighbouring cells."""
    rows, cols = tile.shape
    for cell in range(cm.thread_id(), rows * cols, cm.num_warps() * cm.warp_size()):
        row, col = cell // cols, cell % cols
        # Only fragments may hang over an edge. A single index must be in range.
        inside = row < view.shape[0] and col < view.shape[1]
        tile[row, col] = view[row, col] if inside else 0


@cm.kernel
def staged(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor) -> None:
    top, left = cm.block_id(0) * BLOCK.m, cm.block_id(1) * BLOCK.n
    down, across = cm.warp_id() // 2 * WARP.m, cm.warp_id() % 2 * WARP.n
    a_tile = cm.shared((BLOCK.m, BLOCK.k), a.dtype)
    b_tile = cm.shared((BLOCK.k, BLOCK.n), b.dtype)

    acc = Fragment.full(Role.ACC, WARP, 0, cm.f32)
    for k in range(0, a.shape[1], BLOCK.k):
        copy(a_tile, a[top:, k:])
        copy(b_tile, b[k:, left:])
        cm.barrier()  # the tiles are whole
        lhs = Fragment.load(Role.A, WARP, a_tile[down:])
        rhs = Fragment.load(Role.B, WARP, b_tile[:, across:])
        cm.execute(lhs, rhs, acc)
        cm.barrier()  # every warp has read them, so the next step may overwrite them
    cm.store(out[top + down :, left + across :], acc)


def main(device: cm.Device) -> None:
    m, n, k = extents(device)
    a, b, _ = map(device.array, testing.exact_inputs(m, n, k, cm.f16))
    out = device.empty((m, n), cm.f32)
    grid = cm.cdiv(m, BLOCK.m), cm.cdiv(n, BLOCK.n)

    def launch() -> None:
        staged.launch(a, b, out, grid=grid, warps=4, device=device)

    launch()
    testing.assert_matmul_equal(out, a, b)
    report(device, launch, 2 * m * n * k)


if __name__ == "__main__":
    main(chosen_device(__doc__))

"""Users' products, and a way to run them that says which path they took."""

import coopmat as cm
from coopmat import Fragment, Role

EMULATOR = "emu:sm_90a"


@cm.kernel
def gemm(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, tile: cm.Const, dtype: cm.Const = None):
    for *batch, i, j in cm.tiles(out.shape, tile):
        acc = Fragment.full(Role.ACC, tile, 0, cm.i32 if a.dtype.is_integer else cm.f32)
        for a_tile, b_tile in cm.pipeline(a[*batch, i:, :], b[*batch, :, j:], tile=tile):
            cm.block_mma(a_tile, b_tile, acc, dtype)
        cm.store(out[*batch, i:, j:], acc)


@cm.kernel
def from_fragment(
    a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, tile: cm.Const, dtype: cm.Const, steady: cm.Const
):
    acc, rows, k = Fragment.full(Role.ACC, tile, 0, out.dtype), Fragment.load(Role.A, tile, a), 0
    for a_tile, b_tile in cm.pipeline(a, b, tile=tile):
        cm.block_mma(rows if steady else Fragment.load(Role.A, tile, a[:, k:]), b_tile, acc, dtype)
        cm.block_mma(a_tile, b_tile, acc, dtype)
        k += tile.k
    cm.store(out, acc)


def run(kernel, *arguments, grid=4, device=EMULATOR, **options):
    """Launches, and gives the notes as one text."""
    kernel.launch(*arguments, grid=grid, device=device, **options)
    return "\n".join(kernel.compile(*arguments, target="sm_90a", **options).notes)

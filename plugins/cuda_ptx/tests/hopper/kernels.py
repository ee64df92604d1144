"""A user's product, and a way to run it that says which path it took."""

import coopmat as cm
from coopmat import Role

EMULATOR = "emu:sm_90a"


@cm.kernel
def gemm(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, tile: cm.Const, dtype: cm.Const = None):
    for *batch, i, j in cm.tiles(out.shape, tile):
        acc = cm.Fragment.full(Role.ACC, tile, 0, cm.i32 if a.dtype.is_integer else cm.f32)
        for a_tile, b_tile in cm.pipeline(a[*batch, i:, :], b[*batch, :, j:], tile=tile):
            cm.block_mma(a_tile, b_tile, acc, dtype)
        cm.store(out[*batch, i:, j:], acc)


def run(kernel, *arguments, grid=4, device=EMULATOR, **options):
    """Launches, and gives the notes as one text."""
    kernel.launch(*arguments, grid=grid, device=device, **options)
    return "\n".join(kernel.compile(*arguments, target="sm_90a", **options).notes)

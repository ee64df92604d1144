"""Small exact products, which a device must get right before this path is used on it.

They have what the library's kernels have: a ring that wraps around, blocks alone and in a pair that
shares a tile, operands that lie both ways, an A from registers, ragged edges, traded registers and
a store by TMA.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import coopmat as cm
from coopmat_cuda_ptx.hopper.ring import WAIT

PATIENCE = 1 << 22  # tries of a barrier by one thread, in all: about a tenth of a second

_M, _N, _K = 256, 144, 144
_PAIRED_ROWS = 240  # the rest go to a launch without a cluster
_TILE = cm.Shape(128, 128, 64)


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


def impatient(source: str) -> str:
    """The same PTX, but a thread that has waited too long leaves, with the result unwritten.

    A trap would end the context. So would reaching into a block that has gone: none leaves alone.
    """
    leave = ["barrier.cluster.arrive;", "barrier.cluster.wait;", "ret;"]
    source = source.replace("\tret;", "\t" + "\n\t".join(leave))
    source = source.replace("\n{\n", "\n{\n\t.reg .b32 %tries;\n\tmov.u32 %tries, 0;\n", 1)
    producer = source.find("setmaxnreg.dec")

    def counted(found: re.Match[str]) -> str:
        done, label = found[1], f"$patient_{found.start()}"
        lines = [
            f"setp.lt.u32 {done}, %tries, {PATIENCE};",
            f"@{done} bra {label};",
            *["wgmma.wait_group.sync.aligned 0;"] * (found.start() < producer),
            *leave,
            f"{label}:",
            found[0].replace("try_wait", "test_wait"),
            f"@!{done} add.u32 %tries, %tries, 1;",
        ]
        return "\n\t".join(lines)

    return re.sub(rf"{re.escape(WAIT)} (%\w+),.*;", counted, source)


def failure(
    device: cm.Device,
    stream: int,
    mirrored: Callable[[Any], contextlib.AbstractContextManager[int]],
) -> str | None:
    """What went wrong, if anything. `mirrored` lends a copy of an array in the device's memory."""
    shapes = (_M, _K), (_K, _N), (_K, _M), (_N, _K), (_M, _N)
    starts = np.cumsum([0, *(rows * cols for rows, cols in shapes)]).tolist()
    cells = np.random.default_rng(0).integers(-2, 3, starts[-1]).astype(np.float16)
    a, b, c, d, out = (cells[i:j].reshape(x) for i, j, x in zip(starts, starts[1:], shapes))
    c, d = c.T, d.T
    expected = a.astype(np.float32) @ b + 2 * c.astype(np.float32) @ d  # below 2048: exact in f16
    out[:] = np.nan
    with mirrored(cells) as address:

        def there(view: NDArray[Any]) -> cm.Array:
            at = address + view.ctypes.data - cells.ctypes.data
            strides = tuple(stride // view.itemsize for stride in view.strides)
            return cm.Array(at, view.shape, strides, cm.f16, None, device, on_host=False)

        for rows, grid in ((slice(_PAIRED_ROWS), 2), (slice(_PAIRED_ROWS, _M), 1)):
            arrays = map(there, (a[rows], b, c[rows], d, out[rows]))
            first_use.launch(*arrays, grid=grid, warps=8, stages=2, device=device, stream=stream)
    wrong = int((out != expected).sum())
    return f"{wrong:,} of {out.size:,} cells of a small product were wrong" if wrong else None

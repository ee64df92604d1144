"""One small exact product, which a device must get right before this path is used on it.

It has what the library's kernels have: a ring that wraps around, a pair of blocks that share a
tile, operands that lie both ways, ragged edges, traded registers and a store by TMA.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_cuda_ptx.hopper.ring import WAIT

PATIENCE = 1 << 22  # tries of a barrier by one thread, in all: about a tenth of a second

_M, _N, _K = 240, 144, 144
_TILE = cm.Shape(128, 128, 64)


@cm.kernel
def first_use(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor) -> None:
    for i, j in cm.tiles(out.shape, _TILE):
        acc = cm.Fragment.full(cm.Role.ACC, _TILE, 0, cm.f32)
        for a_tile, b_tile in cm.pipeline(a[i:, :], b[:, j:], tile=_TILE):
            cm.block_mma(a_tile, b_tile, acc)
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
    shapes = (_M, _K), (_K, _N), (_M, _N)
    starts = np.cumsum([0, *(rows * cols for rows, cols in shapes)]).tolist()
    cells = np.random.default_rng(0).integers(-3, 4, starts[-1]).astype(np.float16)
    a, b, out = (cells[i:j].reshape(shape) for i, j, shape in zip(starts, starts[1:], shapes))
    expected = a.astype(np.float32) @ b.astype(np.float32)  # all below 2048, so exact in f16
    out[:] = np.nan
    with mirrored(cells) as address:
        arrays = [
            cm.Array(address + 2 * start, shape, (shape[1], 1), cm.f16, None, device, on_host=False)
            for start, shape in zip(starts, shapes)
        ]
        first_use.launch(*arrays, grid=2, warps=8, stages=2, device=device, stream=stream)
    wrong = int((out != expected).sum())
    return f"{wrong:,} of {out.size:,} cells of a small product were wrong" if wrong else None

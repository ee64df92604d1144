"""Where WMMA and MFMA keep each cell.

The low bits of the lane always name the row of A, and the column of B and of the accumulator.
The families differ in how the other lane bits and the elements share out the other axis.
Who holds column 0 of the 16x16 f32 accumulator, as lane:element:

    row              0     1     2     3     4   ...    8   ...    15
    RDNA3, wave32   0:0  16:0   0:1  16:1   0:2  ...   0:4  ...  16:7
    RDNA4, wave32   0:0   0:1   0:2   0:3   0:4  ...  16:0  ...  16:7
    CDNA            0:0   0:1   0:2   0:3  16:0  ...  32:0  ...  48:3
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import coopmat as cm
from coopmat import Layout, Role
from coopmat.sdk import along, steps
from coopmat_amdgpu_llvm.chips import Chip


def _layout(
    axis: int, lines: int, length: int, by_lane: Sequence[int], padded: bool = False
) -> Layout:
    """The upper lane bits move `by_lane` along `axis`, and the elements make every other step."""
    moves = tuple(along(axis, distance) for distance in by_lane)
    own = tuple(step for step in steps(axis, 1, length) if step not in moves)
    return Layout(
        lane_bases=steps(1 - axis, 1, lines) + moves, element_bases=(None,) * padded + own
    )


@functools.cache
def operand(chip: Chip, role: Role, shape: cm.Shape, bits: int) -> Layout:
    if chip.family == "RDNA3":
        by_lane = [0, 0]  # every 16 lanes hold the whole matrix
    elif chip.family == "RDNA4" and bits == 16:
        by_lane = [4, 8]
    elif chip.family == "RDNA4":
        # The upper half of a wave64 takes over the second register, if there is one.
        by_lane = [shape.k // 2, shape.k // 4 if shape.k * bits > 64 else 0]
    else:
        # A lane's k are neighbours, but never more than 16 bytes of 8-bit values.
        run = min(shape.k * shape.m // 64, 16 if bits == 8 else 32)
        by_lane = [run, 2 * run]
    return _layout(int(role is Role.A), shape.m, shape.k, by_lane[: _upper_bits(chip, shape)])


@functools.cache
def accumulator(chip: Chip, shape: cm.Shape, bits: int) -> Layout:
    interleaved = chip.family == "RDNA3" or bits == 64
    by_lane = [1, 2] if interleaved else [8, 4] if chip.family == "RDNA4" else [4, 8]
    # RDNA3 gives a 16-bit cell a whole register, of which `opsel` chooses a half: ours is the low.
    padded = chip.family == "RDNA3" and bits == 16
    return _layout(0, shape.n, shape.m, by_lane[: _upper_bits(chip, shape)], padded)


def scales(role: Role, shape: cm.Shape) -> Layout:
    """One in each lane: the upper lane bits say which 32 values of k it is for."""
    count = shape.k // 32
    return _layout(int(role is Role.A), shape.m, count, [1, 2][: count // 2])


def _upper_bits(chip: Chip, shape: cm.Shape) -> int:
    return (chip.lanes // shape.m).bit_length() - 1

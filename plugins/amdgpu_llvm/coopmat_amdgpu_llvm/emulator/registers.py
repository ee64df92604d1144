"""Which lane holds each cell, and where in its registers, by AMD's formulas.

Each gives `(lane, position)`, where a position counts cells from the low end of the first register.
They share nothing with the table's layouts, which they check.
"""

from __future__ import annotations

from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emulator.values import Array


def operand(
    chip: Chip, size: int, depth: int, bits: int, line: Array, k: Array
) -> tuple[Array, Array]:
    """Of A[line, k], and of B[k, line]. On RDNA3, each further 16 lanes must hold a copy."""
    if chip.family == "RDNA3":
        return line + 0 * k, k + 0 * line
    if chip.family == "RDNA4":
        # Cells fill 64 bits of a lane, or half of k, then go on 16 lanes further up.
        run, in_register = min(64 // bits, depth // 2), 32 // bits
        lane, position = line + 16 * (k // run % 2), k // (2 * run) * run + k % run
        # A wave64 has half as many registers: the second half of them go 32 lanes up.
        kept = max(depth // 4, in_register) if chip.lanes == 64 else depth
        return lane + 32 * (position // kept), position % kept + 0 * line
    groups = 64 // size
    run = depth // groups
    if bits == 8 and run == 32:  # as two instructions of half the depth, side by side
        run = 16
    return line + size * (k // run % groups), k // (run * groups) * run + k % run + 0 * line


def accumulator(
    chip: Chip, size: int, bits: int, row: Array, col: Array, high: bool = False
) -> tuple[Array, Array]:
    """`high` is RDNA3's `opsel`: which half of a register a 16-bit cell is in."""
    groups = chip.lanes // size
    if chip.family == "RDNA3" or bits == 64:
        register = row // groups + 0 * col
        return col + size * (row % groups), register * 2 + high if bits == 16 else register
    if chip.family == "RDNA4":
        kept = 16 // groups
        return col + 16 * (row // 8) + 32 * (row % 8 // kept), row % kept + 0 * col
    return col + size * (row // 4 % groups), row // (4 * groups) * 4 + row % 4 + 0 * col

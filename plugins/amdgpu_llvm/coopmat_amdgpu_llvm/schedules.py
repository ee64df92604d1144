"""Tiles and warps for `cm.matmul`.

They follow from the chips' limits and from counts of instructions, not from timings.
"""

from __future__ import annotations

import coopmat as cm
from coopmat.sdk import MatmulProblem, Schedule
from coopmat_amdgpu_llvm.chips import Chip

# Of each family's largest chip. RDNA's are pairs of compute units, which is how HIP counts them.
_USUAL_WORKERS = {"RDNA3": 48, "RDNA4": 32, "CDNA2": 110, "CDNA3": 304, "CDNA4": 256}

# Rows, columns and threads, largest first. The first two give a lane 128 cells, which is half of
# its registers, and so are only for operands that go to the instruction as they are.
_RDNA_TILES = [(128, 256, 256), (128, 128, 128), (128, 128, 256), (64, 64, 128), (32, 32, 64)]
_CDNA_TILES = [(256, 256, 512), (128, 256, 256), (128, 128, 256), (64, 64, 256), (32, 32, 64)]
_SIDE = 16  # of the smallest instruction's result


def matmul_schedule(chip: Chip, target: cm.Target, problem: MatmulProblem) -> Schedule:
    spec = target.choose_mma(*problem.operands, problem.acc, cm.Shape(64, 64, 64))
    direct = spec and problem.aligned and (spec.a, spec.b) == (problem.a, problem.b)
    tiles = _RDNA_TILES if chip.is_rdna else _CDNA_TILES
    if not spec or not problem.aligned or problem.acc.bits == 64:
        tiles = [(64, 64, 256), (32, 32, 64)]
    elif not direct or spec.a.bits != 16 or spec.b.bits != 16:
        tiles = tiles[2:]
    workers = problem.workers or _USUAL_WORKERS[chip.family]
    # Each thread should have enough of a tile to load whole words where it must transpose them.
    row_bytes = 128 if direct and (problem.a.bits == 8 or not chip.is_rdna) else 64
    depth = row_bytes // max(problem.a.itemsize, problem.b.itemsize)
    small = target.choose_mma(*problem.operands, problem.acc, cm.Shape(_SIDE, _SIDE, 64))
    least = cm.Shape(_SIDE, _SIDE, small.k if small else 4)

    def trimmed(rows: int, cols: int, threads: int) -> Schedule:
        """Few rows or a small product get a smaller tile, and no wave without a part of it."""
        tile = problem.trimmed(cm.Shape(rows, cols, depth), least)
        return Schedule(tile, min(threads // chip.lanes, tile.m * tile.n // _SIDE**2))

    def cost(schedule: Schedule) -> tuple[int, int]:
        """Rounds of blocks, times the work of one: its products, and the operands that it loads."""
        tile = schedule.tile
        rounds = cm.cdiv(problem.tiles(tile), workers)
        return rounds * (tile.m * tile.n + 96 * (tile.m + tile.n)), schedule.warps

    return min((trimmed(*tile) for tile in tiles), key=cost)

"""Tiles for `cm.matmul` and `cm.attention`. Each is a kernel to compile, so there are few."""

from __future__ import annotations

import coopmat as cm
from coopmat.sdk import AttentionProblem, MatmulProblem, Schedule
from coopmat_cpu_llvm.few_rows import MOST_ROWS

_FEW_ROWS_TILES = [(1, 1024), (1, 64), (MOST_ROWS, 1024), (MOST_ROWS, 64)]
_TILES = [(24, 16), (24, 32), (24, 256), (66, 64), (132, 128), (132, 256), (258, 256), (258, 512)]
_TILES += [(516, 512), (264, 16), (264, 32), (264, 64)]

# In the time of one multiply-add: packing a cell of an operand; clearing and storing a cell of the
# result; and waking another thread.
_PACK, _CELL, _WAKE = 8, 8, 4_000_000


def matmul_schedule(problem: MatmulProblem, word_cells: int) -> Schedule:
    m, n, k = problem.m, problem.n, problem.k

    def cost(tile: tuple[int, int]) -> float:
        down, across = cm.cdiv(m, tile[0]), cm.cdiv(n, tile[1])
        tiles = problem.batch * down * across

        def work(rows: int, cols: int, packed: int, count: int) -> int:
            padded = (
                cm.cdiv(rows, min(tile[0], 6))
                * min(tile[0], 6)
                * cm.cdiv(cols, min(tile[1], 64))
                * min(tile[1], 64)
            )
            return int(k * (padded + _PACK * packed) + _CELL * count * tile[0] * tile[1])

        total = problem.batch * work(m, n, m * across + n * down, down * across)
        rows, cols = min(m, tile[0]), min(n, tile[1])
        workers = min(problem.workers or 1, tiles)
        if workers <= 1:
            return total
        # Threads take tiles as they come free, so the last may end up to one tile after the rest.
        one = work(rows, cols, rows + cols, 1)
        return min(total, min(cm.cdiv(tiles, workers) * one, total / workers + one / 2) + _WAKE)

    if m <= MOST_ROWS:  # nothing is packed as a rule, so one step can go a long way
        rows, cols = min((tile for tile in _FEW_ROWS_TILES if tile[0] >= m), key=cost)
        return Schedule(cm.Shape(rows, cols, 8192 if problem.b.bits == 4 else 4096), warps=1)
    rows, cols = min(_TILES, key=cost)
    # A narrow B is small enough to pack deeper, so that A is read in longer runs.
    words = (1024 if cols > 64 else 4096) // problem.acc.itemsize
    return Schedule(cm.Shape(rows, cols, words * word_cells), warps=1)


def attention_schedule(problem: AttentionProblem) -> Schedule:
    """Keys are packed again for each tile of queries, so that is tall while threads have enough."""
    queries, workers = problem.queries, problem.workers or 1
    if queries <= MOST_ROWS:
        return Schedule(cm.Shape(1 if queries == 1 else MOST_ROWS, 256, problem.size), warps=1)
    rows = 24 if queries <= 48 else 66
    if queries > 132 and problem.batch * cm.cdiv(queries, 258) >= workers:
        rows = 132 if problem.causal else 258
    keys = 64 if problem.keys <= 128 else 128 if problem.causal else 256
    return Schedule(cm.Shape(rows, keys, problem.size), warps=1)

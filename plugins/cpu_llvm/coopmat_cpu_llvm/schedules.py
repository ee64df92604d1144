"""Tiles for `cm.matmul` and `cm.attention`. Each is a kernel to compile, so there are few.

A matmul's tile is only an upper limit, which says how its product runs. The grid cuts it finer.
"""

from __future__ import annotations

from dataclasses import replace

import coopmat as cm
from coopmat.sdk import AttentionProblem, MatmulProblem, Schedule
from coopmat_cpu_llvm import dots
from coopmat_cpu_llvm.packing import FAR
from coopmat_cpu_llvm.panels import FLAT, NARROW, SHALLOW, SHORT, STREAMS, TINY
from coopmat_cpu_llvm.processors import Processor
from coopmat_cpu_llvm.tiles import THIN
from coopmat_cpu_llvm.unit import FEW_ROWS

# In the time of one vector multiply-add: reading a vector of an operand for the first time in a
# tile; writing one of the result; beginning a tile; and handing work to another thread.
_READ, _WRITE, _TILE, _WAKE = 5, 3, 200, 20_000
_BLOCKS_FOR_A_THREAD, _MOST_SPLITS = 16, 32
_QUERIES, _REPACK = (THIN, 16, 48, 128, 256), 12  # packing takes as long as that many more
_LONG = 256  # words, which repay a kernel of its own for a small result
_WRITING = 4  # words, which take less time to multiply than their sum does to write
_NEAR = 1 << 17  # bytes of B that stay in the cache whatever their stride
_SECOND_LEVEL = 1 << 20  # and that fit in that level of it


def matmul_schedule(problem: MatmulProblem, group: int, processor: Processor) -> Schedule:
    """`group` cells along k make a word, which one lane multiplies in one instruction."""
    m, n, words = problem.m, problem.n, cm.cdiv(problem.k, group)
    width, (a_stride, b_stride) = processor.vector_bytes // problem.acc.itemsize, problem.k_strides
    # Whether memory runs along k, if only in every few cells.
    by_rows, by_columns = 0 < a_stride < max(m, 2), 0 < b_stride < max(n, 2)
    # With very few columns, the product runs as its transpose.
    is_tall = m > 2 * n or (m > max(n, FEW_ROWS) and by_rows and not by_columns and words >= _LONG)
    if n <= THIN and is_tall and words >= (4 if by_rows or group > 1 else 1) * n:
        tile = _tile(replace(problem, m=n, n=m, b=problem.a), group, by_rows, THIN, width)
        if tile.m <= THIN:
            return _shared_out(problem, cm.Shape(tile.n, tile.m, tile.k), words, width)
    return _shared_out(problem, _tile(problem, group, by_columns, FEW_ROWS, width), words, width)


def _tile(problem: MatmulProblem, group: int, by_columns: bool, few: int, width: int) -> cm.Shape:
    """Up to `few` rows get a tile of their own height."""
    m, n, k, words = problem.m, problem.n, problem.k, cm.cdiv(problem.k, group)
    rows = 1 if m == 1 else FEW_ROWS if m <= FEW_ROWS else THIN
    kibibyte = 1024 * group // problem.acc.itemsize  # of words, in cells
    is_near, is_far = k * n * problem.acc.itemsize <= _NEAR, k * n * problem.b.itemsize > FAR
    shallow = SHALLOW // 2 if is_far or m == 1 else SHALLOW
    if m == 1 and k * n * problem.b.itemsize > _SECOND_LEVEL:
        shallow = STREAMS
    if by_columns:
        is_brief = words <= width <= n  # a column is one vector, and there are many
        if m == 1 and is_brief:
            return cm.Shape(1, 4096, width * group)
        cols = dots.FEW_COLS if m > 1 and n < dots.FEW_COLS else 4096
        if m <= FEW_ROWS and words >= 2 * m and not is_brief:
            return cm.Shape(rows, cols, 16 * kibibyte)
        if m <= dots.MOST_ROWS and words >= 6 * m and not is_brief:  # else turning B costs less
            return cm.Shape(rows if m <= few else dots.MOST_ROWS, cols, dots.DEEP * group)
    elif m <= FEW_ROWS and n <= width and words >= _LONG:
        return cm.Shape(rows, TINY, 4 * kibibyte)
    elif m <= few:
        return cm.Shape(rows, 4096, kibibyte if n <= NARROW or is_near else shallow)
    # If it is nearly all writing, go along the rows: those a page apart evict each other.
    in_place = not by_columns and not (words <= _WRITING and m > THIN)
    if n <= NARROW or (is_near and m <= 32 and in_place):
        return cm.Shape(1056, NARROW, kibibyte)
    if m <= (32 if is_far else 24) and in_place:
        return cm.Shape(48, 2048, shallow * group)
    if words <= FLAT // 2:
        return cm.Shape(1008, 1024, FLAT * group)
    if m <= SHORT and by_columns:
        return cm.Shape(SHORT, 1024, 3 * kibibyte)
    return cm.Shape(1056, 256, 2 * kibibyte)


def _shared_out(problem: MatmulProblem, tile: cm.Shape, words: int, width: int) -> Schedule:
    """The grid has blocks for the batch, for the rows and for the columns."""
    batch, m, n, workers = problem.batch, problem.m, problem.n, problem.workers or 1

    def work(down: int, across: int) -> float:
        """Of one tile."""
        rows, cols = cm.cdiv(m, down), cm.cdiv(n, across)
        if min(tile.m, tile.n) > THIN:
            rows, cols = min(cm.cdiv(rows, 12) * 12, m), cm.cdiv(cols, 32) * 32
        cells = words * (rows * cols + _READ * (rows + cols)) + _WRITE * rows * cols
        return float(cells / width + _TILE)

    def time(cuts: tuple[int, int]) -> float:
        """Threads take tiles as they come free. Smaller ones also suffer less from a slow one."""
        tiles = batch * cuts[0] * cuts[1]
        return work(*cuts) * (int(cm.cdiv(tiles, workers)) + 0.1) + _WAKE

    least = max(cm.cdiv(m, tile.m), 1), max(cm.cdiv(n, tile.n), 1)
    alone = batch * least[0] * least[1] * work(*least)
    single = Schedule(tile, warps=1, grid=(1, 1, 1), splits=1)
    if workers == 1 or alone < _WAKE:
        return single
    pieces = batch * cm.cdiv(m, 48) * cm.cdiv(n, 64)
    if pieces < workers and problem.k >= 4 * tile.k and alone > 6 * _WAKE:
        # Many short shares, as what is left of k after the equal ones runs alone.
        return Schedule(tile, warps=1, splits=min(8 * workers, _MOST_SPLITS))
    # For each number of rows of tiles, the columns that fill whole rounds of the threads.
    choices = [least]
    for down in range(least[0], least[0] + (workers if tile.m > THIN else 0) + 1):
        rounds = cm.cdiv(batch * down * least[1], workers)
        for tiles in (rounds * workers, (rounds + 1) * workers):
            choices.append((down, tiles // (batch * down) if tile.n > THIN else least[1]))
    cuts = min(choices, key=time)
    runs = min(batch, cm.cdiv(workers * _BLOCKS_FOR_A_THREAD, cuts[0] * cuts[1]))
    return single if time(cuts) > alone else replace(single, grid=(runs, *cuts))


def attention_schedule(problem: AttentionProblem) -> Schedule:
    """A tile's softmax is worked out whole, so it should not hang far over the edge."""
    queries, keys, workers = problem.queries, problem.keys, problem.workers or 1
    cols = 16 if keys <= 16 else 64 if keys <= 192 else 128 if problem.causal else 256

    def time(rows: int) -> int:
        """Keys and values are packed again for each tile of queries."""
        tiles = problem.batch * cm.cdiv(queries, rows)
        idle = rows * rows // queries if problem.causal else 0  # above the diagonal
        return int(cm.cdiv(tiles, workers) * (rows + idle + (_REPACK if rows > THIN else 9)))

    rows = min(_QUERIES, key=time) if queries > FEW_ROWS else FEW_ROWS if queries > 1 else 1
    return Schedule(cm.Shape(rows, cols, problem.size), warps=1)

"""Cell functions whose loads are taken a vector at a time, and those whose loads cannot be."""

import numpy as np
import pytest

import coopmat as cm

ROWS, COLS = 3, 37
SHAPE = cm.Shape(4, 48, 1)
INDICES = {
    "the column": lambda row, col, at: col,
    "shifted, and so past either end": lambda row, col, at: col + at - row,
    "clamped": lambda row, col, at: min(col + 2, at + row) - 1,
    "past the end in the middle row only": lambda row, col, at: col + row % 2 * at,
    "past the end in the last rows": lambda row, col, at: col + at + row,
    "by the row alone": lambda row, col, at: at + row,
    "falling": lambda row, col, at: at - col,
    "every second": lambda row, col, at: 2 * col,
}


@cm.kernel
def look_up(x: cm.Tensor, table: cm.Tensor, out: cm.Tensor, at: int, index: cm.Const):
    cells = cm.Fragment.load(cm.Role.ACC, SHAPE, x)
    cm.store(out, cells, lambda cell, row, col: cell + table[index(row, col, at)] + col)


@pytest.mark.parametrize(("dtype", "order"), [(np.float32, "C"), (bool, "C"), (np.float32, "F")])
@pytest.mark.parametrize("name", INDICES)
def test_a_load_reads_its_own_cell_or_zero_past_the_ends(name, dtype, order):
    x = np.arange(ROWS * COLS, dtype=np.float32).reshape(ROWS, COLS)
    table = (np.arange(1, 100) % 7).astype(dtype)[20:60]

    for at in (0, 1, 2, 3, 16, 17, 38, 45):
        out = np.zeros_like(x, order=order)
        look_up.launch(x, table, out, at, INDICES[name], warps=1, device="cpu")

        for row, col in np.ndindex(x.shape):
            i = INDICES[name](row, col, at)
            assert out[row, col] == x[row, col] + (table[i] if 0 <= i < 40 else 0) + col

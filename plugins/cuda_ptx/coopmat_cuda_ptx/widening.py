"""fp8 to f16, two cells at a time, for the chips that must multiply fp8 as f16."""

from __future__ import annotations

from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering, Registers

TIMES_256 = "f16_times_256"  # the one piece of f16 arithmetic that this needs


def applies(home: Registers, dtype: cm.DType) -> bool:
    narrow = home.fragment.dtype in (cm.e4m3, cm.e5m2)
    return narrow and dtype is cm.f16 and home.tiling.atom.elements_per_lane % 2 == 0


def widened(b: Lowering, home: Registers) -> Registers:
    """A copy in f16, in the same tiling."""
    source = home.fragment
    copy = b.temporary(source.role, source.rows, source.cols, cm.f16, home.tiling)
    assert isinstance(copy, Registers)
    for corner, variable in home.atoms.items():
        b.write(copy.atoms[corner], _to_f16(b, b.read(variable)))
    return copy


def _to_f16(b: Lowering, cells: ir.Expr) -> ir.Expr:
    codes, count = cells.bitcast(cm.u8), cells.width
    # Each code becomes the high byte of a half. e5m2 is just that: f16 cut short.
    high = b.pick([codes, b.expr(0, cm.u8)], [i // 2 if i % 2 else count for i in range(2 * count)])
    if cells.dtype is cm.e5m2:
        return high.bitcast(cm.f16)
    # e4m3 has one exponent bit fewer. Moved down by one it reads as 1/256 of its value, subnormals
    # too. Only its NaN carries into the top bit when one is added, and that makes it f16's.
    words = high.bitcast(cm.u32)
    size = words >> 1 & 0x3F80_3F80
    small = (size | (size + 0x0080_0080) & 0x4000_4000 | words & 0x8000_8000).bitcast(cm.f16)
    result = b.value(cm.f16, count)
    b.emit(ir.ops.Intrinsic, (result,), TIMES_256, (small.operand,))
    return b.expr(result)


def simulate(cells: Any) -> list[Any]:
    return [cells * np.float16(256)]

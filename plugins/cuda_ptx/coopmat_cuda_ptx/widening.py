"""fp8, fp6 and fp4 to the 16-bit types that the chip must multiply them as, two cells at a time."""

from __future__ import annotations

from typing import NamedTuple

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Lowering, Registers
from coopmat_cuda_ptx.intrinsics import permute, spread, times
from coopmat_cuda_ptx.table import FP8

_FP6 = cm.e2m3, cm.e3m2
_FP4_HIGH_BYTES = 0x3E3C_3800, 0x4644_4240  # of 0, 0.5, 1, 1.5 and 2, 3, 4, 6 in f16


def applies(home: Registers, dtype: cm.DType) -> bool:
    narrow = home.fragment.dtype in FP8
    return narrow and dtype is cm.f16 and home.tiling.atom.elements_per_lane % 2 == 0


def widened(b: Lowering, home: Registers) -> Registers:
    """A copy in f16, in the same tiling."""
    source = home.fragment
    copy = b.temporary(source.role, source.rows, source.cols, cm.f16, home.tiling)
    assert isinstance(copy, Registers)
    for corner, variable in home.atoms.items():
        b.write(copy.atoms[corner], _from_bytes(b, b.read(variable)))
    return copy


class Widening(NamedTuple):
    """From a run of cells as they are stored, and their scale if they have one, to `dtype`."""

    dtype: cm.DType  # f16 or bf16
    in_pairs: bool  # whether the run is given as bytes that each hold two e2m1

    def __call__(self, b: Lowering, run: ir.Expr, scale: ir.Expr | None = None) -> ir.Expr:
        cells = _from_fp4(b, run, self.dtype) if self.in_pairs else _from_bytes(b, run)
        if scale is None:
            return cells.to(self.dtype)
        exact = (scale.dtype, self.dtype) == (cm.e8m0, cm.bf16) or self.dtype.holds(scale.dtype)
        if cells.dtype is not self.dtype or not exact:
            return (cells.to(cm.f32) * scale.to(cm.f32)).to(self.dtype)
        twice = b.pick([scale if scale.dtype in FP8 else scale.to(cm.f32)] * 2)
        return times(b, cells, _from_bytes(b, twice).to(self.dtype))


def _from_bytes(b: Lowering, cells: ir.Expr) -> ir.Expr:
    """As f16 if they are an even number of fp8 or fp6. Otherwise as they are."""
    if cells.dtype not in (*FP8, *_FP6) or cells.width % 2:
        return cells
    codes, count = cells.bitcast(cm.u8), cells.width
    # Each code becomes the high byte of a half. e5m2 is just that: f16 cut short.
    high = b.pick([codes, b.expr(0, cm.u8)], [i // 2 if i % 2 else count for i in range(2 * count)])
    if cells.dtype is cm.e5m2:
        return high.bitcast(cm.f16)
    words = high.bitcast(cm.u32)
    if cells.dtype in _FP6:  # with its exponent at the bottom of f16's, it is a small multiple
        size = (words & 0x1F00_1F00) >> cells.dtype.fraction_bits - 2
        small = (size | words << 2 & 0x8000_8000).bitcast(cm.f16)
        return times(b, small, b.expr(2.0 ** (cm.f16.bias - cells.dtype.bias), cm.f16, 2))
    # e4m3 has one exponent bit fewer. Moved down by one it reads as 1/256 of its value, subnormals
    # too. Only its NaN carries into the top bit when one is added, and that makes it f16's.
    size = words >> 1 & 0x3F80_3F80
    small = (size | (size + 0x0080_0080) & 0x4000_4000 | words & 0x8000_8000).bitcast(cm.f16)
    return times(b, small, b.expr(256, cm.f16, 2))


def _from_fp4(b: Lowering, pairs: ir.Expr, dtype: cm.DType) -> ir.Expr:
    words, widen = pairs.bitcast(cm.u32), _fp4_as_f16 if dtype is cm.f16 else _fp4_as_bf16
    return b.pick([widen(b, words[i]) for i in range(words.width)])


def _fp4_as_f16(b: Lowering, word: ir.Expr) -> ir.Expr:
    """Each value's low byte is zero, and its three bits of size look the high one up."""
    sizes, halves = word & 0x7777_7777, []
    for codes, places in ((sizes, 0x5140), (sizes >> 16, 0x7362)):
        signs = permute(b, word << 4, word, places) & 0x8080_8080
        high = permute(b, *_FP4_HIGH_BYTES, codes) | signs
        halves += [permute(b, high, 0, pair) for pair in (0x1404, 0x3424)]
    return b.pick(halves).bitcast(cm.f16)


def _fp4_as_bf16(b: Lowering, word: ir.Expr) -> ir.Expr:
    """With its exponent at the bottom of the wider one, a code is a tiny multiple of its value."""
    even, odd = word & 0x0F0F_0F0F, word >> 4 & 0x0F0F_0F0F
    # One multiplication makes a copy for the sign and another for the rest.
    halves = [spread(b, even, odd, i) * 0x1040 & 0x81C0_81C0 for i in range(4)]
    return times(b, b.pick(halves).bitcast(cm.bf16), b.expr(2.0 ** (cm.bf16.bias - 1), cm.bf16, 2))

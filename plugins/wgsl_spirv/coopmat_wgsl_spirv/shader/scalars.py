"""The pure opcodes on single numbers, in terms of what both languages define.

A type of fewer than 32 bits is carried as its bits, in the low end of a u32 whose rest is zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import coopmat as cm
from coopmat import DType, u32, u64
from coopmat.ir import Const, Expr
from coopmat.ir.opcodes import Opcode
from coopmat.sdk import UNSIGNED, Optimizer, conversions
from coopmat_wgsl_spirv.matrices import intrinsic


def carrier(dtype: DType) -> DType:
    narrow = dtype is cm.tf32 or (dtype.bits < 32 and dtype is not cm.boolean)
    return u32 if narrow else dtype


class Scalars(Optimizer):
    # A u32 that the driver cannot see to be zero. What is ORed with it is safe from its algebra.
    hidden_zero: Expr

    def __init__(self, index: DType, strict_floats: bool) -> None:
        """Without `strict_floats`, the driver may take `x * 0` and `x - x` for 0, and regroup."""
        super().__init__(index)
        self._strict_floats = strict_floats
        # The word that some elements were cut from, so that a copy need not take it apart.
        self._sources: dict[tuple[object, ...], Expr] = {}

    def constant(self, item: Const) -> Expr:
        return Expr(self, Const(carrier(item.dtype), item.bits))

    def expand(self, opcode: Opcode, args: list[Expr], dtype: DType) -> Expr | None:
        x, y = args[0], args[-1]
        if opcode == "eq" and x.dtype.is_float and x.operand is y.operand:
            return ~self.is_nan(x)
        return ~(x == y) if opcode == "ne" and x.dtype.is_float else None

    def elementwise(self, opcode: Opcode, args: Sequence[Expr]) -> Expr:
        x, y, dtype = args[0], args[-1], args[-1].dtype
        match opcode:
            case "select":
                return self.select(*args)
            case "add" | "sub" | "mul" | "div" | "neg" | "fma" if (
                dtype.is_float and not self._strict_floats
            ):
                return self._as_written(opcode, args)
            case "shl" | "shr":
                inside = y.to(UNSIGNED[dtype.itemsize]) < dtype.bits
                if opcode == "shr" and dtype.kind == "int":
                    return x >> self.select(inside, y, dtype.bits - 1)
                return self.select(inside, self.apply(opcode, x, y & dtype.bits - 1), 0)
            case "rem" if dtype.kind == "int" and min(self.facts(x).low, self.facts(y).low) < 0:
                return x - self.apply("quot", x, y) * y  # Vulkan leaves this remainder undefined
            case "min" | "max" if dtype.is_float:
                either = self.is_nan(x) | self.is_nan(y)
                return self.select(either, math.nan, self.apply(opcode, x, y))
            case "abs" if dtype.kind == "uint":
                return x
            case "neg" if dtype.is_integer:
                return 0 - x
        return self.apply(opcode, *args)

    def _as_written(self, opcode: Opcode, args: Sequence[Expr]) -> Expr:
        """Float arithmetic in which the driver sees nothing to cancel or to regroup."""
        given = [self._hidden(x) if x.constant == 0 else x for x in args]
        if opcode in ("sub", "div"):
            given[1] = self._hidden(args[1])
        result = self.apply(opcode, *given)
        return result if opcode == "fma" else self._hidden(result)  # a product's loop is all fma

    def _hidden(self, x: Expr) -> Expr:
        bits = x.bitcast(UNSIGNED[x.dtype.itemsize])
        return (bits | self.hidden_zero.to(bits.dtype)).bitcast(x.dtype)

    def is_nan(self, x: Expr) -> Expr:
        """By the bits, because a shader compiler may assume that a float equals itself."""
        dtype, bits = x.dtype, UNSIGNED[x.dtype.itemsize]
        infinity = self.expr(math.inf, dtype).bitcast(bits)
        return (x.bitcast(bits) & (1 << dtype.bits - 1) - 1) > infinity

    def convert(self, x: Expr, source: DType, dtype: DType) -> Expr:
        if source is cm.f16:
            return intrinsic(self, "widen", cm.f32, 1, x)
        if dtype is cm.f16:  # neither language says how its own conversion rounds
            return conversions.code_of(x, cm.f16)
        if source.bits < 32 and source.kind == "int":
            x = x.bitcast(cm.i32) << 32 - source.bits >> 32 - source.bits
        if dtype.is_float and self._may_round(x, dtype):  # Mesa drops that if it is converted back
            return self._hidden(x.to(dtype))
        if dtype.bits < 32:
            return x.to(u32) & (1 << dtype.bits) - 1
        if not (source.is_float and dtype.is_integer):
            return x.to(dtype)
        top = self.select(x >= float(dtype.max + 1), self.expr(dtype.max, dtype), x.to(dtype))
        return self.select(self.is_nan(x), 0, self.select(x <= float(dtype.min), dtype.min, top))

    def _may_round(self, x: Expr, dtype: DType) -> bool:
        if not x.dtype.is_integer:
            return x.dtype.bits > dtype.bits
        return max(-self.facts(x).low, self.facts(x).high) > 2 << dtype.fraction_bits

    def to_words(self, parts: Sequence[Expr], dtype: DType) -> list[Expr]:
        """The bits of a vector, element 0 lowest. The last word may be partly zeros."""
        if dtype.itemsize == 8:
            wholes = [part.bitcast(u64) for part in parts]
            return [half.to(u32) for whole in wholes for half in (whole, whole >> 32)]
        parts = [self.select(x, self.expr(1, u32), 0) if dtype is cm.boolean else x for x in parts]
        count, words = 4 // dtype.itemsize, []
        for first in range(0, len(parts), count):
            group = parts[first : first + count]
            word = self._sources.get((count, *(part.operand for part in group)))
            if word is None:
                word = group[0].bitcast(u32)
                for position, part in enumerate(group[1:], 1):
                    word |= part << 8 * dtype.itemsize * position
            words.append(word)
        return words

    def from_words(self, words: Sequence[Expr], dtype: DType, width: int) -> list[Expr]:
        if dtype.itemsize == 8:
            pairs = zip(words[::2], words[1::2])
            return [(low.to(u64) | high.to(u64) << 32).bitcast(dtype) for low, high in pairs]
        if dtype.itemsize == 4:
            return [word.bitcast(carrier(dtype)) for word in words]
        bits, parts = 8 * dtype.itemsize, []
        for word in words:
            group = [word >> shift & (1 << bits) - 1 for shift in range(0, 32, bits)]
            if all(part.constant is None for part in group):
                self._sources[(len(group), *(part.operand for part in group))] = word
            parts += group
        return [part != 0 if dtype is cm.boolean else part for part in parts[:width]]

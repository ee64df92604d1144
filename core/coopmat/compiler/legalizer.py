"""A builder whose ops are ones that the target can emit.

It swizzles offsets, cuts vector accesses to the widths that their alignment allows, and expands
the conversions that the emitter lacks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from coopmat.capability import Target
from coopmat.compiler import conversions, packing
from coopmat.compiler.optimizer import Optimizer
from coopmat.dtypes import DType, boolean, u8
from coopmat.ir import Expr, Memory, Scalar
from coopmat.ir.opcodes import Opcode
from coopmat.layout import Swizzle, cdiv


class Legalizer(Optimizer):
    def __init__(self, target: Target, index: DType) -> None:
        super().__init__(index)
        self.target = target
        self.swizzles: dict[int, Swizzle] = {}  # by memory

    def shared(
        self,
        name: str,
        dtype: DType,
        size: int,
        swizzle: Swizzle | None = None,
        packed: bool = False,
    ) -> Memory:
        """New shared memory. Loads and stores apply its swizzle: callers use plain offsets."""
        align = 128 if swizzle else max(self.target.vector_bytes, 32)
        memory = Memory(self.new_id(), name, "shared", dtype, align, size, packed)
        if swizzle:
            self.swizzles[memory.id] = swizzle
        return memory

    def unpacked(self, memory: Memory, offset: Expr) -> tuple[Memory, Expr]:
        """For packed memory, its bytes and the byte that holds an element. Else no change."""
        if not memory.packed:
            return memory, offset
        size = memory.size and cdiv(memory.size, 2)
        return dataclasses.replace(memory, dtype=u8, size=size, packed=False), offset >> 1

    def expand(self, opcode: Opcode, args: list[Expr], dtype: DType) -> Expr | None:
        if opcode != "convert":
            return None
        return conversions.expand(args[0], dtype, self.target.conversions)

    def physical(self, memory: Memory, offset: Expr) -> Expr:
        """`offset` after the memory's swizzle, for ops that are not written by load or store."""
        swizzle = self.swizzles.get(memory.id)
        if swizzle is None:
            return offset
        # Whole periods pass through the swizzle, so they stay outside it: then accesses that
        # differ in a stage or a constant share the rest of the work.
        rest, constant = self.split(offset)
        periods = self.expr(constant - constant % swizzle.period, offset.dtype)
        constant %= swizzle.period
        inside = self.expr(0, offset.dtype)
        for term in self._terms(rest):
            if self.facts(term).multiple_of >= swizzle.period:
                periods += term
            else:
                inside += term
        if self.facts(inside).bits & constant:
            inside, constant = inside + constant, 0
        moved: Expr = swizzle(inside)
        flip: int = swizzle(constant)
        clash = flip & self.facts(moved).bits
        return periods + (moved ^ clash) + (flip ^ clash)

    def _terms(self, total: Expr) -> Iterator[Expr]:
        for term in self.operands(total, "add") or ():
            yield from self._terms(term)
        if not self.operands(total, "add"):
            yield total

    def aligned_width(self, memory: Memory, offset: Expr) -> int:
        """The most elements that one access at `offset` can move."""
        itemsize = memory.dtype.itemsize
        width = max(self.target.vector_bytes // itemsize, 1)
        known = self.facts(offset).multiple_of
        if swizzle := self.swizzles.get(memory.id):
            width = min(width, swizzle.chunk, known)
        if "any_alignment" not in self.target.features:
            width = min(width, known, max(memory.align // itemsize, 1))
        return 1 if memory.dtype is boolean else width

    def masks(self, guard: Expr, count: Expr | None, width: int) -> tuple[Expr, Expr | None]:
        """The same masks for an access of `width`, without a count if it is all or nothing."""
        if count is None:
            return guard, None
        known = self.facts(count)
        if known.multiple_of >= width or known.low >= width or known.high <= 0:
            return guard & (count > 0), None
        return guard, count

    def load(
        self,
        memory: Memory,
        offset: Scalar,
        width: int = 1,
        guard: Scalar = True,
        fill: Scalar = 0,
        count: Scalar | None = None,
    ) -> Expr:
        if memory.packed:
            inside, valid = self.expr(guard, boolean), self.expr(width if count is None else count)
            return packing.load(
                self, memory, self.expr(offset), width, inside, self.expr(fill, memory.dtype), valid
            )
        parts = []
        for _, size, at, inside, left in self._pieces(memory, offset, width, guard, count):
            if inside.constant is False:
                parts.append(self.expr(fill, memory.dtype, size))
            elif left is None or "masked_access" in self.target.features:
                parts.append(
                    super().load(memory, self.physical(memory, at), size, inside, fill, left)
                )
            else:
                parts.append(self._ragged_load(memory, at, size, inside, fill, left))
        return self.pick(parts)

    def store(
        self,
        memory: Memory,
        offset: Scalar,
        item: Scalar,
        guard: Scalar = True,
        count: Scalar | None = None,
    ) -> None:
        value = self.expr(item, memory.dtype)
        if memory.packed:
            valid = self.expr(value.width if count is None else count)
            packing.store(self, memory, self.expr(offset), value, self.expr(guard, boolean), valid)
            return
        for first, size, at, inside, left in self._pieces(
            memory, offset, value.width, guard, count
        ):
            part = value[first : first + size]
            if inside.constant is False:
                continue
            if left is None or "masked_access" in self.target.features:
                super().store(memory, self.physical(memory, at), part, inside, left)
            else:
                self._ragged_store(memory, at, part, inside, left)

    def _pieces(
        self, memory: Memory, offset: Scalar, width: int, guard: Scalar, count: Scalar | None
    ) -> Iterator[tuple[int, int, Expr, Expr, Expr | None]]:
        """The first element, size, offset and masks of each legal piece of an access."""
        start, (allowed, valid) = self.expr(offset, self.index), self._masks(guard, count)
        first = 0
        while first < width:
            at = start + first
            size = min(self.aligned_width(memory, at), 1 << (width - first).bit_length() - 1)
            yield (
                first,
                size,
                at,
                *self.masks(allowed, None if valid is None else valid - first, size),
            )
            first += size

    def _ragged_load(
        self, memory: Memory, at: Expr, size: int, guard: Expr, fill: Scalar, count: Expr
    ) -> Expr:
        result = self.variable("ragged", memory.dtype, size)

        def one_by_one() -> None:
            cells = [self.load(memory, at + i, 1, guard & (count > i), fill) for i in range(size)]
            self.write(result, self.pick(cells))

        self.branch(
            count >= size,
            lambda: self.write(result, self.load(memory, at, size, guard, fill)),
            one_by_one,
        )
        return self.read(result)

    def _ragged_store(
        self, memory: Memory, at: Expr, value: Expr, guard: Expr, count: Expr
    ) -> None:
        def one_by_one() -> None:
            for i in range(value.width - 1):
                self.store(memory, at + i, value[i], guard & (count > i))

        self.branch(count >= value.width, lambda: self.store(memory, at, value, guard), one_by_one)

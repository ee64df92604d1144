"""Loads, stores and atomics of any type, on arrays of words."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import coopmat as cm
from coopmat import DType, ir, u32
from coopmat.ir import Expr, ops
from coopmat_wgsl_spirv.shader.scalars import Scalars, carrier
from coopmat_wgsl_spirv.shader.storage import Storage


class Place:
    """Where an element is. The ops that it writes have no masks, and count in items."""

    def __init__(
        self, b: Scalars, storage: Storage, memory: ir.Memory, dtype: DType, offset: Expr
    ) -> None:
        self.b, self.storage, self.memory, self.dtype = b, storage, memory, dtype
        self.offset = offset
        self.item = self.in_items(offset)
        self.always = b.expr(True)

    def in_items(self, elements: Expr) -> Expr:
        size, item = self.dtype.itemsize, self.storage.item_bytes
        if size >= item:
            items = elements * (size // item)
        else:
            # A constant stays outside the shift, where a driver can make it part of an address.
            rest, constant = self.b.split(elements)
            whole, part = divmod(constant, item // size)
            items = (rest + part) // (item // size) + whole
        return items if items.dtype.bits == 32 else items.to(u32)

    def _shift(self) -> Expr:
        """How many bits lie below the element in its word."""
        size = self.dtype.itemsize
        return (self.offset & 4 // size - 1).to(u32) * (8 * size)

    def _cells(self, item: Expr, count: int) -> list[Expr]:
        b, width, cell = self.b, self.storage.width, self.memory.dtype
        fields = self.always, b.expr(0, cell), None
        if width > 1:
            vector = b.define(ops.Load, cell, width, self.memory, item, *fields)
            return [vector[i] for i in range(width)]
        return [b.define(ops.Load, cell, 1, self.memory, item + i, *fields) for i in range(count)]

    def _unguarded(self, item: Expr, width: int) -> list[Expr]:
        """The words that hold `width` elements, with the first element lowest."""
        b, cell, size = self.b, self.storage.cell, width * self.dtype.itemsize
        cells = self._cells(item, cm.cdiv(size, cell.itemsize))
        if cell is not u32:
            return b.to_words(cells, cell)
        return cells if size >= 4 else [cells[0] >> self._shift()]

    def load(self, width: int, guard: Expr, fill: Expr) -> list[Expr]:
        b = self.b
        if guard.constant:
            return b.from_words(self._unguarded(self.item, width), self.dtype, width)
        fills = b.to_words([fill] * width, self.dtype)
        if self.storage.written:
            words = guarded(b, guard, fills, lambda: self._unguarded(self.item, width))
        else:  # every binding has 16 bytes, and reading those needs no branch
            loaded = self._unguarded(b.select(guard, self.item, 0), width)
            words = [b.select(guard, word, other) for word, other in zip(loaded, fills)]
        return b.from_words(words, self.dtype, width)

    def store(self, parts: Sequence[Expr]) -> None:
        b, cell, size = self.b, self.storage.cell, len(parts) * self.dtype.itemsize
        cells = b.to_words(parts, self.dtype)
        if cell is u32 and size < 4:
            # Each step leaves the rest of the word alone, whoever is storing to that.
            self._atomic("and", ~(b.expr((1 << 8 * size) - 1, u32) << self._shift()))
            self._atomic("or", cells[0] << self._shift())
            return
        if cell is not u32:
            cells = b.from_words(cells, cell, size // cell.itemsize)
        for i, item in enumerate([b.pick(cells)] if self.storage.width > 1 else cells):
            b.emit(ops.Store, self.memory, self.item + i, item, self.always)

    def _atomic(self, kind: ops.AtomicKind, value: Expr, expected: Expr | None = None) -> Expr:
        fields = kind, self.memory, self.item, value, self.always, expected
        return self.b.define(ops.Atomic, value.dtype, 1, *fields)

    def atomic(self, kind: ops.AtomicKind, value: Expr, expected: Expr | None) -> Expr:
        b, dtype, cell = self.b, self.dtype, self.storage.cell
        if dtype.itemsize < 4:  # core clears and sets the halves of a byte
            mask, shift = b.expr((1 << dtype.bits) - 1, u32), self._shift()
            others = ~(mask << shift) if kind == "and" else 0
            return self._atomic(kind, value << shift | others) >> shift & mask
        if kind in ("min", "max") if dtype.kind == "int" else dtype.is_float and kind == "add":
            return self._retried(lambda old: b.apply(kind, old, value))  # type: ignore[arg-type]
        given = None if expected is None else expected.bitcast(cell)
        return self._atomic(kind, value.bitcast(cell), given).bitcast(carrier(dtype))

    def _retried(self, update: Callable[[Expr], Expr]) -> Expr:
        """An update that unsigned words have no atomic for."""
        b, cell = self.b, self.storage.cell
        seen = b.variable("seen", cell)
        b.write(seen, self._cells(self.item, 1)[0])
        with b.region(repeats=True) as body:
            old = b.read(seen)
            now = self._atomic(
                "compare_exchange", update(old.bitcast(self.dtype)).bitcast(cell), old
            )
            b.branch(now == old, lambda: b.emit(ops.Jump, "break"))
            b.write(seen, now)
        b.emit(ops.Loop, tuple(body))
        return b.read(seen).bitcast(self.dtype)


def guarded(
    b: Scalars, guard: Expr, otherwise: Sequence[Expr], then: Callable[[], Sequence[Expr]]
) -> list[Expr]:
    variables = [b.variable("guarded", value.dtype) for value in otherwise]

    def write(values: Sequence[Expr]) -> None:
        for variable, value in zip(variables, values):
            b.write(variable, value)

    write(otherwise)
    b.branch(guard, lambda: write(then()))
    return [b.read(variable) for variable in variables]

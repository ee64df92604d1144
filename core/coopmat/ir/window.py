"""A `View` in the form that is handy while building."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from coopmat.ir.builder import Builder, Expr, Scalar
from coopmat.ir.values import Memory, Origin, View


@dataclass(frozen=True, eq=False)
class Window:
    """A strided window on memory. An extent of zero or less means that it is empty."""

    memory: Memory
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    guard: Expr

    @staticmethod
    def of(
        builder: Builder,
        memory: Memory,
        shape: Sequence[Scalar],
        strides: Sequence[Scalar],
        offset: Scalar = 0,
        guard: Scalar = True,
    ) -> Window:
        def indices(items: Sequence[Scalar]) -> tuple[Expr, ...]:
            return tuple(builder.expr(item, builder.index) for item in items)

        start = builder.expr(offset, builder.index)
        return Window(memory, start, indices(shape), indices(strides), builder.expr(guard))

    def view(self, origin: Origin | None = None) -> View:
        shape, strides = (tuple(x.operand for x in items) for items in (self.shape, self.strides))
        return View(self.memory, self.offset.operand, shape, strides, self.guard.operand, origin)

    @property
    def T(self) -> Window:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def contiguous_axis(self) -> int | None:
        """An axis along which elements are known to be neighbours in memory."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride.constant == 1]
        return max(axes, key=lambda axis: (self.shape[axis].constant != 1, axis), default=None)

    def at(self, *index: Scalar) -> Expr:
        """The offset of a cell."""
        offset = self.offset
        for position, stride in zip(index, self.strides):
            offset = offset + position * stride
        return offset

    def holds(self, *index: Scalar | None) -> Expr:
        """Whether a cell, known not to be negative, is inside. None leaves an axis unchecked."""
        inside = self.guard
        for position, extent in zip(index, self.shape):
            if position is not None:
                inside = inside & (position < extent)
        return inside

    def shifted(self, *corner: Scalar) -> Window:
        """What lies from `corner` on."""
        shape = tuple(extent - start for extent, start in zip(self.shape, corner))
        return replace(self, offset=self.at(*corner), shape=shape)

    def cut(self, *extents: Scalar) -> Window:
        """No more than the first `extents`."""
        builder = self.offset.builder
        return replace(self, shape=tuple(map(builder.min, self.shape, extents)))

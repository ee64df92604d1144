"""Arrays as a kernel sees them."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import Expr, Memory, Origin, View, Window, ops
from coopmat.ir.builder import SCALARS
from coopmat.language.context import current
from coopmat.language.signature import NARROW_LIMIT, WIDE_LIMIT

Index = Any  # an int at compile time, or an Expr


class Cut(NamedTuple):
    """How a view was cut from an array argument. The fields are those of `ir.Origin`."""

    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    corner: tuple[Index, ...]
    axes: tuple[int, ...]
    to_edge: tuple[bool, ...]

    @staticmethod
    def whole(shape: tuple[Index, ...], strides: tuple[Index, ...]) -> Cut:
        rank = len(shape)
        return Cut(shape, strides, (0,) * rank, tuple(range(rank)), (True,) * rank)

    def narrowed(self, keys: list[Any], starts: list[Index]) -> Cut:
        """After an integer or a slice with a step of 1 on each axis."""
        corner, axes, to_edge = list(self.corner), [], []
        for key, start, axis, whole in zip(keys, starts, self.axes, self.to_edge):
            first = corner[axis]
            corner[axis] = start if isinstance(first, int) and not first else first + start
            if isinstance(key, slice):
                axes.append(axis)
                to_edge.append(whole and key.stop is None)
        return Cut(self.shape, self.strides, tuple(corner), tuple(axes), tuple(to_edge))

    def origin(self) -> Origin:
        b = current()
        shape, strides, corner = (tuple(b.expr(x, b.index).operand for x in xs) for xs in self[:3])
        return Origin(shape, strides, corner, self.axes, self.to_edge)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A strided view of an array argument, of shared memory or of a pipeline's tile.

    Index it as in NumPy. Slices clamp. An integer that is out of range is a bug: the simulator
    reports it, and a device reads zero or drops the write.
    """

    memory: Memory
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]  # in elements
    offset: Index = 0
    guard: Any = True
    cut: Cut | None = None  # if it is a box of neighbouring cells in an array argument

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.memory.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        cut = self.cut
        cut = cut and cut._replace(axes=cut.axes[::-1], to_edge=cut.to_edge[::-1])
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1], cut=cut)

    def __repr__(self) -> str:
        return f"the {self.ndim}-dimensional {self.dtype} tensor {self.memory.name}"

    def __iter__(self) -> Any:
        raise KernelError(f"cannot iterate over {self!r}", hint="Loop over range(len(tensor)).")

    def __getitem__(self, key: Any) -> Any:
        part = self.part(key)
        if part.ndim:
            return part
        return current().load(part.memory, part.offset, guard=part.guard)

    def __setitem__(self, key: Any, value: Any) -> None:
        part = self.part(key).writable()
        if part.ndim or not isinstance(value, SCALARS) or getattr(value, "width", 1) > 1:
            raise KernelError(
                f"only one number can be assigned to {self!r}, with an index for each axis",
                hint="Store a fragment or a vector with cm.store(view, value).",
            )
        current().store(part.memory, part.offset, value, part.guard)

    def part(self, key: Any) -> Tensor:
        """`self[key]`, but a view even where it is one element."""
        keys = list(key) if isinstance(key, tuple) else [key]
        named = sum(item is not None and item is not ... for item in keys)
        if named > self.ndim:
            raise KernelError(f"{named} indices are too many for {self!r}")
        gap = next((i for i, item in enumerate(keys) if item is ...), len(keys))
        keys[gap : gap + 1] = [slice(None)] * (self.ndim - named)

        axes = iter(enumerate(zip(self.shape, self.strides)))
        shape: list[Index] = []
        strides: list[Index] = []
        offset, guard, cut, starts = self.offset, self.guard, self.cut, []
        for item in keys:
            if item is None:
                shape, strides, cut = [*shape, 1], [*strides, 0], None
                continue
            axis, (extent, stride) = next(axes)
            if isinstance(item, slice):
                start, length, step = _slice(item, extent)
                cut = cut if step == 1 else None
                shape, strides = (
                    [*shape, length],
                    [*strides, stride if step == 1 else stride * step],
                )
            else:
                start, inside = _index(item, extent, f"axis {axis} of {self.memory.name}")
                guard = guard & inside
            offset = offset + start * stride
            starts.append(start)
        cut = cut.narrowed(keys, starts) if cut and len(shape) > 1 else None
        return Tensor(self.memory, tuple(shape), tuple(strides), offset, guard, cut)

    def as_matrix(self, rows: int, cols: int, stride: Index, order: str = "row") -> Tensor:
        """A flat buffer as a matrix whose rows (or with "col", columns) are `stride` numbers apart.

        A buffer of n vectors of width w, which has the shape (n, w), counts as n * w numbers.
        """
        b = current()
        if order not in ("row", "col"):
            raise KernelError(f"the order of a matrix is 'row' or 'col', not {order!r}")
        if self.ndim not in (1, 2):
            raise KernelError(
                f"a flat buffer has one axis, or two if it holds vectors, unlike {self!r}"
            )
        length, step, guard = self.shape[0], self.strides[-1], self.guard
        if self.ndim == 2:
            length, step = (
                length * self.shape[1],
                b.select(self.shape[1] == 1, self.strides[0], step),
            )
            has_no_gaps = b.expr(self.shape[0] <= 1) | (self.strides[0] == self.shape[1] * step)
            cause = f"{self.memory.name} has gaps between its vectors, so it is no flat buffer"
            b.emit(ops.Assert, has_no_gaps, f"{cause}\n  {b.location}")
        lines, inner = (rows, cols) if order == "row" else (cols, rows)
        stride = b.expr(_integer(stride))
        # Clamped in the stride's own type, so that no huge stride can wrap around into range.
        most, wide = b.expr(length), dtypes.i64
        if wide in b.target.missing_types:
            most, wide = most // b.max(lines - 1, 1) + 1, b.index
        last = b.select(stride > most, most, stride).to(wide) * (lines - 1) + (inner - 1)
        b.emit(ops.CheckIndex, last, b.expr(length), f"the flat buffer {self.memory.name}")
        strides = (stride.to(b.index) * step, step)
        fits = guard & (stride >= 0) & (last < length)
        return Tensor(
            self.memory,
            (rows, cols),
            strides if order == "row" else strides[::-1],
            self.offset,
            fits,
        )

    def writable(self) -> Tensor:
        if self.memory.space == "stage":
            raise KernelError("the tiles of cm.pipeline are read-only", hint="Use cm.shared.")
        return self

    def view(self) -> View:
        window = Window.of(
            current(), self.memory, self.shape, self.strides, self.offset, self.guard
        )
        return window.view(self.cut.origin() if self.cut else None)


def matrix(tensor: Any, user: str) -> Tensor:
    """`tensor`, checked to be what `user` needs: a view with rows and columns."""
    if not isinstance(tensor, Tensor) or tensor.ndim != 2:
        hint = "Index its batch axes first, as in t[i], or add an axis, as in t[None, :]."
        raise KernelError(
            f"{user} needs a 2-dimensional tensor, not {tensor!r}",
            hint=hint if isinstance(tensor, Tensor) else None,
        )
    return tensor


def _integer(item: Any) -> Index:
    if isinstance(item, Expr) and item.dtype.is_integer and item.width == 1:
        return item
    if isinstance(item, Expr | bool) or not hasattr(item, "__index__"):
        raise KernelError(f"an index must be an integer, not {item!r}")
    return operator.index(item)


def _index(item: Any, extent: Index, subject: str) -> tuple[Index, Any]:
    """An integer index, and whether it is in range. Only a literal counts from the end."""
    b, index = current(), _integer(item)
    if isinstance(index, int) and index < 0:
        index += extent
    if isinstance(index, int) and isinstance(extent, int) and 0 <= index < extent:
        return index, True
    index = b.expr(index)
    b.emit(ops.CheckIndex, index, b.expr(extent), subject)
    return index.to(b.index), (index >= 0) & (index < extent)


def _slice(item: slice, extent: Index) -> tuple[Index, Index, int]:
    """The start, length and step of a slice, by NumPy's rules."""
    step = 1 if item.step is None else _integer(item.step)
    if not isinstance(step, int) or step == 0:
        raise KernelError("the step of a slice must be known at compile time, and not zero")
    start, stop = (None if end is None else _integer(end) for end in (item.start, item.stop))
    if not any(isinstance(x, Expr) for x in (start, stop, extent)):
        chosen = range(extent)[start:stop:step]
        return chosen.start, len(chosen), step

    b, lowest = current(), 0 if step > 0 else -1
    longest = NARROW_LIMIT if b.index.bits == 32 else WIDE_LIMIT
    step = max(min(step, longest), -longest)  # a longer one takes the same cell, and could wrap

    def from_front(end: Index) -> Expr:
        end = b.expr(end)
        if b.meet(end, b.expr(0)) is not b.index:  # it must not wrap around as it narrows
            end = b.min(end, NARROW_LIMIT if b.index.bits == 32 else b.index.max)
            end = b.max(end, -NARROW_LIMIT) if end.dtype.kind == "int" else end
        end = end.to(b.index)
        return b.select(end < 0, b.max(end + extent, lowest), end)

    if step > 0:
        # A start past the end is left as it is: the view is empty, and it keeps its alignment.
        first = 0 if start is None else from_front(start)
        distance = (extent if stop is None else b.min(from_front(stop), extent)) - first
    else:
        first = extent - 1 if start is None else b.min(from_front(start), extent - 1)
        distance = first - (-1 if stop is None else from_front(stop))
    return first, (b.max(distance, 0) + (abs(step) - 1)) // abs(step), step

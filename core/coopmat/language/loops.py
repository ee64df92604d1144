"""What a kernel's `for` can run over, and the block's own product."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import Expr, Memory, ops
from coopmat.ir.builder import promote
from coopmat.language.context import current
from coopmat.language.fragment import Fragment
from coopmat.language.product import require_accumulates, require_role
from coopmat.language.scales import checked, product_type
from coopmat.language.signature import ALIGNMENT
from coopmat.language.tensor import Tensor, matrix
from coopmat.layout import Role, Shape, cdiv

MAX_UNROLL = 4096


class RunTimeLoop(abc.ABC):
    """A loop that becomes IR."""

    name: str
    allows_jumps = False  # block-level loops must be run to their end by every thread

    @abc.abstractmethod
    def body(self) -> contextlib.AbstractContextManager[Any]:
        """Opens the loop's region, and gives the value for the loop's variable."""

    def __iter__(self) -> Iterator[Any]:
        raise KernelError(
            f"{self.name} runs when the kernel does, so only a `for` statement can go through it",
            hint="Write one, and count the steps, or sum, in a variable.",
        )


class Range(RunTimeLoop):
    name = "this range()"
    allows_jumps = True

    def __init__(self, *bounds: Any) -> None:
        b = current()
        if not 1 <= len(bounds) <= 3 or not all(b.type_of(x).is_integer for x in bounds):
            raise KernelError(f"range() takes one to three integers, not {bounds}")
        self.start, self.stop, self.step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if not isinstance(self.step, Expr) and self.step == 0:
            raise KernelError("the step of range() must not be zero")

    @contextlib.contextmanager
    def body(self) -> Iterator[Expr]:
        b, step = current(), self.step
        stride = step if isinstance(step, Expr) else abs(int(step))
        dtype = promote(b.meet(self.start, self.stop, stride), b.index)
        start, stop = (_fitted(x, dtype, "a bound of range()") for x in (self.start, self.stop))
        if isinstance(step, Expr):
            yield from _turns(start, stop, step)
        elif step > 0:
            with b.loop(start, stop, stride) as index:
                yield index
        else:
            ones = b.expr(-1, dtype)  # `ones - x` reverses the order, and cannot wrap as `-x` can
            with b.loop(ones - start, ones - stop, stride) as index:
                yield ones - index


def _turns(start: Expr, stop: Expr, step: Expr) -> Iterator[Expr]:
    """Opens a loop whose step may have either sign, or be 0, and gives its index.

    Distances and the count of turns need all the bits of the type, so they have no sign.
    """
    b, dtype = current(), start.dtype
    up, down, step = step > 0, step < 0, step.to(dtype)
    unsigned = dtypes.UNSIGNED[dtype.itemsize]
    distance = b.select(up, stop - start, start - stop).to(unsigned)
    turns = ((distance - 1) // b.select(up, step, -step).to(unsigned) + 1).to(dtype)
    first = b.expr(int(dtype.min), dtype)
    runs = up & (start < stop) | down & (stop < start)
    with b.loop(first, b.select(runs, first + turns, first)) as turn:
        yield start + (turn - first) * step


def _fitted(number: Any, dtype: DType, subject: str) -> Expr:
    """`number` in another type. One that would wrap around is refused, at run time if need be."""
    b, low, high = current(), int(dtype.min), int(dtype.max)
    cause = f"{subject} does not fit in {dtype}"
    hint = "Cast the unsigned bound to cm.i64."
    if low:
        hint = "Indices have 64 bits in a kernel that is passed an int of 2**30 or more."
    if not isinstance(number, Expr):
        if not low <= number <= high:
            raise KernelError(f"{cause}: it is {number}", hint=hint)
    elif number.dtype.is_integer and not dtype.holds(number.dtype):
        fits = number >= max(low, int(number.dtype.min))
        fits &= number <= min(high, int(number.dtype.max))
        b.emit(ops.Assert, fits, f"{cause}\n  {b.location}\n{hint}")
        number = b.select(fits, number, 0)  # some devices go on after a failed assertion
    return b.expr(number, dtype)


class Forever(RunTimeLoop):
    name = "a while loop"
    allows_jumps = True

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        b = current()
        with b.region(repeats=True) as body:
            yield None
        b.emit(ops.Loop, tuple(body))


def unroll(*items: Any) -> list[Any]:
    """Makes a `for` run at compile time, over a sequence or over the arguments of `range`."""
    sequence = range(*items) if len(items) != 1 or hasattr(items[0], "__index__") else items[0]
    values = list(itertools.islice(sequence, MAX_UNROLL + 1))
    if len(values) > MAX_UNROLL:
        hint = "Use range(), which loops at run time."
        raise KernelError(f"a loop is unrolled at most {MAX_UNROLL} times", hint=hint)
    return values


def _tile_sizes(rank: int, tile: Any) -> tuple[int, ...]:
    given = (
        (tile.m, tile.n) if hasattr(tile, "m") else tile if isinstance(tile, Sequence) else [tile]
    )
    sizes = tuple(map(operator.index, given))
    if len(sizes) > rank or min(sizes, default=0) < 1:
        raise KernelError(
            f"{sizes} is no tile for {rank} axes: it needs a positive size for the last ones"
        )
    return (1,) * (rank - len(sizes)) + sizes


def _extents(shape: Any) -> tuple[Any, ...]:
    """An array stands for its shape."""
    extents = getattr(shape, "shape", None) or shape
    if not isinstance(extents, Sequence):
        raise KernelError(f"tiles cover a shape such as (rows, cols), or an array, not {shape!r}")
    return tuple(extents)


def tile_count(shape: Any, tile: Shape | Sequence[int] | int) -> int:
    """How many tiles `cm.tiles(shape, tile)` has: the grid that gives each block one."""
    shape = [int(n) if isinstance(n, np.integer) else n for n in _extents(shape)]  # those wrap
    return math.prod(map(cdiv, shape, _tile_sizes(len(shape), tile)))


class tiles(RunTimeLoop):
    """Loops over the corners of the tiles that cover `shape`, shared out among the grid's blocks.

    `tile` gives the sizes along the last axes, or is a `Shape` for its m and n. Each tile is run
    once whatever the size of the grid, in an order that suits the target.
    """

    name = "cm.tiles"

    def __init__(self, shape: Sequence[Any] | Tensor, tile: Shape | Sequence[int] | int) -> None:
        self.shape = _extents(shape)
        self.tile = _tile_sizes(len(self.shape), tile)

    @contextlib.contextmanager
    def body(self) -> Iterator[Any]:
        b, location = current(), current().location
        shape = tuple(_fitted(n, b.index, "an extent of cm.tiles").operand for n in self.shape)
        tile = tuple(min(size, int(b.index.max)) for size in self.tile)
        corner = tuple(b.value(b.index) for _ in shape)
        with b.region(repeats=True) as body:
            yield tuple(map(b.expr, corner))
        b.location = location
        b.emit(ops.Tiles, corner, shape, tile, tuple(body))


class pipeline(RunTimeLoop):
    """Loops over pairs of tiles: m x k along the top of `a`, and k x n down the left of `b`.

    The whole block takes part. Tiles are read-only, last one iteration, and are zero past the
    edges of `a` and `b`. The target fetches them ahead where it can.
    """

    name = "cm.pipeline"

    def __init__(self, a: Tensor, b: Tensor, *, tile: Shape) -> None:
        if not isinstance(tile, Shape):
            raise KernelError(f"the tile of cm.pipeline is a cm.Shape(m, n, k), not {tile!r}")
        self.sources = {Role.A: matrix(a, self.name), Role.B: matrix(b, self.name)}
        self.tile = tile

    @contextlib.contextmanager
    def body(self) -> Iterator[tuple[Tensor, ...]]:
        b, location = current(), current().location
        stages, staged = [], []
        for role, source in self.sources.items():
            memory = Memory(
                b.new_id(), f"{source.memory.name}_tile", "stage", source.dtype, ALIGNMENT
            )
            offset, strides, shape = (
                b.value(b.index),
                (b.value(b.index), b.value(b.index)),
                self.tile.of(role),
            )
            stages.append(ops.Stage(source.view(), *shape, memory, offset, strides))
            staged.append(Tensor(memory, shape, tuple(map(b.expr, strides)), b.expr(offset)))
        with b.region(repeats=True) as body:
            yield tuple(staged)
        b.location = location
        b.emit(ops.Pipeline, *stages, tuple(body))


def block_mma(
    a: Tensor | Fragment,
    b: Tensor,
    acc: Fragment,
    dtype: DType | tuple[DType, DType] | None = None,
    *,
    scales: tuple[Tensor | None, Tensor | None] | None = None,
    scale_block: int | tuple[int, int] = 32,
) -> Fragment:
    """`acc += a @ b` by the whole block, for tiles of `cm.pipeline` or views of shared memory.

    From here on `acc` belongs to the block, and the target decides where its cells live. The
    operands are converted to `dtype` (one, or one for each) if it is given: `cm.tf32` opts in.
    `a` may also be a fragment in any role, which then belongs to the block too.
    `scales` and `scale_block` are as for `cm.execute`, and like that it gives `acc`.
    """
    require_role(acc, Role.ACC, "cm.block_mma")
    a, b = a if isinstance(a, Fragment) else matrix(a, "cm.block_mma"), matrix(b, "cm.block_mma")
    if not all(isinstance(extent, int) for extent in a.shape + b.shape):
        raise KernelError(
            "cm.block_mma needs operands whose shapes are known at compile time",
            hint="Take them from cm.pipeline or cm.shared.",
        )
    if (a.shape[0], b.shape[1], a.shape[1]) != (*acc.shape, b.shape[0]):
        raise KernelError(f"cannot add the product of {a.shape} and {b.shape} tiles to {acc!r}")
    scaled = checked(scales, scale_block, (a.dtype, b.dtype), "cm.block_mma")
    own = [product_type(x.dtype, s[0].dtype) if s else x.dtype for x, s in zip((a, b), scaled)]
    asked = dtype if isinstance(dtype, tuple) else (dtype or own[0], dtype or own[1])
    types = tuple(map(dtypes.as_dtype, asked))
    require_accumulates(acc, *types)
    scalings = [s and ops.Scaling(s[0].view(), s[1]) for s in scaled]
    if isinstance(a, Fragment) and scaled[0]:
        raise KernelError("a fragment takes no scales in cm.block_mma", hint="Multiply it first.")
    left = (a.copy() if a is acc else a).ir if isinstance(a, Fragment) else a.view()
    current().emit(ops.BlockMma, left, b.view(), acc.ir, a.shape[1], types, *scalings)
    return acc

"""What ops work on: values, constants, variables, memory, views and fragments."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.ir.node import node
from coopmat.layout import Role

Positive = Annotated[int, Field(ge=1)]


@node
class Value:
    """A temporary that is assigned once in each thread: a scalar, or a vector of `width`."""

    id: int
    dtype: DType
    width: Positive = 1

    def __hash__(self) -> int:
        return self.id


@node
class Const:
    """A constant, as a type and bits, so that -0 and NaN survive. A vector repeats it."""

    dtype: DType
    bits: Annotated[int, Field(ge=0, lt=1 << 64)]
    width: Positive = 1

    @property
    def number(self) -> Any:
        """The constant as a Python bool, int or float."""
        return _number(self.dtype, self.bits)


Operand = Value | Const


@node
class Variable:
    """A mutable scalar or vector that is private to a thread."""

    id: int
    name: str
    dtype: DType
    width: Positive = 1


@node
class Memory:
    """A run of elements. Accesses name it and an offset in elements: there are no pointers."""

    id: int
    name: str
    space: Literal["global", "shared", "stage"]  # a stage stands for what a pipeline will choose
    dtype: DType
    align: Positive  # of element 0, in bytes
    size: int | None = None  # in elements; only shared memory has one
    packed: bool = False  # two 4-bit elements in a byte, the even one low; gone after lowering
    shape: tuple[int, ...] = ()  # of the user's shared array, to name a cell in an error


@node
class Origin:
    """Where a view lies in the array argument that it was cut from, for a copy engine that takes
    coordinates. `corner` is inside the array whenever the view holds anything."""

    shape: tuple[Operand, ...]  # the array's: params and constants
    strides: tuple[Operand, ...]
    corner: tuple[Operand, ...]
    axes: tuple[int, ...]  # the array's axis for each of the view's
    to_edge: tuple[bool, ...]  # for each of the view's axes: it is known to end with the array


@node
class View:
    """A strided window on memory. While `guard` is false it holds nothing."""

    memory: Memory
    offset: Operand
    shape: tuple[Operand, ...]
    strides: tuple[Operand, ...]
    guard: Operand
    origin: Origin | None = None


@node
class Fragment:
    """A mutable matrix that a warp holds together, or a block if it meets `BlockMma`."""

    id: int
    name: str
    role: Role
    rows: Positive
    cols: Positive
    dtype: DType
    instruction: str | None = None  # set if the user asked for that very row of the table
    k_order: Literal["steps", "runs"] = "steps"  # of an operand; see `compiler.lane_runs`

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols


@functools.lru_cache(maxsize=1 << 14)
def _integer(value: int, dtype: DType, width: int) -> Const:
    return Const(dtype, value & (1 << dtype.bits) - 1, width)


def const(value: float, dtype: DType, width: int = 1) -> Const:
    """`value` as a constant: an integer wraps around, and a float rounds to nearest."""
    if not dtype.is_float:
        return _integer(int(value), dtype, width)
    with np.errstate(over="ignore"):
        bits = np.array(float(value)).astype(dtype.numpy).view(f"u{dtype.itemsize}")
    return Const(dtype, int(bits), width)


@functools.lru_cache(maxsize=1 << 14)
def _number(dtype: DType, bits: int) -> Any:
    if dtype.is_float and not bits and dtype is not dtypes.e8m0:
        return 0.0  # without importing ml_dtypes
    if dtype.is_float:
        return float(np.array(bits, f"u{dtype.itemsize}").view(dtype.numpy))
    if dtype is dtypes.boolean:
        return bool(bits)
    return bits - (1 << dtype.bits) if bits > dtype.max else bits

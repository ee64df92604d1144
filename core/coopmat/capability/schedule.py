"""How a target wants a library kernel cut up. The kernel's source is the same for all."""

from dataclasses import dataclass

from coopmat.dtypes import DType
from coopmat.layout import Shape


@dataclass(frozen=True)
class MatmulProblem:
    """A call of `cm.matmul`, as far as a schedule depends on it."""

    batch: int
    m: int
    n: int
    k: int
    a: DType  # as stored
    b: DType
    operands: tuple[DType, DType]  # as multiplied
    acc: DType
    aligned: bool  # both operands are contiguous along an axis, in rows aligned to 16 bytes
    workers: int | None = None  # how many blocks the device runs side by side, if it is known


@dataclass(frozen=True)
class Schedule:
    tile: Shape  # what one block multiplies in one step
    warps: int
    stages: int | None = None  # how many steps' tiles a pipeline holds at once

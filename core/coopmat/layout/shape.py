"""The extents of a product, and the three roles that a matrix can have in it."""

import enum
import operator
from dataclasses import dataclass
from typing import Any

from coopmat.errors import ArgumentError

Grid = tuple[int, int, int]  # the blocks of a launch, along each axis


class Role(enum.StrEnum):
    """The place of a matrix in `ACC += A @ B`."""

    A = "a"
    B = "b"
    ACC = "acc"


@dataclass(frozen=True, slots=True)
class Shape:
    """A product of an m x k matrix and a k x n one."""

    m: int
    n: int
    k: int

    def __post_init__(self) -> None:
        for name in ("m", "n", "k"):
            extent = getattr(self, name)
            if not hasattr(extent, "__index__") or operator.index(extent) < 1:
                raise ArgumentError(f"{name} of a Shape must be a positive integer, not {extent!r}")
            object.__setattr__(self, name, operator.index(extent))

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    def of(self, role: Role) -> tuple[int, int]:
        """The rows and columns of the matrix in that role."""
        return (self.k if role is Role.B else self.m, self.k if role is Role.A else self.n)


def cdiv(count: Any, size: Any) -> Any:
    """How many pieces of `size` cover `count`. Works on the host and in kernels."""
    return (count + (size - 1)) // size

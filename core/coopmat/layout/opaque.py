"""What remains to be said of a layout that its vendor hides."""

from dataclasses import dataclass
from typing import Literal

from coopmat.dtypes import DType
from coopmat.layout.shape import Role, Shape


@dataclass(frozen=True)
class Opaque:
    """The cells of such a fragment are reached only by loading and storing it whole."""

    role: Role
    shape: Shape
    dtype: DType
    access: Literal["elements", "none"]  # "elements": a function can be applied to each, blindly
    axes: tuple[int, ...] = (0, 1)  # which may be contiguous in memory; 1 is row-major
    storable: bool = True
    align: int = 16  # of the first cell, in bytes
    stride_align: int = 16

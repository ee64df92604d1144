"""The block-scaled formats."""

from __future__ import annotations

from typing import Any, NamedTuple

from coopmat.dtypes import DType, e2m1, e2m3, e3m2, e4m3, e5m2, e8m0
from coopmat.errors import ArgumentError
from coopmat.layout import cdiv


class Format(NamedTuple):
    element: DType
    scale: DType
    block: int  # how many values share a scale

    @property
    def per_byte(self) -> int:
        return 8 // self.element.bits

    @property
    def has_global_scale(self) -> bool:
        return self.scale is not e8m0

    def part_shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the data and of the scales."""
        *outer, length = shape
        return (*outer, cdiv(length, self.per_byte)), (*outer, cdiv(length, self.block))


FORMATS = {
    "mxfp4": Format(e2m1, e8m0, 32),
    "mxfp6_e2m3": Format(e2m3, e8m0, 32),
    "mxfp6_e3m2": Format(e3m2, e8m0, 32),
    "mxfp8": Format(e4m3, e8m0, 32),
    "mxfp8_e5m2": Format(e5m2, e8m0, 32),
    "nvfp4": Format(e2m1, e4m3, 16),
}


def named(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ArgumentError(
            f"there is no format {name!r}", hint=f"The formats are {', '.join(FORMATS)}."
        )
    return FORMATS[name]

"""What a launch on this path needs beyond its arguments. The driver and `emu:` both follow it.

The recipe is a comment in the PTX, so it comes out of the disk cache with the text.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from coopmat import Array
from coopmat.sdk import NARROW_LIMIT, Grid

PREFIX = "// launch "
MAP_BYTES = 128
_STRIDE_LIMIT = 1 << 40

# The driver's numbers for CUtensorMapDataType, by the bytes of an element, and CUtensorMapSwizzle.
UNSIGNED = {1: 0, 2: 1, 4: 2}
ROUNDED_TO_TF32 = 11
_SWIZZLES = {32: 1, 64: 2, 128: 3}


def addressed(arguments: Sequence[Any]) -> list[Any]:
    """A launch's arguments as recipes take them, with an address for each array."""
    return [x.base if type(x) is Array else x for x in arguments]


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled that vary. The contiguous axis is the first."""

    data_type: int
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second axis on
    box: tuple[int, ...]
    swizzle: int


class MapRecipe(NamedTuple):
    """Arrays, extents and strides are positions among the kernel's params."""

    array: int
    data_type: int
    itemsize: int
    extents: Sequence[int | None]  # None stands for 1
    strides: Sequence[int | None]  # from the second axis on; None beside an extent of 1
    box: Sequence[int]  # along the first two axes

    def filled(self, arguments: Sequence[Any]) -> TensorMap | None:
        """None for an array that is empty, vast, or one row over and over."""
        extents = [1 if at is None else int(arguments[at]) for at in self.extents]
        strides = [0 if at is None else int(arguments[at]) * self.itemsize for at in self.strides]
        if not all(0 < n < NARROW_LIMIT for n in extents) or max(strides) >= _STRIDE_LIMIT:
            return None
        if extents[1] > 1 and not strides[0]:
            return None
        # The kernel gives 0 as the coordinate along any other axis that is broadcast.
        extents[1:] = [n if stride else 1 for n, stride in zip(extents[1:], strides)]
        row_bytes = -(-extents[0] * self.itemsize // 16) * 16
        return TensorMap(
            self.data_type,
            arguments[self.array],
            tuple(extents),
            tuple(stride or row_bytes for stride in strides),
            (*self.box, *[1] * (len(extents) - 2)),
            _SWIZZLES[self.box[0] * self.itemsize],
        )


class Start(NamedTuple):
    grid: Grid
    cluster: int  # blocks, along x
    maps: tuple[TensorMap, ...]  # the params that follow the kernel's own


class Recipe(NamedTuple):
    threads: int  # with the producer's
    registers: int | None  # that each must start with, if the warps trade them
    maps: Sequence[MapRecipe]
    persistent: bool  # any grid gives the same result, and all tiles take equally long
    # If blocks can share tiles in pairs: the param that counts the rows, and the rows of a tile.
    pairs: Sequence[int] | None

    def __str__(self) -> str:
        return PREFIX + json.dumps(self._asdict() | {"maps": [x._asdict() for x in self.maps]})

    @staticmethod
    def of(source: str) -> Recipe | None:
        """None for a kernel that is not on this path."""
        found = re.search(f"^{PREFIX}(.*)$", source, re.MULTILINE)
        if found is None:
            return None
        fields = json.loads(found[1])
        return Recipe(**fields | {"maps": [MapRecipe(**x) for x in fields["maps"]]})

    def start(self, arguments: Sequence[Any], grid: Grid, resident: int) -> Start | None:
        """`resident` blocks fit the device at once. None if TMA cannot take these arrays."""
        maps = tuple(filter(None, (recipe.filled(arguments) for recipe in self.maps)))
        if len(maps) < len(self.maps):
            return None
        if not self.persistent:
            return Start(grid, 1, maps)
        blocks, cluster = min(math.prod(grid), resident), 1
        if (
            self.pairs
            and blocks > 1
            and -(-int(arguments[self.pairs[0]]) // self.pairs[1]) % 2 == 0
        ):
            blocks, cluster = blocks // 2 * 2, 2
        return Start((blocks, 1, 1), cluster, maps)

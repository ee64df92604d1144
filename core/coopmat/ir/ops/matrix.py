"""The ops on fragments and on a block's tiles. They exist only until lowering."""

from __future__ import annotations

from typing import Literal

from coopmat.dtypes import DType
from coopmat.ir.node import node
from coopmat.ir.ops.base import BaseOp, Region, Traits
from coopmat.ir.values import Fragment, Memory, Operand, Positive, Value, View
from coopmat.layout import Layout


@node
class CellFunction:
    """Computes one cell from the same cell of some fragments and from its position."""

    cells: tuple[Value, ...]
    row: Value
    col: Value
    body: Region
    result: Operand


@node
class FragmentFill(BaseOp):
    traits = Traits(writes=("fragment",), lowered=False)
    fragment: Fragment
    value: Operand
    op: Literal["fragment_fill"] = "fragment_fill"


@node
class FragmentLoad(BaseOp):
    """Loads from the corner of `view`, converting. Cells past its edge become `fill`."""

    traits = Traits(writes=("fragment",), lowered=False)
    fragment: Fragment
    view: View
    fill: Operand
    transport: Literal["lanes"] | None = None  # None leaves it to the back end
    op: Literal["fragment_load"] = "fragment_load"


@node
class FragmentStore(BaseOp):
    """Stores the cells that lie inside `view`, after `function` if there is one, converting."""

    traits = Traits(writes=("view",), orders_memory=True, lowered=False)
    view: View
    fragment: Fragment
    function: CellFunction | None = None
    final: bool = False  # see `store_product`
    op: Literal["fragment_store"] = "fragment_store"


@node
class FragmentCast(BaseOp):
    """Copies between fragments of one extent, which may differ in type and role."""

    traits = Traits(writes=("fragment",), lowered=False)
    fragment: Fragment
    source: Fragment
    op: Literal["fragment_cast"] = "fragment_cast"


@node
class FragmentReduce(BaseOp):
    """Folds `source` along `axis`, in any order, by a function of two cells."""

    traits = Traits(writes=("fragment",), lowered=False)
    fragment: Fragment
    source: Fragment
    axis: Literal[0, 1]
    identity: Operand
    function: CellFunction
    op: Literal["fragment_reduce"] = "fragment_reduce"


@node
class FragmentTranspose(BaseOp):
    traits = Traits(writes=("fragment",), lowered=False)
    fragment: Fragment
    source: Fragment
    op: Literal["fragment_transpose"] = "fragment_transpose"


@node
class FragmentMap(BaseOp):
    """Sets each cell from those of `sources`. One of a single row or column is repeated."""

    traits = Traits(writes=("fragment",), lowered=False)
    fragment: Fragment
    sources: tuple[Fragment, ...]
    function: CellFunction
    op: Literal["fragment_map"] = "fragment_map"


@node
class FragmentPack(BaseOp):
    """Sets a fragment from a vector in each lane."""

    traits = Traits(writes=("fragment",), lowered=False)
    fragment: Fragment
    layout: Layout
    value: Operand
    op: Literal["fragment_pack"] = "fragment_pack"


@node
class FragmentUnpack(BaseOp):
    traits = Traits(results=("out",), lowered=False)
    out: Value
    layout: Layout
    source: Fragment
    op: Literal["fragment_unpack"] = "fragment_unpack"


@node
class Execute(BaseOp):
    """`acc += a @ b` on a warp's fragments."""

    traits = Traits(writes=("acc",), lowered=False)
    a: Fragment
    b: Fragment
    acc: Fragment
    scales: tuple[Operand, ...] = ()  # as for `Mma`, if the fragments name a block-scaled row
    op: Literal["execute"] = "execute"


@node
class Tiles(BaseOp):
    """Runs `body` once for each tile of `shape`, in some block of the grid and in any order."""

    traits = Traits(binds=("corner",), regions=("body",), lowered=False)
    corner: tuple[Value, ...]
    shape: tuple[Operand, ...]
    tile: tuple[Positive, ...]
    body: Region
    op: Literal["tiles"] = "tiles"


@node
class Stage:
    """One operand of a pipeline. Lowering decides what the memory, offset and strides are."""

    source: View
    rows: Positive
    cols: Positive
    memory: Memory
    offset: Value
    strides: tuple[Value, Value]

    def is_whole(self, view: View) -> bool:
        """Whether `view` is this tile as the pipeline gave it, from its corner and not turned."""
        return (view.memory, view.offset, view.strides) == (self.memory, self.offset, self.strides)


@node
class Pipeline(BaseOp):
    """Runs `body` on each pair of tiles: along the columns of `a` and down the rows of `b`."""

    traits = Traits(regions=("body",), orders_memory=True, lowered=False)
    a: Stage
    b: Stage
    body: Region
    op: Literal["pipeline"] = "pipeline"


@node
class Scaling:
    """Factors for an operand, from its corner on: `block` cells along k share one. Past the edge
    of `view` they are 1. The product is made in f32, and may be rounded to the operand's type."""

    view: View
    block: Positive


@node
class BlockMma(BaseOp):
    """`acc += a @ b` over `depth` columns of `a`, by the whole block, in the given types."""

    traits = Traits(writes=("acc",), lowered=False)
    a: View | Fragment
    b: View
    acc: Fragment
    depth: Positive
    dtypes: tuple[DType, DType]
    a_scales: Scaling | None = None
    b_scales: Scaling | None = None
    op: Literal["block_mma"] = "block_mma"

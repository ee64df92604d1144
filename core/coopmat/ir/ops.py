"""Every op, in one closed, tagged union.

The first group is what emitters and the simulator run. The fragment and block ops after it
exist only until lowering.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, GetPydanticSchema, TypeAdapter
from pydantic_core import core_schema, to_json

from coopmat.dtypes import DType
from coopmat.errors import Location
from coopmat.ir.node import node
from coopmat.ir.opcodes import Opcode
from coopmat.ir.values import Fragment, Memory, Operand, Positive, Value, Variable, View
from coopmat.layout import Layout

AtomicKind = Literal["add", "min", "max", "and", "or", "xor", "exchange", "compare_exchange"]
Coordinate = Literal["thread_id", "block_id", "grid_size"]


@dataclasses.dataclass(frozen=True, slots=True)
class Traits:
    """All that a pass needs to know about a kind of op. Names are those of its fields."""

    results: tuple[str, ...] = ()  # what it defines for the ops that follow
    binds: tuple[str, ...] = ()  # what it defines for its own regions
    writes: tuple[str, ...] = ()  # the variables, memory and fragments that it changes
    regions: tuple[str, ...] = ()
    removable: bool = False  # it may go if nothing uses what it defines or writes
    orders_memory: bool = False  # after it, memory may read differently
    lowered: bool = True  # emitters see it


_PURE = Traits(results=("out",), removable=True)


@node
class BaseOp:
    traits: ClassVar[Traits] = Traits()
    location: Location | None = field(default=None, kw_only=True, compare=False)


@node
class Compute(BaseOp):
    """A pure operation from `coopmat.ir.opcodes`."""

    traits = _PURE
    out: Value
    opcode: Opcode
    args: tuple[Operand, ...]
    picks: tuple[int, ...] = ()
    op: Literal["compute"] = "compute"


@node
class Position(BaseOp):
    """Where this thread is in its block, or this block in the grid."""

    traits = _PURE
    out: Value
    coordinate: Coordinate
    axis: Literal[0, 1, 2] = 0
    op: Literal["position"] = "position"


@node
class Read(BaseOp):
    traits = _PURE
    out: Value
    variable: Variable
    op: Literal["read"] = "read"


@node
class Write(BaseOp):
    traits = Traits(writes=("variable",), removable=True)
    variable: Variable
    value: Operand
    op: Literal["write"] = "write"


@node
class Load(BaseOp):
    """Loads neighbouring elements. Those that are masked off touch nothing and read as `fill`.

    All are masked off if `guard` is false, and those from `count` on if there is one.
    """

    traits = _PURE
    out: Value
    memory: Memory
    offset: Operand
    guard: Operand
    fill: Operand
    count: Operand | None = None
    op: Literal["load"] = "load"


@node
class Store(BaseOp):
    """Stores neighbouring elements, masked as for `Load`."""

    traits = Traits(writes=("memory",), orders_memory=True)
    memory: Memory
    offset: Operand
    value: Operand
    guard: Operand
    count: Operand | None = None
    op: Literal["store"] = "store"


@node
class Atomic(BaseOp):
    """A relaxed read-modify-write that gives the old value, or 0 if `guard` is false."""

    traits = Traits(results=("out",), writes=("memory",), orders_memory=True)
    out: Value
    kind: AtomicKind
    memory: Memory
    offset: Operand
    value: Operand
    guard: Operand
    expected: Operand | None = None
    op: Literal["atomic"] = "atomic"


@node
class CopyAsync(BaseOp):
    """Starts to copy `width` elements from global to shared memory, masked ones as zeros."""

    traits = Traits(writes=("memory",), orders_memory=True)
    memory: Memory
    offset: Operand
    source: Memory
    source_offset: Operand
    width: Positive
    guard: Operand
    count: Operand | None = None
    op: Literal["copy_async"] = "copy_async"


@node
class CopyCommit(BaseOp):
    """Closes a group of this thread's asynchronous copies."""

    op: Literal["copy_commit"] = "copy_commit"


@node
class CopyWait(BaseOp):
    """Waits until at most `pending` of this thread's groups are unfinished."""

    traits = Traits(orders_memory=True)
    pending: int
    op: Literal["copy_wait"] = "copy_wait"


@node
class Barrier(BaseOp):
    traits = Traits(orders_memory=True)
    scope: Literal["block", "warp"]
    op: Literal["barrier"] = "barrier"


@node
class Shuffle(BaseOp):
    """The `value` of another lane. The whole warp takes part."""

    traits = _PURE
    out: Value
    value: Operand
    lane: Operand
    op: Literal["shuffle"] = "shuffle"


@node
class Mma(BaseOp):
    """`acc += a @ b` by one row of the target's table, each operand in that row's layout.

    It works in place because some instructions stall on a copy of their accumulator.
    """

    traits = Traits(writes=("acc",))
    instruction: str
    a: Operand
    b: Operand
    acc: Variable
    scales: tuple[Operand, ...] = ()  # of a and b, for a block-scaled row
    op: Literal["mma"] = "mma"


@node
class LoadMatrix(BaseOp):
    """A warp loads 1, 2 or 4 matrices of 8 rows of 16 bytes from shared memory.

    Lane 8 * i + r gives the offset of row r of matrix i. Lane 4 * r + w receives 32-bit word w
    of row r of each matrix, or of its transpose as 8x8 16-bit elements. A row whose `guard` is
    false reads as zeros; an emitter sees the op only where the guard is true.
    """

    traits = _PURE
    out: Value
    memory: Memory
    offset: Operand
    guard: Operand
    transposed: bool
    op: Literal["load_matrix"] = "load_matrix"


@node
class StoreMatrix(BaseOp):
    """The reverse of `LoadMatrix`."""

    traits = Traits(writes=("memory",), orders_memory=True)
    memory: Memory
    offset: Operand
    value: Operand
    guard: Operand
    transposed: bool
    op: Literal["store_matrix"] = "store_matrix"


@node
class OpaqueLoad(BaseOp):
    """A warp loads one whole atom of an opaque layout from memory that is contiguous along `axis`.

    The stride counts cells. For a 4-bit type the memory is bytes, and the offset counts those.
    """

    traits = _PURE
    out: Value
    layout: Layout
    memory: Memory
    offset: Operand
    stride: Operand
    axis: Literal[0, 1]
    op: Literal["opaque_load"] = "opaque_load"


@node
class OpaqueStore(BaseOp):
    traits = Traits(writes=("memory",), orders_memory=True)
    value: Operand
    layout: Layout
    memory: Memory
    offset: Operand
    stride: Operand
    axis: Literal[0, 1]
    op: Literal["opaque_store"] = "opaque_store"


@node
class Intrinsic(BaseOp):
    """An operation that only one plugin knows. Passes never move or remove it."""

    traits = Traits(results=("outs",), writes=("changes",), orders_memory=True)
    outs: tuple[Value, ...]
    name: str
    args: tuple[Operand, ...]
    reads: tuple[Memory | Variable, ...] = ()
    changes: tuple[Memory | Variable, ...] = ()
    op: Literal["intrinsic"] = "intrinsic"


@node
class Print(BaseOp):
    """Each thread prints a line: the parts with nothing between them."""

    parts: tuple[str | Operand, ...]
    op: Literal["print"] = "print"


@node
class Assert(BaseOp):
    """Stops the launch if `condition` is false."""

    condition: Operand
    message: str
    op: Literal["assert"] = "assert"


@node
class CheckIndex(BaseOp):
    """Makes the simulator report an `index` outside `range(extent)`. Devices guard instead."""

    index: Operand
    extent: Operand
    subject: str
    op: Literal["check_index"] = "check_index"


@node
class Probe(BaseOp):
    """Hands something to the simulator to show or to count. No emitter sees it.

    | action | parts |
    | value | a name, an operand |
    | tensor | a name, its memory, offset, shape and strides |
    | cell | a key for a fragment, its name, rows and columns, and a cell's row, column and value |
    | print | text, operands, and the integer keys of fragments |
    | stop | none: it opens the debugger on all that was handed over |
    | emulated | how many products a warp does without a matrix unit |
    """

    action: Literal["value", "tensor", "cell", "print", "stop", "emulated"]
    parts: tuple[str | int | Operand | Memory, ...] = ()
    op: Literal["probe"] = "probe"


@node
class If(BaseOp):
    traits = Traits(regions=("then", "otherwise"), removable=True)
    condition: Operand
    then: _RegionOfOps
    otherwise: _RegionOfOps = ()
    op: Literal["if"] = "if"


@node
class For(BaseOp):
    """Counts from `start` up to `stop` by a positive `step`."""

    traits = Traits(binds=("index",), regions=("body",), removable=True)
    index: Value
    start: Operand
    stop: Operand
    step: Operand
    body: _RegionOfOps
    op: Literal["for"] = "for"


@node
class Loop(BaseOp):
    """Repeats until a `Jump` leaves it."""

    traits = Traits(regions=("body",))
    body: _RegionOfOps
    op: Literal["loop"] = "loop"


@node
class Jump(BaseOp):
    kind: Literal["break", "continue", "return"]
    op: Literal["jump"] = "jump"


@node
class CellFunction:
    """Computes one cell from the same cell of some fragments and from its position."""

    cells: tuple[Value, ...]
    row: Value
    col: Value
    body: _RegionOfOps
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
    body: _RegionOfOps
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
    body: _RegionOfOps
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


# fmt: off
AnyOp = (
    Compute | Position | Read | Write | Load | Store | Atomic | CopyAsync | CopyCommit | CopyWait
    | Barrier | Shuffle | Mma | LoadMatrix | StoreMatrix | OpaqueLoad | OpaqueStore
    | Intrinsic | Print | Assert | CheckIndex | Probe | If | For | Loop | Jump
    | FragmentFill | FragmentLoad | FragmentStore | FragmentCast | FragmentMap
    | FragmentReduce | FragmentTranspose
    | FragmentPack | FragmentUnpack | Execute | Tiles | Pipeline | BlockMma
)
# fmt: on
Op = Annotated[AnyOp, Field(discriminator="op")]


@functools.cache
def _stored_ops() -> TypeAdapter[tuple[AnyOp, ...]]:
    return TypeAdapter(tuple[Op, ...])


def _region_schema(*_: Any) -> core_schema.CoreSchema:
    # A region's ops were checked as they were made. Only JSON needs the schema of the whole union,
    # and building that into every op that has a region would double the first compilation's time.
    return core_schema.json_or_python_schema(
        core_schema.no_info_plain_validator_function(
            lambda stored: _stored_ops().validate_json(to_json(stored))
        ),
        core_schema.is_instance_schema(tuple),
        serialization=core_schema.plain_serializer_function_ser_schema(
            lambda region: _stored_ops().dump_python(region, mode="json")
        ),
    )


Region = Annotated[tuple[AnyOp, ...], GetPydanticSchema(_region_schema)]
# Fields above refer forward by this name. pydantic looks such a name up among the locals of
# whoever first builds the op, so it must be one that no caller has.
_RegionOfOps = Region

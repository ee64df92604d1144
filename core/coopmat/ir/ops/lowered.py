"""The ops that emitters and the simulator run."""

from __future__ import annotations

from typing import Literal

from coopmat.ir.node import node
from coopmat.ir.opcodes import Opcode
from coopmat.ir.ops.base import BaseOp, Region, Traits
from coopmat.ir.values import Memory, Operand, Positive, Value, Variable
from coopmat.layout import Layout

AtomicKind = Literal["add", "min", "max", "and", "or", "xor", "exchange", "compare_exchange"]
Coordinate = Literal["thread_id", "block_id", "grid_size"]

_PURE = Traits(results=("out",), removable=True)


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
    then: Region
    otherwise: Region = ()
    op: Literal["if"] = "if"


@node
class For(BaseOp):
    """Counts from `start` up to `stop` by a positive `step`."""

    traits = Traits(binds=("index",), regions=("body",), removable=True)
    index: Value
    start: Operand
    stop: Operand
    step: Operand
    body: Region
    op: Literal["for"] = "for"


@node
class Loop(BaseOp):
    """Repeats until a `Jump` leaves it."""

    traits = Traits(regions=("body",))
    body: Region
    op: Literal["loop"] = "loop"


@node
class Jump(BaseOp):
    kind: Literal["break", "continue", "return"]
    op: Literal["jump"] = "jump"

"""Every op, in one closed, tagged union."""

# ruff: noqa: F403, F405 - the union below is the one list of their names

from typing import Annotated

from pydantic import Field

from coopmat.ir.ops.base import *
from coopmat.ir.ops.lowered import *
from coopmat.ir.ops.matrix import *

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

"""All that a plugin needs from core, beside `coopmat` itself and `coopmat.ir`.

The hooks are described in `coopmat.plugin.hookspecs`.
"""

from coopmat.capability import AttentionProblem, MatmulProblem, Schedule
from coopmat.capability.target import Feature, Phases
from coopmat.compiler import blocks, conversions, fragments, matrix_moves
from coopmat.compiler.cells import CellFunction
from coopmat.compiler.dead_code import remove_dead_code
from coopmat.compiler.homes import Home, Registers, lane_step, warp_corner
from coopmat.compiler.llvm import text as llvm_text
from coopmat.compiler.llvm.emitter import LlvmEmitter
from coopmat.compiler.llvm.text import Typed
from coopmat.compiler.lowering import Lowering
from coopmat.compiler.optimizer import Optimizer
from coopmat.compiler.scaling import BlockScales
from coopmat.compiler.transfer import lanes_together
from coopmat.dtypes import UNSIGNED
from coopmat.errors import Location
from coopmat.language.signature import NARROW_LIMIT
from coopmat.layout import Cell, Grid, Opaque, Swizzle, Tiling
from coopmat.layout.linear import along, steps
from coopmat.lock import exclusive
from coopmat.plugin import hookimpl
from coopmat.runtime import kernel_log, launcher
from coopmat.runtime.cache import cached
from coopmat.runtime.compiled import Binary
from coopmat.runtime.device import Accelerator, Program
from coopmat.runtime.native import Numbers, Owner, Parameters, device_index, with_room
from coopmat.runtime.simulator import CheckingDevice
from coopmat.runtime.streams import OnStream
from coopmat.sim import rounding
from coopmat.sim.concurrent import ConcurrentEngine, Issuer, cluster_batches
from coopmat.sim.engine import Engine, batches
from coopmat.sim.flow import Hold, Scheduler, barrier_hold, meeting_points
from coopmat.sim.launch import Launch, origins, shared_cell
from coopmat.sim.matrix import load_matrices, store_matrices
from coopmat.sim.memory import Region, SharedRegion
from coopmat.sim.order import OVER, Agent
from coopmat.sim.spaces import Spaces, Span

__all__ = [
    "NARROW_LIMIT",
    "OVER",
    "UNSIGNED",
    "Accelerator",
    "Agent",
    "AttentionProblem",
    "Binary",
    "BlockScales",
    "Cell",
    "CellFunction",
    "CheckingDevice",
    "ConcurrentEngine",
    "Engine",
    "Feature",
    "Grid",
    "Hold",
    "Home",
    "Issuer",
    "Launch",
    "LlvmEmitter",
    "Location",
    "Lowering",
    "MatmulProblem",
    "Numbers",
    "OnStream",
    "Opaque",
    "Optimizer",
    "Owner",
    "Parameters",
    "Phases",
    "Program",
    "Region",
    "Registers",
    "Schedule",
    "Scheduler",
    "SharedRegion",
    "Spaces",
    "Span",
    "Swizzle",
    "Tiling",
    "Typed",
    "along",
    "barrier_hold",
    "batches",
    "blocks",
    "cached",
    "cluster_batches",
    "conversions",
    "device_index",
    "exclusive",
    "fragments",
    "hookimpl",
    "kernel_log",
    "lane_step",
    "lanes_together",
    "launcher",
    "llvm_text",
    "load_matrices",
    "matrix_moves",
    "meeting_points",
    "origins",
    "remove_dead_code",
    "rounding",
    "shared_cell",
    "steps",
    "store_matrices",
    "warp_corner",
    "with_room",
]

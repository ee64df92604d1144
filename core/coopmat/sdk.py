"""All that a plugin needs from core, beside `coopmat` itself and `coopmat.ir`.

The hooks are described in `coopmat.plugin.hookspecs`.
"""

from coopmat.capability import MatmulProblem, Schedule
from coopmat.compiler import blocks, fragments
from coopmat.compiler.cells import CellFunction
from coopmat.compiler.homes import Home, Positions, Registers, lane_step, warp_corner
from coopmat.compiler.lowering import Lowering
from coopmat.dtypes import UNSIGNED
from coopmat.errors import Location
from coopmat.layout import Cell, Swizzle, Tiling
from coopmat.layout.linear import along, steps
from coopmat.plugin import hookimpl
from coopmat.runtime.compiled import Binary
from coopmat.runtime.device import Accelerator, Program
from coopmat.sim.engine import Engine, Grid, batches
from coopmat.sim.matrix import load_matrices
from coopmat.sim.memory import Region, SharedRegion

__all__ = [
    "Accelerator",
    "Binary",
    "Cell",
    "CellFunction",
    "Engine",
    "Grid",
    "Home",
    "Location",
    "Lowering",
    "MatmulProblem",
    "Positions",
    "Program",
    "Region",
    "Registers",
    "Schedule",
    "SharedRegion",
    "Swizzle",
    "Tiling",
    "UNSIGNED",
    "along",
    "batches",
    "blocks",
    "fragments",
    "hookimpl",
    "lane_step",
    "load_matrices",
    "steps",
    "warp_corner",
]

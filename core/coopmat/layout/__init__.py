"""Where the cells of a matrix live: in the lanes of a warp, or in shared memory."""

from coopmat.layout.linear import Cell, Layout
from coopmat.layout.opaque import Opaque
from coopmat.layout.shape import Grid, Role, Shape, cdiv
from coopmat.layout.swizzle import Swizzle
from coopmat.layout.tiling import Tiling

__all__ = ["Cell", "Grid", "Layout", "Opaque", "Role", "Shape", "Swizzle", "Tiling", "cdiv"]

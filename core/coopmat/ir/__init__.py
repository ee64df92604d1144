"""What a kernel is: typed ops in structured regions, and the means to build and read them."""

from coopmat.ir import opcodes, ops, walk
from coopmat.ir.builder import Builder, Expr, Scalar
from coopmat.ir.kernel import Kernel, Parameter
from coopmat.ir.values import Const, Fragment, Memory, Operand, Origin, Value, Variable, View, const
from coopmat.ir.verifier import verify
from coopmat.ir.window import Window

__all__ = [
    "Builder",
    "Const",
    "Expr",
    "Fragment",
    "Kernel",
    "Memory",
    "Operand",
    "Origin",
    "Parameter",
    "Scalar",
    "Value",
    "Variable",
    "View",
    "Window",
    "const",
    "opcodes",
    "ops",
    "verify",
    "walk",
]

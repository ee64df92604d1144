"""What to write in place of the habits of NumPy and PyTorch that Python itself refuses here."""

from __future__ import annotations

import difflib
import types

from coopmat import dtypes
from coopmat.language.fragment import Fragment
from coopmat.language.tensor import Tensor

EACH_CELL = "Reach a fragment's cells with a function: f.map(lambda x, row, col: ...)."
WHOLE_TENSOR = (
    "A tensor is only a view of memory. Index each of its axes for a number, or load a tile of it "
    "with cm.Fragment.load."
)

_FOR_A_METHOD = {
    name: instead
    for names, instead in {
        "T t transpose": "cm.transpose(f)",
        "sum mean": "cm.row_sum(f) or cm.column_sum(f)",
        "max": "cm.row_max(f) or cm.column_max(f)",
        "min": "cm.reduce(f, cm.minimum, axis, math.inf)",
        "astype to cast half float": "cm.cast(f, dtype)",
        "store": "cm.store(view, f)",
        "zeros ones": "cm.Fragment.full(role, shape, value, dtype)",
    }.items()
    for name in names.split()
}


def advice(error: Exception) -> str | None:
    """A hint for an error that a kernel's line raised."""
    if isinstance(error, AttributeError):
        return _for_attribute(error.obj, error.name or "")
    if not isinstance(error, TypeError):
        return None
    # Python names the classes of the operands that it refuses, and gives nothing else to go by.
    text = str(error)
    if "for @" in text:
        return "Add a product to an accumulator: cm.execute(a, b, acc), or cm.block_mma."
    if "'Tensor'" in text:
        return WHOLE_TENSOR
    return EACH_CELL if "'Fragment'" in text else None


def _for_attribute(owner: object, name: str) -> str | None:
    if isinstance(owner, Tensor):
        return WHOLE_TENSOR
    if (owner is Fragment or isinstance(owner, Fragment)) and name in _FOR_A_METHOD:
        return f"Use {_FOR_A_METHOD[name]}."
    if isinstance(owner, types.ModuleType) and owner.__name__ == "coopmat":
        spelt = [dtype.name for dtype in dtypes.BY_NAME.values() if dtype.numpy_name == name]
        for near in spelt[-1:] or difflib.get_close_matches(name, owner.__all__, n=1, cutoff=0.7):
            return f"Did you mean cm.{near}?"
    return None

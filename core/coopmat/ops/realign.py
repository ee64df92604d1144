"""Copies a large operand whose rows are not aligned, as a GPU's wide and asynchronous loads need.

The copy reads each cell once, where the product would read it, slowly, for every tile.
"""

from __future__ import annotations

from collections.abc import Mapping

from coopmat.language.signature import ALIGNMENT
from coopmat.layout import cdiv
from coopmat.ops import results
from coopmat.ops.call import Setting
from coopmat.ops.matmul_plan import is_aligned
from coopmat.ops.matmul_shapes import transposed
from coopmat.runtime.array import Array
from coopmat.runtime.step import Step

# From a GPU's published rates: about here, copying takes as long as the aligned product does.
_LEAST_SIDE, _LEAST_DEPTH = 512, 128


def realigned(arrays: Mapping[str, Array], setting: Setting) -> tuple[dict[str, Array], list[Step]]:
    """`arrays` with temporaries for a and b where that pays, and the steps that fill those."""
    a, b, moved, steps = arrays["a"], arrays["b"], dict(arrays), []
    # As with split K, one kernel does the whole job unless it is for a known device.
    if not setting.workers or "any_alignment" in setting.target.features or min(a.ndim, b.ndim) < 2:
        return moved, []
    if min(a.shape[-2], b.shape[-1]) < _LEAST_SIDE or a.shape[-1] < _LEAST_DEPTH:
        return moved, []
    for name, array in (("a", a), ("b", b)):
        repeats = any(n > 1 and not stride for n, stride in zip(array.shape, array.strides))
        if is_aligned(array) or array.packed or repeats or not array.size:
            continue
        by_columns = abs(array.strides[-2]) < abs(array.strides[-1])
        source = _turned(array) if by_columns else array
        *outer, length = source.shape
        unit = ALIGNMENT // array.dtype.itemsize
        room = setting.scratch((*outer, cdiv(length, unit) * unit), array.dtype)
        copy = room.viewed(source.shape, room.strides)
        steps.append(results.copying(source, copy, setting.target))
        moved[name] = _turned(copy) if by_columns else copy
    return moved, steps


def _turned(array: Array) -> Array:
    return array.viewed(*transposed((array.shape, array.strides)))

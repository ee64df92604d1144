"""The pure operations, each with its meaning in NumPy.

The constant folder and the simulator both evaluate through this table. Arithmetic is done on
32- and 64-bit types only; narrower ones are loaded, stored, selected, picked and converted.
An operand is an array whose last axis is the vector.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.ir.fused import fma
from coopmat.ir.values import Const

Array = NDArray[Any]

# fmt: off
Opcode = Literal[
    "add", "sub", "mul", "neg", "abs",  # integers wrap around
    "min", "max",  # NaN wins
    "div", "fma", "sqrt", "floor", "ceil", "trunc", "rint",  # floats only, correctly rounded
    "exp2",  # of f32, to 2 ulps and without subnormals; only on a target with that feature
    "floordiv", "mod",  # as Python's, and 0 for a divisor of 0; gone after lowering
    "quot", "rem",  # as C's; the divisor is never 0, nor -1
    "and", "or", "xor", "not",
    "shl", "shr",  # a count past the width shifts everything out
    "eq", "ne", "lt", "le",
    "select",  # the condition may be a scalar while the choices are vectors
    "convert",  # to nearest even; a float to an integer truncates and saturates, NaN giving 0
    "bitcast",  # may change the width; element 0 is in the low bits
    "pick",  # the chosen elements of all the operands laid end to end
]
# fmt: on

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "xor", "eq", "ne"})
FLOAT_ONLY = frozenset({"exp2", "div", "fma", "sqrt", "floor", "ceil", "trunc", "rint"})
INTEGER_ONLY = frozenset({"floordiv", "mod", "quot", "rem", "shl", "shr"})
BITWISE = frozenset({"and", "or", "xor", "not"})


# The number of operands and the function, for those that work element by element.
ELEMENTWISE: dict[str, tuple[int, Callable[..., Array]]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "div": (2, np.divide),
    "fma": (3, fma),
    "sqrt": (1, np.sqrt),
    "exp2": (1, np.exp2),
    "floor": (1, np.floor),
    "ceil": (1, np.ceil),
    "trunc": (1, np.trunc),
    "rint": (1, np.rint),
    "floordiv": (2, np.floor_divide),
    "mod": (2, np.mod),
    "quot": (2, lambda a, b: (a - np.fmod(a, b)) // b),
    "rem": (2, np.fmod),
    "and": (2, np.bitwise_and),
    "or": (2, np.bitwise_or),
    "xor": (2, np.bitwise_xor),
    "not": (1, np.invert),
    "shl": (2, np.left_shift),
    "shr": (2, np.right_shift),
    "eq": (2, np.equal),
    "ne": (2, np.not_equal),
    "lt": (2, np.less),
    "le": (2, np.less_equal),
    "select": (3, np.where),
}


def evaluate(opcode: str, args: Sequence[Array], dtype: DType, picks: Sequence[int] = ()) -> Array:
    """The result, of type `dtype`. The caller silences NumPy's floating-point warnings."""
    if opcode == "convert":
        return convert(args[0], dtype)
    if opcode == "bitcast":
        return np.ascontiguousarray(args[0]).view(dtype.numpy)
    if opcode == "pick":
        outer = np.broadcast_shapes(*(arg.shape[:-1] for arg in args))
        whole = [np.broadcast_to(arg, (*outer, arg.shape[-1])) for arg in args]
        return (np.concatenate(whole, -1) if len(whole) > 1 else whole[0])[..., list(picks)]
    return ELEMENTWISE[opcode][1](*args)


def as_array(constant: Const) -> Array:
    dtype = constant.dtype
    return np.full(constant.width, constant.bits, f"u{dtype.itemsize}").view(dtype.numpy)


def convert(values: Array, dtype: DType) -> Array:
    """`values` as `dtype`, rounded once."""
    source = dtypes.as_dtype(values.dtype)
    if source.is_narrow_float or source.bits == 4:
        values = values.astype(np.float32 if source.is_float else np.int8)
    if dtype.is_integer and source.is_float:
        wide = np.nan_to_num(values.astype(np.float64))
        top = np.nextafter(float(dtype.max + 1), 0)
        whole = np.clip(wide, dtype.min, top).astype(np.uint64 if dtype.min == 0 else np.int64)
        values = np.where(wide > top, dtype.max, whole)
    if dtype.is_narrow_float:
        if source.is_integer and source.bits == 64:  # what f64 would lose marks the next bit
            marked = (values | (values & 2047) + 2047) >> 11 << 11
            values = np.where(np.abs(values.astype(np.float64)) < 2.0**53, values, marked)
        values = _to_odd_f32(values.astype(np.float64))
    if dtype is dtypes.e8m0:  # ml_dtypes rounds all that lies above the least value up
        values = np.where((values > 0) & (values < 1.5 * dtype.tiny), dtype.tiny, values)
    if dtype is dtypes.tf32:  # ties round away from zero, as the matrix units' conversions do
        rounded = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
        return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))
    return values.astype(dtype.numpy)


def _to_odd_f32(values: Array) -> Array:
    """Rounds to the f32 neighbour with an odd last bit, after which a second rounding is safe."""
    nearest = values.astype(np.float32)
    bits = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(values)).astype(np.uint32)
    return np.asarray(bits | (nearest != values)).view(np.float32)

"""The element types, and how they relate to each other and to NumPy's."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic_core import core_schema

from coopmat.errors import ArgumentError

BY_NAME: dict[str, DType] = {}


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one object for each, so compare them with `is` or `==`."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    numpy_name: str
    exponent_bits: int = 0
    fraction_bits: int = 0
    # Which bit patterns are not numbers. "ieee": the top exponent. "ones": all ones is NaN.
    # "minus_zero": the pattern of -0 is NaN. "none": every pattern is a number.
    specials: Literal["ieee", "ones", "minus_zero", "none"] = "ieee"

    def __post_init__(self) -> None:
        BY_NAME[self.name] = self

    def __repr__(self) -> str:
        return self.name

    if TYPE_CHECKING:  # in a kernel, `cm.f16(x)` is a cast

        def __call__(self, value: Any, /, *, saturate: bool = False) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @functools.cached_property
    def itemsize(self) -> int:
        """Bytes that one value takes in a register or an unpacked array."""
        return max(self.bits // 8, 1)

    @functools.cached_property
    def is_float(self) -> bool:
        """Whether it is a float of any width."""
        return self.kind == "float"

    @functools.cached_property
    def is_integer(self) -> bool:
        """Whether it is a signed or unsigned integer. `cm.boolean` is not."""
        return self.kind in ("int", "uint")

    @functools.cached_property
    def is_narrow_float(self) -> bool:
        """Whether this is a float that is only stored and converted, never computed in."""
        return self.is_float and self.fraction_bits < 23

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - (self.specials != "minus_zero")

    @functools.cached_property
    def max(self) -> int | float:
        """The largest finite value."""
        if not self.is_float:
            return (1 << self.bits - (self.kind == "int")) - 1
        code = (1 << self.exponent_bits + self.fraction_bits) - 1
        code -= {"ieee": 1 << self.fraction_bits, "ones": 1}.get(self.specials, 0)
        exponent, fraction = divmod(code, 1 << self.fraction_bits)
        return (1 + fraction / (1 << self.fraction_bits)) * 2.0 ** (exponent - self.bias)

    @functools.cached_property
    def min(self) -> int | float:
        """The lowest finite value."""
        if self.is_float:
            return self.tiny if self is e8m0 else -self.max
        return -self.max - 1 if self.kind == "int" else 0

    @property
    def tiny(self) -> float:
        """The smallest positive value of a float."""
        return 2.0 ** (-self.bias if self is e8m0 else 1 - self.bias - self.fraction_bits)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type of a host array that holds these values."""
        if hasattr(np, self.numpy_name):
            return np.dtype(self.numpy_name)
        import ml_dtypes  # slow to import, and most programs use no narrow type

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.numpy_name))
        return narrow

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is also a value of this type."""
        if self is other or other is boolean:
            return True
        if other.min < self.min or other.max > self.max:
            return False
        if not other.is_float:
            return not self.is_float or other.max < 2 << self.fraction_bits
        return (
            self.is_float
            and self.fraction_bits >= other.fraction_bits
            and self.tiny <= other.tiny
            and self.specials == "ieee"
        )

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        by_name = core_schema.no_info_after_validator_function(
            BY_NAME.__getitem__, core_schema.literal_schema(list(BY_NAME))
        )
        return core_schema.json_or_python_schema(
            by_name,
            core_schema.is_instance_schema(cls),
            serialization=core_schema.to_string_ser_schema(),
        )


boolean = DType("bool", "bool", 1, "bool")
i8 = DType("i8", "int", 8, "int8")
u8 = DType("u8", "uint", 8, "uint8")
i16 = DType("i16", "int", 16, "int16")
u16 = DType("u16", "uint", 16, "uint16")
i32 = DType("i32", "int", 32, "int32")
u32 = DType("u32", "uint", 32, "uint32")
i64 = DType("i64", "int", 64, "int64")
u64 = DType("u64", "uint", 64, "uint64")
i4 = DType("i4", "int", 4, "int4")
u4 = DType("u4", "uint", 4, "uint4")
f16 = DType("f16", "float", 16, "float16", 5, 10)
bf16 = DType("bf16", "float", 16, "bfloat16", 8, 7)
tf32 = DType("tf32", "float", 32, "float32", 8, 10)
f32 = DType("f32", "float", 32, "float32", 8, 23)
f64 = DType("f64", "float", 64, "float64", 11, 52)
e4m3 = DType("e4m3", "float", 8, "float8_e4m3fn", 4, 3, "ones")
e5m2 = DType("e5m2", "float", 8, "float8_e5m2", 5, 2)
e4m3fnuz = DType("e4m3fnuz", "float", 8, "float8_e4m3fnuz", 4, 3, "minus_zero")
e5m2fnuz = DType("e5m2fnuz", "float", 8, "float8_e5m2fnuz", 5, 2, "minus_zero")
e3m2 = DType("e3m2", "float", 6, "float6_e3m2fn", 3, 2, "none")
e2m3 = DType("e2m3", "float", 6, "float6_e2m3fn", 2, 3, "none")
e2m1 = DType("e2m1", "float", 4, "float4_e2m1fn", 2, 1, "none")
e8m0 = DType("e8m0", "float", 8, "float8_e8m0fnu", 8, 0, "ones")

# The unsigned integer of each item size, for handling values as bits.
UNSIGNED = {1: u8, 2: u16, 4: u32, 8: u64}

_BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in BY_NAME.values() if dtype is not tf32}
_name_of = functools.lru_cache(256)(operator.attrgetter("name"))  # NumPy works it out each time


def as_dtype(dtype: Any) -> DType:
    """The type that `dtype` names: ours, NumPy's, ml_dtypes', torch's, or the name of one."""
    if isinstance(dtype, DType):
        return dtype
    numpys = isinstance(dtype, type | np.dtype)
    name = _name_of(np.dtype(dtype)) if numpys else str(dtype).removeprefix("torch.")
    found = BY_NAME.get(name) or _BY_NUMPY_NAME.get(name)
    if found is None:
        raise ArgumentError(
            f"coopmat has no element type {name}", hint=f"The types are {', '.join(BY_NAME)}."
        )
    return found


@functools.cache
def common(a: DType, b: DType) -> DType:
    """The narrowest type that holds both. Where none does (i64 and a float), it is f64."""
    floats = (f16, bf16, f32, f64)
    wider = floats if a.is_float or b.is_float else (i8, u8, i16, u16, i32, u32, i64)
    return next((dtype for dtype in (a, b, *wider) if dtype.holds(a) and dtype.holds(b)), f64)


def accumulator(dtype: DType) -> DType:
    """The type in which products of `dtype` are summed."""
    if dtype.is_float:
        return f64 if dtype is f64 else f32
    return dtype if dtype.bits >= 32 else i32

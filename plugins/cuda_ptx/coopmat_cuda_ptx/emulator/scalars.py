"""PTX's scalar types and literals, as NumPy holds them."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BITS = ("b16", "b32", "b64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)
BYTES = ("b8", "u8", "s8")
FLOATS = ("f32", "f64")
WORDS = (*BITS, *INTEGERS, *FLOATS)

# A type that no instruction here computes in is held as its bits.
_HELD_AS = {
    **{name: f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}" for name in BYTES + WORDS},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2"), "u2"),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), "u4"),
    "e2m1x2": "u1",
    "f32": "f4",
    "f64": "f8",
    "pred": "?",
}
TYPES: dict[str, np.dtype[Any]] = {name: np.dtype(code) for name, code in _HELD_AS.items()}

_INTEGER = re.compile(
    r"([-+]?)(?:(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|[1-9]\d{0,19})|(0[0-7]*))U?"
)
_FLOAT_BITS = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")
_DECIMAL = re.compile(r"-?\d+(\.\d*([eE][-+]?\d+)?|[eE][-+]?\d+)")


def integer(text: str) -> int | None:
    if not (found := _INTEGER.fullmatch(text)):
        return None
    sign, digits, octal = found.groups()
    return int(sign + digits, 0) if digits else int(sign + octal, 8)


def constant(number: int, type_: str) -> Array:
    """The low bits of `number`, the same in every thread."""
    if type_ == "pred":
        return np.full((1, 1), number != 0)
    size = TYPES[type_].itemsize
    return np.full((1, 1), number % (1 << 8 * size), f"u{size}").view(TYPES[type_])


def literal(text: str, type_: str) -> Array | None:
    """None unless `text` is a literal that an operand of this type may be."""
    if (number := integer(text)) is not None:
        return None if type_ in FLOATS else constant(number, type_)
    if _FLOAT_BITS.fullmatch(text):
        value = constant(int(text[2:], 16), "f32" if text[1] in "fF" else "f64")
    elif _DECIMAL.fullmatch(text):
        value = np.full((1, 1), float(text))
    else:
        return None
    if type_ not in (*FLOATS, "b32", "b64"):
        return None
    with np.errstate(all="ignore"):
        return value.astype(f"f{TYPES[type_].itemsize}").view(TYPES[type_])

"""Instructions that compute a register from registers: integers, bits, floats and comparisons."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from coopmat.ir.fused import fma
from coopmat_cuda_ptx.emulator import floats
from coopmat_cuda_ptx.emulator.conversions import FORMATS, decode, encode
from coopmat_cuda_ptx.emulator.decoder import Action, Decoder, Instruction, Machine
from coopmat_cuda_ptx.emulator.scalars import BITS, FLOATS, INTEGERS, SIGNED, TYPES, WORDS, Array

Function = Callable[..., Array]

# The number of operands, and the function.
_INTEGER: dict[str, tuple[int, Function]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    # Both truncate. Dividing by zero gives no particular value, so here it is one that shows.
    "div": (2, lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)),
    "rem": (2, lambda a, b: np.where(b == 0, ~b, np.fmod(a, b))),
}
_LOGIC: dict[str, tuple[int, Function]] = {
    "and": (2, np.bitwise_and),
    "or": (2, np.bitwise_or),
    "xor": (2, np.bitwise_xor),
    "not": (1, np.invert),
}
# Also the modifiers of which one must be given, where "" stands for none.
_FLOAT: dict[str, tuple[int, Function, tuple[str, ...]]] = {
    "add": (2, np.add, ("rn", "")),
    "sub": (2, np.subtract, ("rn", "")),
    "mul": (2, np.multiply, ("rn", "")),
    "fma": (3, fma, ("rn",)),
    "mad": (3, fma, ("rn",)),
    "div": (2, np.divide, ("rn", "full", "approx")),
    "rcp": (1, np.reciprocal, ("rn", "approx")),
    "sqrt": (1, np.sqrt, ("rn", "approx")),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a), ("approx",)),
    "ex2": (1, np.exp2, ("approx",)),
    "lg2": (1, np.log2, ("approx",)),
    "sin": (1, np.sin, ("approx",)),
    "cos": (1, np.cos, ("approx",)),
    "tanh": (1, np.tanh, ("approx",)),
    "neg": (1, np.negative, ("",)),
    "abs": (1, np.abs, ("",)),
    "copysign": (2, lambda sign, size: np.copysign(size, sign), ("",)),
    "min": (2, functools.partial(floats.extreme, largest=False, nan_wins=False), ("",)),
    "max": (2, functools.partial(floats.extreme, largest=True, nan_wins=False), ("",)),
}
_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _numeric(it: Instruction) -> Action:
    if it.name == "mul" and it.take("f16x2"):
        it.take("rn")
        return it.compute(_multiply_halves, "f16x2", "f16x2", "f16x2")
    if it.name == "fma" and it.take("bf16x2"):
        it.need("rn")
        return it.compute(_multiply_add_bfloats, *["bf16x2"] * 4)
    type_ = it.need(*INTEGERS, *FLOATS)
    if type_ in FLOATS:
        return _float(it, type_)
    if it.name in ("mul", "mad"):
        return _product(it, type_)
    if it.name not in _INTEGER or (it.name in ("neg", "abs") and type_ not in SIGNED):
        it.refuse()
    count, function = _INTEGER[it.name]
    return it.compute(function, type_, *[type_] * count)


def _multiply_halves(a: Array, b: Array) -> Array:
    x, y = (np.ascontiguousarray(pairs)[..., None].view(np.float16) for pairs in (a, b))
    return np.asarray(x * y).view(np.uint32)[..., 0]


def _multiply_add_bfloats(*pairs: Array) -> Array:
    """In f64, which is exact unless the terms lie more than 2**36 apart."""
    a, b, c = (decode(np.ascontiguousarray(x)[..., None].view(np.uint16), "bf16") for x in pairs)
    return encode(floats.rounded(a * b + c, FORMATS["bf16"], "rn"), "bf16").view(np.uint32)[..., 0]


def _float(it: Instruction, type_: str) -> Action:
    if it.name not in _FLOAT:
        it.refuse()
    count, exact, modes = _FLOAT[it.name]
    if (it.take(*modes) or "") not in modes:
        it.refuse()
    single = type_ == "f32"
    if single and it.name in ("min", "max") and it.take("NaN"):
        exact = functools.partial(exact, nan_wins=True)
    flush, moves_bits = single and it.take("ftz"), it.name in ("neg", "abs", "copysign")

    def function(*values: Array) -> Array:
        result = floats.flushed(exact(*map(floats.flushed, values))) if flush else exact(*values)
        return result if moves_bits else floats.canonical(result)

    return it.compute(function, type_, *[type_] * count)


def _product(it: Instruction, type_: str) -> Action:
    part, bits = it.need("lo", "hi", "wide"), int(type_[1:])
    double = f"{type_[0]}{2 * bits}"
    if part == "wide" and double not in TYPES:
        it.refuse()
    result, wide = double if part == "wide" else type_, TYPES.get(double, object)

    def product(a: Array, b: Array) -> Array:
        full = a * b if part == "lo" else a.astype(wide) * b.astype(wide)
        return (full >> bits).astype(a.dtype) if part == "hi" else full

    if it.name == "mul":
        return it.compute(product, result, type_, type_)
    return it.compute(lambda a, b, c: product(a, b) + c, result, type_, type_, result)


def _logic(it: Instruction) -> Action:
    type_, (count, function) = it.need("pred", *BITS), _LOGIC[it.name]
    return it.compute(function, type_, *[type_] * count)


def _shift(it: Instruction) -> Action:
    left = it.name == "shl"
    type_, shift = (
        it.need(*BITS, *(() if left else INTEGERS)),
        (np.right_shift, np.left_shift)[left],
    )
    bits = int(type_[1:])  # NumPy too shifts everything out when the count reaches the width
    return it.compute(
        lambda a, n: shift(a, np.minimum(n, bits).astype(a.dtype)), type_, type_, "u32"
    )


def _ones(count: Array, like: Array) -> Array:
    """`count` set bits, in the unsigned type of the size of `like`."""
    kind = np.dtype(f"u{like.itemsize}")
    return np.asarray(~(~kind.type(0) << count.astype(kind)))


def _extract(it: Instruction) -> Action:
    type_ = it.need("u32", "u64", "s32", "s64")

    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = start & 0xFF, length & 0xFF
        kept = _ones(length, a).view(a.dtype)
        field: Array = a >> start.astype(a.dtype) & kept
        if type_ not in SIGNED:
            return field
        negative = (length > 0) & (a >> (start + length - 1).astype(a.dtype) & 1 == 1)
        return np.where(negative, field | ~kept, field)

    return it.compute(extract, type_, type_, "u32", "u32")


def _insert(it: Instruction) -> Action:
    def insert(field: Array, into: Array, start: Array, length: Array) -> Array:
        start = (start & 0xFF).astype(into.dtype)
        place = _ones(length & 0xFF, into) << start
        return np.asarray(into & ~place | field << start & place)

    type_ = it.need("b32", "b64")
    return it.compute(insert, type_, type_, type_, "u32", "u32")


def _permute(it: Instruction) -> Action:
    def permute(low: Array, high: Array, selectors: Array) -> Array:
        both, result = high.astype(np.uint64) << 32 | low, np.zeros((1, 1), np.uint32)
        for index in range(4):
            selector = selectors >> 4 * index
            byte = (both >> 8 * (selector & 7)).astype(np.uint32) & 0xFF
            if (sign := selector & 8).any():
                byte = np.where(sign, (byte >> 7) * 0xFF, byte)
            result = result | byte << 8 * index
        return result

    return it.compute(permute, it.need("b32"), "b32", "b32", "b32")


def select(a: Array, b: Array, first: Array) -> Array:
    return np.where(first, a, b)


def _select(it: Instruction) -> Action:
    type_ = it.need(*WORDS)
    return it.compute(select, type_, type_, type_, "pred")


def _comparison(it: Instruction, type_: str) -> Function:
    if type_ in BITS:
        return _ORDERED[it.need("eq", "ne")]
    if type_ in INTEGERS:
        name = it.need(*_ORDERED, *(() if type_ in SIGNED else _UNSIGNED))
        return _ORDERED[_UNSIGNED.get(name, name)]
    name = it.need(*_ORDERED, *(f"{name}u" for name in _ORDERED), "num", "nan")
    if name in _ORDERED:
        return _ORDERED[name]
    if name in ("num", "nan"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) == (name == "nan")
    return lambda a, b: _ORDERED[name[:2]](a, b) | np.isnan(a) | np.isnan(b)


def _set_predicate(it: Instruction) -> Action:
    type_ = it.need(*WORDS)
    compare = _comparison(it, type_)
    if join := it.take("and", "or", "xor"):
        logic = _LOGIC[join][1]
        return it.compute(lambda a, b, c: logic(compare(a, b), c), "pred", type_, type_, "pred")
    return it.compute(compare, "pred", type_, type_)


def _move(it: Instruction) -> Action:
    type_ = it.need("pred", *WORDS)
    out, given = it.operands(2)
    if "{" not in (out[0], given[0]):
        read, write = it.pointer(given, type_), it.destination(out, type_)
        return lambda m: write(m, read(m))

    packs = given[0] == "{"
    pieces = it.items(given if packs else out, (1, 2, 4))
    if type_ not in BITS or (piece := f"b{int(type_[1:]) // len(pieces)}") not in TYPES:
        it.wrong(f"a .{type_} is not made of {len(pieces)} pieces")
    if packs:
        read, write = it.sources(pieces, piece), it.destination(out, type_)
        return lambda m: write(m, read(m).view(TYPES[type_])[..., 0])
    read, write = it.source(given, type_), it.destinations(pieces, piece)

    def unpack(m: Machine) -> None:
        write(m, np.ascontiguousarray(read(m))[..., None].view(TYPES[piece]))

    return unpack


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys((*_INTEGER, *_FLOAT), _numeric),
    **dict.fromkeys(_LOGIC, _logic),
    "shl": _shift,
    "shr": _shift,
    "bfe": _extract,
    "bfi": _insert,
    "prmt": _permute,
    "selp": _select,
    "setp": _set_predicate,
    "mov": _move,
}

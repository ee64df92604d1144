"""`cvt`, and the bits of every floating-point format."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import coopmat as cm
from coopmat_cuda_ptx.emulator import floats
from coopmat_cuda_ptx.emulator.decoder import Action, Decoder, Instruction
from coopmat_cuda_ptx.emulator.scalars import INTEGERS, TYPES, Array

FORMATS = {
    str(dtype): dtype
    for dtype in (
        cm.f64,
        cm.f32,
        cm.tf32,
        cm.f16,
        cm.bf16,
        cm.e4m3,
        cm.e5m2,
        cm.e3m2,
        cm.e2m3,
        cm.e2m1,
    )
}
_WHOLE = ("u8", "s8", *INTEGERS)
_SCALAR = ("f16", "bf16", "f32", "f64")
_TINY_PAIRS = ("e4m3x2", "e5m2x2", "e3m2x2", "e2m3x2", "e2m1x2")
_TO_WHOLE = ("rni", "rzi", "rmi", "rpi")


def decode(bits: Array, name: str) -> Array:
    """The f64 values of a format's bits. Bits that the format lacks are ignored."""
    dtype = FORMATS[name]
    if dtype is cm.tf32:
        bits = bits & np.uint32(0xFFFFE000)
    elif dtype.bits < 8:
        bits = bits & np.uint8((1 << dtype.bits) - 1)
    return bits.view(dtype.numpy).astype(np.float64)


def encode(values: Array, name: str) -> Array:
    """The bits of the nearest values that a format has."""
    dtype = FORMATS[name]
    if dtype.bits < 8:  # these have no NaN
        values = np.where(np.isnan(values), dtype.max, values)
    bits: Array = values.astype(dtype.numpy).view(f"u{dtype.itemsize}")
    if dtype is cm.f64 or not (nan := np.isnan(values)).any():
        return bits
    return np.where(nan, 0x7FFFE000 if dtype is cm.tf32 else (1 << dtype.bits - 1) - 1, bits)


def _clamped(values: Array, to: str) -> Array:
    limits, own = np.iinfo(TYPES[to]), np.iinfo(values.dtype)
    return np.asarray(np.clip(values, max(limits.min, own.min), min(limits.max, own.max)))


def _float_to_integer(it: Instruction, to: str, source: str) -> Callable[[Array], Array]:
    whole, dtype, limits = floats.ROUNDINGS[it.need(*_TO_WHOLE)[:2]], TYPES[to], np.iinfo(TYPES[to])
    it.take("sat")  # it saturates in any case
    # NaN gives 0 only if neither type has 64 bits. Otherwise it gives the top bit alone.
    nan = (limits.min or limits.max // 2 + 1) if source == "f64" or limits.bits == 64 else 0

    def convert(bits: Array) -> Array:
        values = whole(decode(bits, source))
        result = np.maximum(values, limits.min).astype(dtype)
        result = np.where(values >= float(limits.max + 1), dtype.type(limits.max), result)
        return np.where(np.isnan(values), dtype.type(nan), result)

    return convert


def _to_float(it: Instruction, to: str, source: str) -> Callable[[Array], Array]:
    """From the bits of one `source` to those of one `to`."""
    dtype, mode, whole = FORMATS[to], None, None
    if to == source:
        whole = it.take(*_TO_WHOLE)
    elif dtype.bits <= 8:
        mode = it.need("rn")
    elif source in FORMATS and FORMATS[source].bits <= 8:
        it.need("rn")
    elif {to, source} == {"f16", "bf16"}:
        mode = it.take("rn", "rz") or "rn"
    elif source in _WHOLE or not dtype.holds(FORMATS[source]):
        mode = it.need("rn", "rz", *(("rna",) if dtype is cm.tf32 else ("rm", "rp")))
    finite = (
        it.need("satfinite") if dtype.bits <= 8 else dtype.is_narrow_float and it.take("satfinite")
    )
    unit = to in ("f16", "f32", "f64") and it.take("sat")
    wide = np.longdouble if source in ("u64", "s64") else np.float64

    def convert(bits: Array) -> Array:
        values = bits.astype(wide) if source in _WHOLE else decode(bits, source)
        if whole:
            values = floats.ROUNDINGS[whole[:2]](values)
        if mode:
            values = floats.rounded(values, dtype, mode).astype(np.float64)
        if finite:
            values = np.clip(values, -dtype.max, dtype.max)
        return encode(floats.saturated(values) if unit else values, to)

    return convert


def _convert_pair(it: Instruction, to: str, source: str) -> Action:
    """The first of two sources goes to the high half."""
    convert, dtype = _to_float(it, to[:-2], source.removesuffix("x2")), TYPES[to]

    def pair(high: Array, low: Array) -> Array:
        return np.asarray(convert(high).astype(dtype) << 4 * dtype.itemsize | convert(low))

    if source == "f32":
        return it.compute(pair, to, "f32", "f32")
    half, piece = 4 * TYPES[source].itemsize, f"u{FORMATS[source[:-2]].itemsize}"
    return it.compute(lambda x: pair((x >> half).astype(piece), x.astype(piece)), to, source)


def _convert(it: Instruction) -> Action:
    to = it.need(*_WHOLE, *_SCALAR, "tf32", "f16x2", "bf16x2", *_TINY_PAIRS)
    if to.endswith("x2"):
        others = {"f16x2": _TINY_PAIRS, "e4m3x2": ("f16x2",), "e5m2x2": ("f16x2",)}
        return _convert_pair(it, to, it.need("f32", *others.get(to, ())))
    source = it.need("f32") if to == "tf32" else it.need(*_WHOLE, *_SCALAR)
    out, given = it.operands(2)
    read = it.source(given, source, wider=source != "bf16")
    write = it.destination(out, to, wider=to not in ("bf16", "tf32"))
    if to in _WHOLE and source in _WHOLE:
        if it.take("sat"):
            return lambda m: write(m, _clamped(read(m), to).astype(TYPES[to]))
        return lambda m: write(m, read(m).astype(TYPES[to]))
    convert = (_float_to_integer if to in _WHOLE else _to_float)(it, to, source)
    return lambda m: write(m, convert(read(m)))


DECODERS: dict[str, Decoder] = {"cvt": _convert}

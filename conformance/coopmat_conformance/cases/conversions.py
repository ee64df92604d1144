"""Every type to every other: at each tie, at each end of the range, and with saturation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_conformance import numbers
from coopmat_conformance.buffers import Values, has_nan, stored
from coopmat_conformance.case import Case
from coopmat_conformance.cases import elementwise
from coopmat_conformance.diagnosis import widened
from coopmat_conformance.rig import Rig

_TYPES = (cm.boolean, *numbers.INTEGERS, *numbers.FLOATS)
_QUICK = {(cm.i8, cm.i32), (cm.u8, cm.i32), (cm.i32, cm.i8), (cm.i32, cm.i64), (cm.u32, cm.u64)}
_RANDOM = 64


def cases(target: cm.Target) -> Iterator[Case]:
    for source, dtype in itertools.permutations(_TYPES, 2):
        if source is not cm.tf32 or dtype is not cm.f32:  # f32-to-tf32 has gone that way too
            quick = cm.f32 in (source, dtype) or (source, dtype) in _QUICK
            yield Case(f"convert/{source}/to-{dtype}", _convert, (source, dtype, False), quick)
    for source, dtype in itertools.product((cm.f32, cm.f64, cm.f16, cm.i32, cm.u32), _TYPES[1:]):
        if source.is_float or not dtype.holds(source):
            quick = (source, dtype) in ((cm.f32, cm.e4m3), (cm.f32, cm.f16), (cm.i32, cm.i8))
            yield Case(f"convert/{source}/saturate-{dtype}", _convert, (source, dtype, True), quick)
    for source, dtype in itertools.permutations((cm.u8, cm.i16, cm.u32, cm.f32, cm.u64), 2):
        quick = cm.u32 in (source, dtype)
        yield Case(f"convert/{source}/bitcast-{dtype}", _bitcast, (source, dtype), quick)
    for source, by in itertools.product((cm.i32, cm.u32, cm.i64), (cm.f32, cm.f64)):
        yield Case(f"convert/{source}/through-{by}", _and_back, (source, by), by is cm.f32)


def _values(rig: Rig, dtype: cm.DType) -> list[float]:
    """All of a small type's values. For a larger one, a sample across its range."""
    if dtype is cm.boolean:
        return [0, 1]
    if dtype.bits <= 8:
        values = np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy)
    else:
        values = np.frombuffer(rig.random.bytes(_RANDOM * dtype.itemsize), stored(dtype).numpy)
    subnormals = [dtype.tiny, -3 * dtype.tiny] if dtype.is_float else []
    return [*widened(values).tolist(), *numbers.landmarks(dtype), *subnormals]


def _inputs(rig: Rig, source: cm.DType, dtype: cm.DType) -> Values:
    wanted = _values(rig, source)
    if source.bits > 8:
        marks = [x for x in _values(rig, dtype) if math.isfinite(x)]
        ties = [x + math.copysign(_step(x, dtype), x) / 2 for x in marks]
        whole = source.is_integer
        ties = [int(x) if whole else x for x in ties if math.isfinite(x)]
        # A tie's neighbours round the wrong way if the conversion rounds twice.
        beside = [x + side * (1 if whole else _step(x, source)) for x in ties for side in (-1, 1)]
        wanted += marks + ties + beside
    values = numbers.converted(np.array(wanted, object), source)
    if dtype.is_float and not has_nan(dtype):  # nothing says what NaN becomes there
        values = values[~np.isnan(widened(values))]
    return values


def _step(x: float, dtype: cm.DType) -> float:
    """From `x` to the next larger value of `dtype`."""
    if not dtype.is_float:
        return 1
    return max(math.ldexp(1, math.frexp(x)[1] - 1 - dtype.fraction_bits) * (x != 0), dtype.tiny)


def _convert(rig: Rig, source: cm.DType, dtype: cm.DType, saturate: bool) -> None:
    def convert(x: Any) -> Any:
        return cm.cast(cm.cast(x, source), dtype, saturate=saturate)

    values = _inputs(rig, source, dtype)
    expected = numbers.converted(values, dtype, saturate)
    elementwise.check(rig, convert, [values], (source, dtype), expected, signed_zeros=True)


def _and_back(rig: Rig, source: cm.DType, by: cm.DType) -> None:
    """A compiler may take the two conversions for none."""
    rig.require(by)
    values = _inputs(rig, source, by)
    expected = numbers.converted(numbers.converted(values, by), source)
    elementwise.check(
        rig, lambda x: cm.cast(cm.cast(x, by), source), [values], (source, source), expected
    )


@cm.kernel
def _reinterpret(x: cm.Tensor, out: cm.Tensor) -> None:
    i = cm.thread_id()
    if i < x.shape[0]:
        cm.store(out[i], cm.bitcast(cm.load_vector(x[i], 8 // x.dtype.itemsize), out.dtype))


def _bitcast(rig: Rig, source: cm.DType, dtype: cm.DType) -> None:
    raw = rig.random.integers(1, 0x7F, (rig.lanes * 2, 8), np.uint8)  # so none is NaN or subnormal
    raw[:, ::2] |= 0x80
    out = rig.output(raw.view(dtype.numpy).shape, dtype)
    rig.launch(_reinterpret, rig.input(raw.view(source.numpy), source), out, warps=2)
    rig.expect(out, raw.view(dtype.numpy))

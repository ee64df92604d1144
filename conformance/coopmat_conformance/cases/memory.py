"""Arguments, and scalars and vectors in any view."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_conformance import numbers
from coopmat_conformance.buffers import Place
from coopmat_conformance.case import Case
from coopmat_conformance.cases.elementwise import global_id
from coopmat_conformance.rig import Rig

_PLACES = (
    Place("row", "padded"),
    Place("row", "odd", "offset"),
    Place("col", "tight"),
    Place("row", "spread"),
    Place("row", "backwards"),
)
_SCALARS = (-7, 2**40 + 1, 0.1, True, np.uint32(2**32 - 3), np.float64(0.1), np.float16(0.1))


def cases(target: cm.Target) -> Iterator[Case]:
    for dtype, place, width in itertools.product(
        (cm.f32, cm.f16, cm.u8, cm.f64, cm.boolean), _PLACES, (1, 3, 8)
    ):
        quick = width != 3 and (dtype is cm.f32 or place.stride in ("padded", "odd"))
        yield Case(f"memory/{dtype}/{place}-by-{width}", _copy, (dtype, place, width), quick)
    for dtype, width in itertools.product((cm.e2m1, cm.i4), (1, 8)):
        for place in (Place(packed=True), Place("col", "odd", "offset", packed=True)):
            name = f"memory/{dtype}/{place}-by-{width}"
            yield Case(name, _copy, (dtype, place, width), dtype is cm.i4)
    for value in _SCALARS:
        kind = "wide-int" if type(value) is int and value >> 32 > 0 else type(value).__name__
        yield Case(f"memory/argument/{kind}-value", _argument, (value,), True)
    yield Case("memory/slices-clamp", _slices_clamp, quick=True)
    yield Case("memory/index-out-of-range", _out_of_range, quick=True)
    yield Case("memory/aliased-arguments", _aliased, quick=True)


@cm.kernel
def _copy_rows(x: cm.Tensor, out: cm.Tensor, width: cm.Const) -> None:
    row = cm.block_id(0)
    for col in range(cm.thread_id() * width, x.shape[1], cm.num_warps() * cm.warp_size() * width):
        if width == 1:
            out[row, col] = x[row, col]
        else:
            cm.store(out[row, col:], cm.load_vector(x[row, col:], width))


def _copy(rig: Rig, dtype: cm.DType, place: Place, width: int) -> None:
    values = numbers.anything(rig.random, (5, 74), dtype)
    # Threads cannot share a byte of the output, so packed values are only read.
    out = rig.output(values.shape, dtype, Place() if place.packed else place)
    rig.launch(_copy_rows, rig.input(values, dtype, place), out, width, grid=5, warps=2)
    rig.expect(out, values)


@cm.kernel
def _keep(before: int, value: Any, after: int, out: cm.Tensor) -> None:
    if cm.thread_id() == 0:
        out[0], out[1], out[2] = before, value, after


def _argument(rig: Rig, value: Any) -> None:
    wide = cm.f64 if isinstance(value, np.float64) else cm.i64 if value == 2**40 + 1 else None
    dtype = wide or (cm.u32 if isinstance(value, np.uint32) else cm.f32)
    out = rig.output((3,), dtype)
    rig.launch(_keep, 11, value, 13, out)
    rig.expect(out, np.array([11, value, 13], dtype.numpy))


@cm.kernel
def _slices(x: cm.Tensor, ends: cm.Tensor, out: cm.Tensor) -> None:
    i = global_id()
    if i < ends.shape[0]:
        start, stop = ends[i, 0], ends[i, 1]
        cm.store(out[i, 0], cm.load_vector(x[start:stop], 4, -1))
        cm.store(out[i, 1], cm.load_vector(x[start:stop:-2], 4, -1))


def _slices_clamp(rig: Rig) -> None:
    x = np.arange(1, 10)
    ends = list(itertools.product((-(2**31), -10, -9, -2, 0, 3, 8, 9, 12, 2**31 - 1), repeat=2))
    expected = [[[*x[a:b:step], -1, -1, -1, -1][:4] for step in (1, -2)] for a, b in ends]
    out = rig.output((len(ends), 2, 4), cm.i32)
    grid = cm.cdiv(len(ends), rig.lanes)
    rig.launch(_slices, rig.input(x, cm.i32), rig.input(ends, cm.i32), out, grid=grid)
    rig.expect(out, expected)


@cm.kernel
def _stray(x: cm.Tensor, out: cm.Tensor, index: int) -> None:
    if cm.thread_id() == 0:
        out[0] = x[index]
        out[index] = 5


def _out_of_range(rig: Rig) -> None:
    """The simulator reports it. A device reads zero and drops the write."""
    x, out = rig.input([1, 2, 3], cm.f32), rig.output((3,), cm.f32, holding=9)
    for index in (3, -1):
        if rig.device and rig.device.evidence == "simulated":
            with rig.stopped_by(cm.SimulationError):
                rig.launch(_stray, x, out, index)
        else:
            rig.launch(_stray, x, out, index)
            rig.expect(out, [0, 9, 9])


@cm.kernel
def _through_both(x: cm.Tensor, y: cm.Tensor) -> None:
    i = cm.thread_id()
    first = y[i]
    x[i] = first + 1
    y[i] = y[i] * 10 + first


def _aliased(rig: Rig) -> None:
    values = np.arange(2 * rig.lanes)
    both = rig.output(values.shape, cm.i32, holding=values)
    rig.launch(_through_both, both, both, warps=2)
    rig.expect(both, (values + 1) * 10 + values)

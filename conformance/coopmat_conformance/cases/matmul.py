"""`cm.matmul`, by type, size, view and schedule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import testing
from coopmat_conformance import numbers
from coopmat_conformance.buffers import PLAIN, Place
from coopmat_conformance.case import Case
from coopmat_conformance.cases import products
from coopmat_conformance.cases.fragments import TYPES, name_of
from coopmat_conformance.cases.products import HALF, SPLIT, Types
from coopmat_conformance.rig import Rig

_SINGLE: Types = cm.f32, cm.f32, cm.f32
_RAGGED, _ROUND = (37, 21, 45), (64, 48, 96)
_SIZES = (_ROUND, (1, 105, 107), (131, 1, 19), (17, 9, 1), (3, 5, 0), (150, 139, 70))
_VIEWS = (
    (PLAIN, Place("col")),
    (Place("col"), PLAIN),
    (Place("col", "padded"), Place("col", "padded")),
    (Place("row", "odd", "offset"), Place("col", "odd", "offset")),
    (Place("row", "backwards"), Place("row", "spread")),
)


def cases(target: cm.Target) -> Iterator[Case]:
    for types in TYPES:
        if cm.tf32 not in types and types[2] is not cm.f16:
            quick = types in (HALF, (cm.u8, cm.i8, cm.i32))
            yield Case(f"matmul/types/{name_of(types)}", _exact, (types, _RAGGED), quick)
    for size in _SIZES:
        name = "matmul/size/{}x{}x{}".format(*size)
        yield Case(name, _exact, (HALF, size), size == _ROUND)
    for (of_a, of_b), types in itertools.product(_VIEWS, (HALF, (cm.i8, cm.i8, cm.i32))):
        name, quick = f"matmul/view/{types[0]}-{of_a}-by-{of_b}", types is HALF and of_a is PLAIN
        yield Case(name, _exact, (types, _ROUND, of_a, of_b), quick)
    packed = (cm.e2m1, cm.e2m1, cm.f32), _ROUND, Place(packed=True), Place("col", packed=True)
    yield Case("matmul/view/packed", _exact, packed)
    for dtype in (cm.f32, cm.f16, cm.bf16, cm.f64):
        yield Case(f"matmul/signed/{dtype}", _signed, (dtype, None), dtype is cm.f32)
    yield Case("matmul/signed/tf32", _signed, (cm.f32, "tf32"))
    yield Case("matmul/nan-and-infinity", _specials, quick=True)
    yield Case("matmul/batches-broadcast", _batches)
    yield Case("matmul/alpha-beta-epilogue", _epilogue, (_RAGGED[2], None), quick=True)
    for name, k in (("even", 192), ("ragged", 203)):
        for types in (HALF, _SINGLE, (cm.i8, cm.i8, cm.i32)):
            yield Case(f"matmul/split/{types[0]}-{name}", _split, (types, k), types is HALF)
    yield Case("matmul/split/alpha-beta-epilogue", _epilogue, (203, SPLIT), quick=True)


def _exact(
    rig: Rig, types: Types, size: tuple[int, int, int], of_a: Place = PLAIN, of_b: Place = PLAIN
) -> None:
    _multiply(rig, products.exact(rig, *size, types), of_a, of_b)


def _split(rig: Rig, types: Types, k: int) -> None:
    _multiply(rig, products.exact(rig, 5, 21, k, types, (2,)), schedule=SPLIT)


def _multiply(
    rig: Rig, product: products.Product, of_a: Place = PLAIN, of_b: Place = PLAIN, **options: Any
) -> None:
    a, b, acc = product.types
    out = rig.output(product.c.shape, acc)
    given = rig.input(product.a, a, of_a), rig.input(product.b, b, of_b)
    rig.matmul(*given, c=rig.input(product.c, acc), out=out, **options)
    product.expect(rig, out)


def _signed(rig: Rig, dtype: cm.DType, precision: str | None) -> None:
    m, n, k = _RAGGED
    a, b = (numbers.anything(rig.random, shape, dtype) for shape in ((m, k), (k, n)))
    out = rig.output((m, n), dtype)
    rig.matmul(rig.input(a, dtype), rig.input(b, dtype), out=out, precision=precision)
    bound = testing.error_bound(a, b, precision=precision, target=rig.target)
    rig.expect(out, testing.reference(a, b), bound)


def _specials(rig: Rig) -> None:
    product = products.exact(rig, *_RAGGED, HALF)
    product.a[3, -1], product.a[-1, 0], product.b[-1, 5] = np.nan, np.inf, -np.inf
    _multiply(rig, product)


def _batches(rig: Rig) -> None:
    product = products.exact(rig, 9, 7, 20, _SINGLE, (3, 2))
    _multiply(rig, replace(product, a=product.a[:, :1], b=product.b[0]))


def _epilogue(rig: Rig, k: int, schedule: cm.Schedule | None) -> None:
    m, n, _ = _RAGGED
    product, values = products.exact(rig, m, n, k, HALF), rig.random.integers(-99, 99, n)
    bias = rig.input(values, cm.f32).array
    before = testing.reference(product.a, product.b, c=product.c, alpha=2, beta=-0.5)
    floor = int(np.median(before))  # so that it changes half of the cells

    def finish(x: Any, row: Any, col: Any) -> Any:
        return cm.maximum(x + bias[col] - row, floor)

    (a, b, c), out = product.inputs(rig), rig.output((m, n), cm.f32)
    rig.matmul(a, b, c=c, alpha=2, beta=-0.5, out=out, epilogue=finish, schedule=schedule)
    rig.expect(out, np.maximum(before + values - np.arange(m)[:, None], floor))

"""`cm.matmul`, and the block-level operations that it is written in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import Fragment, Role, Shape, testing
from coopmat_conformance import numbers
from coopmat_conformance.buffers import PLAIN, Place
from coopmat_conformance.case import Case
from coopmat_conformance.cases import products
from coopmat_conformance.cases.fragments import TYPES, name_of
from coopmat_conformance.cases.products import Types
from coopmat_conformance.rig import Rig

_HALF, _SINGLE = TYPES[:2]
_RAGGED, _ROUND = (37, 21, 45), (64, 48, 96)
_SIZES = (_ROUND, (1, 105, 107), (131, 1, 19), (17, 9, 1), (3, 5, 0), (150, 139, 70))
_VIEWS = (
    (PLAIN, Place("col")),
    (Place("col"), PLAIN),
    (Place("col", "padded"), Place("col", "padded")),
    (Place("row", "odd", "offset"), Place("col", "odd", "offset")),
    (Place("row", "backwards"), Place("row", "spread")),
)
_TILE = Shape(32, 32, 16)


def cases(target: cm.Target) -> Iterator[Case]:
    for types in TYPES:
        if cm.tf32 not in types and types[2] is not cm.f16:
            quick = types in (_HALF, (cm.u8, cm.i8, cm.i32))
            yield Case(f"matmul/types/{name_of(types)}", _exact, (types, _RAGGED), quick)
    for size in _SIZES:
        name = "matmul/size/{}x{}x{}".format(*size)
        yield Case(name, _exact, (_HALF, size), size == _ROUND)
    for (of_a, of_b), types in itertools.product(_VIEWS, (_HALF, (cm.i8, cm.i8, cm.i32))):
        name, quick = f"matmul/view/{types[0]}-{of_a}-by-{of_b}", types is _HALF and of_a is PLAIN
        yield Case(name, _exact, (types, _ROUND, of_a, of_b), quick)
    packed = (cm.e2m1, cm.e2m1, cm.f32), _ROUND, Place(packed=True), Place("col", packed=True)
    yield Case("matmul/view/packed", _exact, packed)
    for dtype in (cm.f32, cm.f16, cm.bf16, cm.f64):
        yield Case(f"matmul/signed/{dtype}", _signed, (dtype, None), dtype is cm.f32)
    yield Case("matmul/signed/tf32", _signed, (cm.f32, "tf32"))
    yield Case("matmul/nan-and-infinity", _specials, quick=True)
    yield Case("matmul/batches-broadcast", _batches)
    yield Case("matmul/alpha-beta-epilogue", _epilogue, quick=True)
    for warps, stages in ((1, 1), (2, 2), (4, 3), (4, None)):
        name = f"block/pipeline/{warps}-warps-{stages or 'default'}-stages"
        yield Case(name, _pipeline, (warps, stages), stages == 3)
    yield Case("block/mma-on-shared", _on_shared, quick=True)


def _exact(
    rig: Rig, types: Types, size: tuple[int, int, int], of_a: Place = PLAIN, of_b: Place = PLAIN
) -> None:
    _multiply(rig, products.exact(rig, *size, types), of_a, of_b)


def _multiply(
    rig: Rig, product: products.Product, of_a: Place = PLAIN, of_b: Place = PLAIN
) -> None:
    a, b, acc = product.types
    out = rig.output(product.c.shape, acc)
    given = rig.input(product.a, a, of_a), rig.input(product.b, b, of_b)
    rig.matmul(*given, c=rig.input(product.c, acc), out=out)
    product.expect(rig, out)


def _signed(rig: Rig, dtype: cm.DType, precision: str | None) -> None:
    m, n, k = _RAGGED
    a, b = (numbers.anything(rig.random, shape, dtype) for shape in ((m, k), (k, n)))
    out = rig.output((m, n), dtype)
    rig.matmul(rig.input(a, dtype), rig.input(b, dtype), out=out, precision=precision)
    bound = testing.error_bound(a, b, precision=precision, target=rig.target)
    rig.expect(out, testing.reference(a, b), bound)


def _specials(rig: Rig) -> None:
    product = products.exact(rig, *_RAGGED, _HALF)
    product.a[3, -1], product.a[-1, 0], product.b[-1, 5] = np.nan, np.inf, -np.inf
    _multiply(rig, product)


def _batches(rig: Rig) -> None:
    product = products.exact(rig, 9, 7, 20, _SINGLE, (3, 2))
    _multiply(rig, replace(product, a=product.a[:, :1], b=product.b[0]))


def _epilogue(rig: Rig) -> None:
    product = products.exact(rig, *_RAGGED, _HALF)
    values = rig.random.integers(-99, 99, _RAGGED[1])
    bias = rig.input(values, cm.f32).array

    def finish(x: Any, row: Any, col: Any) -> Any:
        return cm.maximum(x + bias[col] - row, 30_000)

    (a, b, c), out = product.inputs(rig), rig.output(product.c.shape, cm.f32)
    rig.matmul(a, b, c=c, alpha=2, beta=-0.5, out=out, epilogue=finish)
    before = testing.reference(product.a, product.b, c=product.c, alpha=2, beta=-0.5)
    rig.expect(out, np.maximum(before + values - np.arange(_RAGGED[0])[:, None], 30_000))


@cm.kernel
def _by_tiles(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor) -> None:
    for top, left in cm.tiles(d.shape, _TILE):
        acc = Fragment.load(Role.ACC, _TILE, c[top:, left:])
        for a_tile, b_tile in cm.pipeline(a[top:, :], b[:, left:], tile=_TILE):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(d[top:, left:], acc)


def _pipeline(rig: Rig, warps: int, stages: int | None) -> None:
    """On fewer blocks than tiles and on more, and with fewer steps than stages and more."""
    for grid, k in ((2, 88), (7, 8)):
        product, place = products.exact(rig, 70, 40, k, _HALF), Place("row", "padded")
        d = rig.output(product.c.shape, cm.f32)
        rig.launch(_by_tiles, *product.inputs(rig, place), d, grid=grid, warps=warps, stages=stages)
        product.expect(rig, d)


@cm.kernel
def _from_shared(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor) -> None:
    lhs, rhs = cm.shared((32, 16), a.dtype), cm.shared((32, 16), b.dtype)
    for i in range(cm.thread_id(), 32 * 16, cm.num_warps() * cm.warp_size()):
        lhs[i // 16, i % 16], rhs[i // 16, i % 16] = a[i // 16, i % 16], b[i % 16, i // 16]
    cm.barrier()
    acc = Fragment.load(Role.ACC, _TILE, c)
    cm.block_mma(lhs, rhs.T, acc)
    cm.store(d, acc)


def _on_shared(rig: Rig) -> None:
    product, d = products.exact(rig, 32, 32, 16, _HALF), rig.output((32, 32), cm.f32)
    rig.launch(_from_shared, *product.inputs(rig), d, warps=2)
    product.expect(rig, d)

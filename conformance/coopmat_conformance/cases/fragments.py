"""Portable fragments: any shape and any types, whatever the table has."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import coopmat as cm
from coopmat import Fragment, Role, Shape
from coopmat_conformance import numbers
from coopmat_conformance.buffers import PLAIN, Place
from coopmat_conformance.case import Case
from coopmat_conformance.cases import products
from coopmat_conformance.cases.products import HALF, Types
from coopmat_conformance.rig import Rig

TYPES: tuple[Types, ...] = (
    *((a, a, cm.f32) for a in (cm.f16, cm.f32, cm.bf16, cm.tf32, *numbers.SMALL_FLOATS)),
    *((a, a, cm.i32) for a in (cm.i8, cm.u8, cm.i4, cm.u4, cm.i16, cm.i32)),
    (cm.u8, cm.i8, cm.i32),
    (cm.i8, cm.u8, cm.i32),
    (cm.f16, cm.f16, cm.f16),
    (cm.f16, cm.bf16, cm.f32),
    (cm.f16, cm.i8, cm.f32),
    (cm.e4m3, cm.e5m2, cm.f32),
    (cm.f64, cm.f64, cm.f64),
)
_SHAPES = (Shape(16, 16, 16), Shape(5, 7, 3), Shape(16, 8, 16), Shape(8, 24, 4), Shape(17, 9, 20))
_SQUARE, _RAGGED = _SHAPES[:2]


def name_of(types: Types) -> str:
    return "-".join(map(str, types))


def cases(target: cm.Target) -> Iterator[Case]:
    for types, shape in itertools.product(TYPES, _SHAPES):
        quick = shape == _RAGGED or (types == HALF and shape != _SHAPES[-1])
        yield Case(f"fragment/{name_of(types)}/{shape}-tiles", _tiled, (types, shape, PLAIN), quick)
    for place in (Place("col"), Place("row", "spread"), Place("col", "backwards", "offset")):
        yield Case(f"fragment/view/{place}", _tiled, (HALF, _SQUARE, place), True)
    for dtype, order in itertools.product((cm.e2m1, cm.i4), ("row", "col")):
        arguments = (dtype, dtype, cm.f32 if dtype.is_float else cm.i32), _SQUARE
        place = Place(order, packed=True)  # type: ignore[arg-type]
        yield Case(f"fragment/packed/{dtype}-{order}", _tiled, (*arguments, place), order == "row")
    yield Case("fragment/f32-stays-f32", _f32_stays_f32, quick=True)
    for shape in (_SQUARE, _RAGGED):
        yield Case(f"fragment/padding-never-shows/{shape}", _padding, (shape,), True)
        for role in Role:
            yield Case(f"fragment/cells/{role}-{shape}", _cells, (role, shape), shape == _RAGGED)
        for role, dtype in itertools.product((Role.A, Role.B), (cm.f16, cm.f32, cm.i8)):
            name = f"fragment/chain/{dtype}-{shape}-as-{role}"
            yield Case(name, _chain, (role, dtype, shape), dtype is cm.f16 and shape == _SQUARE)
    for dtype in (cm.f16, cm.bf16, cm.e4m3, cm.e2m1, cm.i8, cm.u8, cm.i32, cm.f64):
        yield Case(f"fragment/cast/{dtype}", _cast, (dtype,), dtype in (cm.f16, cm.e4m3, cm.i8))
    for order in ("row", "col"):
        yield Case(f"fragment/flat-vectors/{order}", _flat_vectors, (order,), True)
    yield Case("fragment/warps-exchange", _warps_exchange, quick=True)
    yield Case("fragment/warps-diverge", _warps_diverge, quick=True)


@cm.kernel
def _tiles(
    a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor, shape: cm.Const, types: cm.Const
) -> None:
    """Each warp of each block takes a tile of one product of the batch."""
    i, top, left = cm.block_id(1), cm.warp_id() * shape.m, cm.block_id(0) * shape.n
    acc = Fragment.load(Role.ACC, shape, c[i, top:, left:], types[2])
    for k in range(0, a.shape[2], shape.k):
        lhs = Fragment.load(Role.A, shape, a[i, top:, k:], types[0])
        rhs = Fragment.load(Role.B, shape, b[i, k:, left:], types[1])
        cm.execute(lhs, rhs, acc)
    cm.store(d[i, top:, left:], acc)


def _run_tiles(rig: Rig, product: products.Product, shape: Shape, place: Place) -> None:
    batch, m, n = product.c.shape
    d = rig.output(product.c.shape, product.types[2], place)
    size = {"grid": (cm.cdiv(n, shape.n), batch), "warps": cm.cdiv(m, shape.m)}
    rig.launch(_tiles, *product.inputs(rig, place), d, shape, product.types, **size)
    product.expect(rig, d)


def _tiled(rig: Rig, types: Types, shape: Shape, place: Place) -> None:
    m, n, k = 3 * shape.m - 1, 2 * shape.n - 3, 2 * shape.k + 2
    _run_tiles(rig, products.exact(rig, m, n, k, types, (2,)), shape, place)


def _f32_stays_f32(rig: Rig) -> None:
    a = numbers.anything(rig.random, (2, 14, 8), cm.f32)
    b, c = np.tile(np.eye(8, 11, dtype="f4"), (2, 1, 1)), np.zeros((2, 14, 11), "f4")
    _run_tiles(rig, products.Product(a, b, c, (cm.f32,) * 3), _RAGGED, PLAIN)


@cm.kernel
def _beside_padding(a: cm.Tensor, b: cm.Tensor, d: cm.Tensor, shape: cm.Const) -> None:
    lhs = Fragment.load(Role.A, shape, a, fill=3) + 1
    rhs = 1 / Fragment.load(Role.B, shape, b, fill=0.5)  # padding would become infinite
    acc = Fragment.full(Role.ACC, shape, 1, cm.f32)
    cm.execute(lhs, rhs, acc)
    cm.store(d, cm.execute(Fragment.full(Role.A, shape, 2, cm.f16), rhs, acc))


def _padding(rig: Rig, shape: Shape) -> None:
    a, b = np.full((shape.m, shape.k), 3.0), np.full((shape.k, shape.n), 0.5)
    a[:-1, :-1] = rig.random.integers(1, 9, a[:-1, :-1].shape)
    b[:-1, :-2] = 0.5 ** rig.random.integers(0, 4, b[:-1, :-2].shape)
    d = rig.output((shape.m + 2, shape.n + 2), cm.f32, holding=-1)
    rig.launch(
        _beside_padding, rig.input(a[:-1, :-1], cm.f16), rig.input(b[:-1, :-2], cm.f16), d, shape
    )
    rig.expect(d, np.pad((a + 3) @ (1 / b) + 1, (0, 2), constant_values=-1))


@cm.kernel
def _cell_by_cell(
    x: cm.Tensor, bias: cm.Tensor, out: cm.Tensor, role: cm.Const, shape: cm.Const
) -> None:
    fragments = [Fragment.load(r, shape, x) for r in cm.unroll(Role)]
    cm.execute(*fragments)  # so that each takes the layout of an instruction
    value = fragments[list(Role).index(role)]
    cm.store(out[0], value.map(lambda cell, row, col: cell + row * 100 - col, cm.f32))
    cm.store(out[1], value, lambda cell, row, col: cell * bias[col] + row)
    kept, alias = value.copy(), value
    value += 1
    cm.store(out[2], cm.maximum(alias * 2 - kept, 5))


def _cells(rig: Rig, role: Role, shape: Shape) -> None:
    x, (rows, cols) = rig.random.integers(1, 9, (16, 16)), shape.of(role)
    value = x[:rows, :cols]
    if role is Role.ACC:
        value = value + x[:rows, : shape.k] @ x[: shape.k, :cols]
    bias, (row, col) = rig.random.integers(1, 9, cols), np.indices((rows, cols))
    out = rig.output((3, rows, cols), cm.f32)
    rig.launch(_cell_by_cell, rig.input(x, cm.f16), rig.input(bias, cm.f32), out, role, shape)
    expected = [value + row * 100 - col, value * bias + row, np.maximum(value + 2, 5)]
    rig.expect(out, expected, what="(map; epilogue; operators)")


@cm.kernel
def _twice(x: cm.Tensor, y: cm.Tensor, d: cm.Tensor, role: cm.Const, shape: cm.Const) -> None:
    acc = Fragment.full(Role.ACC, shape, 0, d.dtype)
    cm.execute(Fragment.load(Role.A, shape, x), Fragment.load(Role.B, shape, y), acc)
    again = cm.cast(acc, x.dtype, role=role)
    then = Shape(shape.m, 8, shape.n) if role is Role.A else Shape(8, shape.n, shape.m)
    other = Fragment.load(Role.B if role is Role.A else Role.A, then, y)
    lhs, rhs = (again, other) if role is Role.A else (other, again)
    cm.store(d, cm.execute(lhs, rhs, Fragment.full(Role.ACC, then, 0, d.dtype)))


def _chain(rig: Rig, role: Role, dtype: cm.DType, shape: Shape) -> None:
    """A result becomes an operand of the next product."""
    x, y = rig.random.integers(1, 3, (2, 16, 16))
    first = x[: shape.m, : shape.k] @ y[: shape.k, : shape.n]
    expected = first @ y[: shape.n, :8] if role is Role.A else y[:8, : shape.m] @ first
    d = rig.output(expected.shape, cm.f32 if dtype.is_float else cm.i32)
    rig.launch(_twice, rig.input(x, dtype), rig.input(y, dtype), d, role, shape)
    rig.expect(d, expected)


@cm.kernel
def _convert(x: cm.Tensor, out: cm.Tensor) -> None:
    shape = Shape(8, 8, 8)
    value = Fragment.load(Role.ACC, shape, x)
    cm.store(out[0], cm.cast(value, out.dtype))
    cm.store(out[1], value)
    cm.store(out[2], Fragment.load(Role.A, shape, x, out.dtype))
    cm.store(out[3], cm.cast(value, out.dtype, saturate=True))


def _cast(rig: Rig, dtype: cm.DType) -> None:
    x = (rig.random.normal(size=(8, 8)) * 4.0 ** rig.random.integers(-3, 10, (8, 8))).astype("f4")
    x[0, :5] = 464, 465, -1000, np.inf, np.nan if dtype is not cm.e2m1 else -np.inf
    out = rig.output((4, 8, 8), dtype)
    rig.launch(_convert, rig.input(x, cm.f32), out)
    expected = [numbers.converted(x, dtype, i == 3) for i in range(4)]
    rig.expect(out, expected, what="(cast; store; load; saturating cast)")


@cm.kernel
def _from_vectors(x: cm.Tensor, out: cm.Tensor, stride: int, order: cm.Const) -> None:
    tile = Fragment.load(Role.A, _SQUARE, x[2:], stride=stride, order=order)
    cm.store(out, tile, stride=stride - 1)


def _flat_vectors(rig: Rig, order: str) -> None:
    x = np.arange(130 * 4).reshape(130, 4)
    tile, expected = x[2:].reshape(16, 32)[:, :16], np.full((16, 31), -1)
    expected[:, :16] = tile if order == "row" else tile.T
    out = rig.output((expected.size,), cm.f16, holding=-1)
    rig.launch(_from_vectors, rig.input(x, cm.f16), out, 32, order)
    rig.expect(out, expected, through=lambda flat: flat.reshape(16, 31))


@cm.kernel
def _through_shared(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor) -> None:
    warp, tiles = cm.warp_id(), cm.shared((cm.num_warps(), 16, 16), a.dtype)
    cm.store(tiles[warp], Fragment.load(Role.A, _SQUARE, a[warp]))
    cm.barrier()
    lhs = Fragment.load(Role.A, _SQUARE, tiles[(warp + 1) % cm.num_warps()])
    rhs = Fragment.load(Role.B, _SQUARE, b[warp])
    cm.store(d[warp], cm.execute(lhs, rhs, Fragment.load(Role.ACC, _SQUARE, c[warp])))


def _warps_exchange(rig: Rig) -> None:
    product, d = products.exact(rig, 16, 16, 16, HALF, (3,)), rig.output((3, 16, 16), cm.f32)
    rig.launch(_through_shared, *product.inputs(rig), d, warps=3)
    replace(product, a=np.roll(product.a, -1, 0)).expect(rig, d)


@cm.kernel
def _uneven(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor) -> None:
    """Views that no instruction can read whole, so any detour is taken by some warps only."""
    warp = cm.warp_id()
    acc = Fragment.load(Role.ACC, _SQUARE, c[warp])
    for _ in range(warp):
        lhs, rhs = Fragment.load(Role.A, _SQUARE, a[warp]), Fragment.load(Role.B, _SQUARE, b[warp])
        acc = cm.execute(lhs, rhs, acc, out=Fragment.empty(Role.ACC, _SQUARE, cm.f32))
    if warp != 1:
        cm.store(d[warp], acc)


def _warps_diverge(rig: Rig) -> None:
    product, place = products.exact(rig, 15, 13, 11, HALF, (3,)), Place("row", "odd", "offset")
    d = rig.output(product.c.shape, cm.f32, place, holding=-1)
    rig.launch(_uneven, *product.inputs(rig, place), d, warps=3)
    twice = 2 * product.result()[2] - product.c[2]
    rig.expect(d, [product.c[0], np.full_like(twice, -1), twice])

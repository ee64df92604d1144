"""`cm.tiles`, `cm.pipeline` and `cm.block_mma`.

On aligned arrays in tiles for four warps, a target may use a copy engine. Such an engine knows only
the edges of the whole array, and may run ahead of the kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import coopmat as cm
from coopmat import Fragment, Role, Shape, testing
from coopmat_conformance.buffers import Place
from coopmat_conformance.case import Case
from coopmat_conformance.cases import products
from coopmat_conformance.cases.fragments import name_of
from coopmat_conformance.cases.products import HALF, Types
from coopmat_conformance.rig import Rig

# No larger, since a software driver is slow to compile them.
_TILE, _SHALLOW, _SMALL_TILE = Shape(64, 16, 32), Shape(64, 16, 16), Shape(32, 32, 16)
_ROW, _COL = Place("row", "padded"), Place("col", "padded")
_TYPES = (
    (cm.bf16, cm.bf16, cm.f32),
    (cm.e4m3, cm.e5m2, cm.f32),
    (cm.u8, cm.i8, cm.i32),
)


def cases(target: cm.Target) -> Iterator[Case]:
    for warps, stages in ((1, 1), (2, 2), (4, 3), (4, None)):
        name = f"block/pipeline/{warps}-warps-{stages or 'default'}-stages"
        yield Case(name, _pipeline, (warps, stages), stages == 3)
    yield Case("block/tiles/vast-extents", _vast_extents, quick=True)
    yield Case("block/mma-on-shared", _on_shared, quick=True)
    for of_a, of_b in ((_ROW, _ROW), (_COL, _COL)):
        name = f"block/slices/{of_a.order}-by-{of_b.order}"
        yield Case(name, _slices, (of_a, of_b))
    for types in _TYPES:
        yield Case(f"block/along-k/{name_of(types)}", _along_k, (types,))
    yield Case("block/depths-from-memory", _depths, quick=True)
    yield Case("block/two-products", _chained)
    yield Case("block/reads-what-it-wrote", _in_two_phases)
    yield Case("block/long-fp8-sum", _long_sum)


@cm.kernel
def _by_tiles(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor) -> None:
    for top, left in cm.tiles(d.shape, _SMALL_TILE):
        acc = Fragment.load(Role.ACC, _SMALL_TILE, c[top:, left:])
        for a_tile, b_tile in cm.pipeline(a[top:, :], b[:, left:], tile=_SMALL_TILE):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(d[top:, left:], acc)


def _pipeline(rig: Rig, warps: int, stages: int | None) -> None:
    """On fewer blocks than tiles and on more, and with fewer steps than stages and more."""
    for grid, k in ((2, 88), (7, 8)):
        product, place = products.exact(rig, 70, 40, k, HALF), Place("row", "padded")
        d = rig.output(product.c.shape, cm.f32)
        rig.launch(_by_tiles, *product.inputs(rig, place), d, grid=grid, warps=warps, stages=stages)
        product.expect(rig, d)


@cm.kernel
def _from_shared(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor) -> None:
    lhs, rhs = cm.shared((32, 16), a.dtype), cm.shared((32, 16), b.dtype)
    for i in range(cm.thread_id(), 32 * 16, cm.num_warps() * cm.warp_size()):
        lhs[i // 16, i % 16], rhs[i // 16, i % 16] = a[i // 16, i % 16], b[i % 16, i // 16]
    cm.barrier()
    acc = Fragment.load(Role.ACC, _SMALL_TILE, c)
    cm.block_mma(lhs, rhs.T, acc)
    cm.store(d, acc)


def _on_shared(rig: Rig) -> None:
    product, d = products.exact(rig, 32, 32, 16, HALF), rig.output((32, 32), cm.f32)
    rig.launch(_from_shared, *product.inputs(rig), d, warps=2)
    product.expect(rig, d)


@cm.kernel
def _on_slices(a: cm.Tensor, b: cm.Tensor, d: cm.Tensor, m: int, n: int, k: int) -> None:
    lhs, rhs, out = a[3:m, 16:k], b[16:k, 8:n], d[:m, :n]
    for top, left in cm.tiles(out.shape, _TILE):
        acc = Fragment.full(Role.ACC, _TILE, 1, cm.f32)
        for a_tile, b_tile in cm.pipeline(lhs[top:, :], rhs[:, left:], tile=_TILE):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(out[top:, left:], acc)


@cm.kernel
def _on_aligned_slices(a: cm.Tensor, b: cm.Tensor, d: cm.Tensor, m: int, n: int, k: int) -> None:
    for top, left in cm.tiles(d.shape, _TILE):
        acc = Fragment.full(Role.ACC, _TILE, 1, cm.f32)
        for a_tile, b_tile in cm.pipeline(a[top:m, 16:k], b[16:k, left:n], tile=_TILE):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(d[top:, left:], acc)


def _slices(rig: Rig, of_a: Place, of_b: Place) -> None:
    """The arrays go on, with NaN, where the slices end."""
    product, (m, n, k) = products.exact(rig, 128, 80, 112, HALF), (75, 37, 93)
    a, b = product.a.copy(), product.b.copy()
    a[m:], a[:, k:], b[k:], b[:, n:] = np.nan, np.nan, np.nan, np.nan
    given = rig.input(a, cm.f16, of_a), rig.input(b, cm.f16, of_b)

    d, expected = rig.output((128, 80), cm.f32), np.ones((128, 80))
    rig.launch(_on_aligned_slices, *given, d, m, n, k, grid=4, warps=4, stages=2)
    expected[:m, :n] += testing.reference(a[:m, 16:k], b[16:k, :n])
    rig.expect(d, expected)

    d, expected = rig.output((128, 80), cm.f32, holding=7), np.full((128, 80), 7.0)
    rig.launch(_on_slices, *given, d, m, n, k, grid=3, warps=4)
    expected[:m, :n] = 1
    expected[: m - 3, : n - 8] += testing.reference(a[3:m, 16:k], b[16:k, 8:n])
    rig.expect(d, expected)


@cm.kernel
def _batched(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor, depths: cm.Tensor) -> None:
    for i, top, left in cm.tiles(d.shape, _TILE):
        acc, rhs = Fragment.load(Role.ACC, _TILE, c[i, top:, left:]), b[i, :, left:]
        rhs = rhs if depths is None else rhs[: depths[i]]
        for a_tile, b_tile in cm.pipeline(a[i, top:, :], rhs, tile=_TILE):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(d[i, top:, left:], acc)


def _run_batched(rig: Rig, product: products.Product, depths: list[int] | None = None) -> None:
    (a, b, acc), held = product.types, product.b.copy()
    if depths:
        unread = np.arange(held.shape[1])[:, None] >= np.array(depths)[:, None, None]
        held[np.broadcast_to(unread, held.shape)] = np.nan
        product = replace(product, b=np.where(unread, 0, product.b).astype(held.dtype))
    given = rig.input(product.a, a, _ROW), rig.input(held, b, _COL), rig.input(product.c, acc)
    d = rig.output(product.c.shape, acc)
    rig.launch(_batched, *given, d, depths and rig.input(depths, cm.i32), grid=4, warps=4, stages=2)
    product.expect(rig, d)


def _along_k(rig: Rig, types: Types) -> None:
    _run_batched(rig, products.exact(rig, 100, 48, 72, types, (2,)))


def _depths(rig: Rig) -> None:
    _run_batched(rig, products.exact(rig, 70, 32, 96, HALF, (4,)), [96, 0, 33, 64])


def _long_sum(rig: Rig) -> None:
    """Small products after a large sum: a unit that keeps 13 bits would lose them all."""
    a, b = np.ones((1, 64, 512)), np.ones((1, 512, 32))
    a[..., :2], b[:, :2], a[..., 2:128] = 448, 448, 0
    types = cm.e4m3, cm.e4m3, cm.f32
    operands = (x.astype(t.numpy) for x, t in zip((a, b, np.zeros((1, 64, 32))), types))
    _run_batched(rig, products.Product(*operands, types))  # type: ignore[call-arg, arg-type]


@cm.kernel
def _two_products(x: cm.Tensor, up: cm.Tensor, down: cm.Tensor, d: cm.Tensor) -> None:
    for top, _ in cm.tiles((d.shape[0], 1), (_TILE.m, 1)):
        rows = Fragment.load(Role.A, _SHALLOW, x[top:])
        acc = Fragment.full(Role.ACC, _TILE, 0, cm.f32)
        for up_tile, down_tile in cm.pipeline(up, down, tile=Shape(16, 16, 16)):
            hidden = Fragment.full(Role.ACC, _TILE, 0, cm.f32)
            cm.block_mma(rows, up_tile, hidden)
            cm.block_mma(cm.maximum(hidden, 2), down_tile, acc, cm.f16)
        cm.store(d[top:], acc)


def _chained(rig: Rig) -> None:
    x, up, down = (rig.random.integers(0, 2, size) for size in ((120, 16), (16, 72), (72, 16)))
    d = rig.output((120, 16), cm.f32)
    given = (rig.input(values, cm.f16, _ROW) for values in (x, up, down))
    rig.launch(_two_products, *given, d, grid=2, warps=4, stages=2)
    rig.expect(d, np.maximum(x @ up, 2) @ down)


@cm.kernel
def _twice(a: cm.Tensor, b: cm.Tensor, between: cm.Tensor, d: cm.Tensor) -> None:
    for source, out in cm.unroll([(a, between), (between, d)]):
        acc = Fragment.full(Role.ACC, _TILE, 0, cm.f32)
        for a_tile, b_tile in cm.pipeline(source, b, tile=_TILE):
            cm.block_mma(a_tile, b_tile, acc)
        cm.store(out, acc)
        cm.barrier()


def _in_two_phases(rig: Rig) -> None:
    a, b = (rig.random.integers(0, 3, size) for size in ((64, 16), (16, 16)))
    between, d = rig.output((64, 16), cm.f16), rig.output((64, 16), cm.f32)
    rig.launch(_twice, rig.input(a, cm.f16), rig.input(b, cm.f16), between, d, warps=4)
    rig.expect(d, a @ b @ b)


_VAST_TILE = (1, 2**30 - 1, 2**29)


@cm.kernel
def _count_tiles(shape: cm.Tensor, out: cm.Tensor) -> None:
    for batch, top, left in cm.tiles((shape[0], shape[1], shape[2]), _VAST_TILE):
        if cm.thread_id() == 0:
            cm.atomic_add(out, (batch, top // _VAST_TILE[1], left // _VAST_TILE[2]), 1)


def _vast_extents(rig: Rig) -> None:
    """Rounding these up to whole tiles would pass the largest i32."""
    out = rig.output((2, 3, 4), cm.i32, holding=0)
    rig.launch(_count_tiles, rig.input(np.array([2, 2**31 - 1, 2**31 - 5]), cm.i32), out, grid=5)
    rig.expect(out, 1)

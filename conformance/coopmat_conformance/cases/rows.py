"""Each row of the table, through fragments that name it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import numpy as np

import coopmat as cm
from coopmat import Fragment, Role
from coopmat_conformance import diagnosis, numbers
from coopmat_conformance.buffers import PLAIN, Place, canary, poison, stored
from coopmat_conformance.case import Case
from coopmat_conformance.cases import positions, products
from coopmat_conformance.cases.products import Product
from coopmat_conformance.rig import Rig

PLACES = [
    Place(*choice)  # type: ignore[arg-type]
    for choice in itertools.product(
        ("row", "col"), ("tight", "padded", "odd"), ("aligned", "offset")
    )
]
_PACKED = [Place(packed=True), Place("col", packed=True), Place("row", "odd", "offset", True)]
_QUICK_KINDS = ("exact", "signed", "extremes", "scales-exact")


def cases(target: cm.Target) -> Iterator[Case]:
    seen = set()
    for spec in target.mma:
        # At the quick level, one row of each kind stands for the rest in all but its arithmetic.
        kind = spec.a.bits, spec.acc.is_float, bool(spec.layout(Role.A).opaque), bool(spec.scales)
        leads = kind not in seen
        seen.add(kind)
        prefix = "row/" + quote(spec.instruction, safe=":").replace("%", "+").replace("~", "+7E")
        for variant, check, arguments, quick in _variants(spec, leads):
            yield Case(f"{prefix}/{variant}", check, (spec, *arguments), quick, spec.instruction)


def _variants(spec: cm.MmaSpec, leads: bool) -> Iterator[tuple[str, Any, tuple[Any, ...], bool]]:
    for kind in products.kinds(spec):
        yield f"values/{kind}", _in_global, (PLAIN, kind), leads or kind in _QUICK_KINDS
    for place in PLACES[1:] + _PACKED * (4 in (spec.a.bits, spec.b.bits)):
        sample = place in (Place("col", "padded"), Place("row", "odd", "offset"), _PACKED[0])
        yield f"global/{place}", _in_global, (place, "exact"), leads and sample
    for place in PLACES:
        sample = place in (Place("row", "padded"), Place("col", "odd", "offset"))
        yield f"shared/{place}", _in_shared, (place,), leads and sample
    for order in ("row", "col"):
        yield f"edges/{order}", _over_edges, (Place(order, "padded"),), leads and order == "row"
    yield "fragments/fill-and-apart", _fill_and_apart, (), leads
    yield "fragments/cast", _cast, (), leads
    if not any(spec.layout(role).opaque for role in Role):
        yield "positions/asked", positions.asked, (), leads
        for role in Role:
            yield f"positions/probed-{role}-cells", positions.probed, (role,), True


def _execute(
    spec: cm.MmaSpec, a: Fragment, b: Fragment, acc: Fragment, scales: Any, out: Any = None
) -> Any:
    """`cm.execute`, for a scaled row too."""
    if spec.scales is None:
        return cm.execute(a, b, acc, out)
    registers = [cm.unpack(x, spec.layout(x.role)) for x in (a, b, acc)]
    result = spec.execute(*registers, scales=positions.scales_of_lane(spec, *scales))
    return cm.pack(Role.ACC, spec.layout(Role.ACC), result, spec.acc)


@cm.kernel
def _product(
    a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor, of_a: Any, of_b: Any, spec: cm.Const
) -> None:
    lhs, rhs, acc = [Fragment.load(role, spec, x) for role, x in zip(Role, (a, b, c))]
    cm.store(d, _execute(spec, lhs, rhs, acc, (of_a, of_b)))


def _run(rig: Rig, spec: cm.MmaSpec, product: Product, place: Place) -> None:
    d = rig.output(product.c.shape, spec.acc, place)
    given = *product.inputs(rig, place), d, *positions.scale_inputs(rig, spec, product)
    rig.launch(_product, *given, spec)
    product.expect(rig, d, spec.layout(Role.ACC))


def _in_global(rig: Rig, spec: cm.MmaSpec, place: Place, kind: str) -> None:
    _run(rig, spec, products.kinds(spec)[kind](rig, spec), place)


def _over_edges(rig: Rig, spec: cm.MmaSpec, place: Place) -> None:
    for cuts in ((1, 1, 1), (5, 3, 2)):
        m, n, k = (max(size - cut, 1) for size, cut in zip((spec.m, spec.n, spec.k), cuts))
        _run(rig, spec, products.exact(rig, m, n, k, products.types_of(spec)), place)


def _copy(source: cm.Tensor, to: cm.Tensor, count: Any) -> None:
    for i in range(cm.thread_id(), count, cm.warp_size()):
        to[i] = source[i]


@cm.kernel
def _product_in_shared(
    a: cm.Tensor,
    b: cm.Tensor,
    c: cm.Tensor,
    d: cm.Tensor,
    of_a: Any,
    of_b: Any,
    where: cm.Tensor,
    spec: cm.Const,
    order: cm.Const,
    units: cm.Const,
) -> None:
    """Each argument is the image of a shared buffer. `where` has its start and stride, in units."""
    tiles, places = [], []
    for i, (role, image) in cm.unroll(list(enumerate(zip((*Role, Role.ACC), (a, b, c, d))))):
        tile = cm.shared(_image_size(spec, role, order), image.dtype)
        _copy(image, tile, image.shape[0])
        tiles.append(tile)
        places.append((tile[(where[i, 0] & 1) * units[i] :], (where[i, 1] & 255) * units[i]))
    cm.warp_barrier()
    lhs, rhs, acc = [
        Fragment.load(role, spec, flat, stride=stride, order=order)
        for role, (flat, stride) in zip(Role, places)
    ]
    result = _execute(spec, lhs, rhs, acc, (of_a, of_b))
    cm.store(places[3][0], result, stride=places[3][1], order=order)
    cm.warp_barrier()
    _copy(tiles[3], d, d.shape[0])


def _image_size(spec: cm.MmaSpec, role: Role, order: str) -> int:
    lines, inner = spec.shape.of(role)[:: 1 if order == "row" else -1]
    return int(cm.cdiv(lines * (inner + 16 + -inner % 16) + 1, 16) * 16)


def _in_shared(rig: Rig, spec: cm.MmaSpec, place: Place) -> None:
    product, turn = products.kinds(spec)["exact"](rig, spec), 1 if place.order == "row" else -1
    start, images, where, units = int(place.start == "offset"), [], [], []
    for role, values in zip((*Role, None), (product.a, product.b, product.c, product.result())):
        dtype, lines = stored(spec.dtype(role or Role.ACC)), values if turn == 1 else values.T
        inner, unit = lines.shape[1], 16 // dtype.itemsize
        padded = inner + unit + -inner % unit
        stride = {"tight": inner, "padded": padded, "odd": inner + 1 | 1}[place.stride]
        units.append(1 if start or place.stride == "odd" else math.gcd(inner, unit))
        where.append((start, stride // units[-1]))
        size = _image_size(spec, role or Role.ACC, place.order)
        image = np.repeat(poison(dtype) if role else canary(dtype), size)
        cells = start + np.add.outer(np.arange(len(lines)) * stride, np.arange(inner))
        image[cells] = lines if role else image[0]
        images.append(rig.input(image, dtype) if role else rig.output((size,), dtype))
    given = *images, *positions.scale_inputs(rig, spec, product), rig.input(where, cm.i32)
    rig.launch(_product_in_shared, *given, spec, place.order, tuple(units))
    d, in_d = images[3], cells if turn == 1 else cells.T
    product.expect(rig, d, spec.layout(Role.ACC), through=lambda flat: flat[in_d])
    what = "the shared memory around D"
    rig.expect(d, canary(spec.acc), what=what, through=lambda flat: np.delete(flat, cells))


@cm.kernel
def _filled(
    a: cm.Tensor,
    b: cm.Tensor,
    c: cm.Tensor,
    d: cm.Tensor,
    of_a: Any,
    of_b: Any,
    value: int,
    spec: cm.Const,
) -> None:
    lhs, rhs, acc = [Fragment.load(role, spec, x) for role, x in zip(Role, (a, b, c))]
    apart = Fragment.empty(Role.ACC, spec)
    cm.store(
        d[0], _execute(spec, Fragment.full(Role.A, spec, value), rhs, acc, (of_a, of_b), apart)
    )
    cm.store(d[1], acc)
    acc.fill(value + 4)
    cm.store(d[2], _execute(spec, lhs, Fragment.full(Role.B, spec, 2), acc, (of_a, of_b)))


def _fill_and_apart(rig: Rig, spec: cm.MmaSpec) -> None:
    product = products.kinds(spec)["exact"](rig, spec)
    d = rig.output((3, spec.m, spec.n), spec.acc)
    rig.launch(
        _filled, *product.inputs(rig), d, *positions.scale_inputs(rig, spec, product), 1, spec
    )
    expected = [
        replace(product, a=np.ones(product.a.shape)).result(),
        diagnosis.widened(product.c),
        replace(product, b=np.full(product.b.shape, 2), c=np.full(product.c.shape, 5)).result(),
    ]
    what = "(A filled and D apart from C; C afterwards; B and C filled)"
    rig.expect(d, expected, what=what, holders=diagnosis.holders_in(spec.layout(Role.ACC)))


@cm.kernel
def _narrowed(
    a: cm.Tensor,
    b: cm.Tensor,
    c: cm.Tensor,
    d: cm.Tensor,
    of_a: Any,
    of_b: Any,
    spec: cm.Const,
    narrow: cm.Const,
) -> None:
    lhs, rhs, acc = [Fragment.load(role, spec, x) for role, x in zip(Role, (a, b, c))]
    cm.store(d, cm.cast(_execute(spec, lhs, rhs, acc, (of_a, of_b)), narrow))


def _cast(rig: Rig, spec: cm.MmaSpec) -> None:
    product = products.kinds(spec)["exact"](rig, spec)
    if spec.acc.is_float and spec.acc.bits > 16:  # sums that f16 must round, but has room for
        for values in (product.a, product.b):
            values[...] = rig.random.integers(1, 5, values.shape)
        product.c[...] = rig.random.integers(2048, 4096, product.c.shape)
    narrow = cm.bf16 if spec.acc is cm.f16 else cm.f16 if spec.acc.is_float else cm.i8
    d = rig.output((spec.m, spec.n), cm.f32)
    given = *product.inputs(rig), d, *positions.scale_inputs(rig, spec, product)
    rig.launch(_narrowed, *given, spec, narrow)
    holders = diagnosis.holders_in(spec.layout(Role.ACC))
    rig.expect(d, numbers.converted(product.result(), narrow), holders=holders)

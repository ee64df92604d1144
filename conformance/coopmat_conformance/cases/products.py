"""Operands for `a @ b + c`, each kind with the result and the bound that go with it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import testing
from coopmat_conformance import diagnosis, numbers
from coopmat_conformance.buffers import PLAIN, Buffer, Place, Values, has_nan
from coopmat_conformance.rig import Rig

Types = tuple[cm.DType, cm.DType, cm.DType]

HALF: Types = cm.f16, cm.f16, cm.f32
SPLIT = cm.Schedule(cm.Shape(16, 16, 32), warps=2, splits=3)  # small enough for any target


@dataclass(frozen=True)
class Product:
    a: Values
    b: Values
    c: Values
    types: Types
    scales: tuple[Values, Values] | None = None  # (m, count) and (count, n)
    bound: Any = 0
    saturating: bool = False

    def inputs(self, rig: Rig, place: Place = PLAIN) -> list[Buffer]:
        return [
            rig.input(x, dtype, place) for x, dtype in zip((self.a, self.b, self.c), self.types)
        ]

    def scaled(self) -> tuple[Values, Values]:
        a, b = diagnosis.widened(self.a), diagnosis.widened(self.b)
        if self.scales is None:
            return a, b
        of_a, of_b = (abs(diagnosis.widened(scales)) for scales in self.scales)
        depth = a.shape[-1] // of_a.shape[-1]
        return a * of_a.repeat(depth, -1), b * of_b.repeat(depth, -2)

    def result(self) -> Values:
        if self.types[2].is_float:
            return testing.reference(*self.scaled(), c=self.c)
        a, b = (x.astype(np.int64) for x in self.scaled())
        total, acc = np.asarray(a @ b + self.c), self.types[2]
        return (total.clip(acc.min, acc.max) if self.saturating else total).astype(acc.numpy)

    def within(self, spec: cm.MmaSpec) -> Product:
        """This product, to be held to the bound of that row."""
        if not spec.acc.is_float:
            return self
        if self.scales is None and spec.a is not cm.tf32:
            return replace(self, bound=testing.error_bound(self.a, self.b, c=self.c, spec=spec))
        # As f32 arrays these operands would be allowed a rounding, which they do not need.
        a, b = (x.astype(np.float32) for x in self.scaled())
        numerics = spec.numerics or testing.assumed_numerics(spec.a, spec.acc)
        return replace(self, bound=testing.error_bound(a, b, c=self.c, numerics=numerics))

    def expect(self, rig: Rig, d: Buffer, layout: cm.Layout | None = None, **options: Any) -> None:
        rig.expect(
            d,
            self.result(),
            self.bound,
            what="D",
            holders=diagnosis.holders_in(layout) if layout else None,
            suspects=diagnosis.product_suspects(*self.scaled(), self.c, *self.types[:2]),
            **options,
        )


Kind = Callable[[Rig, cm.MmaSpec], Product]


def types_of(spec: cm.MmaSpec) -> Types:
    return spec.a, spec.b, spec.acc


def exact(rig: Rig, m: int, n: int, k: int, types: Types, batch: tuple[int, ...] = ()) -> Product:
    seed = int(rig.random.integers(1 << 30))
    a, b, acc = types
    operands = testing.exact_inputs(m, n, k, a, b_dtype=b, acc=acc, batch=batch, seed=seed)
    return Product(*operands, types)


def anything(rig: Rig, m: int, n: int, k: int, types: Types) -> Product:
    shapes = (m, k), (k, n), (m, n)
    a, b, c = (numbers.anything(rig.random, shape, dtype) for shape, dtype in zip(shapes, types))
    return Product(a, b, c, types)


def _exact(rig: Rig, spec: cm.MmaSpec) -> Product:
    return exact(rig, spec.m, spec.n, spec.k, types_of(spec))


def _signed(rig: Rig, spec: cm.MmaSpec) -> Product:
    product = anything(rig, spec.m, spec.n, spec.k, types_of(spec))
    if spec.acc.is_integer:
        product.c[...] >>= 8
    return product.within(spec)


def _extremes(rig: Rig, spec: cm.MmaSpec) -> Product:
    """Each end of A's range times each end of B's, in sums that wrap around or saturate."""
    product = anything(rig, spec.m, spec.n, spec.k, types_of(spec))
    # Where products differ in sign, a saturating sum depends on their order.
    step = 2 if spec.saturating else 4
    for values, dtype in zip((product.a, product.b.T), product.types):
        values[::2], values[1::step] = dtype.max, dtype.min
    product.c[...] = rig.random.choice([spec.acc.min, spec.acc.max, 7], product.c.shape)
    return replace(product, saturating=spec.saturating)


def _planted(value: float, has: Callable[[cm.DType], bool]) -> Kind:
    def make(rig: Rig, spec: cm.MmaSpec) -> Product:
        product = _exact(rig, spec)
        corners = (0, -1), (0, -1), (-1, 0)
        for values, dtype, at in zip((product.a, product.b, product.c), product.types, corners):
            if has(dtype):
                values[at] = -value if values is product.b else value
        return product

    return make


def _subnormals(rig: Rig, spec: cm.MmaSpec) -> Product:
    """The bound allows them to be flushed only if the row says so, or says nothing."""
    product = _exact(rig, spec)
    steps = rig.random.integers(1, 1 << spec.a.fraction_bits, product.a.shape)
    product.a[...] = steps * spec.a.tiny
    product.b[...] = 2.0 ** rig.random.integers(0, 3, product.b.shape) * (
        1 + 255 * (spec.b.bits > 8)
    )
    product.c[...] = 0
    return product.within(spec)


def _scales(rig: Rig, spec: cm.MmaSpec, choices: Any) -> tuple[Values, Values]:
    assert spec.scales
    count, dtype = spec.scales.count, spec.scales.dtype.numpy
    of_a, of_b = (rig.random.choice(choices, shape) for shape in ((spec.m, count), (count, spec.n)))
    return of_a.astype(dtype), of_b.astype(dtype)


def _exact_scales(rig: Rig, spec: cm.MmaSpec) -> Product:
    product = _exact(rig, spec)
    for values in (product.a, product.b):  # small, to leave the scales room in a sum of 13 bits
        values[...] = rig.random.integers(1, 3, values.shape)
    product.c[...] = rig.random.integers(1, 64, product.c.shape)
    return replace(product, scales=_scales(rig, spec, [1, 2, 4]))


def _any_scales(rig: Rig, spec: cm.MmaSpec) -> Product:
    assert spec.scales
    powers = spec.scales.dtype is cm.e8m0
    choices = 2.0 ** np.arange(-20, 21) if powers else [0.125, 0.875, 1.25, -3.5, 13, 448]
    product = anything(rig, spec.m, spec.n, spec.k, types_of(spec))
    return replace(product, scales=_scales(rig, spec, choices)).within(spec)


def _nan_scale(rig: Rig, spec: cm.MmaSpec) -> Product:
    product = _exact_scales(rig, spec)
    assert product.scales
    product.scales[0][-1, 0] = product.scales[1][-1, 0] = np.nan
    return product


def kinds(spec: cm.MmaSpec) -> dict[str, Kind]:
    """The kinds of operand that make sense for a row."""
    found: dict[str, Kind] = {"exact": _exact, "signed": _signed}
    if not spec.acc.is_float:
        return found | {"extremes": _extremes}
    found["nan"] = _planted(np.nan, has_nan)
    found["infinity"] = _planted(np.inf, numbers.has_infinity)
    if spec.a.is_float and spec.b.is_float:
        found["subnormals"] = _subnormals
    if spec.scales:
        found |= {
            "scales-exact": _exact_scales,
            "scales-any": _any_scales,
            "scales-nan": _nan_scale,
        }
    return found

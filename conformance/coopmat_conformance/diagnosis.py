"""Says which cells are wrong, which lanes hold them, and what mistake would give them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat_conformance.buffers import Values
from coopmat_conformance.results import Difference, WrongCell

Holders = Callable[[tuple[int, ...]], list[int]]  # the lanes that hold the cell at an index
Suspect = tuple[str, Values]  # a mistake, and the result that it would give

_MOST_CELLS = 32
_PICTURE = (32, 64)


def widened(values: Values) -> Values:
    """The same numbers in a type that NumPy computes in."""
    if values.dtype.kind in "iu":
        return values
    is_integer = values.dtype.name in ("bool", "int4", "uint4")
    with np.errstate(invalid="ignore"):
        return values.astype(np.int64 if is_integer else np.float64)


def differs(got: Values, expected: Values, bound: Any) -> Values:
    same = (got == expected) | ((got != got) & (expected != expected))
    if np.any(bound):
        same |= np.isfinite(expected) & (np.abs(got - expected) <= bound)
    return np.asarray(~same)


def holders_in(layout: cm.Layout) -> Holders | None:
    """For a matrix that is covered with copies of `layout`."""
    if layout.opaque:
        return None

    def holders(index: tuple[int, ...]) -> list[int]:
        cell = index[-2] % layout.shape[0], index[-1] % layout.shape[1]
        return [lane for lane, held in enumerate(cells) if cell in held]

    cells = [set(lane) for lane in layout.cells()]
    return holders


def describe(
    got: Values, expected: Values, wrong: Values, holders: Holders | None, cause: str
) -> Difference:
    indices = [tuple(map(int, index)) for index in np.argwhere(wrong)]
    lanes = [holders(index) if holders else [] for index in indices]
    cells = [
        WrongCell(index=index, got=str(got[index]), expected=str(expected[index]), lanes=held)
        for index, held in zip(indices[:_MOST_CELLS], lanes)
    ]
    *batch, row, col = (0, *indices[0])[-max(wrong.ndim, 2) :]
    top, left = row - row % _PICTURE[0], col - col % _PICTURE[1]
    shown = np.atleast_2d(wrong)[tuple(batch)][top : top + _PICTURE[0], left : left + _PICTURE[1]]
    return Difference(
        count=len(indices),
        cells=cells,
        lanes=sorted(set(itertools.chain(*lanes))),
        corner=(*batch, top, left)[-wrong.ndim :],
        picture=["".join(".x"[int(cell)] for cell in line) for line in shown],
        cause=cause,
    )


def likely_cause(
    got: Values,
    expected: Values,
    wrong: Values,
    bound: Any,
    suspects: Iterable[Suspect],
    canary: Values,
) -> str:
    if (got[wrong] == canary).all():
        return "the wrong cells were never written"
    for cause, result in itertools.chain(_plain_suspects(expected), suspects):
        if result.shape == got.shape and not differs(got, result, bound).any():
            return cause
    if np.array_equal(np.sort(got, None), np.sort(expected, None), equal_nan=True):
        return "right values in wrong places: lanes or elements differ from the declared layout"
    if np.isnan(got[wrong]).any() and not np.isnan(expected).any():
        return "NaN was read from outside a view: an edge or a stride is ignored"
    if (got[wrong] == 0).all() and (expected[wrong] == 0).all():
        return "the sign of zero is lost"
    close = np.abs(got - expected)[wrong] <= np.abs(expected[wrong]).max() / 128
    if got.dtype.kind == "f" and close.all():
        return "digits are lost: a narrower type on the way (tf32 for f32), or another rounding"
    return ""


def _plain_suspects(expected: Values) -> Iterator[Suspect]:
    yield "the sign of the result is wrong", -expected
    if expected.ndim > 1:
        turned = expected.swapaxes(-1, -2).reshape(expected.shape)
        yield "the result is transposed", turned


def product_suspects(a: Values, b: Values, c: Values, *types: cm.DType) -> Iterator[Suspect]:
    """What the usual mistakes in `a @ b + c` would give. `types` are those of `a` and `b`."""
    a, b, c = (x.astype(np.float64) for x in (a, b, c))
    yield "C is dropped", a @ b
    yield "the product is dropped", c
    yield "the sign of the product is wrong", c - a @ b
    yield "A is transposed", a.swapaxes(-1, -2).reshape(a.shape) @ b + c
    yield "B is transposed", a @ b.swapaxes(-1, -2).reshape(b.shape) + c
    if all(dtype.is_integer for dtype in types):
        other_a, other_b = (_other_sign(x, dtype) for x, dtype in zip((a, b), types))
        yield "A is read with the wrong signedness", other_a @ b + c
        yield "B is read with the wrong signedness", a @ other_b + c
        yield "A and B are read with the wrong signedness", other_a @ other_b + c
    k = np.arange(a.shape[-1])
    for name, order in _orders(k.size, "k"):
        yield f"A and B differ in their k order: {name}", a[..., order] @ b + c
    for name, order in _orders(a.shape[-2], "the row"):
        yield f"the layouts of A and D disagree: {name}", a[..., order, :] @ b + c
    for name, order in _orders(b.shape[-1], "the column"):
        yield f"the layouts of B and D disagree: {name}", a @ b[..., order] + c
    for kept in {k.size // 2, k.size - 1}:
        yield f"only the first {kept} steps of k are summed", a @ (b * (k < kept)[:, None]) + c


def _other_sign(values: Values, dtype: cm.DType) -> Values:
    span = 2.0**dtype.bits
    return values % span if dtype.min else (values + span / 2) % span - span / 2


def _orders(size: int, index: str) -> Iterator[tuple[str, Values]]:
    """The ways to get an index wrong that one wrong basis of a layout gives."""
    n, bits = np.arange(size), range((size & -size).bit_length() - 1)
    yield f"{index} is reversed", n[::-1]
    for i in bits:
        yield f"bit {i} of {index} is flipped", n ^ 1 << i
    for i, j in itertools.combinations(bits, 2):
        differ = (n >> i ^ n >> j) & 1
        yield f"bits {i} and {j} of {index} are swapped", n ^ differ * (1 << i | 1 << j)

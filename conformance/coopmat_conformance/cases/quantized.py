"""Block-scaled operands: of `cm.matmul`, of `cm.block_mma` and of `cm.execute`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import Fragment, Role, Shape
from coopmat_conformance.buffers import Place, Values
from coopmat_conformance.case import Case, Unsupported, Wrong
from coopmat_conformance.cases.products import SPLIT
from coopmat_conformance.rig import Rig

# The type of a cell, that of a scale, and how many cells share one.
_FORMATS = {
    "mxfp4": (cm.e2m1, cm.e8m0, 32),
    "mxfp6_e2m3": (cm.e2m3, cm.e8m0, 32),
    "mxfp6_e3m2": (cm.e3m2, cm.e8m0, 32),
    "mxfp8": (cm.e4m3, cm.e8m0, 32),
    "nvfp4": (cm.e2m1, cm.e4m3, 16),
}
# Every format has these. They are not negative, as some units are inexact on signed numbers.
_CELLS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_RAGGED, _ROUND = (37, 21, 107), (64, 64, 256)
_TILE = Shape(16, 16, 64)

Size = tuple[int, int, int]
Kind = str | cm.DType


def cases(target: cm.Target) -> Iterator[Case]:
    for name in _FORMATS:
        yield Case(f"quantized/round-trip/{name}", _round_trip, (name,), name == "nvfp4")
        yield Case(f"quantized/weights/bf16-{name}", _product, (cm.bf16, name, _RAGGED))
        yield Case(f"quantized/both/{name}", _product, (name, name, _RAGGED), name == "mxfp4")
    for a, b in (("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), ("mxfp8", "mxfp4"), ("nvfp4", "mxfp4")):
        yield Case(f"quantized/whole-tiles/{a}-{b}", _product, (a, b, _ROUND))
    for name in ("mxfp4", "nvfp4"):
        yield Case(f"quantized/weights/f16-{name}", _product, (cm.f16, name, _RAGGED))
        yield Case(f"quantized/one-row/{name}", _product, (cm.f32, name, (1, 21, 301)))
        yield Case(f"quantized/nan-scale/{name}", _product, (name, name, _RAGGED, True))
        yield Case(f"quantized/fragments/{name}", _kernel, (_by_fragments, name))
        yield Case(f"quantized/block/{name}", _kernel, (_by_block, name))
        for of_a, k in ((cm.bf16, 192), (name, 203)):
            arguments = of_a, name, (5, 21, k), False, SPLIT
            yield Case(f"quantized/split/{of_a}-{name}", _product, arguments, of_a == "nvfp4")


def _numbers(rig: Rig, name: str, lines: int, k: int) -> tuple[Values, Values]:
    """Cells and scales whose products sum exactly."""
    parts = cm.cdiv(k, _FORMATS[name][2])
    return rig.random.choice(_CELLS, (lines, k)), 2.0 ** rig.random.integers(-2, 3, (lines, parts))


def _values(name: str, cells: Values, scales: Values) -> Any:
    return cells * np.repeat(scales, _FORMATS[name][2], -1)[:, : cells.shape[1]]


def _operand(rig: Rig, kind: Kind, lines: int, k: int, nan: bool) -> tuple[Any, Values]:
    if not isinstance(kind, str):
        values = rig.random.integers(0, 8, (lines, k))
        return rig.input(values, kind).array, values
    (cell, scale, _), (cells, scales) = _FORMATS[kind], _numbers(rig, kind, lines, k)
    if nan:
        scales[3, 1] = np.nan
    codes: Values = cells.astype(cell.numpy).view(np.uint8)
    if cell.bits == 4:  # the half byte after an odd row must not be read
        codes = np.pad(codes, ((0, 0), (0, k % 2)), constant_values=7)
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    # Around both lies 0xFF, which is NaN in each type that has one.
    data = rig.input(codes, cm.u8).array
    factors = rig.input(scales.astype(scale.numpy).view(np.uint8), cm.u8, Place("row", "odd")).array
    overall = 0.5 if kind == "nvfp4" else None
    operand = cm.Quantized.from_parts(kind, data, factors, shape=(lines, k), global_scale=overall)
    return operand, _values(kind, cells, scales) * (overall or 1)


def _product(
    rig: Rig,
    of_a: Kind,
    of_b: Kind,
    size: Size,
    nan: bool = False,
    schedule: cm.Schedule | None = None,
) -> None:
    m, n, k = size
    (a, left), (b, right) = _operand(rig, of_a, m, k, nan), _operand(rig, of_b, n, k, nan)
    c, out = rig.random.integers(0, 99, (m, n)), rig.output((m, n), cm.f32)
    rig.matmul(a, b.T, c=rig.input(c, cm.f32), out=out, schedule=schedule)
    rig.expect(out, left @ right.T + c)


def _round_trip(rig: Rig, name: str) -> None:
    """What a format can hold comes back as it was, and what lies near is rounded to it."""
    if rig.device is None:
        raise Unsupported("cm.quantize needs a device")
    cell, _, block = _FORMATS[name]
    cells, scales = _numbers(rig, name, 35, 75)
    cells *= rig.random.choice([-1, 1], cells.shape)
    cells[:, ::block], scales[0, 0] = cell.max, 4
    wanted = _values(name, cells, scales * (448 / 4 if name == "nvfp4" else 1))
    given = np.where(np.abs(cells) == cell.max, wanted, wanted * 1.01)
    made = cm.quantize(rig.input(given, cm.f32, Place("row", "odd")).array, name, device=rig.device)
    got = np.asarray(made.dequantize(device=rig.device))
    rig.launches, rig.comparisons = rig.launches + 2, rig.comparisons + 1
    if wrong := np.argwhere(got != wanted).tolist():
        raise Wrong(f"{len(wrong)} values changed on their way through {name}: at {wrong[:8]}")


@cm.kernel
def _by_fragments(
    a: cm.Tensor, b: cm.Tensor, of_a: cm.Tensor, of_b: cm.Tensor, out: cm.Tensor, block: cm.Const
) -> None:
    shape = Shape(8, 8, 32)
    for top, left in cm.tiles(out.shape, shape):
        acc = Fragment.full(Role.ACC, shape, 0, cm.f32)
        for k in range(0, a.shape[1], shape.k):
            x, y = (
                Fragment.load(Role.A, shape, a[top:, k:]),
                Fragment.load(Role.B, shape, b[k:, left:]),
            )
            scales = of_a[top:, k // block :], of_b[k // block :, left:]
            cm.execute(x, y, acc, scales=scales, scale_block=block)
        cm.store(out[top:, left:], acc)


@cm.kernel
def _by_block(
    a: cm.Tensor, b: cm.Tensor, of_a: cm.Tensor, of_b: cm.Tensor, out: cm.Tensor, block: cm.Const
) -> None:
    for top, left in cm.tiles(out.shape, _TILE):
        acc, part = Fragment.full(Role.ACC, _TILE, 0, cm.f32), 0
        for x, y in cm.pipeline(a[top:], b[:, left:], tile=_TILE):
            scales = of_a[top:, part:], of_b[part:, left:]
            cm.block_mma(x, y, acc, scales=scales, scale_block=block)
            part += _TILE.k // block
        cm.store(out[top:, left:], acc)


def _kernel(rig: Rig, kernel: cm.Kernel, name: str) -> None:
    (cell, scale, block), (m, n, k) = _FORMATS[name], _RAGGED
    (a, of_a), (b, of_b) = _numbers(rig, name, m, k), _numbers(rig, name, n, k)
    given = [rig.input(a, cell), rig.input(b.T, cell)]
    given += [rig.input(of_a, scale), rig.input(of_b.T, scale)]
    out = rig.output((m, n), cm.f32)
    rig.launch(kernel, *given, out, block, grid=2, warps=1 if kernel is _by_fragments else 4)
    rig.expect(out, _values(name, a, of_a) @ _values(name, b, of_b).T)

"""The manual level, apart from single rows: moving registers, and rows that core makes up."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import Fragment, Layout, Role
from coopmat_conformance import numbers
from coopmat_conformance.buffers import Values
from coopmat_conformance.case import Case, Unsupported
from coopmat_conformance.cases import positions
from coopmat_conformance.rig import Rig

_FOUND: dict[str, dict[str, Any]] = {
    **{str(a): {"a": a} for a in (cm.f32, cm.f16, cm.bf16, cm.i8, cm.e4m3, cm.e2m1, cm.i4)},
    "mxfp8": {"a": cm.e4m3, "scale": cm.e8m0},
    "mxfp4": {"a": cm.e2m1, "scale": cm.e8m0, "scale_count": 2},
    "nvfp4": {"a": cm.e2m1, "scale": cm.e4m3, "scale_count": 4},
}


def cases(target: cm.Target) -> Iterator[Case]:
    for name, types in _FOUND.items():
        yield Case(f"manual/find/{name}", _found, (types,), name in ("f32", "e4m3", "mxfp4"))
    layouts = _layouts(target)
    for (first, source), (second, wanted) in itertools.permutations(layouts.items(), 2):
        for dtype in (cm.f32, cm.f16, cm.u8):
            quick = dtype is cm.f16 and first == "rows"
            name = f"manual/relayout/{dtype}-{first}-to-{second}"
            yield Case(name, _relayout, (source, wanted, dtype), quick)
    for (name, layout), role in itertools.product(layouts.items(), Role):
        yield Case(f"manual/pack/{role}-{name}", _pack, (layout, role), name == "columns")
    for count, move in itertools.product((1, 2, 4), ("load", "store")):
        for dtype, turned in ((cm.f16, False), (cm.f16, True), (cm.u8, False), (cm.f32, False)):
            name = f"manual/{move}-matrix/{dtype}-x{count}-{'transposed' if turned else 'plain'}"
            quick = count == 4 and dtype is cm.f16
            yield Case(name, _matrices, (dtype, count, turned, move == "store"), quick)


def _found(rig: Rig, wanted: dict[str, Any]) -> None:
    """Whatever `find_mma` gives for these types works, be it a row of the table or not."""
    spec = rig.target.find_mma(**wanted)
    if spec.layout(Role.ACC).opaque:
        raise Unsupported(f"{spec.instruction} has no positions")
    positions.asked(rig, spec)


def _layouts(target: cm.Target) -> dict[str, Layout]:
    """Some of 16x16 cells, between which each way to move is needed: in a lane, and across."""
    rows = Layout.plain(16, 16, target.lanes, 1)
    lanes, elements = rows.lane_bases, rows.element_bases
    return {
        "rows": rows,
        "columns": Layout.plain(16, 16, target.lanes, 0),
        "elements-reversed": Layout(lane_bases=lanes, element_bases=elements[::-1]),
        "lanes-reversed": Layout(lane_bases=lanes[::-1], element_bases=elements),
        "duplicated": Layout(
            lane_bases=((0, 0), *lanes[1:])[: len(lanes)], element_bases=elements + lanes[:1]
        ),
    }


def _held(layout: Layout, matrices: Values) -> Values:
    """`[warp, lane, element]`, for a matrix in each warp."""
    cells = np.array(layout.cells())
    return matrices[:, cells[..., 0], cells[..., 1]]


@cm.kernel
def _move(x: cm.Tensor, out: cm.Tensor, source: cm.Const, wanted: cm.Const) -> None:
    mine = cm.warp_id(), cm.lane_id()
    registers = positions.registers_in(x[mine], source.elements_per_lane)
    cm.store(out[mine], cm.vector(*cm.relayout(registers, source, wanted)))


def _relayout(rig: Rig, source: Layout, wanted: Layout, dtype: cm.DType) -> None:
    matrices = numbers.anything(rig.random, (2, 16, 16), dtype)
    out = rig.output(_held(wanted, matrices).shape, dtype)
    rig.launch(_move, rig.input(_held(source, matrices), dtype), out, source, wanted, warps=2)
    rig.expect(out, _held(wanted, matrices), holders=lambda index: [index[1]])


@cm.kernel
def _pack_and_unpack(
    x: cm.Tensor, other: cm.Tensor, out: cm.Tensor, layout: cm.Const, role: cm.Const
) -> None:
    """A product in which one operand comes from registers, and whose result goes to them."""
    shape, mine = cm.Shape(16, 16, 16), (cm.warp_id(), cm.lane_id())
    packed = cm.pack(
        role, layout, positions.registers_in(x[mine], layout.elements_per_lane), x.dtype
    )
    a, b, acc = [packed if r is role else Fragment.load(r, shape, other) for r in cm.unroll(Role)]
    cm.store(out[mine], cm.vector(*cm.unpack(cm.execute(a, b, acc), layout)))


def _pack(rig: Rig, layout: Layout, role: Role) -> None:
    x, other = rig.random.integers(1, 9, (2, 16, 16)), rig.random.integers(1, 9, (16, 16))
    a, b, c = (x if r is role else other for r in Role)
    out = rig.output(_held(layout, x).shape, cm.f32)
    registers = rig.input(_held(layout, x), cm.f32 if role is Role.ACC else cm.f16)
    rig.launch(_pack_and_unpack, registers, rig.input(other, cm.f16), out, layout, role, warps=2)
    rig.expect(out, _held(layout, a @ b + c), holders=lambda index: [index[1]])


@cm.kernel
def _move_matrices(
    rows: cm.Tensor,
    registers: cm.Tensor,
    spec: cm.Const,
    count: cm.Const,
    turned: cm.Const,
    stores: cm.Const,
) -> None:
    lane, width = cm.lane_id(), 16 // rows.dtype.itemsize
    tile = cm.shared((32, 2 * width), rows.dtype)
    mine = tile[lane * 5 % 32, width:]  # rows need not be neighbours
    if not stores and lane < 8 * count:
        cm.store(mine, cm.load_vector(rows[lane], width))
    cm.warp_barrier()
    if stores:
        given = positions.registers_in(registers[lane % 32], count * width // 4)
        spec.store_matrix(mine, given, Role.ACC, count, turned)
    else:
        loaded = spec.load_matrix(mine, Role.A, count, turned)
        if lane < 32:
            cm.store(registers[lane], cm.vector(*loaded))
    cm.warp_barrier()
    if stores and lane < 8 * count:
        cm.store(rows[lane], cm.load_vector(mine, width))


def _matrices(rig: Rig, dtype: cm.DType, count: int, turned: bool, stores: bool) -> None:
    if rig.lanes < 32:
        raise Unsupported(f"moving 8x8 matrices takes 32 lanes, and a warp has {rig.lanes}")
    matrices = numbers.anything(rig.random, (count, 8, 16 // dtype.itemsize), dtype)
    seen = matrices.swapaxes(1, 2) if turned else matrices
    both = [
        matrices.reshape(8 * count, -1),
        seen.reshape(count, 32, -1).swapaxes(0, 1).reshape(32, -1),
    ]
    given, wanted = both[::-1] if stores else both
    x, out = rig.input(given, dtype), rig.output(wanted.shape, dtype)
    spec = rig.target.find_mma(a=cm.f16)
    rig.launch(_move_matrices, *((out, x) if stores else (x, out)), spec, count, turned, stores)
    rig.expect(out, wanted, holders=lambda index: [index[0]])

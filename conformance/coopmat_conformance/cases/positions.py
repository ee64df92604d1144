"""Which lane holds which cell: as a row declares it, and as its instruction behaves."""

from __future__ import annotations

from typing import Any

import numpy as np

import coopmat as cm
from coopmat import Role
from coopmat_conformance.buffers import Buffer, Values
from coopmat_conformance.cases import products
from coopmat_conformance.cases.products import Product
from coopmat_conformance.diagnosis import holders_in, widened
from coopmat_conformance.rig import Rig


def scale_inputs(rig: Rig, spec: cm.MmaSpec, product: Product | None) -> list[Buffer | None]:
    """The product's scales, or ones. For a row without scales, None twice."""
    if spec.scales is None:
        return [None, None]
    ones = np.ones((spec.m, spec.scales.count)), np.ones((spec.scales.count, spec.n))
    return [rig.input(x, spec.scales.dtype) for x in (product and product.scales) or ones]


def registers_in(view: cm.Tensor, count: int) -> list[Any]:
    vector = cm.load_vector(view, count)
    return [vector[i] for i in cm.unroll(count)]


def scales_of_lane(spec: cm.MmaSpec, of_a: Any, of_b: Any) -> Any:
    if spec.scales is None:
        return None
    return [
        [
            scales[spec.scale_position(cm.lane_id(), i, role)]
            for i in cm.unroll(spec.scales_vector_size(role))
        ]
        for role, scales in ((Role.A, of_a), (Role.B, of_b))
    ]


@cm.kernel
def _by_positions(
    a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor, of_a: Any, of_b: Any, spec: cm.Const
) -> None:
    lane, layout = cm.lane_id(), spec.layout(Role.ACC)
    registers = [
        [x[spec.position_of_nth(lane, i, role)] for i in cm.unroll(spec.elems_per_lane(role))]
        for role, x in zip(Role, (a, b, c))
    ]
    result = spec.execute(*registers, scales=scales_of_lane(spec, of_a, of_b))
    if lane & layout.duplicate_lanes == 0:
        for i in cm.unroll(len(result)):
            if layout.cell(0, i) is not None:
                d[spec.position_of_nth(lane, i, Role.ACC)] = result[i]


def asked(rig: Rig, spec: cm.MmaSpec) -> None:
    """A product whose every register is fetched from where the row says that it belongs."""
    product = products.kinds(spec)["scales-exact" if spec.scales else "exact"](rig, spec)
    d = rig.output((spec.m, spec.n), spec.acc)
    rig.launch(_by_positions, *product.inputs(rig), d, *scale_inputs(rig, spec, product), spec)
    product.expect(rig, d, spec.layout(Role.ACC))


@cm.kernel
def _on_registers(
    a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor, of_a: Any, of_b: Any, spec: cm.Const
) -> None:
    mine = cm.block_id(0), cm.lane_id()
    registers = [
        registers_in(x[mine], spec.elems_per_lane(role)) for role, x in zip(Role, (a, b, c))
    ]
    cm.store(d[mine], cm.vector(*spec.execute(*registers, scales=scales_of_lane(spec, of_a, of_b))))


def _cells(layout: cm.Layout) -> Values:
    """For each lane and element, the number of its cell in row-major order. Padding has -1."""
    cols = layout.shape[1]
    return np.array([[c[0] * cols + c[1] if c else -1 for c in lane] for lane in layout.cells()])


def _first_slots(layout: cm.Layout) -> Values:
    """For each cell, `lane * elements + element` of the first register that holds it."""
    cells, slots = np.unique(_cells(layout), return_index=True)
    return slots[cells >= 0].reshape(layout.shape)


def _planes(codes: Values) -> Values:
    """One array of 0 and 1 for each bit, as any type can hold those."""
    return np.array([codes >> bit & 1 for bit in range(max(int(codes.max()).bit_length(), 1))])


def _number(planes: Values) -> Values:
    return np.tensordot(2.0 ** np.arange(len(planes)), planes, 1)


def _probe(rig: Rig, spec: cm.MmaSpec, a: Values, b: Values) -> Buffer:
    """The registers of `a @ b`, for a batch of products."""
    a, b = (np.broadcast_to(x, (max(len(a), len(b)), *x.shape[1:])) for x in (a, b))
    given = [
        rig.input(x.reshape(len(a), -1)[:, _cells(spec.layout(role))], spec.dtype(role))
        for role, x in zip(Role, (a, b, np.zeros((len(a), spec.m, spec.n))))
    ]
    d = rig.output(given[2].shape, spec.acc)
    rig.launch(_on_registers, *given, d, *scale_inputs(rig, spec, None), spec, grid=len(a))
    return d


def probed(rig: Rig, spec: cm.MmaSpec, role: Role) -> None:
    """Recovers one role's positions from the instruction alone, given those of the other two."""
    if role is Role.ACC:
        _probe_accumulator(rig, spec)
        return
    # Each register gives the bits of its own number, and an identity matrix moves them into D.
    layout, of_a = spec.layout(role), role is Role.A
    declared, across = _first_slots(layout), spec.n if of_a else spec.m
    planes, parts = _planes(declared), cm.cdiv(spec.k, across)
    picks = np.array([np.eye(spec.k, across, -part * across) for part in range(parts)])
    probes, picks = planes.repeat(parts, 0), np.tile(picks, (len(planes), 1, 1))
    d = _probe(rig, spec, *((probes, picks) if of_a else (picks.swapaxes(1, 2), probes)))

    def recovered(registers: Values) -> Values:
        results = widened(registers).reshape(len(planes), parts, -1)
        pieces = _number(results[..., _first_slots(spec.layout(Role.ACC))])
        return np.hstack(list(pieces))[:, : spec.k] if of_a else np.vstack(list(pieces))[: spec.k]

    what = f"{role.name}, each as its register (lane * {layout.elements_per_lane} + element),"
    rig.expect(d, declared, what=what, through=recovered, holders=holders_in(layout))


def _probe_accumulator(rig: Rig, spec: cm.MmaSpec) -> None:
    rows, cols = _planes(np.arange(spec.m)), _planes(np.arange(spec.n))
    a, b = (
        np.zeros((len(rows) + len(cols), spec.m, spec.k)),
        np.zeros((len(rows) + len(cols), spec.k, spec.n)),
    )
    a[:, :, 0] = [*rows, *np.ones((len(cols), spec.m))]
    b[:, 0, :] = [*np.ones((len(rows), spec.n)), *cols]
    d, declared = _probe(rig, spec, a, b), _cells(spec.layout(Role.ACC))

    def recovered(registers: Values) -> Values:
        row, col = map(_number, np.split(widened(registers), [len(rows)]))
        return np.where(declared < 0, -1, row * spec.n + col)

    what = f"[lane, element], each as the cell (row * {spec.n} + column) that it holds,"
    rig.expect(d, declared, what=what, through=recovered, holders=lambda index: [index[0]])

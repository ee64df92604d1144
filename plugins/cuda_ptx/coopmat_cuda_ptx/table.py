"""NVIDIA's matrix instructions, as rules."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import coopmat as cm
from coopmat import MmaSpec, Numerics, Role, Shape, bf16, f16, f32, f64, i32, tf32
from coopmat.sdk import Opaque
from coopmat_cuda_ptx.architectures import Architecture, since
from coopmat_cuda_ptx.layouts import quad_layout, scale_layouts, volta_layouts

Types = Sequence[cm.DType]

INT8, INT4, FP8 = (cm.i8, cm.u8), (cm.i4, cm.u4), (cm.e4m3, cm.e5m2)
FP6_AND_FP4 = (cm.e3m2, cm.e2m3, cm.e2m1)
ORDERS = list(itertools.product(("row", "col"), repeat=2))

# Each is: the shapes, the types of A and B (any pair of them), those of the accumulator, and the
# first architecture.
_MMA: list[tuple[list[tuple[int, int, int]], Types, Types, int]] = [
    ([(16, 8, 8)], [f16], [f32, f16], 75),
    ([(16, 8, 16)], [f16], [f32, f16], 80),
    ([(16, 8, 8), (16, 8, 16)], [bf16], [f32], 80),
    ([(16, 8, 4), (16, 8, 8)], [tf32], [f32], 80),
    ([(8, 8, 4)], [f64], [f64], 80),
    ([(16, 8, 4), (16, 8, 8), (16, 8, 16)], [f64], [f64], 90),
    ([(8, 8, 16)], INT8, [i32], 75),
    ([(16, 8, 16), (16, 8, 32)], INT8, [i32], 80),
    ([(8, 8, 32)], INT4, [i32], 75),
    ([(16, 8, 32), (16, 8, 64)], INT4, [i32], 80),
    ([(16, 8, 16), (16, 8, 32)], FP8, [f32, f16], 89),
]
# The same for wmma, where A and B have one type.
_THREE_SHAPES = [(16, 16, 16), (32, 8, 16), (8, 32, 16)]
_WMMA: list[tuple[list[tuple[int, int, int]], Types, Types, int]] = [
    (_THREE_SHAPES, [f16], [f32, f16], 70),
    (_THREE_SHAPES, INT8, [i32], 72),
    (_THREE_SHAPES, [bf16], [f32], 80),
    ([(16, 16, 8)], [tf32], [f32], 80),
    ([(8, 8, 4)], [f64], [f64], 80),
    ([(8, 8, 32)], INT4, [i32], 75),
]
# Block scaling: the kind, k, the types of A and B, and the type and number of scales along k.
_SCALED: list[tuple[str, int, Types, cm.DType, int]] = [
    ("mxf8f6f4", 32, FP8 + FP6_AND_FP4, cm.e8m0, 1),
    ("mxf4", 64, [cm.e2m1], cm.e8m0, 2),
    ("mxf4nvf4", 64, [cm.e2m1], cm.e8m0, 4),
    ("mxf4nvf4", 64, [cm.e2m1], cm.e4m3, 4),
]


def ptx_type(dtype: cm.DType) -> str:
    return f"s{dtype.bits}" if dtype.kind == "int" else dtype.name


def _shape_name(shape: Shape) -> str:
    return f"m{shape.m}n{shape.n}k{shape.k}"


def _types(a: cm.DType, b: cm.DType, acc: cm.DType) -> str:
    return ".".join(map(ptx_type, (acc, a, b, acc)))


def _is_native(a: cm.DType, number: int) -> bool:
    """Where it is not, ptxas writes the instruction out as conversions and wider products."""
    return not ((a in INT4 and number >= 90) or (a in FP8 and 90 <= number < 120))


def _numerics(a: cm.DType, acc: cm.DType, k: int, number: int) -> Numerics | None:
    """From published measurements: Khattak and Mikaitis, Accurate Models of NVIDIA Tensor Cores."""
    if a.is_integer or a is f64:
        return Numerics()
    if number >= 120:
        return None
    if a in FP8 and number == 89:
        return Numerics(block=16, fraction_bits=13, adder="truncating")
    block, bits = (4, 23) if number < 75 else (8, 24) if number < 90 else (16, 25)
    least = {23: (-19, None), 24: (-20, -132), 25: (-21, -133)}[bits][acc is f32]
    known: dict[str, Any] = {"adder": "truncating", "least_exponent": least}
    if a in FP8:  # ptxas makes two f16 instructions of it. Only some forms have been measured.
        order = sorted(range(k), key=lambda i: i & 2)
        measured = k == 32 and (acc is f16 or number >= 100)
        known = known | {"widened": True, "order": order} if measured else {}
    return Numerics(block=block // 2 if a is tf32 else block, fraction_bits=bits, **known)


class _Rows:
    """The rows of one listed architecture."""

    def __init__(self, architecture: Architecture) -> None:
        self.table, self.number = architecture.table, architecture.number

    def row(
        self, name: str, shape: Shape, types: Types, archs: tuple[str, ...], **more: Any
    ) -> MmaSpec:
        a, b, acc = types
        slot_bits = 8 if "f8f6f4" in name else a.bits
        fields: dict[str, Any] = {
            "native": _is_native(a, self.number),
            "numerics": _numerics(a, acc, shape.k, self.number),
            "source": "PTX ISA, warp level matrix instructions",
        }
        if "layouts" not in more:
            fields["layouts"] = {role: quad_layout(role, shape, slot_bits) for role in Role}
        return MmaSpec(
            instruction=name, shape=shape, a=a, b=b, acc=acc, archs=archs, **fields | more
        )

    def mma(self) -> Iterator[MmaSpec]:
        for shapes, operands, accs, first in _MMA:
            if self.number < first:
                continue
            for sizes, a, b, acc in itertools.product(shapes, operands, operands, accs):
                shape = Shape(*sizes)
                name = f"mma.sync.aligned.{_shape_name(shape)}.row.col.{_types(a, b, acc)}"
                yield self.row(name, shape, (a, b, acc), since(first))
        # From sm_80 on, ptxas turns these into plain multiply-adds.
        for (a_order, b_order), acc in itertools.product(ORDERS, (f32, f16)):
            name = f"mma.sync.aligned.m8n8k4.{a_order}.{b_order}.{_types(f16, f16, acc)}"
            own = {"layouts": volta_layouts(a_order, b_order, acc), "native": self.number < 80}
            own |= {} if self.number < 75 else {"numerics": None}
            yield self.row(name, Shape(16, 16, 4), (f16, f16, acc), since(70), **own)
        if self.table == "sm_120a":
            yield from self._blackwell()

    def _blackwell(self) -> Iterator[MmaSpec]:
        archs, narrow = ("sm_120a",), FP8 + FP6_AND_FP4
        for a, b, acc in itertools.product(narrow, narrow, (f32, f16)):
            if a not in FP8 or b not in FP8:
                name = f"mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.{_types(a, b, acc)}"
                yield self.row(name, Shape(16, 8, 32), (a, b, acc), archs)
        for kind, k, operands, scale, count in _SCALED:
            scales = cm.Scales(dtype=scale, count=count, layouts=scale_layouts(count))
            for a, b in itertools.product(operands, repeat=2):
                name = f"mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.block_scale"
                name += f".scale_vec::{count}X.{_types(a, b, f32)}.u{scale}"
                yield self.row(name, Shape(16, 8, k), (a, b, f32), archs, scales=scales)

    def wmma(self) -> Iterator[MmaSpec]:
        for shapes, operands, accs, first in _WMMA:
            for sizes, a, acc, orders in itertools.product(shapes, operands, accs, ORDERS):
                if self.number < first or (a in INT4 and orders != ("row", "col")):
                    continue
                shape, types = Shape(*sizes), f"{acc}.{acc}" if a is f16 else _types(a, a, acc)
                name = "wmma.mma.sync.aligned.{}.{}.{}.{}".format(
                    *orders, _shape_name(shape), types
                )
                layouts = {
                    Role.A: _wmma_layout(Role.A, shape, a, orders[0]),
                    Role.B: _wmma_layout(Role.B, shape, a, orders[1]),
                    Role.ACC: _wmma_layout(Role.ACC, shape, acc, None),
                }
                yield self.row(name, shape, (a, a, acc), since(first), layouts=layouts)


@functools.cache
def _wmma_layout(role: Role, shape: Shape, dtype: cm.DType, order: str | None) -> cm.Layout:
    """An operand is loaded in the order that its `wmma.mma` names, and cannot be stored."""
    rows, cols = shape.of(role)
    # f16 operands always take eight registers, so some cells are held more than once.
    elements = 16 if dtype is f16 and order else rows * cols // 32
    size = elements * dtype.bits // 8  # each row or column is aligned to a lane's share
    rules = Opaque(
        role=role,
        shape=shape,
        dtype=dtype,
        access="elements" if dtype.bits >= 8 else "none",
        axes=(0, 1) if order is None else (int(order == "row"),),
        storable=order is None,
        align=32,
        stride_align=max(16, size),
    )
    return cm.Layout.hidden(rules, 32, elements)


def rows(architecture: Architecture) -> tuple[MmaSpec, ...]:
    made, family = _Rows(architecture), architecture.family
    return (*(made.mma() if family != "wmma" else ()), *(made.wmma() if family != "mma" else ()))

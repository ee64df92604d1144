"""`wgmma` as rows of the table, from the PTX ISA's section on warpgroup matrix instructions."""

from __future__ import annotations

import functools
import itertools

import coopmat as cm
from coopmat import MmaSpec, Numerics, Role, Shape
from coopmat.sdk import Opaque
from coopmat_cuda_ptx.layouts import quad_layout
from coopmat_cuda_ptx.table import FP8, INT8, ptx_type

WARPS = 4  # of a warpgroup
ROWS = 64
DEPTH_BYTES = 32
# The instruction takes any multiple of 8, but layouts are linear over bits. So 96 is 64 and 32.
_WIDTHS = (8, 16, 32, 64, 128, 256)

# From Khattak and Mikaitis, Accurate Models of NVIDIA Tensor Cores.
_WIDE = Numerics(block=16, fraction_bits=25, adder="truncating", least_exponent=-133)
_TYPES = [
    ([cm.f16], cm.f32, _WIDE),
    ([cm.bf16], cm.f32, _WIDE),
    ([cm.tf32], cm.f32, _WIDE.model_copy(update={"block": 8})),
    (FP8, cm.f32, Numerics(block=32, fraction_bits=13, adder="truncating")),
    (INT8, cm.i32, Numerics()),
]


@functools.cache
def _layout(role: Role, shape: Shape, dtype: cm.DType) -> cm.Layout:
    if role is Role.B:  # it is never in registers
        rules = Opaque(role, shape, dtype, "none", (0, 1) if dtype.bits == 16 else (0,), False)
        return cm.Layout.hidden(rules, 32 * WARPS, max(shape.k * shape.n // (32 * WARPS), 1))
    # Each warp holds 16 rows just as `mma.sync` would.
    own = quad_layout(role, Shape(ROWS // WARPS, shape.n, shape.k), dtype.bits)
    return cm.Layout(
        lane_bases=(*own.lane_bases, (16, 0), (32, 0)), element_bases=own.element_bases
    )


@functools.cache
def rows() -> tuple[MmaSpec, ...]:
    made = []
    for operands, acc, numerics in _TYPES:
        for a, b, n in itertools.product(operands, operands, _WIDTHS):
            shape, types = Shape(ROWS, n, DEPTH_BYTES // a.itemsize), (a, b, acc)
            name = f"wgmma.mma_async.sync.aligned.m{ROWS}n{n}k{shape.k}"
            made.append(
                MmaSpec(
                    instruction=".".join([name, *map(ptx_type, (acc, a, b))]),
                    shape=shape,
                    a=a,
                    b=b,
                    acc=acc,
                    layouts={role: _layout(role, shape, x) for role, x in zip(Role, types)},
                    archs=("sm_90a",),
                    numerics=numerics,
                    source="PTX ISA, asynchronous warpgroup level matrix instructions",
                )
            )
    return tuple(made)

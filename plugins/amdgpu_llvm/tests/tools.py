"""What several of these tests use."""

import numpy as np

import coopmat as cm
from coopmat import Role
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.toolchain import compiler

CHIPS = ["gfx1100", "gfx1151", "gfx1201", "gfx90a", "gfx942", "gfx950"]
# One of each family and warp size.
KINDS = ["gfx1100", "gfx1100+wave64", "gfx1201", "gfx1201+wave64", "gfx90a", "gfx942", "gfx950"]


def integers(*shape, dtype=cm.f16, seed=0):
    """Small values that every type holds, so that products are exact."""
    low = -2 if dtype.min < 0 else 0
    return np.random.default_rng([seed, *shape]).integers(low, 4, shape).astype(dtype.numpy)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def object_file(compiled):
    """Machine code that is not linked, and so needs no linker."""
    return compiler.object_file(compiled.source, Chip.named(compiled.target.name))


@cm.kernel
def one_product(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, shape: cm.Const):
    acc = cm.Fragment.load(Role.ACC, shape, c, dtype=c.dtype)
    cm.execute(cm.Fragment.load(Role.A, shape, a), cm.Fragment.load(Role.B, shape, b), acc)
    cm.store(c, acc)


def _held(spec, role, matrix):
    lane, dtype = cm.lane_id(), spec.dtype(role)
    return [
        cm.cast(matrix[spec.position_of_nth(lane, i, role)], dtype)
        for i in range(spec.elems_per_lane(role))
    ]


@cm.kernel
def one_instruction(a, b, c, of_a, of_b, spec: cm.Const):
    """At the manual level. The scales are read only if the row has some."""
    lane, scales = cm.lane_id(), None
    if spec.scales:
        scales = (
            [of_a[spec.scale_position(lane, 0, Role.A)]],
            [of_b[spec.scale_position(lane, 0, Role.B)]],
        )
    held = [_held(spec, role, matrix) for role, matrix in zip(Role, (a, b, c))]
    result = spec.execute(*held, scales=scales)
    for i in cm.unroll(len(result)):
        if spec.layout(Role.ACC).cell(0, i):
            c[spec.position_of_nth(lane, i, Role.ACC)] = result[i]


def operands_of(spec):
    """The arrays that `one_instruction` takes."""
    matrices = [
        integers(*spec.shape.of(role), dtype=spec.dtype(role), seed=i)
        for i, role in enumerate(Role)
    ]
    parts = max(spec.k // 32, 1)
    scales = [2.0 ** integers(*shape) for shape in ((spec.m, parts), (parts, spec.n))]
    return [*matrices, *(x.astype(cm.e8m0.numpy) for x in scales)]

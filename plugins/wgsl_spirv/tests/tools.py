import numpy as np

import coopmat as cm
from coopmat import Role
from coopmat_wgsl_spirv.profiles import OFFLINE

PROFILES = list(OFFLINE)


def integers(*shape, dtype=cm.f16, low=0, high=4):
    """Values whose products and sums are exact."""
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype.numpy)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@cm.kernel
def tile(a: cm.Tensor, b: cm.Tensor, d: cm.Tensor, shape: cm.Const):
    """d = 2 * (a @ b + 1) - 3, by every kind of op on a matrix."""
    acc = cm.Fragment.full(Role.ACC, shape, 1, cm.f32 if a.dtype.is_float else cm.i32)
    cm.execute(cm.Fragment.load(Role.A, shape, a), cm.Fragment.load(Role.B, shape, b), acc)
    cm.store(d, acc + acc - 3)


@cm.kernel
def copy(source: cm.Tensor, out: cm.Tensor):
    threads = cm.num_warps() * cm.warp_size()
    for i in range(cm.block_id(0) * threads + cm.thread_id(), len(out), cm.grid_size(0) * threads):
        out[i] = source[i]

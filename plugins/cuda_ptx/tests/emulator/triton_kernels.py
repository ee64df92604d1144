"""Kernels for Triton to compile. Its tests import this only once they know that Triton is there."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def product(a, b, c, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, flip: tl.constexpr):
    """One tile. Bits 0 and 1 of `flip` make A and B column-major."""
    rows, cols, ks = tl.arange(0, m)[:, None], tl.arange(0, n)[None, :], tl.arange(0, k)
    x = tl.load(a + (rows + ks[None, :] * m if flip & 1 else rows * k + ks[None, :]))
    y = tl.load(b + (ks[:, None] + cols * k if flip & 2 else ks[:, None] * n + cols))
    tl.store(c + rows * n + cols, tl.dot(x, y, out_dtype=c.dtype.element_ty))


@triton.jit
def attention(q, k, v, out, scale, length):
    """The reference script's attention, with every tile moved by TMA."""
    head = tl.program_id(1) * length
    queries = q.load([head + tl.program_id(0) * 128, 0])
    top, total = tl.full((128,), float("-inf"), tl.float32), tl.zeros((128,), tl.float32)
    acc = tl.zeros((128, 64), tl.float32)
    for first in range(0, length, 64):
        scores = tl.dot(queries, k.load([head + first, 0]).T) * scale
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        acc = tl.dot(weights.to(tl.float16), v.load([head + first, 0]), acc * fade[:, None])
        top, total = higher, total * fade + tl.sum(weights, 1)
    out.store([head + tl.program_id(0) * 128, 0], (acc / total[:, None]).to(tl.float16))


@gluon.jit
def _fetch(a, b, step, full, x, y):
    mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
    tma.async_load(a, [gl.program_id(0) * a.block_shape[0], step * 64], full, x)
    tma.async_load(b, [step * 64, gl.program_id(1) * 64], full, y, multicast=gl.num_ctas() > 1)


@gluon.jit
def _zeros(c):
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, 64, 16], c.layout.cga_layout
    )
    return gl.zeros(c.block_shape, gl.float32, layout)


@gluon.jit
def _put(c, acc):
    out = gl.allocate_shared_memory(gl.float16, c.block_shape, c.layout, acc.to(gl.float16))
    hopper.fence_async_shared()
    tma.async_store(c, [gl.program_id(0) * c.block_shape[0], gl.program_id(1) * 64], out)
    tma.store_wait(0)


@gluon.jit
def _produce(a, b, xs, ys, full, empty, steps):
    for step in range(steps):
        mbarrier.wait(empty.index(step % 2), step // 2 & 1 ^ 1)
        _fetch(a, b, step, full.index(step % 2), xs.index(step % 2), ys.index(step % 2))


@gluon.jit
def _consume(c, xs, ys, full, empty, steps):
    acc = _zeros(c)
    for step in range(steps):
        mbarrier.wait(full.index(step % 2), step // 2 & 1)
        acc = hopper.warpgroup_mma(xs.index(step % 2), ys.index(step % 2), acc)
        mbarrier.arrive(empty.index(step % 2))
    _put(c, acc)


@gluon.jit
def specialised(a, b, c, steps):
    xs = gl.allocate_shared_memory(gl.float16, [2, 64, 64], a.layout)
    ys = gl.allocate_shared_memory(gl.float16, [2, 64, 64], b.layout)
    full, empty = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2)
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize(
        [
            (_consume, (c, xs, ys, full, empty, steps)),
            (_produce, (a, b, xs, ys, full, empty, steps)),
        ],
        [1],
        [40],
    )


@gluon.jit
def multicast(a, b, c, steps):
    x = gl.allocate_shared_memory(gl.float16, a.block_shape, a.layout)
    y = gl.allocate_shared_memory(gl.float16, b.block_shape, b.layout)
    full, acc = mbarrier.allocate_mbarrier(), _zeros(c)
    mbarrier.init(full, 1)
    for step in range(steps):
        _fetch(a, b, step, full, x, y)
        mbarrier.wait(full, step & 1)
        acc = hopper.warpgroup_mma(x, y, acc)
        hopper.cluster.barrier()
    _put(c, acc)


def gluon_source(function, blocks):
    """Each block of a cluster has 64 rows of A and C, and all of B's tile."""

    def tile(rows, bases):
        layout = gl.NVMMASharedLayout(128, 16, 2, cga_layout=bases[: blocks - 1])
        return f"tensordesc<fp16[{rows}, 64],{layout!r}>"

    split = tile(64 * blocks, [[1, 0]])
    return GluonASTSource(
        function, {"a": split, "b": tile(64, [[0, 0]]), "c": split, "steps": "i32"}
    )

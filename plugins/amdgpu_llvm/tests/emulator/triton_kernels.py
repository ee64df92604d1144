"""Kernels for Triton to compile. It needs no GPU for that."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_TYPES = {"f16": "fp16", "f32": "fp32", "f64": "fp64", "e4m3": "fp8e4nv", "e4m3fnuz": "fp8e4b8"}


@triton.jit
def _gemm(a, b, c, m, n, k):
    across = tl.cdiv(n, 128)
    row = tl.program_id(0) // across * 128 + tl.arange(0, 128)[:, None]
    col = tl.program_id(0) % across * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), c.dtype.element_ty)
    for start in range(0, k, 32):
        depth = start + tl.arange(0, 32)
        left = tl.load(a + row * k + depth[None, :], (row < m) & (depth[None, :] < k), 0.0)
        right = tl.load(b + depth[:, None] * n + col, (depth[:, None] < k) & (col < n), 0.0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + row * n + col, total, (row < m) & (col < n))


@triton.jit
def _rows(matrix, length: tl.constexpr):
    return matrix + tl.arange(0, 64)[:, None] * length + tl.arange(0, length)[None, :]


@triton.jit
def _scaled(a, b, of_a, of_b, c, a_type: tl.constexpr, b_type: tl.constexpr):
    left = tl.load(_rows(a, 64 if a_type == "e2m1" else 128))
    right = tl.load(_rows(b, 64 if b_type == "e2m1" else 128)).T
    x, y = tl.load(_rows(of_a, 4)), tl.load(_rows(of_b, 4))
    tl.store(_rows(c, 64), tl.dot_scaled(left, x, a_type, right, y, b_type))


def _compile(kernel, types, constants, target, size, buffers, stages):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)]))
    promises = {
        (i,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (buffers and "*" in kind)
        for i, kind in enumerate(types)
    }
    return triton.compile(
        ASTSource(kernel, signature, constants, promises),
        GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32),
        {"num_warps": 4, "num_stages": stages, "matrix_instr_nonkdim": size},
    )


def compile_gemm(target, size, dtype, buffers):
    """`size` chooses among MFMA's shapes, unless it is 0."""
    result = {"i8": "*i32", "f64": "*fp64"}.get(dtype, "*fp32")
    types = [*[f"*{_TYPES.get(dtype, dtype)}"] * 2, result, *["i32"] * 3]
    return _compile(_gemm, types, {}, target, size, buffers, 2)


def compile_scaled(size, a_type, b_type):
    constants = {"a_type": a_type, "b_type": b_type}
    return _compile(_scaled, [*["*u8"] * 4, "*fp32"], constants, "gfx950", size, False, 1)

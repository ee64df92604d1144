"""The peer in Triton: the usual tiled matmul, which picks the best of a few tiles for each case."""

from typing import Any

import triton
import triton.language as tl

# Rows, columns, bytes of depth, warps and stages. Triton passes over those that do not fit.
_TILES = ((128, 256, 128, 8, 3), (128, 128, 64, 4, 4), (64, 64, 128, 4, 4), (16, 64, 256, 4, 3))
CONFIGS = [
    triton.Config({"rows": m, "cols": n, "depth_bytes": k}, num_warps=warps, num_stages=stages)
    for m, n, k, warps, stages in _TILES
]


@triton.jit  # type: ignore[untyped-decorator]
def product(  # type: ignore[no-untyped-def]
    a, b, bias, out, m, n, k, a_batch, a_row, a_col, b_batch, b_row, b_col,
    itemsize: tl.constexpr, summed: tl.constexpr,
    rows: tl.constexpr, cols: tl.constexpr, depth_bytes: tl.constexpr,
):  # fmt: skip
    depth: tl.constexpr = depth_bytes // itemsize
    down, across = tl.cdiv(m, rows), tl.cdiv(n, cols)
    # Neighbouring blocks share their operands in the cache.
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    batch = tl.program_id(1)
    row, col, inner = (
        i * rows + tl.arange(0, rows),
        j * cols + tl.arange(0, cols),
        tl.arange(0, depth),
    )
    lhs = a + batch * a_batch + (row % m)[:, None] * a_row + inner[None, :] * a_col
    rhs = b + batch * b_batch + inner[:, None] * b_row + (col % n)[None, :] * b_col
    total = tl.zeros((rows, cols), summed)
    for start in range(0, k, depth):
        x = tl.load(lhs, inner[None, :] < k - start, 0.0)
        y = tl.load(rhs, inner[:, None] < k - start, 0.0)
        total = tl.dot(x, y, total, input_precision="ieee", out_dtype=summed)
        lhs += depth * a_col
        rhs += depth * b_row
    if bias is not None:
        total = tl.maximum(total + tl.load(bias + col % n)[None, :], 0)
    inside = (row < m)[:, None] & (col < n)[None, :]
    tl.store(out + (batch * m + row[:, None]) * n + col[None, :], total, inside)


_tuned = triton.autotune(CONFIGS, key=["m", "n", "k", "a_col", "b_col"])(product)
_SUMMED = {1: tl.int32, 2: tl.float32, 4: tl.float32, 8: tl.float64}


def multiply(a: Any, b: Any, bias: Any, out: Any, kernel: Any = _tuned, **tile: int) -> None:
    (m, k), n, batched = a.shape[-2:], b.shape[-1], a.ndim == 3
    strides = (*a.stride(), *b.stride()) if batched else (0, *a.stride(), 0, *b.stride())

    def grid(chosen: dict[str, int]) -> tuple[int, int]:
        blocks = triton.cdiv(m, chosen["rows"]) * triton.cdiv(n, chosen["cols"])
        return blocks, len(a) if batched else 1

    kernel[grid](a, b, bias, out, m, n, k, *strides, a.itemsize, _SUMMED[a.itemsize], **tile)


def f16_source() -> Any:
    """For compiling without a GPU: what the launcher would make of large, aligned f16 matrices."""
    constants = {"bias": None, "a_col": 1, "b_col": 1, "itemsize": 2, "depth_bytes": 64}
    fixed = constants | {"summed": tl.float32, "rows": 128, "cols": 128}
    names = product.arg_names
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(names) if name not in fixed}
    types = dict.fromkeys(fixed, "constexpr") | dict.fromkeys(("a", "b", "out"), "*fp16")
    signature = {name: types.get(name, "i32") for name in names}
    return triton.compiler.ASTSource(product, signature, fixed, aligned)

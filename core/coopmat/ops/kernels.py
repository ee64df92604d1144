"""The kernels behind `cm.matmul`. One source serves every target."""

from typing import Any

from coopmat.language.fragment import Fragment, cast, store, store_product
from coopmat.language.loops import block_mma, pipeline, tiles, unroll
from coopmat.language.signature import Const
from coopmat.language.tensor import Tensor
from coopmat.language.threads import num_warps, thread_id, warp_size
from coopmat.layout import Role
from coopmat.runtime.kernel import kernel


@kernel
def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    c: Tensor | None,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    factors: Tensor | None,
    wanted: Tensor | None,
    alpha: Any,
    beta: Any,
    tile: Const,
    types: Const,
    epilogue: Const,
) -> None:
    """`out = epilogue(alpha * factors * (a @ b) + beta * c)`, unless `wanted[0]` is 0.

    All but a, b and out may be None. `factors` has one row or one column.
    """

    def multiply(batch: Any, top: Any, left: Any) -> None:
        acc = Fragment.full(Role.ACC, tile, 0, types.acc)
        k, sizes = 0, types.scale_blocks
        for a_tile, b_tile in pipeline(a[*batch, top:, :], b[*batch, :, left:], tile=tile):
            of_a = None if a_scales is None else a_scales[*batch, top:, k // sizes[0] :]
            of_b = None if b_scales is None else b_scales[*batch, k // sizes[1] :, left:]
            block_mma(a_tile, b_tile, acc, types.operands, scales=(of_a, of_b), scale_block=sizes)
            if any(sizes):
                k += tile.k
        finish = _finishing((*batch, top, left), c, factors, alpha, beta, types, epilogue)
        store_product(out[*batch, top:, left:], acc, finish)

    for *batch, top, left in tiles(out.shape, tile):
        if wanted is None or wanted[0]:
            multiply(batch, top, left)


@kernel
def join(
    parts: Tensor,
    out: Tensor,
    c: Tensor | None,
    factors: Tensor | None,
    wanted: Tensor | None,
    alpha: Any,
    beta: Any,
    count: Const,
    tile: Const,
    types: Const,
    epilogue: Const,
) -> None:
    """The end of a `matmul` that was split along k. The order of its `count` parts is fixed."""
    for *batch, top, left in tiles(out.shape, tile):
        acc = Fragment.load(Role.ACC, tile, parts[0, *batch, top:, left:], types.acc)
        for part in unroll(range(1, count)):  # so that all the loads are under way at once
            acc += Fragment.load(Role.ACC, tile, parts[part, *batch, top:, left:], types.acc)
        finish = _finishing((*batch, top, left), c, factors, alpha, beta, types, epilogue)
        if wanted is None or wanted[0]:
            store(out[*batch, top:, left:], acc, finish)


def _finishing(
    corner: Any, c: Any, factors: Any, alpha: Any, beta: Any, types: Any, epilogue: Any
) -> Any:
    """What turns a sum into a cell of the result, in the tile at `corner`."""
    *batch, top, left = corner

    def cell(x: Any, row: Any, col: Any) -> Any:
        row, col, x = top + row, left + col, cast(x, types.scaled)
        if factors is not None:
            at = [0 if n.constant else i for n, i in zip(factors.shape[-2:], (row, col))]
            x *= factors[*batch, *at]
        if alpha is not None:
            x *= alpha
        if c is not None:
            x += cast(c[*batch, row, col], types.scaled) * (1 if beta is None else beta)
        return x if epilogue is None else epilogue(*(x, row, col, tuple(batch))[: types.arity])

    return cell


COPIES_FOR_A_THREAD = 8


@kernel
def copy(source: Tensor, out: Tensor) -> None:
    threads, end = num_warps() * warp_size(), out.shape[-1]
    for *outer, start in tiles(out.shape, COPIES_FOR_A_THREAD * threads):
        places = [start + thread_id() + i * threads for i in range(COPIES_FOR_A_THREAD)]
        values = [source[*outer, min(at, end - 1)] for at in places]  # all under way at once
        for at, value in zip(places, values):
            if at < end:
                out[*outer, at] = value

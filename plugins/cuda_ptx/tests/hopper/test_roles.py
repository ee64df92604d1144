"""Users' kernels on the emulator: what takes this path, what does not, and that both are right."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import Fragment, Role, Shape, testing

from .kernels import EMULATOR, from_fragment, gemm, run

TILE = Shape(64, 32, 32)


def inputs(m=128, n=64, k=96, dtype=cm.f16, **more):
    return testing.exact_inputs(m, n, k, dtype, **more)


@pytest.mark.parametrize(
    ("tile", "warps", "stages", "orders"),
    [
        (Shape(128, 256, 64), 8, 4, "CC"),
        (Shape(128, 64, 128), 8, 2, "FF"),  # several panels along k
        (Shape(128, 96, 16), 4, 3, "CC"),  # two instructions down, and two across
        (Shape(384, 16, 32), 8, 1, "CF"),  # more lines than a box has
        (Shape(192, 48, 48), 12, None, "FC"),
    ],
    ids=str,
)
def test_tiles_of_any_fitting_shape_and_order(tile, warps, stages, orders):
    a, b, out = inputs(2 * tile.m - 8, 2 * tile.n - 16, 5 * tile.k - 8)
    a, b = (np.asarray(x, order=order) for x, order in zip((a, b), orders))

    notes = run(gemm, a, b, out, tile, warps=warps, stages=stages, grid=2)

    assert "with wgmma and TMA" in notes and "multicast" in notes
    testing.assert_matmul_equal(out, a, b)


@pytest.mark.parametrize("grid", [1, 3, (2, 2, 2), 500], ids=str)
@pytest.mark.parametrize("rows", [128, 192])
def test_any_grid_gives_each_tile_once_whether_or_not_blocks_pair(grid, rows):
    a, b, out = inputs(rows, batch=(2,))

    assert "stored by TMA" in run(gemm, a, b, out, TILE, warps=4, stages=2, grid=grid)
    testing.assert_matmul_equal(out, a, b)


@pytest.mark.parametrize("which", ["batch", "rows", "no depth"])
def test_arrays_that_repeat_or_are_empty(which):
    a, b, out = inputs(batch=(3,))
    if which == "no depth":
        a, b = a[..., :0], b[:, :0]
    else:
        b = np.broadcast_to(b[:1] if which == "batch" else b[:, :1], b.shape)

    assert "with wgmma" in run(gemm, a, b, out, TILE, warps=4)
    assert_array_equal(out, testing.reference(a, b))


@cm.kernel
def picked(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, which: cm.Tensor):
    i = cm.block_id()
    acc = Fragment.full(Role.ACC, TILE, 5, cm.f32)
    for a_tile, b_tile in cm.pipeline(a[:2][which[i]], b, tile=TILE):
        cm.block_mma(a_tile, b_tile, acc)
    cm.store(out[:3][i], acc)


def test_an_index_past_a_slice_reads_zeros_and_writes_nothing():
    a, b, out = inputs(64, 32, batch=(4,))
    expected = out.copy()
    expected[:3] = 5
    expected[0] += testing.reference(a[1], b[0])

    notes = run(picked, a, b[0], out, np.array([1, 2, -1, 0], np.int32), warps=4)

    assert "with wgmma" in notes and "persistent" not in notes
    assert_array_equal(out, expected)


@cm.kernel
def sociable(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, seen: cm.Tensor):
    last = cm.shared((1,), cm.i32)
    acc = Fragment.full(Role.ACC, Shape(128, 32, 32), 0, cm.f32)
    for b_tile, a_tile in cm.pipeline(b.T, a.T, tile=Shape(32, 128, 32)):
        cm.block_mma(a_tile.T, b_tile.T, acc)
    if cm.thread_id() == cm.num_warps() * cm.warp_size() - 1:
        last[0] = cm.thread_id()
    cm.barrier()
    cm.atomic_add(seen, 0, last[0])
    cm.store(out, acc)


def test_the_user_sees_only_their_own_warps():
    (a, b, out), seen = inputs(128, 32), np.zeros(1, np.int32)

    notes = run(sociable, a, b, out, seen, warps=8, grid=1)

    assert "with wgmma" in notes and "out is stored without TMA" in notes
    assert seen[0] == 256 * 255
    testing.assert_matmul_equal(out, a, b)


@cm.kernel
def in_pieces(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, skipped: int):
    if cm.block_id() > 0:
        return
    acc, piece = Fragment.full(Role.ACC, TILE, 0, cm.f32), -1
    while True:
        piece += 1
        if piece == skipped:
            continue
        if 64 * piece >= a.shape[1]:
            break
        for a_tile, b_tile in cm.pipeline(a[:, 64 * piece :][:, :40], b[64 * piece :], tile=TILE):
            cm.block_mma(a_tile, b_tile, acc)
    cm.store(out, acc)


def test_the_producer_follows_loops_jumps_and_returns():
    a, b, out = inputs(64, 32, 256)
    kept = (np.arange(256) % 64 < 40) & (np.arange(256) // 64 != 1)

    assert "with wgmma" in run(in_pieces, a, b, out, 1, warps=4, stages=2)
    testing.assert_matmul_equal(out, a[:, kept], b[kept])


@pytest.mark.parametrize("steady", [False, True], ids=["in registers", "parked"])
@pytest.mark.parametrize("dtype", [cm.bf16, cm.tf32, cm.e5m2, cm.i8], ids=str)
def test_a_fragment_of_any_type_can_be_a(dtype, steady):
    tile, (a, b, out) = Shape(128, 16, 64 // dtype.itemsize), inputs(128, 16, 128, dtype)
    a, b = np.minimum(a, 5).astype(a.dtype), np.asfortranarray(np.minimum(b, 5).astype(b.dtype))
    held = np.tile(a[:, : tile.k], 128 // tile.k) if steady else a

    assert "with wgmma" in run(from_fragment, a, b, out, tile, dtype, steady, warps=4, grid=1)
    assert_array_equal(out, testing.reference(a, b) + testing.reference(held, b))


@cm.kernel
def nested(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, far: int):
    acc = Fragment.full(Role.ACC, TILE, 0, cm.f32)
    for outer_a, outer_b in cm.pipeline(a[:, :far], b, tile=TILE):
        for a_tile, b_tile in cm.pipeline(a, b, tile=TILE):
            cm.block_mma(a_tile, b_tile, acc)
        cm.block_mma(outer_a, outer_b, acc)
    cm.store(out, acc)


def test_pipelines_nest_and_indices_may_have_64_bits():
    a, b, out = inputs(64, 32, 96)
    a = np.minimum(a, 5)

    assert "with wgmma" in run(nested, a, b, out, 1 << 40, warps=4, stages=2, grid=1)
    assert_array_equal(out, 4 * testing.reference(a, b))


def test_a_result_may_be_added_to_in_place():
    a, b, out = inputs(120, 80, 64)
    expected = testing.reference(a, b, c=out)

    cm.matmul(a, b, c=out, out=out, device=EMULATOR)

    assert "out is stored by TMA" in cm.matmul.compile(a, b, c=out, out=out, target="sm_90a").notes
    assert_array_equal(out, expected)


def test_tiles_inside_the_edges_have_a_way_of_their_own_to_add_c():
    (a, b, c), options = inputs(100, 48, 32), {"schedule": cm.Schedule(TILE, 4, 2)}

    found = cm.matmul(a, b, c=c, out_dtype=cm.f32, device=EMULATOR, **options)

    assert_array_equal(found, testing.reference(a, b, c=c))
    plain, adding, costly = (
        cm.matmul.compile(a, b, target="sm_90a", **more, **options).source.count(".bulk_group")
        for more in ({}, {"c": c}, {"c": c, "epilogue": cm.gelu})
    )
    assert adding == 2 * plain == 2 * costly


@pytest.mark.parametrize(("warps", "stages"), [(8, 1), (12, 2)])
def test_warpgroups_take_turns_from_tile_to_tile_whatever_their_number(warps, stages):
    random, tile = np.random.default_rng(0), Shape(16 * warps, 32, 32)
    q, k, v = (random.standard_normal((1, 3, n, 32)).astype(np.float16) for n in (200, 96, 96))
    options = {"schedule": cm.Schedule(tile, warps, stages)}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("coopmat_cuda_ptx.emulator.device._RESIDENT", 2)
        out = cm.attention(q, k, v, device=EMULATOR, **options)

    assert "bar.arrive" in cm.attention.compile(q, k, v, target="sm_90a", **options).source
    expected = testing.attention_reference(q, k, v)
    testing.assert_within(out, expected.out, expected.out_bound)


@cm.kernel
def varied(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, how: cm.Const):
    acc, rhs = Fragment.full(Role.ACC, TILE, 0, cm.f32), b
    if how == "barrier":
        cm.barrier()
    if how == "thread":
        rhs = b[: b.shape[0] + cm.thread_id()]
    if how == "step":
        rhs = b[::-1][::-1]
    if how == "start":
        rhs = b[:, a.shape[0] // 65 :]
    for a_tile, b_tile in cm.pipeline(a, rhs, tile=TILE):
        if how == "peek" and a_tile[0, 0] < 0:
            acc += 1
        cm.block_mma(a_tile, b_tile, acc, cm.bf16 if how == "convert" else None)
    cm.store(out, acc)


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ("barrier", "follows a barrier"),
        ("thread", "depends on the thread"),
        ("step", "not a plain slice"),
        ("start", "may start off a multiple of 16 bytes"),
        ("peek", "other than cm.block_mma reads a_tile"),
        ("convert", "must be converted to bf16"),
        ("warps", "4, 8 or 12 warps"),
        ("odd", "rows of a are not aligned"),
        ("bytes", "b is not contiguous along k"),
    ],
)
def test_what_cannot_take_the_path_is_right_and_is_told_why(how, why):
    a, b, out = inputs(64, 32, 95 if how == "odd" else 96, cm.e4m3 if how == "bytes" else cm.f16)
    a, b = np.minimum(a, 9).astype(a.dtype), np.minimum(b, 9).astype(b.dtype)

    notes = run(varied, a, b, out, how, warps=2 if how == "warps" else 4, grid=1)

    assert "without wgmma and TMA: " in notes and why in notes and "by mma.sync" in notes
    testing.assert_matmul_equal(out, a, b)


@pytest.mark.parametrize(
    ("queries", "keys", "size", "options"),
    [
        (250, 300, 128, {}),  # blocks pair, and warpgroups take turns
        (200, 330, 64, {"causal": "bottom_right"}),
        (50, 200, 96, {"kv_lengths": np.array([137, 0], np.int32)}),
        pytest.param(130, 150, 256, {"causal": "top_left"}, marks=pytest.mark.slow),
    ],
    ids=["full", "causal", "lengths", "wide"],
)
def test_attention_takes_the_path(queries, keys, size, options):
    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((2, 1, n, size)).astype(np.float16) for n in (queries, keys, keys)
    )
    expected = testing.attention_reference(q, k, v, **options)
    for batch, length in enumerate(options.get("kv_lengths", ())):
        k[batch, :, length:] = v[batch, :, length:] = np.nan

    out = cm.attention(q, k, v, device=EMULATOR, **options)

    assert "mma.sync" not in cm.attention.compile(q, k, v, target="sm_90a", **options).source
    testing.assert_within(out, expected.out, expected.out_bound)

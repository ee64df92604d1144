import numpy as np
import pytest

import coopmat as cm
from coopmat import Role

TARGETS = [
    "generic",
    "generic-1",
    "generic-8",
    "generic-16",
    "generic-64",
    "sm_70",
    "sm_80",
    "sm_80+wmma",
]
DEVICES = [*(f"sim:{target}" for target in TARGETS), "emu:sm_80", "emu:sm_80+wmma", "cpu"]
on_every_device = pytest.mark.parametrize("device", DEVICES)
S16 = cm.Shape(16, 16, 16)


def whole_numbers(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@cm.kernel
def tile(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, d: cm.Tensor, shape: cm.Const):
    i = cm.block_id(0)
    acc = cm.Fragment.load(Role.ACC, shape, c[i])
    for k in range(0, a.shape[2], shape.k):
        lhs = cm.Fragment.load(Role.A, shape, a[i, :, k:])
        rhs = cm.Fragment.load(Role.B, shape, b[i, k:, :])
        cm.execute(lhs, rhs, acc)
    cm.store(d[i], acc)


@on_every_device
@pytest.mark.parametrize(
    "shape", [cm.Shape(16, 8, 16), cm.Shape(3, 21, 5), cm.Shape(32, 16, 24)], ids=str
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_any_shape_works_on_any_target(device, shape, dtype):
    a, b = whole_numbers(2, shape.m, 43, dtype=dtype), whole_numbers(2, 43, shape.n, dtype=dtype)
    c, buffer = (
        whole_numbers(2, shape.m, shape.n, dtype=dtype),
        np.full((2, 40, 40), 7777, np.float32),
    )

    tile.launch(a, b, c, buffer, shape, grid=2, device=device)

    expected = np.full_like(buffer, 7777)
    expected[:, : shape.m, : shape.n] = product(a, b) + c
    np.testing.assert_array_equal(buffer, expected)


@on_every_device
def test_padding_never_shows_in_a_product(device):
    @cm.kernel
    def filled(x: cm.Tensor, out: cm.Tensor):
        shape = cm.Shape(4, 4, 3)
        a = cm.Fragment.full(Role.A, shape, 2, cm.f16)
        b = cm.Fragment.load(Role.B, shape, x, fill=5) + 1
        cm.store(out, cm.execute(a, b, cm.Fragment.full(Role.ACC, shape, 1, cm.f32)))

    out = np.zeros((4, 4), np.float32)
    filled.launch(np.ones((2, 3), np.float16), out, device=device)

    assert out.tolist() == [[21, 21, 21, 37]] * 4


@on_every_device
def test_the_sum_can_go_to_a_fragment_of_another_type(device):
    @cm.kernel
    def apart(x: cm.Tensor, out: cm.Tensor):
        a, b = cm.Fragment.load(Role.A, S16, x), cm.Fragment.load(Role.B, S16, x)
        c = cm.Fragment.load(Role.ACC, S16, x, cm.f16)
        wide, narrow = (
            cm.Fragment.empty(Role.ACC, S16, cm.f32),
            cm.Fragment.empty(Role.ACC, S16, cm.f16),
        )
        cm.store(out[0], cm.execute(a, b, c, out=wide))
        cm.store(out[1], cm.execute(a, b, wide, out=narrow))
        cm.store(out[2], c)
        cm.store(out[3], a)

    x, out = whole_numbers(16, 16), np.zeros((4, 16, 16), np.float32)
    apart.launch(x, out, device=device)

    np.testing.assert_array_equal(out, [product(x, x) + x, 2 * product(x, x) + x, x, x])


@on_every_device
@pytest.mark.parametrize("role", [Role.A, Role.B])
def test_an_accumulator_becomes_the_next_operand(device, role):
    """Case F2."""

    @cm.kernel
    def twice(x: cm.Tensor, eye: cm.Tensor, out: cm.Tensor, role: cm.Const):
        a, b = cm.Fragment.load(Role.A, S16, x), cm.Fragment.load(Role.B, S16, eye)
        first = cm.cast(cm.execute(a, b, cm.Fragment.full(Role.ACC, S16, 0, cm.f32)), cm.f16, role)
        a, b = (first, b) if role is Role.A else (cm.Fragment.load(Role.A, S16, eye), first)
        cm.store(out, cm.execute(a, b, cm.Fragment.full(Role.ACC, S16, 0, cm.f32)))

    x, out = np.arange(256, dtype=np.float16).reshape(16, 16), np.zeros((16, 16), np.float32)
    twice.launch(x, np.eye(16, dtype=np.float16), out, role, device=device)

    np.testing.assert_array_equal(out, x)


@on_every_device
def test_a_tile_of_104_columns_over_12_warps_and_24_deep(device):
    """Case F3."""

    @cm.kernel
    def block(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor):
        shape = cm.Shape(20, 104, 24)
        for i, j in cm.tiles(out.shape, shape):
            acc = cm.Fragment.full(Role.ACC, shape, 0, cm.f32)
            for a_tile, b_tile in cm.pipeline(a[i:], b[:, j:], tile=shape):
                cm.block_mma(a_tile, b_tile, acc)
            cm.store(out[i:, j:], acc.map(lambda x, row, col: x + 1000 * (col == row)))

    a, b, out = whole_numbers(20, 56), whole_numbers(56, 104), np.zeros((20, 104), np.float32)
    block.launch(a, b, out, warps=12, device=device)

    np.testing.assert_array_equal(out, product(a, b) + 1000 * np.eye(20, 104))


@on_every_device
@pytest.mark.parametrize("grid", [1, (2, 2), 50])
def test_each_tile_runs_once_on_any_grid(device, grid):
    @cm.kernel
    def count(out: cm.Tensor):
        for batch, i, j in cm.tiles(out.shape, (2, 3)):
            if cm.thread_id() == 0:
                cm.atomic_add(out, (batch, i, j), 1)

    out, expected = np.zeros((2, 19, 7), np.int32), np.zeros((2, 19, 7), np.int32)
    count.launch(out, grid=grid, device=device)

    expected[:, ::2, ::3] = 1
    np.testing.assert_array_equal(out, expected)


@on_every_device
def test_a_pipelines_tiles_can_be_read_as_views(device):
    @cm.kernel
    def by_warps(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor):
        top = cm.warp_id() * 16
        acc = cm.Fragment.full(Role.ACC, S16, 0, cm.f32)
        for a_tile, b_tile in cm.pipeline(a, b, tile=cm.Shape(32, 16, 32)):
            for k in cm.unroll(0, 32, 16):
                lhs = cm.Fragment.load(Role.A, S16, a_tile[top:, k:])
                cm.execute(lhs, cm.Fragment.load(Role.B, S16, b_tile[k:]), acc)
            acc += a_tile[1, 31]
        cm.store(out[top:], acc)

    a, b, out = whole_numbers(72, 30).T, whole_numbers(72, 16), np.zeros((30, 16), np.float32)
    by_warps.launch(a, b, out, warps=2, device=device)

    np.testing.assert_array_equal(out, product(a, b) + a[1, 31] + a[1, 63])


@cm.kernel
def flat(buffer: cm.Tensor, out: cm.Tensor, stride: int, order: cm.Const):
    acc = cm.Fragment.empty(Role.ACC, S16, cm.f32)
    acc.reload(buffer, stride=stride, order=order)
    cm.store(out, acc, stride=16, order="col")


@on_every_device
@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize("shape", [(512,), (128, 4)], ids=["scalars", "vectors"])
def test_a_flat_buffer_is_read_with_a_stride(device, order, shape):
    """Case F6."""
    buffer, out = np.arange(512, dtype=np.float32), np.zeros(256, np.float32)

    flat.launch(buffer.reshape(shape), out, 32, order, device=device)

    lines = buffer.reshape(16, 32)[:, :16]
    np.testing.assert_array_equal(out.reshape(16, 16), lines.T if order == "row" else lines)


def test_a_flat_buffer_that_is_too_short_is_reported_or_guarded():
    """Case F6."""
    short, out = np.ones(1024, np.float32)[:16], np.ones(256, np.float32)

    with pytest.raises(cm.SimulationError, match="out of bounds for the flat buffer"):
        flat.launch(short, out, 16, "row", device="sim:sm_80")
    flat.launch(short, out, 16, "row", device="cpu")
    assert not out.any()


@on_every_device
def test_packed_operands_multiply(device):
    bytes_ = np.random.default_rng(0).integers(0, 256, (2, 1, 16, 19), np.uint8)
    a, b = cm.packed(bytes_[0], cm.i4), cm.packed(bytes_[1, 0], cm.u4).T[None]
    out = np.zeros((1, 16, 16), np.int32)

    tile.launch(a, b, out, out, cm.Shape(16, 16, 32), device=device)

    np.testing.assert_array_equal(out, product(a.numpy(), b.numpy()))


def test_a_cast_saturates_on_request(device):
    @cm.kernel
    def narrow(x: cm.Tensor, out: cm.Tensor):
        wide = cm.Fragment.load(Role.ACC, cm.Shape(1, 3, 1), x)
        cm.store(out[:1], cm.cast(wide, cm.e4m3, saturate=True))
        cm.store(out[1:], cm.cast(wide, cm.e4m3))

    out = np.zeros((2, 3), np.float32)
    narrow.launch(np.array([[464, 465, -1000]], np.float32), out, device=device)

    np.testing.assert_array_equal(out, [[448, 448, -448], [448, np.nan, np.nan]])


def test_a_spec_means_that_very_instruction():
    spec = cm.target("sm_80").find_mma(a=cm.f16, shape=cm.Shape(16, 8, 16))
    arrays = [cm.TensorSpec((1, 16, 16), dtype) for dtype in (cm.f16, cm.f16, cm.f32, cm.f32)]

    assert spec.instruction in tile.compile(*arrays, spec, target="sm_80").source
    with pytest.raises(cm.UnsupportedError, match="sm_75 has no") as caught:
        tile.compile(*arrays, spec, target="sm_75")
    assert "Nearest on sm_75: 16x8x8" in str(caught.value)
    assert "test_fragment.py" in str(caught.value)


def test_the_report_lists_padding_and_emulation():
    arrays = [cm.TensorSpec((1, 16, 16), cm.i32)] * 4

    (note,) = tile.compile(*arrays, cm.Shape(5, 8, 4), target="generic").report.notes

    assert note == "5x8x4 by emulated i32 multiply-add, padded to 8x8x4, not native"


def test_users_names_show_in_the_ir_and_the_ptx():
    arrays = [cm.TensorSpec((1, 16, 16), dtype) for dtype in (cm.f16, cm.f16, cm.f32, cm.f32)]

    compiled = tile.compile(*arrays, S16, target="sm_80")

    assert all(name in str(compiled.ir) for name in ("@acc.", "@lhs.", "%k."))
    assert all(name in compiled.source for name in ("%acc_", "%k_", "param0_a"))

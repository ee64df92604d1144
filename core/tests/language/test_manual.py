import numpy as np
import pytest

import coopmat as cm
from coopmat import Role


def registers(spec, role, matrix):
    return [
        matrix[spec.position_of_nth(cm.lane_id(), i, role)]
        for i in range(spec.elems_per_lane(role))
    ]


@cm.kernel
def by_hand(
    a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, of_a: cm.Tensor, of_b: cm.Tensor, spec: cm.Const
):
    lane, scales = cm.lane_id(), None
    if spec.scales:
        scales = [
            [
                table[spec.scale_position(lane, i, role)]
                for i in range(spec.scales_vector_size(role))
            ]
            for role, table in ((Role.A, of_a), (Role.B, of_b))
        ]
    acc = registers(spec, Role.ACC, c)
    cm.warp_barrier()
    for _ in range(2):
        spec.execute(
            registers(spec, Role.A, a), registers(spec, Role.B, b), acc, scales=scales, out=acc
        )
    for i, value in enumerate(acc):
        c[spec.position_of_nth(lane, i, Role.ACC)] = value


def check_by_hand(spec, device):
    rng, count = np.random.default_rng(0), spec.scales.count if spec.scales else 1
    a, b, c = (
        rng.integers(0, 4, spec.shape.of(role)).astype(spec.dtype(role).numpy) for role in Role
    )
    of_a, of_b = (2.0 ** rng.integers(-2, 3, shape) for shape in ((spec.m, count), (count, spec.n)))
    lhs, rhs = a.astype(np.float64), b.astype(np.float64)
    if spec.scales:
        lhs, rhs = lhs * of_a.repeat(spec.k // count, 1), rhs * of_b.repeat(spec.k // count, 0)
        of_a = -of_a if spec.scales.dtype is cm.e4m3 else of_a  # the sign must be ignored
    expected = 2 * lhs @ rhs + c

    by_hand.launch(a, b, c, of_a.astype(np.float32), of_b.astype(np.float32), spec, device=device)

    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(
    "device", ["sim:generic-8", "cpu", "emu:sm_70", "emu:sm_80", "emu:sm_120a", "sim:sm_120a"]
)
@pytest.mark.parametrize(
    "wanted",
    [
        {"a": cm.f16},
        {"a": cm.f32},
        {"a": cm.u8, "b": cm.i8},
        {"a": cm.e4m3, "b": cm.e2m1},
        {"a": cm.e4m3, "scale": cm.e8m0},
        {"a": cm.e2m1, "scale": cm.e4m3, "scale_count": 4},
    ],
    ids=str,
)
def test_registers_placed_by_position_multiply(device, wanted):
    check_by_hand(cm.device(device).target.find_mma(**wanted), device)


def test_what_a_target_lacks_is_emulated_and_says_so():
    assert not cm.target("sm_80").find_mma(a=cm.e4m3).native
    assert not cm.target("sm_90").find_mma(a=cm.e2m1, scale=cm.e8m0).native
    assert cm.target("sm_120a").find_mma(a=cm.e2m1, scale=cm.e8m0).native


def test_counts_and_positions_are_known_on_the_host():
    spec = cm.target("sm_80").find_mma(a=cm.f16)

    assert [spec.num_elems(role) for role in Role] == [256, 128, 128]
    assert [spec.elems_per_lane(role) for role in Role] == [8, 4, 4]
    assert [spec.vector_size(role) for role in Role] == [2, 2, 2]
    assert [spec.vectors_per_lane(role) for role in Role] == [4, 2, 2]
    assert [spec.vector_layout(role) for role in Role] == ["row", "col", "row"]
    assert spec.position_of_nth(5, 2, Role.ACC) == (9, 2)
    scaled = cm.target("sm_120a").find_mma(a=cm.e2m1, scale=cm.e8m0, scale_count=2)
    assert (scaled.scales_count(), scaled.scales_vector_size()) == (2, 4)
    assert [scaled.scales_index(5, role) for role in (Role.A, Role.B)] == [9, 1]


def test_a_hidden_layout_has_no_positions():
    with pytest.raises(cm.UnsupportedError, match="which lane holds which cell"):
        cm.target("sm_80").find_mma(a=cm.f16, instruction="wmma").position_of_nth(0, 0, Role.A)


@cm.kernel
def move(
    x: cm.Tensor,
    held: cm.Tensor,
    back: cm.Tensor,
    spec: cm.Const,
    count: cm.Const,
    transposed: cm.Const,
):
    lane, tile, copy = cm.lane_id(), cm.shared((32, 8), cm.f16), cm.shared((32, 8), cm.f16)
    if lane < 32:
        cm.store(tile[lane], cm.load_vector(x[lane], 8))
    cm.barrier()
    values = [0.0] * (2 * count)
    spec.load_matrix(tile[lane % 32], Role.A, count, transposed, out=values)
    cm.store(held[lane], cm.vector(*values))
    spec.store_matrix(copy[lane % 32], values, Role.A, count, transposed)
    cm.barrier()
    if lane < 8 * count:
        cm.store(back[lane], cm.load_vector(copy[lane], 8))


@pytest.mark.parametrize(
    "device", ["sim:generic", "sim:generic-64", "sim:sm_90", "emu:sm_70", "emu:sm_75", "emu:sm_90"]
)
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_matrices_move_alike_with_and_without_the_instruction(device, count, transposed):
    x, spec = (
        np.arange(256, dtype=np.float16).reshape(32, 8),
        cm.device(device).target.find_mma(a=cm.f16),
    )
    held, back = np.zeros((64, 2 * count), np.float16), np.zeros((8 * count, 8), np.float16)

    move.launch(x, held, back, spec, count, transposed, device=device)

    matrices = x[: 8 * count].reshape(count, 8, 8).transpose((0, 2, 1) if transposed else (0, 1, 2))
    np.testing.assert_array_equal(
        held[:32], matrices.reshape(count, 32, 2).swapaxes(0, 1).reshape(32, -1)
    )
    np.testing.assert_array_equal(back, x[: 8 * count])


@pytest.mark.parametrize(
    ("target", "loads", "stores"), [("sm_70", 0, 0), ("sm_80", 1, 0), ("sm_90", 1, 1)]
)
def test_the_instruction_is_used_where_there_is_one(target, loads, stores):
    x, spec = cm.TensorSpec((32, 8), cm.f16), cm.target(target).find_mma(a=cm.f16)

    compiled = move.compile(x, x, x, spec, 2, False, target=target)

    assert (compiled.source.count("ldmatrix"), compiled.source.count("stmatrix")) == (loads, stores)
    assert sum("is emulated" in note for note in compiled.notes) == 2 - loads - stores

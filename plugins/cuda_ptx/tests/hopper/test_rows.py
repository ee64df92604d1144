"""The rows of `wgmma` against what ptxas accepts, the ISA's layouts, and the emulator."""

import json

import numpy as np
import pytest

import coopmat as cm
from coopmat import Role, testing

from .kernels import gemm, run

ROWS = cm.target("sm_90a").group_mma


def test_only_sm_90a_has_them_and_a_user_can_leave_them_out():
    a = cm.TensorSpec((512, 512), cm.f16)
    for name in ("sm_90", "sm_90a+mma", "sm_100a"):
        source = cm.matmul.compile(a, a, target=name).source
        assert "mma.sync" in source and "wgmma" not in source and not cm.target(name).group_mma
    assert "mma.sync" not in cm.matmul.compile(a, a, target="sm_90a").source


def test_they_are_all_that_ptxas_accepts_with_32_bit_sums_and_a_power_of_two(shared):
    forms = json.loads((shared / "data/ptxas_accepts.json").read_text())["instructions"]
    names = {form["opcode"] for form in forms if form["family"] == "wgmma" and form["d"] != "f16"}
    probed = (8, 64, 128, 256)  # of the powers of two

    assert {spec.instruction for spec in ROWS if spec.n in probed} == {
        name for name in names if any(f"m64n{n}k" in name for n in probed)
    }


def test_the_layouts_are_those_of_the_isa():
    thread = np.arange(128)[:, None]
    top, in_quad = thread // 32 * 16 + thread % 32 // 4, thread % 4
    for spec in ROWS:
        for role, run_length in ((Role.ACC, 2), (Role.A, 4 // spec.a.itemsize)):
            pair, within = divmod(np.arange(spec.elems_per_lane(role)), run_length)
            rows, cols = top + pair % 2 * 8, (pair // 2 * 4 + in_quad) * run_length + within
            np.testing.assert_array_equal(spec.layout(role).cells(), np.stack([rows, cols], -1))


@pytest.mark.parametrize(
    "spec",
    [x if x.n == 32 and x.a is x.b else pytest.param(x, marks=pytest.mark.slow) for x in ROWS],
    ids=lambda spec: spec.instruction.partition("aligned.")[2],
)
def test_each_row_gives_the_right_matrix(spec):
    a, b, out = testing.exact_inputs(64, spec.n, 3 * spec.k, spec.a, b_dtype=spec.b, acc=spec.acc)
    arguments = a, np.asfortranarray(b), out, spec.shape, (spec.a, spec.b)
    if spec.n > 128:  # that many sums need the registers that a second warpgroup frees
        arguments = *arguments[:3], cm.Shape(128, spec.n, spec.k), arguments[4]

    exact = cm.device("emu:sm_90a", bit_exact=True)
    notes = run(gemm, *arguments, warps=arguments[3].m // 16, device=exact)

    promoted = spec.a.is_float and spec.a.bits == 8  # which goes 128 columns at a time
    assert (spec.instruction.replace("n256", "n128") if promoted else spec.instruction) in notes
    testing.assert_matmul_equal(out, a, b)


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16, cm.e4m3], ids=str)
def test_rounding_stays_within_the_bound_for_the_target(dtype):
    random = np.random.default_rng(0)
    a, w = (random.standard_normal((64, 256)).astype(dtype.numpy) for _ in range(2))

    out = cm.matmul(a, w.T, out_dtype=cm.f32, device=cm.device("emu:sm_90a", bit_exact=True))

    bound = testing.error_bound(a, w.T, out_dtype=cm.f32, target="sm_90a")
    testing.assert_within(out, testing.reference(a, w.T), bound)
    assert (out != testing.reference(a, w.T).astype(np.float32)).any()


def test_fp8_sums_move_to_f32_before_they_swallow_small_products():
    a, w = np.ones((64, 512)), np.ones((32, 512))
    a[:, :2], w[:, :2], a[:, 2:128] = 448, 448, 0
    a, w = a.astype(cm.e4m3.numpy), w.astype(cm.e4m3.numpy)
    out, exact = np.zeros((64, 32), np.float32), cm.device("emu:sm_90a", bit_exact=True)

    notes = run(gemm, a, w.T, out, cm.Shape(64, 32, 256), warps=4, device=exact)

    assert "with wgmma" in notes and (out == 2 * 448**2 + 384).all()


def test_f32_is_rounded_to_tf32_and_not_cut_short():
    a, w = np.full((64, 32), 1 + 7 * 2.0**-13, np.float32), np.eye(32, dtype=np.float32)

    out = cm.matmul(a, w.T, precision="tf32", device="emu:sm_90a")

    assert "wgmma" in cm.matmul.compile(a, w.T, precision="tf32", target="sm_90a").source
    assert (out == 1 + 2.0**-10).all()


def test_the_simulator_says_that_it_runs_other_instructions():
    assert "not wgmma" in cm.device("sim:sm_90a").description

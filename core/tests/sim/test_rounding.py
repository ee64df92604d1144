"""`bit_exact=True` gives the bits that were measured on hardware."""

import numpy as np
import pytest

import coopmat as cm
from coopmat import Role

TARGETS = {
    "V100": "sm_70",
    "A100": "sm_80",
    "A2": "sm_86",
    "Ada": "sm_89",
    "L40S": "sm_89",
    "H100": "sm_90",
    "H200": "sm_90",
    "B200": "sm_100a",
    "MI300X": "gfx942",
    "W7900": "gfx1100",
    "R9700-wave32": "gfx1201",
    "R9700-wave64": "gfx1201+wave64",
}


@cm.kernel
def products(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, spec: cm.Const):
    i = cm.block_id()
    lhs, rhs = cm.Fragment.load(Role.A, spec, a[i]), cm.Fragment.load(Role.B, spec, b[i])
    cm.store(c[i], cm.execute(lhs, rhs, cm.Fragment.load(Role.ACC, spec, c[i])))


def on_the_diagonal(a, b, c, spec, device, padding=0.0):
    """Each case is one cell of an instruction's result."""
    each = min(spec.m, spec.n)
    block, place = np.divmod(np.arange(len(c)), each)
    lhs, rhs, acc = (
        np.zeros((block[-1] + 1, *spec.shape.of(role)), spec.dtype(role).numpy) for role in Role
    )
    lhs[block, place] = np.asarray(padding, lhs.dtype)
    lhs[block, place, : a.shape[1]], rhs[block, : a.shape[1], place] = a, b
    acc[block, place, place] = c
    products.launch(lhs, rhs, acc, spec, grid=len(acc), device=device)
    return acc[block, place, place]


def measured_sets(shared):
    """Those of instructions that no table has are left out: `V_DOT2`, and `wgmma` on fp8."""
    for path in sorted((shared / "data/hardware_vectors").rglob("*.npz")):
        chip, operands, acc = path.stem.split("_")
        names = operands.split("-")
        types = [getattr(cm, name) for name in (names[0], names[-1], acc)]
        if "dot2" in chip or (chip in ("H100", "H200") and types[0].bits == 8 and acc == "f32"):
            continue
        with np.load(path) as data:
            arrays = [data[key].view(t.numpy) for key, t in zip("abcd", [*types, types[2]])]
        yield path.stem, TARGETS.get(chip) or TARGETS[chip.partition("-")[0]], types, arrays


def bits(x):
    return np.where(np.isnan(x), -1, x.view(f"i{x.itemsize}"))


@pytest.mark.parametrize("kind", ["sim", "emu"])
def test_every_measured_case_comes_out_bit_for_bit(shared, kind):
    cases = 0
    for name, target, types, (a, b, c, d) in measured_sets(shared):
        device = cm.device(f"{kind}:{target}", bit_exact=True)
        rows = [x for x in device.target.mma if [x.a, x.b, x.acc] == types and x.k >= a.shape[1]]
        # One row of each family, such as mma.sync and wmma, at the depth that was measured.
        rows = sorted((x for x in rows if x.numerics), key=lambda x: -x.k)
        families = {
            x.instruction.partition(".")[0]: x for x in rows if "wgmma" not in x.instruction
        }
        assert families, name
        for spec in families.values():
            found = on_the_diagonal(a, b, c, spec, device)
            np.testing.assert_array_equal(bits(found), bits(d), f"{name} by {spec.instruction}")
        cases += len(d)
    assert cases > 22_000


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16], ids=str)
def test_one_step_of_rdna3s_instruction_is_its_measured_dot_product(shared, dtype):
    with np.load(shared / f"data/hardware_vectors/amd/W7900-dot2_{dtype}_f32.npz") as data:
        a, b, c, d = (data[x].view(dtype.numpy if x in "ab" else np.float32) for x in "abcd")
    device = cm.device("sim:gfx1100", bit_exact=True)

    # A zero of the sum's own sign leaves it as it is.
    padding = np.copysign(0, d)[:, None]
    found = on_the_diagonal(a, b, c, device.target.find_mma(a=dtype), device, padding)

    np.testing.assert_array_equal(bits(found), bits(d))


@pytest.mark.parametrize("name", ["sim:sm_80", "emu:sm_80"])
def test_only_a_bit_exact_device_drops_what_the_unit_drops(name):
    a, b = np.zeros((16, 16), np.float16), np.ones((16, 16), np.float16)
    a[:, 0] = 2  # and the second product is three quarters of its last place
    a[:, 1], b[1] = 3 * 2.0**-14, 2.0**-10

    plain = cm.matmul(a, b, out_dtype=cm.f32, device=name)
    exact = cm.matmul(a, b, out_dtype=cm.f32, device=cm.device(name, bit_exact=True))

    assert (plain == np.float32(2 + 2.0**-22)).all()
    assert (exact == 2).all()


def test_a_row_of_plain_multiply_adds_rounds_after_each():
    a, b = np.full((16, 16), 2.0**-24, np.float32), np.ones((16, 16), np.float32)
    a[:, 0] = 1

    assert (cm.matmul(a, b, device=cm.device("sim:generic", bit_exact=True)) == 1).all()
    assert (cm.matmul(a, b, device="sim:generic") > 1).all()


@pytest.mark.parametrize("name", ["sim:sm_120a", "emu:sm_120a", "sim:gfx90a", "emu:gfx950"])
def test_a_row_without_measurements_is_refused_before_anything_is_written(name):
    a, out = np.ones((16, 16), np.float16), np.zeros((16, 16), np.float16)

    with pytest.raises(cm.UnsupportedError, match="has not been measured"):
        cm.matmul(a, a, out=out, device=cm.device(name, bit_exact=True))

    assert not out.any()


def test_a_real_device_cannot_be_made_bit_exact():
    with pytest.raises(cm.UnsupportedError, match="sim:"):
        cm.device("cpu", bit_exact=True)

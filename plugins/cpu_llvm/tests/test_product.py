"""The packed and the few-rows products, on each instruction set that this machine can run."""

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing
from coopmat_cpu_llvm import machine, processors

LEVELS = [
    x
    for x in ("avx2", "sse2", "neon")
    if processors.named(x).features <= processors.host().features
]


@pytest.mark.parametrize("device", ["cpu", *(f"cpu:{level}" for level in LEVELS)])
@pytest.mark.parametrize("dtype", [cm.f32, cm.bf16, cm.i8, cm.f64], ids=str)
@pytest.mark.parametrize(("m", "orders"), [(271, "CC"), (271, "FF"), (3, "CC"), (3, "CF")])
def test_a_product_of_several_ragged_steps_is_exact(device, dtype, m, orders):
    a, b, _ = testing.exact_inputs(m, 299, 1101, dtype)

    found = cm.matmul(
        *(np.asarray(x, order=order) for x, order in zip((a, b), orders)), device=device
    )

    testing.assert_matmul_equal(found, a, b)


@pytest.mark.parametrize("dtype", [cm.f16, cm.i8], ids=str)
@pytest.mark.parametrize("m", [2, 13])
def test_the_simulator_finds_no_stray_or_early_access_in_it(dtype, m):
    a, b, _ = testing.exact_inputs(m, 21, 19, dtype)

    for x, y in ((a, b), (np.asfortranarray(a), np.asfortranarray(b))):
        testing.assert_matmul_equal(cm.matmul(x, y, device="sim:host"), a, b)


@pytest.mark.parametrize("m", [1, 200])
def test_f32_rounds_no_worse_than_four_times_numpy(m):
    rng = np.random.default_rng(0)
    a, b = (
        rng.normal(size=(m, 8192)).astype(np.float32),
        rng.normal(size=(8192, 200)).astype(np.float32),
    )
    exact = testing.reference(a, b)

    ours, numpys = (
        np.sqrt(np.mean((x - exact) ** 2)) for x in (cm.matmul(a, b, device="cpu"), a @ b)
    )

    assert ours <= 4 * numpys


@pytest.mark.parametrize(
    ("level", "instruction", "register"),
    [("avx512", "vfmadd231ps", "zmm"), ("avx2", "vfmadd231ps", "ymm"), ("neon", "fmla", ".4s")],
)
def test_each_instruction_set_compiles_to_its_widest_multiply_add(level, instruction, register):
    a = cm.TensorSpec((512, 512), cm.f16)

    lines = machine.assembly(cm.matmul.compile(a, a, target=f"host-{level}")).splitlines()

    assert sum(instruction in line and register in line for line in lines) >= 24

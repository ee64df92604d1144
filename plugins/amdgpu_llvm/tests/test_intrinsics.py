"""Every row of every table: run on the emulator, and compiled."""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import Role
from coopmat_amdgpu_llvm.chips import LISTED
from coopmat_amdgpu_llvm.toolchain import listing

from .tools import KINDS, object_file, one_instruction, operands_of, product


def _rows(targets):
    """Of the hundred mixtures of small floats, a few are enough for `make test`."""
    few = {(cm.e4m3, cm.e2m1), (cm.e3m2, cm.e5m2)}
    return [
        pytest.param(
            name,
            spec,
            id=f"{name}-{spec.instruction}",
            marks=[pytest.mark.slow]
            * ("f8f6f4" in spec.instruction and (spec.a, spec.b) not in few),
        )
        for name in targets
        for spec in cm.target(name).mma
    ]


@pytest.mark.parametrize(("target", "spec"), _rows(KINDS))
def test_a_row_gives_the_product_by_amds_formulas(target, spec):
    a, b, c, of_a, of_b = arrays = operands_of(spec)
    if spec.scales:
        a, b = a * of_a.astype(float).repeat(32, 1), b * of_b.astype(float).repeat(32, 0)
    expected = product(a, b) + c.astype(np.float64)

    one_instruction.launch(*arrays, spec, device=f"emu:{target}")

    assert_array_equal(c.astype(np.float64), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "spec"), _rows(LISTED))
def test_a_row_links_and_the_disassembler_finds_its_opcode(target, spec, lld, need, tmp_path):
    objdump = need(shutil.which("llvm-objdump-21"), "llvm-objdump 21")
    compiled = one_instruction.compile(*operands_of(spec), spec, target=target)
    (path := tmp_path / "kernel.hsaco").write_bytes(compiled.binary)

    text = subprocess.check_output([objdump, "-d", path], text=True)

    found = [line.split()[0] for line in text.splitlines() if listing.is_matrix(line.strip())]
    assert found == [spec.instruction.split()[0]]
    assert compiled.report.instructions[found[0]] == 1


@pytest.mark.parametrize("target", KINDS)
def test_one_row_of_each_width_compiles_to_its_opcode_without_a_linker(target):
    for spec in {(spec.a.bits, spec.acc.bits): spec for spec in cm.target(target).mma}.values():
        code = object_file(one_instruction.compile(*operands_of(spec), spec, target=target))

        found = [text.split()[0] for text in listing.instructions(code) if listing.is_matrix(text)]
        assert found == [spec.instruction.split()[0]]


@cm.kernel
def _least_scales(out: cm.Tensor, spec: cm.Const):
    a = [1.0] * spec.elems_per_lane(Role.A)
    result = spec.execute(a, a, [0.0] * 4, scales=([2.0**-127], [2.0**-127]))
    out[cm.lane_id()] = result[0]


def test_constant_scales_whose_bits_are_zero_are_still_applied():
    spec = cm.target("gfx950").find_mma(a=cm.e4m3, scale=cm.e8m0, shape=cm.Shape(16, 16, 128))
    out = np.ones(64, np.float32)

    _least_scales.launch(out, spec, device="emu:gfx950")
    code = object_file(_least_scales.compile(out, spec, target="gfx950"))

    assert not out.any()
    assert any(text.startswith("v_mfma_scale") for text in listing.instructions(code))

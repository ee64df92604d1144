import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import Role
from coopmat_amdgpu_llvm.chips import LISTED

from .tools import CHIPS

_TARGETS = {
    "rdna3": ["gfx1100", "gfx1151"],
    "rdna4": ["gfx1201"],
    "cdna2": ["gfx90a"],
    "cdna3": ["gfx942"],
}


def test_the_rows_and_their_layouts_are_those_of_amds_calculator(shared):
    listed = json.loads((shared / "data/amd_layouts.json").read_text())["instructions"]
    known = {name: set() for name in LISTED}

    for given in listed:
        for chip in _TARGETS[given["arch"]]:
            name = chip + "+wave64" * (given["wave"] == 64 and given["arch"].startswith("rdna"))
            spec = cm.target(name).by_instruction[given["instruction"]]
            known[name].add(spec.instruction)
            assert [spec.m, spec.n, spec.k, *(str(spec.dtype(role)) for role in Role)] == [
                given[key] for key in "mnkabc"
            ]
            for role, key in zip(Role, "ABC"):
                for ours, theirs in zip(spec.layout(role).cells(), given[key], strict=True):
                    # A lane that the instruction ignores holds a copy in our layout.
                    assert not any(theirs) or [cell and list(cell) for cell in ours] == theirs

    del known["gfx950"]  # which the calculator lacks
    for name, opcodes in known.items():
        assert {spec.instruction.split()[0] for spec in cm.target(name).mma} == opcodes


@cm.kernel
def _first_cells(out: cm.Tensor, spec: cm.Const):
    out[cm.lane_id(), 0], out[cm.lane_id(), 1] = spec.position_of_nth(cm.lane_id(), 0, Role.ACC)


@pytest.mark.parametrize("kind", ["sim", "emu"])
@pytest.mark.parametrize(("chip", "cell"), [("gfx1100", [1, 0]), ("gfx1201", [8, 0])])
def test_a_kernel_that_asks_the_layout_finds_lane_16_on_each_generation(kind, chip, cell):
    spec, out = cm.target(chip).find_mma(a=cm.f16, acc=cm.f32), np.zeros((32, 2), np.int32)

    _first_cells.launch(out, spec, device=f"{kind}:{chip}")

    assert_array_equal(out[16], cell)


def test_lane_0_of_rdna4_holds_two_runs_of_k_and_no_16_bit_row_is_deeper():
    target = cm.target("gfx1201")

    held = target.find_mma(a=cm.f16).layout(Role.A).cells()[0]

    assert [k for _, k in held] == [0, 1, 2, 3, 8, 9, 10, 11]
    assert {spec.k for spec in target.mma if spec.a.bits == 16} == {16}


@pytest.mark.parametrize("chip", CHIPS)
def test_each_chip_has_only_its_own_kind_of_fp8(chip):
    ocp, fnuz = {cm.e4m3, cm.e5m2}, {cm.e4m3fnuz, cm.e5m2fnuz}

    found = {x for spec in cm.target(chip).mma for x in (spec.a, spec.b)} & (ocp | fnuz)

    assert found == {"gfx1201": ocp, "gfx942": fnuz, "gfx950": ocp}.get(chip, set())


def test_a_row_names_the_chips_that_have_it():
    spec = cm.target("gfx942").by_instruction

    assert spec["v_mfma_f32_16x16x16_f16"].archs == ("gfx942", "gfx950")
    assert spec["v_mfma_f32_16x16x32_fp8_fp8"].archs == ("gfx942",)


@pytest.mark.parametrize("name", ["gfx942+wave64", "gfx1030", "gfx1100+wave32", "gfx"])
def test_what_llvm_would_abort_on_is_no_target(name):
    with pytest.raises(cm.UnsupportedError):
        cm.target(name)

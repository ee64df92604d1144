"""The tables against what ptxas accepts, and every row through the assembler and both runners."""

import collections
import json

import numpy as np
import pytest

import coopmat as cm
from coopmat import Role, testing
from coopmat_cuda_ptx import ptxas
from coopmat_cuda_ptx.architectures import LISTED
from coopmat_cuda_ptx.instructions import matrix_move


def reason_to_leave_out(form):
    if form["family"] == "wgmma":
        return "it belongs to a warp group, so it is in `group_mma`"
    if form["family"] in ("ldmatrix", "stmatrix"):
        return None if form["type"] == "b16" else "8x8 moves of 16-bit pairs carry bytes as well"
    if form["c"] != form["d"]:
        return "D of another type is a cast before or after the product in the wider type"
    if (
        form["family"] == "mma"
        and "f8f6f4" in form["opcode"]
        and {form["a"], form["b"]} <= {"e4m3", "e5m2"}
    ):
        return "another spelling of the plain fp8 form"
    if "mxf4nvf4" in form["opcode"] and "2X" in form["opcode"]:
        return "another spelling of kind::mxf4"
    return None


def claimed(arch):
    target = cm.target(arch)
    moves = [
        name
        for name, feature in (("ldmatrix", "load_matrix"), ("stmatrix", "store_matrix"))
        if feature in target.features
    ]
    names = {
        matrix_move(name, count, turned)
        for name in moves
        for count in (1, 2, 4)
        for turned in (False, True)
    }
    return names | set(target.by_instruction)


@pytest.fixture(scope="module")
def accepted(shared):
    return json.loads((shared / "data/ptxas_accepts.json").read_text())["instructions"]


@pytest.mark.parametrize("arch", [arch for arch in LISTED if arch != "sm_72"])
def test_a_table_has_just_what_ptxas_accepts(arch, accepted):
    forms = {form["opcode"]: form for form in accepted if arch in form["archs"]}

    assert claimed(arch) == {name for name, form in forms.items() if not reason_to_leave_out(form)}
    for spec in cm.target(arch).mma:
        form = forms[spec.instruction]
        assert spec.native == (arch not in form.get("not_native", {})), spec.instruction
        assert arch in spec.archs
        for role, letter in zip(Role, "abc"):
            slot = (
                8
                if "f8f6f4" in spec.instruction and role is not Role.ACC
                else spec.dtype(role).bits
            )
            assert spec.elems_per_lane(role) * slot == form["registers"][letter] * max(slot, 32)


def test_the_layouts_are_nvidias(shared):
    records = json.loads((shared / "data/nvidia_layouts.json").read_text())["layouts"]
    specs = [spec for spec in cm.target("sm_120a").mma if spec.instruction.startswith("mma.")]
    for record in records:
        role = {"A": Role.A, "B": Role.B, "C": Role.ACC}[record["role"]]
        volta = "products_per_warp" in record
        users = [
            spec
            for spec in specs
            if f".{record['shape']}." in spec.instruction
            and str(spec.dtype(role)) in record["types"]
            and str(spec.a) in record.get("ab_types", [str(spec.a)])
            and (
                "layout" not in record
                or spec.instruction.split(".")[4 + (role is Role.B)] == record["layout"]
            )
        ]
        assert users, record["shape"]
        for spec in users:
            # Volta's four products are set side by side, 8 apart.
            cells = np.array(spec.layout(role).cells()) % (8 if volta else 1024)
            assert cells.tolist() == record["cells"], spec.instruction


@pytest.mark.parametrize(
    ("chip", "like"),
    [
        ("sm_87", "sm_86"),
        ("sm_103", "sm_90"),
        ("sm_103a", "sm_100a"),
        ("sm_121", "sm_120"),
        ("sm_121a", "sm_120a"),
    ],
)
def test_a_chip_that_is_not_listed_gets_the_nearest_table(chip, like):
    assert cm.target(chip).mma == cm.target(like).mma
    a = cm.TensorSpec((64, 64), cm.e4m3)
    assert cm.matmul.compile(a, a, target=chip).binary.startswith(b"\x7fELF")


@pytest.mark.parametrize(("family", "other"), [("wmma.mma", "\tmma.sync"), ("mma.sync", "wmma")])
def test_a_user_can_force_a_family(family, other):
    a = cm.TensorSpec((64, 64), cm.f16)

    source = cm.matmul.compile(a, a, target=f"sm_80+{family.partition('.')[0]}").source

    assert family in source
    assert other not in source


@cm.kernel
def each_row(a: cm.Tensor, b: cm.Tensor, c: cm.Tensor, scales: cm.Tensor, specs: cm.Const):
    for i, spec in enumerate(specs):
        if cm.block_id() == i:
            lhs, rhs, acc = (cm.Fragment.load(role, spec, x[i]) for role, x in zip(Role, (a, b, c)))
            if spec.scales:
                factors = [
                    [
                        table[spec.scale_position(cm.lane_id(), n, role)]
                        for n in range(spec.scales.count)
                    ]
                    for role, table in ((Role.A, scales), (Role.B, scales.T))
                ]
                held = [cm.unpack(x, spec.layout(x.role)) for x in (lhs, rhs, acc)]
                acc = cm.pack(
                    Role.ACC, spec.layout(Role.ACC), spec.execute(*held, scales=factors), spec.acc
                )
            else:
                cm.execute(lhs, rhs, acc)
            cm.store(c[i], acc)


def check_rows(arch, specs):
    """Runs rows of the same types in one kernel, a block for each."""
    rng = np.random.default_rng(0)
    a, b, c = (np.zeros((len(specs), 64, 64), specs[0].dtype(role).numpy) for role in Role)
    scales, expected = 2 ** rng.integers(0, 3, (16, 4)).astype(np.float32), np.zeros(c.shape)
    for i, spec in enumerate(specs):
        for role, x in zip(Role, (a, b, c)):
            rows, cols = spec.shape.of(role)
            x[i, :rows, :cols] = rng.integers(max(spec.dtype(role).min, -4), 5, (rows, cols))
        lhs, rhs = a[i, : spec.m, : spec.k], b[i, : spec.k, : spec.n]
        if spec.scales:
            spread = scales[:, : spec.scales.count].repeat(spec.k // spec.scales.count, 1)
            lhs, rhs = lhs.astype(float) * spread, rhs.astype(float) * spread[: spec.n].T
        expected[i, : spec.m, : spec.n] = testing.reference(lhs, rhs, c=c[i, : spec.m, : spec.n])

    compiled = each_row.compile(a, b, c, scales, specs, target=arch)
    assert all(f"\t{spec.instruction} " in compiled.source for spec in specs)
    assert compiled.report.warnings == []
    for runner in ("sim", "emu"):
        out = c.copy()
        each_row.launch(a, b, out, scales, specs, grid=len(specs), device=f"{runner}:{arch}")
        assert [
            spec.instruction for spec, x, y in zip(specs, out, expected) if (x != y).any()
        ] == []


@pytest.mark.parametrize(
    "arch",
    [arch if arch == "sm_80" else pytest.param(arch, marks=pytest.mark.slow) for arch in LISTED],
)
def test_every_row_assembles_and_gives_the_right_matrix(arch, need):
    try:
        ptxas.find(arch)
    except cm.UnsupportedError:
        need(False, f"a ptxas for {arch}")
    by_types = collections.defaultdict(list)
    for spec in cm.target(arch).mma:
        by_types[spec.a, spec.b, spec.acc].append(spec)
    for specs in by_types.values():
        check_rows(arch, specs)

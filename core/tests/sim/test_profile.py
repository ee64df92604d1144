import numpy as np
import pytest

import coopmat as cm
from coopmat import Role

checked = pytest.mark.parametrize("device", ["sim:sm_80", "emu:sm_80", "emu:gfx1201"])


def counts_of(profile, text):
    (found,) = [counts for line, counts in profile.lines.items() if text in str(line)]
    return found


@cm.kernel
def strided(x: cm.Tensor, out: cm.Tensor, stride: cm.Const):
    cells = cm.shared(2048, cm.f32)
    value = x[stride * cm.lane_id()]
    cells[stride * cm.lane_id()] = value
    cm.barrier()
    first = cells[0]
    out[32 * cm.block_id() + cm.lane_id()] = first


@checked
@pytest.mark.parametrize(
    ("stride", "conflicts", "sectors"), [(0, 0, 0), (1, 0, 0), (2, 1, 4), (32, 31, 28), (33, 0, 28)]
)
def test_each_line_has_its_conflicts_sectors_and_bytes(device, stride, conflicts, sectors):
    x, out = np.zeros(2048, np.float32), np.zeros(96, np.float32)

    with cm.profile() as profile:
        strided.launch(x, out, stride, grid=3, device=device)
    strided.launch(x, out, stride, grid=3, device=device)  # is not counted

    load, store = counts_of(profile, "value = x["), counts_of(profile, "] = value")
    assert (load.global_read, load.uncoalesced) == (384, 3 * sectors)
    assert (store.shared_written, store.bank_conflicts) == (384, 3 * conflicts)
    assert counts_of(profile, "first = cells").bank_conflicts == 0
    assert profile.total.global_written == 384
    assert "first = cells[0]" in str(profile)


@cm.kernel
def product(x: cm.Tensor):
    a, b, acc = (cm.Fragment.load(role, cm.Shape(16, 16, 16), x) for role in Role)
    cm.execute(a, b, acc)
    cm.warp_barrier()
    cm.store(x, acc)


@pytest.mark.parametrize(
    ("device", "count"), [("sim:sm_80", 2), ("emu:sm_80", 2), ("emu:gfx942", 1)]
)
def test_matrix_instructions_are_counted(device, count):
    with cm.profile() as profile:
        product.launch(np.zeros((16, 16), np.float16), device=device)

    counts = counts_of(profile, "cm.execute")
    assert (counts.matrix_instructions, counts.emulated) == (count, 0)


def test_a_product_without_an_instruction_counts_as_emulated():
    with cm.profile() as profile:
        product.launch(np.zeros((16, 16), np.float32), device="sim:sm_80")

    counts = counts_of(profile, "cm.execute")
    assert counts.emulated > 0 == counts.matrix_instructions


@cm.kernel
def wide(out: cm.Tensor, bit: cm.Const):
    cells = cm.shared((64, 64), cm.f32)
    for i in range(cm.thread_id(), 4096, cm.warp_size()):
        cells[i // 64, i % 64] = 1
    cm.barrier()
    value = cm.load_vector(cells[cm.lane_id() >> bit & 1], 4)
    cm.store(out[cm.thread_id()], value)


@pytest.mark.parametrize(
    ("device", "bit", "conflicts"),
    [("sim:sm_80", 2, 4), ("sim:sm_80", 4, 0), ("sim:gfx942", 4, 8), ("emu:gfx950", 3, 4)],
)
def test_rows_in_the_same_banks_conflict_if_their_lanes_share_a_phase(device, bit, conflicts):
    with cm.profile() as profile:
        wide.launch(np.zeros((64, 4), np.float32), bit, device=device)

    assert counts_of(profile, "load_vector").bank_conflicts == conflicts


@pytest.mark.parametrize("device", ["sim:gfx1100", "sim:gfx1201", "emu:gfx942", "sim:gfx950"])
def test_matmul_meets_no_bank_twice_by_amds_own_phases(device):
    a = np.zeros((256, 256), np.float16)

    with cm.profile() as profile:
        cm.matmul(a, a, device=device)

    assert profile.total.shared_read > 0 == profile.total.bank_conflicts


def test_matmul_meets_no_bank_twice_and_wastes_no_sector():
    a = np.zeros((256, 256), np.float16)

    with cm.profile() as profile:
        cm.matmul(a, a, device="sim:sm_80")

    total = profile.total
    assert (total.bank_conflicts, total.uncoalesced) == (0, 0)
    assert total.matrix_instructions == 256**3 // (16 * 8 * 16)

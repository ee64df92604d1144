"""Loops that wait for other threads: they get through where a GPU would, and never hang."""

import numpy as np
import pytest

import coopmat as cm
from coopmat.sim import flow

overtaking = pytest.mark.parametrize("device", ["sim:generic", "emu:sm_80"])
checked = pytest.mark.parametrize("device", ["sim:generic", "emu:sm_80", "emu:gfx1201"])


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(flow, "_MOST_POLLS", 300)


@cm.kernel
def in_turn(flag: cm.Tensor, out: cm.Tensor, counts: cm.Const):
    """The last warp of the last block goes first. Each then hands on to the one before."""
    warps = cm.grid_size(0) * cm.num_warps()
    me, seen = cm.block_id() * cm.num_warps() + cm.warp_id(), cm.shared(cm.num_warps(), cm.i32)
    for lap in range(2):
        mine, turns = lap * warps + warps - 1 - me, 0
        if cm.lane_id() == 0:
            while cm.atomic_add(flag, 0, 0) != mine:
                if counts:
                    turns += 1
            seen[cm.warp_id()] = cm.atomic_add(flag, 0, 1) + cm.where(turns < 0, 99, 0)
        cm.barrier()
        out[lap, me] = seen[(cm.warp_id() + 1) % cm.num_warps()] + 100 * mine
        cm.barrier()


@overtaking
@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("blocks", [1, 3])
def test_warps_and_blocks_that_wait_for_each_other_get_through(device, counts, blocks):
    flag, out = np.zeros(1, np.int32), np.zeros((2, 2 * blocks), np.int32)

    in_turn.launch(flag, out, counts, grid=blocks, warps=2, device=device)

    turns = np.arange(4 * blocks).reshape(2, blocks, 2)[:, ::-1, ::-1]
    np.testing.assert_array_equal(out, (turns[..., ::-1] + 100 * turns).reshape(2, -1))


@checked
def test_an_endless_wait_that_counts_its_turns_is_a_deadlock(device):
    @cm.kernel
    def waits(x: cm.Tensor, wanted: cm.Tensor, out: cm.Tensor):
        turns = 0
        if cm.warp_id() == 0:
            while cm.atomic_add(x, 0, 0) != wanted[0]:
                turns += 1
        cm.barrier()
        out[cm.thread_id()] = turns

    arrays = np.zeros(1, np.int32), np.ones(1, np.int32), np.zeros(64, np.int32)
    with pytest.raises(cm.SimulationError, match=r"(?s)deadlock.*while cm.atomic_add"):
        waits.launch(*arrays, warps=2, device=device)


@checked
def test_endless_loops_in_two_warps_are_a_deadlock_even_with_a_loop_inside(device):
    @cm.kernel
    def waits(x: cm.Tensor):
        total = 0
        if cm.warp_id() == 0:
            while total == 0:
                for i in range(len(x)):
                    total += x[i]
        else:
            while x[1] == 0:
                pass
        x[2] = total

    with pytest.raises(cm.SimulationError, match="deadlock"):
        waits.launch(np.zeros(7, np.int32), warps=2, device=device)


@checked
def test_atomics_that_change_nothing_are_no_wait_if_the_loop_reads_on_or_gives_up(device):
    @cm.kernel
    def largest(x: cm.Tensor, flag: cm.Tensor, out: cm.Tensor):
        turns = 0
        if cm.warp_id() == 0:
            for i in range(len(x)):
                cm.atomic_max(flag, 0, x[i])
            while cm.atomic_add(flag, 0, 0) == 0 and turns < 100:
                turns += 1
        cm.barrier()
        out[cm.thread_id()] = turns

    out = np.zeros(64, np.int32)
    largest.launch(np.zeros(400, np.int32), np.zeros(1, np.int32), out, warps=2, device=device)

    assert out.tolist() == [100] * 32 + [0] * 32


@overtaking
def test_a_barrier_that_a_warp_skips_is_still_reported_after_a_wait(device):
    @cm.kernel
    def skips(flag: cm.Tensor):
        if cm.warp_id() == 0:
            while cm.atomic_add(flag, 0, 0) == 0:
                pass
            cm.barrier()
        else:
            cm.atomic_add(flag, 0, 1)
            cm.barrier()

    with pytest.raises(cm.SimulationError, match=r"(?s)deadlock.*to reach a barrier"):
        skips.launch(np.zeros(1, np.int32), warps=2, device=device)

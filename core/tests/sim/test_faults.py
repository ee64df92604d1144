"""Small kernels with one fault each, and their harmless neighbours.

`# here` marks the line that must be reported, and `# other` the other access of a race.
"""

import inspect
import mmap
import tracemalloc

import numpy as np
import pytest

import coopmat as cm
from coopmat import Role

S16 = cm.Shape(16, 16, 16)
DEVICES = ["sim:generic", "sim:sm_80", "emu:sm_80", "emu:gfx1201"]
FAULTS, HARMLESS = [], []


def fault(cause, devices=DEVICES, **options):
    def register(function):
        FAULTS.extend(
            pytest.param(function, cause, device, options, id=f"{function.__name__}-{device}")
            for device in devices
        )
        return function

    return register


def harmless(**options):
    def register(function):
        HARMLESS.append(pytest.param(function, options, id=function.__name__))
        return function

    return register


def launch(function, device, options):
    x, out = np.arange(1024, dtype=np.float16).reshape(32, 32), np.zeros(2048, np.int32)
    cm.kernel(function).launch(x, out, device=device, **{"warps": 2} | options)


# Races in shared memory


@fault(r"cells\[\d+\] is in a race: it is read here and was written by warp 1")
def shared_read_after_write(x, out):
    cells = cm.shared(64, cm.i32)
    cells[cm.thread_id()] = cm.thread_id()  # other
    out[cm.thread_id()] = cells[63 - cm.thread_id()]  # here


@fault(r"race: it is written here and was read by warp 1")
def shared_write_after_read(x, out):
    cells = cm.shared(64, cm.i32)
    cells[cm.thread_id()] = 1
    cm.barrier()
    out[cm.thread_id()] = cells[63 - cm.thread_id()]  # other
    cells[cm.thread_id()] = 2  # here


@fault(r"tile\[2, 1\] is in a race: it is written here and was written by warp 0, lane 0 ")
def shared_two_writers_at_once(x, out):
    tile = cm.shared((4, 4), cm.i32)
    tile[2, 1] = cm.thread_id()  # here # other


@fault(r"race: it is written here and was written by warp 1")
def shared_two_writers_in_turn(x, out):
    cells = cm.shared(64, cm.i32)
    cells[cm.thread_id()] = 1  # other
    cells[63 - cm.thread_id()] = 2  # here


@fault(r"race: it is read here and was written by warp 0, lane 1 ")
def lanes_without_a_warp_barrier(x, out):
    cells = cm.shared(64, cm.i32)
    cells[cm.thread_id()] = cm.thread_id()  # other
    out[cm.thread_id()] = cells[cm.thread_id() ^ 1]  # here


@fault(r"race: it is read here and was written by warp 1")
def warps_with_only_a_warp_barrier(x, out):
    cells = cm.shared(64, cm.i32)
    cells[cm.thread_id()] = cm.thread_id()  # other
    cm.warp_barrier()
    out[cm.thread_id()] = cells[cm.thread_id() ^ 32]  # here


@fault(r"race: it is written here and was read")
def tile_refilled_while_in_use(x, out):
    tile = cm.shared(64, cm.f16)
    for k in range(x.shape[0]):
        tile[cm.thread_id()] = x[k, cm.lane_id()]  # here
        cm.barrier()
        out[cm.thread_id()] += int(tile[63 - cm.thread_id()])  # other


@fault(r"race: it is written here and was read by warp 0")
def the_earlier_of_two_readers_is_the_rival(x, out):
    cell = cm.shared(1, cm.i32)
    cell[0] = 1
    cm.barrier()
    if cm.thread_id() == 0:
        out[0] = cell[0]  # other
    if cm.thread_id() == 40:
        out[1] = cell[0]
        cell[0] = 2  # here


@fault(r"race: it is updated atomically here and was written")
def counter_cleared_without_a_barrier(x, out):
    count = cm.shared(1, cm.i32)
    if cm.thread_id() == 0:
        count[0] = 0  # other
    out[cm.thread_id()] = cm.atomic_add(count, 0, 1)  # here


# Races in global memory


@fault(r"out\[7\] is in a race: it is written here and was written by warp 0, lane 0 \(block 0")
def global_two_writers(x, out):
    out[7] = cm.thread_id()  # here # other


@fault(r"race: it is written here and was read")
def global_sum_without_atomics(x, out):
    out[0] += 1  # here # other


@fault(r"race: it is read here and was written by warp 1")
def global_hand_over(x, out):
    out[cm.thread_id()] = cm.thread_id()  # other
    out[64 + cm.thread_id()] = out[63 - cm.thread_id()]  # here


@fault(r"written here and was written by block 0, warp 0, lane 0 \(block 1, warp 0", grid=2)
def blocks_write_the_same_cells(x, out):
    out[cm.thread_id()] = cm.block_id()  # here # other


@fault(r"read here and was written by block 1", grid=2)
def a_barrier_does_not_order_blocks(x, out):
    mine = 64 * cm.block_id() + cm.thread_id()
    out[mine] = mine  # other
    cm.barrier()
    out[128 + mine] = out[mine ^ 64]  # here


@fault(r"written here and was read by block 0, warp 0, lane 0 \(block 999,", grid=1000)
def blocks_far_apart(x, out):
    if cm.block_id() == 0 and cm.thread_id() == 0:
        out[1] = out[0]  # other
    if cm.block_id() == 999 and cm.thread_id() == 0:
        out[0] = 5  # here


@fault(r"written by block \(0, 0, 0\).*\(block \(0, 1, 0\)", grid=(2, 2))
def an_axis_of_the_grid_is_forgotten(x, out):
    out[64 * cm.block_id(0) + cm.thread_id()] = cm.block_id(1)  # here # other


@fault(r"read here and was updated atomically", grid=3)
def total_read_while_others_add(x, out):
    cm.atomic_add(out, 0, 1)  # other
    cm.barrier()
    out[1 + cm.block_id()] = out[0]  # here


@fault(r"x\[\d+, \d+\] is in a race: it is written here and was written by warp 0")
def the_tiles_of_two_warps_overlap(x, out):
    acc = cm.Fragment.full(Role.ACC, S16, cm.warp_id(), cm.f32)
    cm.store(x[8 * (1 - cm.warp_id()) :, :], acc)  # here


# Nothing there yet


@fault(r"tile\[1, 2\] is read before anything was written")
def shared_never_written(x, out):
    tile = cm.shared((4, 4), cm.i32)
    out[0] = tile[1, 2]  # here


@fault(r"cells\[32\] is read before anything was written to it \(block 0, warp 1, lane 0\)")
def shared_half_written(x, out):
    cells = cm.shared(64, cm.i32)
    cells[cm.lane_id()] = 1
    cm.barrier()
    out[cm.thread_id()] = cells[cm.thread_id()]  # here


@fault(r"count\[0\] is read before anything was written")
def counter_never_cleared(x, out):
    count = cm.shared(1, cm.i32)
    out[cm.thread_id()] = cm.atomic_add(count, 0, 1)  # here


@fault("the fragment acc is used before it was filled")
def accumulator_never_filled(x, out):
    acc = cm.Fragment.empty(Role.ACC, S16, cm.f32)
    cm.execute(cm.Fragment.load(Role.A, S16, x), cm.Fragment.load(Role.B, S16, x), acc)  # here
    cm.store(x, acc)


@fault("the fragment half is used before it was filled")
def copy_of_an_unfilled_fragment(x, out):
    half = cm.cast(cm.Fragment.empty(Role.ACC, S16, cm.f32), cm.f16)
    cm.store(x, half)  # here


@fault(r"acc is used before it was filled \(block 0, warp 1, lane 0\)", DEVICES[:2])
def fragment_filled_in_one_warp(x, out):
    acc = cm.Fragment.empty(Role.ACC, S16, cm.f32)
    if cm.warp_id() == 0:
        acc.fill(1)
    cm.store(x, acc)  # here


@fault("acc is used before it was filled", DEVICES[:2])
def fragment_filled_by_a_loop_with_no_turn(x, out):
    acc = cm.Fragment.empty(Role.ACC, S16, cm.f32)
    for k in range(out[0]):
        acc.fill(k)
    cm.store(x, acc)  # here


# Stray accesses. An emulator runs the device's code, which guards an index.


@fault(r"index 2048 is out of bounds.*warp 1, lane 31", DEVICES[:2])
def one_past_the_end(x, out):
    out[1985 + cm.thread_id()] = 1  # here


@fault(r"index 32 is out of bounds.*warp 1, lane 0", DEVICES[:2])
def row_out_of_bounds(x, out):
    out[cm.thread_id()] = int(x[cm.thread_id(), 0])  # here


@fault(r"index 32 is out of bounds", DEVICES[:2])
def shared_too_small(x, out):
    cells = cm.shared(32, cm.i32)
    cells[cm.thread_id()] = 1  # here


# Divergence and deadlock


@fault(r"barrier is reached by only part of the block.*warp 1")
def barrier_in_one_warp(x, out):
    if cm.warp_id() == 0:
        cm.barrier()  # here
    out[cm.thread_id()] = 1


@fault(r"barrier is reached by only part of the block")
def barrier_in_a_loop_of_unequal_length(x, out):
    for _ in range(1 + cm.warp_id()):
        cm.barrier()  # here
    out[cm.thread_id()] = 1


@fault("needs every lane")
def warp_barrier_in_half_a_warp(x, out):
    if cm.lane_id() < 16:
        cm.warp_barrier()  # here
    out[cm.thread_id()] = 1


@fault("needs every lane")
def shuffle_in_odd_lanes(x, out):
    if cm.lane_id() % 2:
        out[cm.thread_id()] = cm.shuffle(cm.lane_id(), 0)  # here


@fault(r"needs every lane.*lane 16")
def product_in_half_a_warp(x, out):
    a, b, acc = (cm.Fragment.load(role, S16, x) for role in Role)
    if cm.lane_id() < 16:
        cm.execute(a, b, acc)  # here
    cm.store(x[16:, 16 * cm.warp_id() :], acc)


@fault("deadlock")
def flag_that_nobody_sets(x, out):
    while cm.atomic_add(out, 0, 0) == 0:  # here
        pass


@fault("deadlock")
def lock_that_is_never_released(x, out):
    while cm.atomic_compare_exchange(out, 0, 0, 1) != 0:  # here
        pass
    out[1 + cm.thread_id()] = 1


def line_of(function, mark):
    lines, first = inspect.getsourcelines(function)
    return next((first + i for i, line in enumerate(lines) if mark in line), None)


@pytest.mark.parametrize(("function", "cause", "device", "options"), FAULTS)
def test_a_planted_fault_is_reported_with_its_kind_and_lines(function, cause, device, options):
    with pytest.raises(cm.SimulationError, match=cause) as caught:
        launch(function, device, options)

    error = caught.value
    assert (error.location.file, error.location.line) == (__file__, line_of(function, "# here"))
    assert error.hint
    if other := line_of(function, "# other"):
        assert f"test_faults.py:{other}: " in error.hint


@harmless(grid=300)
def all_write_one_value(x, out):
    out[0] = 3


@harmless()
def all_write_one_value_then_another(x, out):
    out[0] = 3
    if x[0, 1] > 0:
        out[0] = 4


@harmless()
def all_read_what_all_wrote(x, out):
    cell = cm.shared(2, cm.i32)
    cell[0] = 3
    out[cm.thread_id()] = cell[cm.thread_id() // 64]


@harmless(grid=300)
def atomics_from_every_block(x, out):
    cm.atomic_add(out, cm.lane_id(), 1)


@harmless()
def hand_over_in_global_memory(x, out):
    out[cm.thread_id()] = 1
    cm.barrier()
    out[63 - cm.thread_id()] += 1


@harmless(warps=1)
def read_again_after_a_warp_barrier(x, out):
    out[1 + cm.thread_id()] = out[0]
    cm.warp_barrier()
    if cm.lane_id() == 5:
        out[0] += 1


@harmless(warps=1)
def product_in_place(x, out):
    cm.store(x, cm.execute(*(cm.Fragment.load(role, S16, x) for role in Role)))


@harmless()
def fragment_filled_on_the_first_turn(x, out):
    acc = cm.Fragment.empty(Role.ACC, S16, cm.f32)
    for k in range(x.shape[0]):
        if k == 0:
            acc.fill(0)
        acc += 1
    cm.store(x, acc)


@harmless()
def long_loop_whose_state_is_in_memory(x, out):
    while cm.atomic_add(out, 0, 1) < 64 * 200:
        pass


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("function", "options"), HARMLESS)
def test_what_is_harmless_is_not_reported(function, options, device):
    launch(function, device, options)


@cm.kernel
def shift(source: cm.Tensor, out: cm.Tensor):
    out[cm.thread_id()] = source[cm.thread_id()] + 1


@pytest.mark.parametrize("device", DEVICES)
def test_arguments_that_overlap_share_their_history(device):
    data = np.zeros(64, np.int32)

    shift.launch(data[:32], data[:32], device=device)
    shift.launch(data[:32], data[32:], device=device)
    with pytest.raises(cm.SimulationError, match="written here and was read"):
        shift.launch(data[4:36], data[:32], device=device)


def test_history_is_kept_only_for_the_pages_that_a_launch_touches():

    try:
        space = mmap.mmap(-1, 32 << 30, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    except OSError:
        pytest.skip("needs 32 GiB of address space")
    sparse, source = np.frombuffer(space, np.int32)[:: 1 << 28], np.arange(32, dtype=np.int32)
    shift.launch(source, sparse, device="sim:generic")

    tracemalloc.start()
    shift.launch(source, sparse, device="sim:generic")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    np.testing.assert_array_equal(sparse, source + 1)
    assert peak < 1 << 20

"""The simulator reports what a GPU would get wrong in silence."""

import contextlib
import dataclasses

import numpy as np
import pytest

import coopmat as cm
from coopmat import Role
from coopmat.ir import ops, walk
from coopmat.runtime import simulator
from coopmat.sim.interpreter import simulate
from coopmat.sim.memory import Region

S16 = cm.Shape(16, 16, 16)
checked = pytest.mark.parametrize("device", ["sim:generic", "sim:sm_80", "emu:sm_80"])


@cm.kernel
def hand_over(x: cm.Tensor, out: cm.Tensor, barrier: cm.Const):
    tile = cm.shared((16, 16), cm.f16)
    if cm.warp_id() == 0:
        cm.store(tile, cm.Fragment.load(Role.ACC, S16, x))
    if barrier:
        barrier()
    if cm.warp_id() == 1:
        cm.store(out, cm.Fragment.load(Role.A, S16, tile))


@checked
def test_a_missing_barrier_is_a_race(device):
    """Case F5."""
    x, out = np.arange(256, dtype=np.float16).reshape(16, 16), np.zeros((16, 16), np.float16)

    for not_enough in (None, cm.warp_barrier):
        with pytest.raises(
            cm.SimulationError, match=r"race: it is read here and was written by warp 0"
        ):
            hand_over.launch(x, out, not_enough, warps=2, device=device)
    hand_over.launch(x, out, cm.barrier, warps=2, device=device)
    np.testing.assert_array_equal(out, x)


def test_a_race_names_both_lines():
    x = np.zeros((16, 16), np.float16)

    with pytest.raises(cm.SimulationError) as caught:
        hand_over.launch(x, x, None, warps=2, device="sim:generic")

    assert "Fragment.load(Role.A, S16, tile)" in str(caught.value.location)
    assert "cm.store(tile," in caught.value.hint


@checked
def test_a_product_in_half_a_warp_is_an_error(device):
    """Case F4."""

    @cm.kernel
    def diverged(x: cm.Tensor):
        a, b, acc = (cm.Fragment.load(role, S16, x) for role in Role)
        if cm.lane_id() < 16:
            cm.execute(a, b, acc)
        cm.store(x, acc)

    with pytest.raises(cm.SimulationError, match=r"mma.*needs every lane") as caught:
        diverged.launch(np.zeros((16, 16), np.float16), device=device)
    assert device.startswith("emu") or "cm.execute(a, b, acc)" in str(caught.value.location)


def two_writers(out):
    cell = cm.shared(1, cm.i32)
    cell[0] = cm.thread_id()


def write_after_read(out):
    cells = cm.shared(64, cm.i32)
    cells[cm.thread_id()] = 1
    cm.barrier()
    out[cm.thread_id()] = cells[63 - cm.thread_id()]
    cells[cm.thread_id()] = 2


def read_during_atomics(out):
    cell = cm.shared(1, cm.i32)
    if cm.thread_id() == 0:
        cell[0] = 0
    cm.barrier()
    cm.atomic_add(cell, 0, 1)
    out[cm.thread_id()] = cell[0]


def never_written(out):
    out[0] = cm.shared(4, cm.i32)[1]


def barrier_in_one_warp(out):
    if cm.warp_id() == 0:
        cm.barrier()


def shuffle_in_half_a_warp(out):
    if cm.lane_id() % 2:
        out[cm.thread_id()] = cm.shuffle(cm.lane_id(), 0)


@checked
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (two_writers, "written here and was written"),
        (write_after_read, "written here and was read"),
        (read_during_atomics, "read here and was updated atomically"),
        (never_written, "before anything was written"),
        (barrier_in_one_warp, "only part of the block"),
        (shuffle_in_half_a_warp, "needs every lane"),
    ],
)
def test_a_planted_fault_is_reported(device, function, cause):
    def with_more_to_do(out):
        function(out)
        cm.barrier()

    with pytest.raises(cm.SimulationError, match=cause):
        cm.kernel(with_more_to_do).launch(np.zeros(64, np.int32), warps=2, device=device)


def without(region, victim):
    return tuple(
        dataclasses.replace(
            op, **{name: without(getattr(op, name), victim) for name in op.traits.regions}
        )
        for op in region
        if op is not victim
    )


def launches_of(call, monkeypatch):
    """Runs `call`, which must pass. Gives the arguments of each `simulate` that it led to."""
    seen = []

    def record(*given):
        seen.append(given)
        simulate(*given)

    monkeypatch.setattr(simulator, "simulate", record)
    return call(), seen  # the result keeps the output's memory alive


RANDOM = np.random.default_rng(0).standard_normal((1, 1, 384, 384)).astype(np.float16)
# Which stage a tile ends on depends on whether its number of steps is odd, and so do the hazards.
HEADS = [RANDOM[..., :length, :64].copy() for length in (256, 384)]
LIBRARY = {
    "matmul": lambda device: cm.matmul(RANDOM, RANDOM, device=device),
    "attention": lambda device: [cm.attention(x, x, x, device=device) for x in HEADS],
}


# The grid is one block, which then goes on to use its shared memory for one tile after another.
@pytest.mark.parametrize("target", ["generic", "sm_80", "gfx942"])
@pytest.mark.parametrize("name", LIBRARY)
def test_taking_out_any_barrier_or_wait_is_caught(name, target, monkeypatch):
    _, launches = launches_of(lambda: LIBRARY[name](f"sim:{target}"), monkeypatch)
    kernel, chosen, *_ = launches[0]
    victims = [op for op in walk.walk(kernel.body) if isinstance(op, ops.Barrier | ops.CopyWait)]
    assert len(victims) >= 2

    missed = []
    for position, victim in enumerate(victims):
        broken = dataclasses.replace(kernel, body=without(kernel.body, victim))
        with contextlib.suppress(cm.SimulationError):
            for launched, _, arguments, *_ in launches:
                if launched is kernel:
                    simulate(broken, chosen, arguments, (1, 1, 1))
            missed.append(f"{position} of {len(victims)}: {victim.op} at {victim.location}")
    assert not missed


def test_a_stage_is_neither_read_before_its_wait_nor_refilled_in_use(monkeypatch):
    _, launches = launches_of(lambda: LIBRARY["matmul"]("sim:sm_80"), monkeypatch)
    kernel, chosen, arguments, *_ = launches[0]

    causes = ""
    for victim in walk.walk(kernel.body):
        if isinstance(victim, ops.Barrier | ops.CopyWait):
            broken = dataclasses.replace(kernel, body=without(kernel.body, victim))
            with pytest.raises(cm.SimulationError) as caught:
                simulate(broken, chosen, arguments, (1, 1, 1))
            causes += caught.value.cause
    assert "is read before the asynchronous copy into it was waited for" in causes
    assert "it is written here and was read" in causes


@cm.kernel
def copy_vectors(x: cm.Tensor, out: cm.Tensor):
    vector = cm.load_vector(x[4 * cm.lane_id() :], 4)
    cm.store(out[4 * cm.lane_id() :], vector)


@pytest.mark.parametrize(
    ("skip", "size", "cause"), [(4, 512, "misaligned for a 16-byte"), (0, 256, "out of bounds")]
)
def test_an_array_that_is_not_what_was_compiled_for_is_a_stray_access(
    skip, size, cause, monkeypatch
):
    x, out = np.zeros(256, np.float32), np.zeros(256, np.float32)
    _, launches = launches_of(lambda: copy_vectors.launch(x, out, device="sim:sm_80"), monkeypatch)
    kernel, chosen, (_, *rest), grid, _ = launches[0]

    with pytest.raises(cm.SimulationError, match=cause) as caught:
        simulate(kernel, chosen, [Region.at("x", x.ctypes.data + skip, size), *rest], grid)

    assert "cm.load_vector" in str(caught.value.location)

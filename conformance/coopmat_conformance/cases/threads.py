"""Positions in the grid, shuffles, shared memory and barriers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import coopmat as cm
from coopmat_conformance import numbers
from coopmat_conformance.case import Case
from coopmat_conformance.rig import Rig

_BLOCKS, _ROUNDS = 3, 5


def cases(target: cm.Target) -> Iterator[Case]:
    for warps in (1, 3, 4):
        yield Case(f"threads/positions/{warps}-warps", _positions, (warps,), warps == 3)
    for dtype in (cm.i32, cm.f32, cm.f16, cm.u8, cm.f64, cm.i64, cm.boolean):
        yield Case(f"threads/shuffle/{dtype}", _shuffle, (dtype,), dtype.kind != "int")
    yield Case("threads/butterfly", _butterfly, quick=True)
    for dtype in (cm.i32, cm.u8, cm.f16, cm.f64):
        for scope in ("block", "warp"):
            name = f"threads/{scope}-barrier/{dtype}"
            yield Case(name, _exchange, (dtype, scope == "block"), dtype.kind != "float")
    yield Case("threads/all-shared-memory", _all_shared_memory, quick=True)
    yield Case("threads/largest-block", _positions, (target.max_threads // target.lanes,))


@cm.kernel
def _say_where(out: cm.Tensor) -> None:
    mine = out[cm.block_id(2), cm.block_id(1), cm.block_id(0), cm.thread_id()]
    mine[0], mine[1], mine[2] = cm.warp_id(), cm.lane_id(), cm.num_warps() * cm.warp_size()
    mine[3] = cm.grid_size(0) * 100 + cm.grid_size(1) * 10 + cm.grid_size(2)
    mine[4] = cm.block_id(0) * 100 + cm.block_id(1) * 10 + cm.block_id(2)


def _positions(rig: Rig, warps: int) -> None:
    threads = warps * rig.lanes
    z, y, x, thread = np.indices((2, 3, 4, threads))
    facts = [*divmod(thread, rig.lanes), threads, 432, x * 100 + y * 10 + z]
    out = rig.output((*x.shape, len(facts)), cm.i32)
    rig.launch(_say_where, out, grid=(4, 3, 2), warps=warps)
    rig.expect(out, np.stack(np.broadcast_arrays(*facts), -1))


@cm.kernel
def _pass_around(x: cm.Tensor, sources: cm.Tensor, out: cm.Tensor) -> None:
    warp, lane = cm.warp_id(), cm.lane_id()
    source = sources[warp, lane]
    out[warp, lane, 0] = cm.shuffle(x[warp, lane, 0], source)
    cm.store(out[warp, lane, 1:], cm.shuffle(cm.load_vector(x[warp, lane, 1:], 2), source))


def _shuffle(rig: Rig, dtype: cm.DType) -> None:
    x = numbers.anything(rig.random, (3, rig.lanes, 3), dtype)
    sources = rig.random.integers(-rig.lanes, 2 * rig.lanes, x.shape[:2])
    out = rig.output(x.shape, dtype)
    rig.launch(_pass_around, rig.input(x, dtype), rig.input(sources, cm.i32), out, warps=3)
    expected = np.take_along_axis(x, sources[..., None] % rig.lanes, 1)
    rig.expect(out, expected, holders=lambda index: [index[1]])


@cm.kernel
def _sum_lanes(x: cm.Tensor, out: cm.Tensor) -> None:
    warp, lane = cm.warp_id(), cm.lane_id()
    total = x[warp, lane]
    if warp != 1:  # a whole warp may stay out
        for bit in cm.unroll(cm.warp_size().bit_length() - 1):
            total += cm.shuffle_xor(total, 1 << bit)
    out[warp, lane] = total


def _butterfly(rig: Rig) -> None:
    x = rig.random.integers(-1000, 1000, (3, rig.lanes))
    out = rig.output(x.shape, cm.i32)
    rig.launch(_sum_lanes, rig.input(x, cm.i32), out, warps=3)
    expected = np.where([[True], [False], [True]], x.sum(1, keepdims=True), x)
    rig.expect(out, expected, holders=lambda index: [index[1]])


@cm.kernel
def _rotate(x: cm.Tensor, out: cm.Tensor, rounds: int, whole_block: cm.Const) -> None:
    threads, me = cm.num_warps() * cm.warp_size(), cm.thread_id()
    group = threads if whole_block else cm.warp_size()
    wait = cm.barrier if whole_block else cm.warp_barrier
    board = cm.shared(threads, x.dtype)
    value = x[cm.block_id(0), me]
    for _ in range(rounds):
        board[me] = value
        wait()
        value = board[me - me % group + (me + cm.warp_size() + 1) % group]
        wait()
    out[cm.block_id(0), me] = value


def _exchange(rig: Rig, dtype: cm.DType, whole_block: bool) -> None:
    x = numbers.anything(rig.random, (_BLOCKS, 4 * rig.lanes), dtype)
    out = rig.output(x.shape, dtype)
    rig.launch(_rotate, rig.input(x, dtype), out, _ROUNDS, whole_block, grid=_BLOCKS, warps=4)
    groups = x.reshape(_BLOCKS, -1, x.shape[1] if whole_block else rig.lanes)
    expected = np.roll(groups, -_ROUNDS * (rig.lanes + 1), -1).reshape(x.shape)
    rig.expect(out, expected, holders=lambda index: [index[1] % rig.lanes])


@cm.kernel
def _fill_shared(out: cm.Tensor, words: cm.Const) -> None:
    threads, me = cm.num_warps() * cm.warp_size(), cm.thread_id()
    low, high = cm.shared(words // 2, cm.i32), cm.shared(words // 2, cm.i32)
    step = words // 2 // 64
    for i in range(me, 64, threads):
        low[i * step], high[words // 2 - 1 - i * step] = i, 100 + i
    cm.barrier()
    for i in range(me, 64, threads):
        out[0, i], out[1, i] = low[(63 - i) * step], high[words // 2 - 1 - (63 - i) * step]


def _all_shared_memory(rig: Rig) -> None:
    """A table that claims more than the device has fails here."""
    out = rig.output((2, 64), cm.i32)
    rig.launch(_fill_shared, out, rig.target.shared_bytes // 256 * 64, warps=2)
    rig.expect(out, np.arange(63, -1, -1) + np.array([[0], [100]]))

"""The kernel of `cm.matmul`: its results, its use of the banks, and its machine code."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import Role
from coopmat.sdk import Engine, SharedRegion
from coopmat_amdgpu_llvm.toolchain import listing

from .tools import CHIPS, KINDS, integers, object_file, product


def _operands(m, n, k, orders, dtypes=(cm.f16, cm.f16)):
    """Aligned, and in those memory orders."""
    operands = []
    for shape, order, dtype in zip(((m, k), (k, n)), orders, dtypes):
        values = integers(*shape, dtype=dtype, seed=len(operands))
        raw = np.empty(values.nbytes + 16, np.uint8)
        room = raw[-raw.ctypes.data % 16 :][: values.nbytes].view(values.dtype)
        operands.append(room.reshape(shape, order=order))
        operands[-1][...] = values
    return operands


@pytest.fixture
def one_worker(monkeypatch):
    """Gives an emulator for which the largest tiles are the best, as for a large problem."""

    def open_device(target):
        device = cm.device(f"emu:{target}")
        monkeypatch.setattr(device, "workers", 1)
        return device

    return open_device


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_the_largest_tiles_give_the_product_past_their_edges(target, orders, one_worker):
    a, b = _operands(240, 240, 80, orders)

    result = cm.matmul(a, b, out_dtype=cm.f32, device=one_worker(target))

    assert_array_equal(result, product(a, b))


@pytest.mark.parametrize(
    ("target", "a", "b"),
    [
        ("gfx1100", cm.u8, cm.i8),
        ("gfx1100", cm.f32, cm.f32),
        ("gfx1201", cm.e5m2, cm.e4m3),
        ("gfx1201+wave64", cm.i4, cm.u4),
        ("gfx90a", cm.f64, cm.f64),
        ("gfx942", cm.e4m3, cm.f16),
        ("gfx950", cm.e2m1, cm.e4m3),
        ("gfx950", cm.e3m2, cm.e2m3),
    ],
)
@pytest.mark.parametrize("sizes", [(128, 128, 144), (33, 70, 37)], ids=str)
def test_operands_of_other_types_trade_places_correctly(target, a, b, sizes, one_worker):
    x, y = _operands(*sizes, "CC", (a, b))

    assert_array_equal(cm.matmul(x, y, device=one_worker(target)), product(x, y))


@cm.kernel
def _tiled(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, tile: cm.Const):
    for i, j in cm.tiles(out.shape, tile):
        acc = cm.Fragment.load(Role.ACC, tile, out[i:, j:])
        for x, y in cm.pipeline(a[i:, :], b[:, j:], tile=tile):
            cm.block_mma(x, y, acc)
        cm.store(out[i:, j:], acc)


@pytest.mark.parametrize("target", ["gfx1100", "gfx942"])
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(
    ("tile", "warps"), [((64, 64, 32), 4), ((48, 40, 24), 3), ((16, 16, 8), 4)], ids=str
)
def test_a_users_pipeline_of_any_tile_has_no_race(target, stages, tile, warps):
    (a, b), out = _operands(80, 96, 112, "CC"), integers(80, 96, dtype=cm.f32)
    expected = product(a, b) + out

    _tiled.launch(a, b, out, cm.Shape(*tile), warps=warps, stages=stages, device=f"emu:{target}")

    assert_array_equal(out, expected)


@cm.kernel
def _peeking(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, peeks: cm.Const):
    tile = cm.Shape(32, 32, 32)
    acc = cm.Fragment.full(Role.ACC, tile, 0, out.dtype)
    for x, y in cm.pipeline(a, b, tile=tile):
        cm.block_mma(x, y, acc)
        if peeks:
            acc += cm.cast(x[0, 0], out.dtype)
    cm.store(out, acc)


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201+wave64", "gfx942"])
@pytest.mark.parametrize("acc", [np.float16, np.float32])
@pytest.mark.parametrize("peeks", [False, True])
def test_tiles_are_widened_on_their_way_in_unless_the_kernel_reads_them(target, acc, peeks):
    (a, b), out = _operands(32, 32, 32, "CC", (cm.e2m3, cm.e2m3)), np.zeros((32, 32), acc)

    _peeking.launch(a, b, out, peeks, device=f"emu:{target}")
    compiled = _peeking.compile(a, b, out, peeks, target="gfx1100")

    assert_array_equal(out, product(a, b) + peeks * float(a[0, 0]))
    assert compiled.shared_bytes == 2 * 32 * 32 * (1 if peeks else 2)


# The lanes that each phase of a 16-byte access serves, in fours, within 32 lanes.
_IN_ORDER = [[0, 1], [2, 3], [4, 5], [6, 7]]
_CROSSED = [[0, 5], [1, 4], [2, 7], [3, 6]]
_READ_PHASES = {"gfx1201": _IN_ORDER, "gfx950": [[0, 3, 5, 6], [1, 2, 4, 7]]}


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(
    ("dtype", "orders"), [(cm.f16, "CC"), (cm.f16, "FF"), (cm.i8, "CC")], ids=str
)
def test_shared_accesses_are_16_bytes_wide_and_meet_no_bank_twice(
    target, dtype, orders, one_worker, monkeypatch
):
    seen, access = [], Engine._access

    def record(engine, region, offsets, size, mask, align, kind):
        if isinstance(region, SharedRegion):
            seen.append((kind, size, np.broadcast_to(offsets, engine.shape)[0]))
        return access(engine, region, offsets, size, mask, align, kind)

    monkeypatch.setattr(Engine, "_access", record)
    cm.matmul(*_operands(256, 256, 64, orders, (dtype, dtype)), device=one_worker(target))

    assert {(kind, size) for kind, size, _ in seen} == {("read", 16), ("write", 16)}
    for kind, _, offsets in seen:
        phases = _READ_PHASES.get(target, _CROSSED) if kind == "read" else _IN_ORDER
        for phase in offsets.reshape(-1, 8, 4)[:, phases].reshape(-1, 4 * len(phases[0])):
            chunks = np.unique(phase // 16)
            assert len(np.unique(chunks % len(phase))) == len(chunks)


def _large_product(target):
    square = cm.TensorSpec((4096, 4096), cm.f16)
    return object_file(cm.matmul.compile(square, square, target=target))


# Triton 3.9's instructions for each matrix instruction of the same shape, with 128x128x32 tiles.
_TRITON = {"gfx1100": 162 / 32, "gfx1201": 153 / 32, "gfx942": 64 / 16}


@pytest.mark.parametrize("target", _TRITON)
def test_the_main_loop_is_no_longer_than_tritons(target):
    loop = listing.main_loop(_large_product(target))

    assert len(loop) / sum(map(listing.is_matrix, loop)) <= _TRITON[target]


@pytest.mark.parametrize("target", CHIPS)
def test_the_main_loop_spills_nothing_and_multiplies_while_its_loads_are_in_flight(target):
    code = _large_product(target)

    loop = listing.main_loop(code)

    def places(*words):
        return [i for i, text in enumerate(loop) if any(word in text for word in words)]

    assert listing.report(code).spills == 0
    multiplies = places("v_wmma", "v_mfma")
    assert max(places("buffer_load")) < multiplies[0]
    assert multiplies[-1] < min(places("vmcnt", "loadcnt"))

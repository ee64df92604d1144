import itertools
import math

import numpy as np
import pytest

import coopmat as cm
from coopmat.compiler import tile_order
from coopmat.compiler.lowering import lower
from coopmat.ir import ops, walk
from coopmat.plugin import backend

NARROW = ["sim:generic", "emu:sm_80", "emu:gfx1100"]  # an index has 32 bits there
FAILED = (cm.DeviceError, cm.SimulationError)


@cm.kernel
def stop_at_a_tile(x: int, y: int, z: int):
    for _ in cm.tiles((x, y, z), 1):
        assert x < 0, "a tile ran"


@pytest.mark.parametrize("device", NARROW)
@pytest.mark.parametrize("shape", [(1, 2**16, 2**15), (1, 2**16, 2**16), (2**29, 2**29, 2**29)])
def test_more_tiles_than_an_index_can_count_are_not_skipped(device, shape):
    with pytest.raises(FAILED, match="a tile ran"):
        stop_at_a_tile.launch(*shape, device=device)


@pytest.mark.parametrize("device", [*NARROW, "cpu"])
@pytest.mark.parametrize("shape", sorted({*itertools.permutations((2**29, 2**29, 0))}))
def test_a_vast_shape_with_an_empty_axis_has_no_tile(device, shape):
    stop_at_a_tile.launch(*shape, device=device)


def test_the_cpu_refuses_more_tiles_than_it_can_count():
    with pytest.raises(cm.DeviceError, match="more tiles than an index"):
        stop_at_a_tile.launch(2**32, 2**32, 1, device="cpu")


@pytest.mark.parametrize("device", NARROW)
def test_each_tile_runs_once_when_they_are_numbered_a_box_at_a_time(device, monkeypatch, tmp_path):
    monkeypatch.setattr(tile_order, "_most", lambda b: 16)
    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path))

    @cm.kernel
    def count(out: cm.Tensor, x: int, y: int, z: int):
        for i, j, k in cm.tiles((x, y, z), (2, 3)):
            if cm.thread_id() == 0:
                cm.atomic_add(out, (i, j // 2, k // 3), 1)

    for shape in [(1, 7, 10), (5, 5, 7), (2, 37, 4), (2, 2, 55), (19, 1, 2)]:
        out = np.zeros([cm.cdiv(n, size) for n, size in zip(shape, (1, 2, 3))], np.int32)
        count.launch(out, *shape, grid=(3, 2), device=device)
        assert (out == 1).all(), shape


@pytest.mark.slow
def test_all_of_more_than_two_billion_tiles_run():
    @cm.kernel
    def total(out: cm.Tensor, rows: int, cols: int):
        seen = cm.i64(0)
        if cm.thread_id() == 0:
            for _ in cm.tiles((rows, cols), 1):
                seen += 1
            out[0] = seen

    out, rows, cols = np.zeros(1, np.int64), 2**16 + 1, 2**15
    total.launch(out, rows, cols, device="c")

    assert out[0] == rows * cols


@pytest.mark.parametrize("device", NARROW)
def test_a_long_row_of_tiles_keeps_its_order(device):
    @cm.kernel
    def second(x: cm.Tensor):
        for i, j in cm.tiles(x.shape, 1):
            assert i == 0, "a row past the last"
            assert j != 1, "the second tile"

    x = np.broadcast_to(np.int8(0), (1, 2**29))
    with pytest.raises(FAILED, match="the second tile"):
        second.launch(x, device=device)


def test_the_extents_of_one_array_need_one_loop_and_no_others_do():
    @cm.kernel
    def mark(a: cm.Tensor, b: cm.Tensor, shape_of: cm.Const):
        for _ in cm.tiles(shape_of(a, b), 1):
            a[0, 0, 0] = 1

    def loops(shape_of, shape=(5, 5, 5)):
        x = cm.TensorSpec(shape, cm.f32)
        kernel = lower(mark.compile(x, x, shape_of, target="generic").ir, backend("generic")).kernel
        return sum(isinstance(op, ops.For) for op in walk.walk(kernel.body)), kernel.index

    assert loops(lambda a, b: a.shape) == (1, cm.i32)
    assert loops(lambda a, b: (*a[0, :, :].shape, 1)) == (1, cm.i32)
    assert loops(lambda a, b: (a.shape[0], b.shape[1])) == (2, cm.i32)
    assert loops(lambda a, b: (a.shape[0], a.shape[0])) == (2, cm.i32)
    assert loops(lambda a, b: a.shape[:2], (2**16, 2**16, 0)) == (1, cm.i64)


@cm.kernel
def corners(extent: cm.Tensor, out: cm.Tensor, tile: cm.Const):
    for (i,) in cm.tiles((extent[0],), tile):
        out[i // tile] = i


@pytest.mark.parametrize(
    ("extent", "tile"),
    [
        (np.int32(2**31 - 1), 2**30),
        (np.int32(9), 2**40),
        (np.int64(9), 4),
        (np.uint32(2**31 - 1), 2**30),
        (np.int32(-(2**31)), 4),
    ],
)
def test_extents_and_tiles_may_be_as_large_as_an_index(device, extent, tile):
    out = np.full(4, -1, np.int32)

    corners.launch(np.array([extent]), out, tile, device=device)

    assert out.tolist() == [*range(0, extent, tile), -1, -1, -1, -1][:4]


@pytest.mark.parametrize(
    ("device", "extent"),
    [*itertools.product(NARROW, [np.int64(2**32), np.uint32(2**31)]), ("cpu", np.uint64(2**63))],
)
def test_a_run_time_extent_that_no_index_holds_fails_the_launch(device, extent):
    with pytest.raises(FAILED, match=r"an extent of .* does not fit"):
        corners.launch(np.array([extent]), np.zeros(4, np.int32), 2**30, device=device)


def test_a_constant_extent_that_no_index_holds_is_refused():
    @cm.kernel
    def mark(out: cm.Tensor):
        for _ in cm.tiles((2**32,), 2**30):
            out[0] = 1

    with pytest.raises(cm.KernelError, match="does not fit in i32: it is 4294967296"):
        mark.compile(np.zeros(1), target="generic")


def test_tiles_of_numpy_integers_are_counted_without_wrapping():
    shape = np.full(2, 2**16, np.int32)

    assert cm.tile_count(tuple(shape), 1) == math.prod(shape.tolist())

"""`print` of a fragment, and `breakpoint()`."""

import re
import subprocess
import sys

import numpy as np
import pytest

import coopmat as cm
from coopmat import Role

SHAPE = cm.Shape(3, 5, 4)
X = np.arange(30, dtype=np.float32).reshape(2, 3, 5)
simulated = pytest.mark.parametrize("device", ["sim:generic", "sim:sm_70+wmma", "sim:gfx1100"])


@cm.kernel
def show(x: cm.Tensor):
    acc = cm.Fragment.load(Role.ACC, SHAPE, x[cm.warp_id()])
    print("step", cm.warp_id() + 7, acc)


@simulated
def test_a_fragment_prints_as_a_matrix_once_for_each_warp(device, capsys):
    show.launch(X, warps=2, device=device)

    expected = [f"block 0, warp {warp}: step {warp + 7}\n{X[warp]}\n" for warp in (0, 1)]
    assert capsys.readouterr().out == "".join(expected)


@pytest.mark.parametrize("device", ["emu:sm_80", "emu:gfx942", "cpu"])
def test_other_devices_print_a_fragment_cell_by_cell(device, capfd):
    show.launch(X, device=device)

    out = capfd.readouterr().out
    cells = {(int(r), int(c)): float(x) for r, c, x in re.findall(r"acc\[(.), (.)\] = (.*)", out)}
    assert cells == dict(np.ndenumerate(X[0]))
    assert out.count("step 7") == 1


@pytest.fixture
def stops(monkeypatch):
    """The line and the variables of each stop."""
    seen = []

    def hook():
        frame = sys._getframe(1)
        seen.append((frame.f_code.co_filename, frame.f_globals | frame.f_locals))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return seen


@cm.kernel
def stop(x: cm.Tensor):
    tile = cm.shared((2, 32), cm.i32)
    tile[cm.warp_id(), cm.lane_id()] = mine = 100 * cm.block_id() + cm.thread_id()  # noqa: F841
    acc = cm.Fragment.load(Role.ACC, SHAPE, x[cm.warp_id()])
    unfilled = acc.like()  # noqa: F841
    turned = x[1].T  # noqa: F841
    breakpoint()


@simulated
def test_at_a_breakpoint_variables_are_arrays(device, stops):
    stop.launch(X, grid=3, warps=2, device=device)

    ((file, names),) = stops
    expected = 100 * np.arange(3)[:, None] + np.arange(64)
    assert file == __file__
    np.testing.assert_array_equal(names["mine"], expected)
    np.testing.assert_array_equal(names["tile"], expected.reshape(3, 2, 32))
    np.testing.assert_array_equal(names["acc"], [X] * 3)
    np.testing.assert_array_equal(names["turned"], X[1].T)
    assert names["active"].all()


def test_the_accumulator_of_a_block_is_one_matrix(stops):
    tile = cm.Shape(32, 32, 16)

    @cm.kernel
    def product(a: cm.Tensor):
        acc = cm.Fragment.full(Role.ACC, tile, 0, cm.f32)
        for a_tile, b_tile in cm.pipeline(a, a, tile=tile):
            cm.block_mma(a_tile, b_tile, acc)
            breakpoint()

    a = np.random.default_rng(0).integers(0, 4, (32, 32)).astype(np.float16)
    product.launch(a, warps=4, device="sim:sm_80")

    np.testing.assert_array_equal([x["acc"][0] for _, x in stops], [a[:, :16] @ a[:16], a @ a])


def test_only_the_simulator_stops():
    with pytest.raises(cm.UnsupportedError, match="sim:sm_80"):
        stop.launch(X, warps=2, device="emu:sm_80")


def test_pdb_opens_at_the_users_line(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    script = tmp_path / "mine.py"
    script.write_text(
        "import coopmat as cm\n@cm.kernel\ndef f():\n    twice = 2 * cm.lane_id()\n"
        "    breakpoint()\nf.launch(device='sim:generic')\n"
    )

    done = subprocess.run(
        [sys.executable, script], input="p twice[0, :3]\nc\n", capture_output=True, text=True
    )

    assert "mine.py(5)" in done.stdout
    assert "[0, 2, 4]" in done.stdout
    assert done.returncode == 0

"""The numbered examples are short, and right on every kind of device."""

import runpy
import sys
from pathlib import Path

import pytest

import coopmat as cm

EXAMPLES = Path(__file__).parents[1] / "examples"
LADDER = sorted(EXAMPLES.glob("[0-9][0-9]_*.py"))
SLOW = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("emu:sm_90a", "emu:gfx942", "vulkan:0")
]
GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)

each_script = pytest.mark.parametrize("script", LADDER, ids=lambda script: script.stem)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def as_main(script, device):
        monkeypatch.setattr(sys, "argv", [script.name, "--device", device])
        runpy.run_path(str(script), run_name="__main__")

    return as_main


@each_script
@pytest.mark.parametrize("name", ["cpu", "sim:sm_80", *SLOW, GPU])
def test_it_gives_the_right_answer(script, name, run, need, capsys):
    if name.startswith(("vulkan", "cuda")):
        need(name in [device.name for device in cm.devices()], name)
    run(script, name)
    assert capsys.readouterr().out.startswith(f"right on {name}")


@each_script
def test_its_check_sees_a_wrong_answer(script, run, monkeypatch):
    store = cm.store
    monkeypatch.setattr(cm, "store", lambda view, acc, **more: store(view, acc + 1, **more))
    with pytest.raises(AssertionError):
        run(script, "sim:generic")


@each_script
def test_it_has_under_80_lines(script):
    assert len(script.read_text().splitlines()) < 80


@pytest.mark.parametrize("remark", ["the tiles are whole", "every warp has read them"])
def test_the_simulator_misses_neither_barrier_of_the_shared_tiles(remark, run, tmp_path):
    source = (EXAMPLES / "04_shared_memory.py").read_text()
    script = tmp_path / "without.py"
    script.write_text(source.replace(f"cm.barrier()  # {remark}", "#"))
    with pytest.raises(cm.SimulationError, match="is in a race"):
        run(script, "sim:generic")


def test_an_unknown_device_is_one_message(run):
    with pytest.raises(SystemExit, match="no installed plugin has the device 'gpu'"):
        run(LADDER[0], "gpu")


def test_the_readme_lists_every_example():
    listed = (EXAMPLES / "README.md").read_text()
    found = [path for path in EXAMPLES.iterdir() if path.name[0] not in "._R"]
    assert [path.name for path in found if f"]({path.name})" not in listed] == []

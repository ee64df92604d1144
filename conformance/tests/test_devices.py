"""The suite on our own devices, as far as CI has time. `make conform` runs the rest."""

import pytest


def assert_conforms(done):
    assert done.code == 0, done.text[-4000:]


def test_quick_passes_on_the_simulator(conform):
    assert_conforms(conform("--device", "sim:generic"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        "sim:sm_80",
        "emu:sm_120a",
        "emu:sm_70",
        "emu:gfx1100",
        "emu:gfx942",
        "sim:generic-1",
        "sim:generic-64",
    ],
)
def test_quick_passes(conform, device):
    assert_conforms(conform("--device", device))


@pytest.mark.slow
def test_full_passes_on_the_simulator(conform):
    assert_conforms(conform("--device", "sim:generic", "--level", "full"))

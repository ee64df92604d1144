"""What `cm.matmul` does by default with thin results, few rows and many small products."""

import copy

import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

from .tools import KINDS, integers, product

# The shapes of a and b, and the rows and columns of a tile.
SHAPES = {
    "few-rows": ((3, 80), (80, 250), (16, 64)),
    "few-columns": ((250, 80), (80, 3), (64, 16)),
    "many-small": ((9, 7, 5), (9, 5, 11), (16, 16)),
}


def sized(target, workers):
    device = copy.copy(cm.device(f"emu:{target}"))
    device.workers = workers
    return device


@pytest.fixture
def loaded(monkeypatch):
    """The kernels that a device is given from here on."""
    kind, kernels = type(cm.device("emu:gfx942")), []
    monkeypatch.setattr(
        kind, "load", lambda self, x, load=kind.load: kernels.append(x) or load(self, x)
    )
    return kernels


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("case", SHAPES)
def test_a_tile_is_no_larger_than_the_product_needs(target, case, loaded):
    a, b = (integers(*shape, seed=seed) for seed, shape in enumerate(SHAPES[case][:2]))

    result = cm.matmul(a, b, out_dtype=cm.f32, device=sized(target, 4))

    assert_array_equal(result, product(a, b))
    rows, cols = SHAPES[case][2]
    assert [x.notes[0].startswith(f"{rows}x{cols}x") for x in loaded] == [True]


@pytest.mark.parametrize("target", ["gfx1100", "gfx942"])
def test_a_thin_result_is_split_along_k(target, loaded):
    a, b = integers(16, 1024), integers(1024, 16, seed=1)

    result = cm.matmul(a, b, out_dtype=cm.f32, device=sized(target, 48))

    assert_array_equal(result, product(a, b))
    assert [x.ir.name for x in loaded] == ["matmul", "join"]

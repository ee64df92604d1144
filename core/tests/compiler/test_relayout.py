import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coopmat as cm
from coopmat.layout.linear import steps


@cm.kernel
def moved(out: cm.Tensor, source: cm.Const, wanted: cm.Const):
    cells = [source.position(cm.lane_id(), i) for i in range(source.elements_per_lane)]
    values = [100 * row + col + 10_000 * cm.warp_id() for row, col in cells]
    if cm.warp_id() != 1:  # a block barrier in here would be an error
        for i, value in enumerate(cm.relayout(values, source, wanted)):
            out[cm.warp_id(), cm.lane_id(), i] = value


@st.composite
def layouts(draw):
    """16x8 cells over 32 lanes. Some have bases that mix two bits, duplicates or padding."""
    bases = [*steps(0, 1, 16), *steps(1, 1, 8)]
    if draw(st.integers(0, 3)) == 0:
        bases[0] = (1, 4)
    bases = list(draw(st.permutations(bases + [(0, 0)] * draw(st.sampled_from([0, 0, 1])))))
    padding = [None] * draw(st.sampled_from([0, 0, 1]))
    return cm.Layout(lane_bases=bases[:5], element_bases=draw(st.permutations(bases[5:] + padding)))


@pytest.mark.parametrize("device", ["sim:generic", "emu:sm_80"])
@settings(max_examples=50)
@given(layouts(), layouts())
def test_any_layout_becomes_any_other(device, source, wanted):
    out = np.zeros((3, 32, wanted.elements_per_lane), np.int32)

    moved.launch(out, source, wanted, warps=3, device=device)

    for lane, cells in enumerate(wanted.cells()):
        for element, cell in enumerate(cells):
            if cell:
                assert out[::2, lane, element].tolist() == [
                    100 * cell[0] + cell[1] + w for w in (0, 20_000)
                ]


@pytest.mark.parametrize(
    ("lanes", "elements", "how"),
    [
        ([(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)], [(0, 1), (8, 0)], None),
        ([(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)], [(8, 0), (0, 1)], "within each lane"),
        ([(0, 1), (1, 0), (0, 4), (2, 0), (4, 0)], [(0, 2), (8, 0)], "by shuffles"),
        (
            [(0, 0), (0, 4), (1, 0), (2, 0), (4, 0)],
            [(0, 1), (0, 2), (8, 0)],
            "through shared memory",
        ),
    ],
)
def test_the_cheapest_means_is_used_and_reported(lanes, elements, how):
    source = cm.target("sm_80").find_mma(a=cm.f16).layout(cm.Role.ACC)
    wanted = cm.Layout(lane_bases=lanes, element_bases=elements)

    compiled = moved.compile(cm.TensorSpec((3, 32, 8), cm.i32), source, wanted, target="sm_80")

    assert [note.split(" ", 3)[3] for note in compiled.notes] == ([how] if how else [])
    assert ("shfl" in compiled.source) == (how == "by shuffles")
    assert (compiled.shared_bytes > 0) == (how == "through shared memory")

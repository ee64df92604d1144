import pytest

import coopmat as cm
from coopmat.layout import Swizzle, Tiling

ACC_16X8 = cm.Layout(
    lane_bases=[(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)], element_bases=[(0, 1), (8, 0)]
)


def test_steps_combine_by_xor():
    assert ACC_16X8.shape == (16, 8)
    assert ACC_16X8.cell(5, 2) == ACC_16X8.cells()[5][2] == (9, 2)


def test_padding_holds_nothing_and_duplicates_are_stored_once():
    layout = cm.Layout(lane_bases=[(1, 0), (0, 0)], element_bases=[None, (0, 1)])

    assert layout.cells()[3] == [(1, 0), None, (1, 1), None]
    assert layout.duplicate_lanes == 2
    assert layout.runs(1) == [[0, 2]]


@pytest.mark.parametrize("bases", [[(0, 1), (0, 1)], [(0, 2)], [(0, 1), (1, 0), (1, 1)]])
def test_bases_must_reach_each_cell_once(bases):
    with pytest.raises(ValueError, match="do not reach each cell"):
        cm.Layout(lane_bases=bases, element_bases=[])


def test_warps_share_a_matrix_in_near_squares():
    tiling = Tiling.over_block(ACC_16X8, 128, 256, 8)

    assert (tiling.warps, tiling.warp_shape) == ((2, 4), (64, 64))


@pytest.mark.parametrize("length", [16, 32, 64, 256])
def test_a_swizzle_puts_eight_rows_in_different_banks(length):
    swizzle = Swizzle.for_rows(length, 2)

    assert sorted(map(swizzle, range(8 * length))) == list(range(8 * length))
    for col in range(0, length, 8):
        assert len({swizzle(row * length + col) % 64 for row in range(8)}) == 8

import numpy as np
import pytest

import coopmat as cm


@pytest.mark.parametrize(
    ("mode", "operands", "source"),
    [
        ("idx", "37, 31", lambda lane: 5),
        ("idx", "2, 0x181f", lambda lane: lane // 8 * 8 + 2),
        ("bfly", "5, 31", lambda lane: lane ^ 5),
        ("up", "3, 0", lambda lane: lane - 3 if lane >= 3 else None),
        ("down", "3, 31", lambda lane: lane + 3 if lane < 29 else None),
        ("down", "3, 0x101f", lambda lane: lane + 3 if lane % 16 < 13 else None),
    ],
)
def test_a_shuffle_stays_inside_its_segment(run, mode, operands, source):
    out = np.zeros((64, 2), np.int32)
    body = f"""shfl.sync.{mode}.b32 %r0|%p0, %t, {operands}, -1; selp.b32 %r1, 1, 0, %p0;
        st.global.v2.b32 [%at0], {{%r0, %r1}};"""
    run(body, out, threads=64)
    for thread, found in enumerate(out.tolist()):
        lane = source(thread % 32)
        assert found == ([thread, 0] if lane is None else [thread // 32 * 32 + lane, 1])


@pytest.mark.parametrize(
    "instruction", ["bar.sync 0", "bar.warp.sync -1", "shfl.sync.idx.b32 %r0, %t, 0, 31, -1"]
)
def test_a_collective_in_a_branch_that_splits_the_warp_is_caught(run, instruction):
    with pytest.raises(cm.SimulationError, match="lane 7"):
        run(f"setp.eq.u32 %p0, %t, 7; @%p0 bra past; {instruction}; past: mov.b32 %r1, 0;")

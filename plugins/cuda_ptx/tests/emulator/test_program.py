"""Launches."""

import numpy as np
import pytest

import coopmat as cm
from coopmat_cuda_ptx.emulator import run_ptx


def test_threads_of_a_block_with_three_axes_count_along_x_first(run):
    out = np.zeros((2, 45), np.int32)
    body = """mov.u32 %r1, %tid.y; mov.u32 %r2, %tid.z; mov.u32 %r3, %ntid.x; mov.u32 %r4, %ctaid.x;
        mad.lo.s32 %r0, %r4, 3, %r2; mad.lo.s32 %r0, %r0, 3, %r1; mad.lo.s32 %r0, %r0, %r3, %t;
        mad.wide.u32 %d0, %r0, 4, %base0; mov.u32 %r5, %laneid; st.global.b32 [%d0], %r5;
        bar.sync 0;"""
    run(body, out, threads=(5, 3, 3), grid=2)
    assert out.tolist() == [[t % 32 for t in range(45)]] * 2


def test_every_block_of_a_large_grid_runs_once_with_shared_memory_of_its_own(run):
    out, nothing = np.zeros(100, np.int32), np.zeros(0, np.int32)
    body = """mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %t, %r0; @%p0 st.shared.b32 [smem], %r0;
        bar.sync 0; ld.shared.b32 %r1, [smem];
        mad.wide.u32 %d0, %r0, 4, %base0; red.global.add.u32 [%d0], %r1;"""
    run(body, out, nothing, threads=512, grid=100, shared=4)
    assert out.tolist() == [512 * block for block in range(100)]


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        ({"entry": "other"}, "no kernel other"),
        ({"parameters": bytes(12)}, "16 bytes of parameters"),
        ({"block": [32]}, r"has \(64, 1, 1\) threads"),
        ({"grid": [0]}, "positive"),
        ({"grid": [3], "cluster": [2]}, "divides the grid"),
        ({"grid": [16], "cluster": [16]}, "at most 8 blocks"),
    ],
)
def test_a_launch_that_a_driver_would_refuse_is_refused(changed, complaint):
    text = ".entry k(.param .u32 a, .param .u64 b) .reqntid 64 { ret; }"
    good = {"entry": "k", "parameters": bytes(16), "grid": [1], "block": [64]}
    run_ptx(text, **good)
    with pytest.raises(cm.ArgumentError, match=complaint):
        run_ptx(text, **good | changed)


@pytest.mark.parametrize("barrier", ["", "barrier.cluster.arrive; barrier.cluster.wait;"])
def test_a_block_knows_its_place_in_its_cluster(run, barrier):
    out = np.zeros((4, 4, 8), np.int32)
    names = "cluster_ctarank cluster_nctarank cluster_ctaid.y cluster_nctaid.x clusterid.x"
    stores = (
        f"mov.u32 %r2, %{name}; st.global.b32 [%d0+{4 * n}], %r2;"
        for n, name in enumerate([*names.split(), "nclusterid.y"])
    )
    body = f"""mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ctaid.y; mad.lo.s32 %r0, %r0, 4, %r1;
        mad.wide.u32 %d0, %r0, 32, %base0; {barrier} {" ".join(stores)}
        mov.u32 %r2, smem; st.global.b32 [%d0+24], %r2; st.shared.b32 [%r2], 7;
        ld.shared.b32 %r2, [smem]; st.global.b32 [%d0+28], %r2;"""
    run(body, out, threads=1, grid=(4, 4), cluster=(2, 2), shared=4)
    for x, y in np.ndindex(4, 4):
        rank = x % 2 + y % 2 * 2
        assert out[x, y].tolist() == [rank, 4, y % 2, 2, x // 2, 2, 1024 + (rank << 24), 7]

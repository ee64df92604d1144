"""A right Hopper kernel, and each mistake that can be planted in it."""

import numpy as np
import pytest

import coopmat as cm
from coopmat.sdk import Launch, Region
from coopmat_cuda_ptx.emulator import encode_tensor_map, load_ptx

SUMS = "{%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}"
LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
WAIT = "{{ again: mbarrier.try_wait.parity.shared::cta.b64 %p7, {}; @!%p7 bra again; }}".format
MEET = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"

# A cluster of two blocks makes 128x16 of C, over 5 steps of 16 through two stages of 4096 bytes.
# Each block loads its rows of A, and half of B for both. Warp 4 is the producer.
# The barriers are at 8192 ("full") and 8208 ("empty"). The result leaves twice, through 9216.
# %r10 rank, %r11 smem, %r12 step, %r13 stage, %r14 parity, %r15 its barrier, %r16 its memory.
STAGE = """and.b32 %r13, %r12, 1; bfe.u32 %r14, %r12, 1, 1;
    mad.lo.s32 %r15, %r13, 8, %r11; mad.lo.s32 %r16, %r13, 4096, %r11;"""
NEXT = "add.s32 %r12, %r12, 1; setp.lt.s32 %p2, %r12, 5; @%p2 bra"
KERNEL = f"""
    mov.u32 %r10, %cluster_ctarank; mov.u32 %r11, smem; mov.b32 %r12, 0; shl.b32 %r20, %r10, 6;
    setp.eq.u32 %p0, %t, 0; prefetch.tensormap [%map0];
    @%p0 mbarrier.init.shared::cta.b64 [smem+8192], 1;
    @%p0 mbarrier.init.shared::cta.b64 [smem+8200], 1;
    @%p0 mbarrier.init.shared::cta.b64 [smem+8208], 2;
    @%p0 mbarrier.init.shared::cta.b64 [smem+8216], 2;
    fence.mbarrier_init.release.cluster; {MEET} /* started */
    setp.lt.u32 %p1, %t, 128; @%p1 bra consumer;

    setmaxnreg.dec.sync.aligned.u32 40; setp.ge.u32 %p1, %t, 160; @%p1 bra end;
produce:
    elect.sync _|%p3, 0xffffffff; @!%p3 bra produced;
    {STAGE} xor.b32 %r14, %r14, 1;
    {WAIT("[%r15+8208], %r14")}
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r15+8192], 2560;
    shl.b32 %r17, %r12, 4; shl.b32 %r18, %r10, 3; mad.lo.s32 %r19, %r10, 256, %r16;
    {LOAD} [%r16], [%map0, {{%r17, %r20}}], [%r15+8192];
    {LOAD}.multicast::cluster [%r19+2048], [%map1, {{%r17, %r18}}], [%r15+8192], 3;
produced:
    {NEXT} produce;
    bra end;

consumer:
    setmaxnreg.inc.sync.aligned.u32 216;
    and.b32 %r21, %t, 1; setp.lt.u32 %p4, %t, 2;
consume:
    {STAGE}
    {WAIT("[%r15+8192], %r14")}
    bfe.u32 %r17, %r16, 4, 14; cvt.u64.u32 %d0, %r17; or.b64 %d0, %d0, 0xC000001000000000;
    add.s64 %d1, %d0, 128; setp.ne.s32 %p5, %r12, 0;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {SUMS}, %d0, %d1, %p5, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    mapa.shared::cluster.u32 %r18, %r15, %r21;
    @%p4 mbarrier.arrive.shared::cluster.b64 _, [%r18+8208];
    {NEXT} consume;

    shr.u32 %r30, %t, 5; bfe.u32 %r31, %t, 2, 3; mad.lo.s32 %r30, %r30, 16, %r31;
    and.b32 %r31, %t, 3; mad.lo.s32 %r30, %r30, 8, %r31; mad.lo.s32 %r30, %r30, 8, %r11;
    mov.b32 %r31, 0;
put:
    st.shared.v2.b32 [%r30+9216], {{%r0, %r1}}; st.shared.v2.b32 [%r30+9728], {{%r2, %r3}};
    st.shared.v2.b32 [%r30+9248], {{%r4, %r5}}; st.shared.v2.b32 [%r30+9760], {{%r6, %r7}};
    fence.proxy.async.shared::cta; bar.sync 1, 128;
    @%p0 {STORE} [%map2, {{%r31, %r20}}], [%r11+9216];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.sync 2, 128;
    add.s32 %r31, %r31, 16; setp.lt.s32 %p2, %r31, 32; @%p2 bra put;
end:
    {MEET} /* ended */"""


@pytest.fixture
def launch(run, on_a_boundary):
    rng = np.random.default_rng(0)
    a, b = (on_a_boundary(rng.integers(-3, 4, (n, 80)).astype(np.float16)) for n in (120, 16))
    c = on_a_boundary(np.zeros((120, 32), np.float32))
    maps = [
        encode_tensor_map(type_, x.ctypes.data, x.shape[::-1], x.strides[:1], box, swizzle=swizzle)
        for type_, x, box, swizzle in [(6, a, (16, 64), 1), (6, b, (16, 8), 1), (7, c, (16, 64), 0)]
    ]

    def launch(body):
        options = {"threads": 256, "grid": 2, "cluster": [2], "tuning": ".maxnreg 128"}
        run(body, a, b, c, maps=maps, shared=13312, **options)
        np.testing.assert_array_equal(c, np.tile(a.astype(float) @ b.T, 2))

    return launch


def test_producers_and_consumers_of_two_blocks_make_the_product(launch):
    launch(KERNEL)


FAULTS = {
    "an accumulator is read before its wait": (
        {"wgmma.wait_group": "add.f32 %r40, %r3, %r3; wgmma.wait_group"},
        "%r3 is read before the wgmma that uses it was waited for",
    ),
    "an accumulator is written before its wait": (
        {"wgmma.wait_group": "mov.b32 %r3, 0; wgmma.wait_group"},
        "%r3 is written before the wgmma",
    ),
    "a wgmma is never committed": (
        {"wgmma.commit_group.sync.aligned;": ""},
        "while a wgmma of warpgroup 0 may still read it",
    ),
    "there is no wgmma.fence": ({"wgmma.fence.sync.aligned;": ""}, "no wgmma.fence yet"),
    "an accumulator is written after the fence": (
        {"wgmma.mma_async": "mov.b32 %r5, 0; wgmma.mma_async"},
        "%r5 has been accessed since the last wgmma.fence",
    ),
    "a stage is released while its wgmma runs": (
        {"wgmma.wait_group.sync.aligned 0": "wgmma.wait_group.sync.aligned 1"},
        "overwritten by a bulk copy while a wgmma of warpgroup 0 may still read it",
    ),
    "a stage is refilled with no wait": (
        {WAIT("[%r15+8208], %r14"): ""},
        "overwritten by a bulk copy while a bulk copy may still be filling it|more than its 1",
    ),
    "a stage is released only to the block's own producer": (
        {"%r18, %r15, %r21": "%r18, %r15, %r10"},
        r"in block \d, byte \d+ of smem is overwritten by a bulk copy while a wgmma",
    ),
    "a stage is read with no wait": (
        {WAIT("[%r15+8192], %r14"): ""},
        "read by a wgmma of warpgroup 0 while a bulk copy may still be filling it",
    ),
    "a thread reads a stage before its wait": (
        {"consume:": "consume: ld.shared.b32 %r40, [smem];"},
        "read while a bulk copy may still be filling it",
    ),
    "too many bytes are expected": ({"2560": "2576"}, r"(?s)deadlock.*arrivals and 16 bytes"),
    "too few bytes are expected": ({"2560": "2544"}, r"(?s)deadlock.*16 bytes more than"),
    "only the first copy is expected": ({"2560": "2048"}, "deadlock|may still be filling"),
    "the producer has the wrong parity": (
        {"xor.b32 %r14, %r14, 1;": ""},
        r"(?s)deadlock.*Warp 4 of block 0 waits for phase 0 .parity 0. of the mbarrier at",
    ),
    "the consumer's parity never changes": (
        {"[%r15+8192], %r14": "[%r15+8192], 0"},
        "deadlock|may still be filling|before anything",
    ),
    "there is no proxy fence": (
        {"fence.proxy.async.shared::cta;": ""},
        "read by a bulk store with no proxy fence",
    ),
    "a store begins before the other warps have written": (
        {"bar.sync 1, 128;": ""},
        "is read by a bulk store here and was written by warp 1",
    ),
    "a store's source is overwritten": (
        {"wait_group.read 0": "wait_group.read 1"},
        "overwritten while a bulk store may still read it",
    ),
    "only the storing warp knows that the store has read": (
        {"bar.sync 2, 128;": ""},
        r"overwritten while a bulk store may still read it \(block 0, warp 1",
    ),
    "a block exits during a store": (
        {"%r31, 32;": "%r31, 16;", "cp.async.bulk.wait_group.read 0;": ""},
        "block 0 may exit while a bulk store still reaches its shared memory",
    ),
    "a block exits before its peer's last release": (
        {f"{MEET} /* ended */": ""},
        "block 0 may exit while warp 0 of block 1 still reaches its shared memory",
    ),
    "a peer's barrier is used before the cluster has met": (
        {f"{MEET} /* started */": "bar.sync 0;"},
        "used before it is known to be initialised",
    ),
    "initialising is not fenced": (
        {"fence.mbarrier_init.release.cluster;": ""},
        "used before it is known to be initialised",
    ),
    "a barrier is initialised by every thread": (
        {"@%p0 mbarrier.init.shared::cta.b64 [smem+8200]": "mbarrier.init.shared.b64 [smem+8200]"},
        "initialised twice",
    ),
    "a barrier is invalidated too early": (
        {"consumer:": "consumer: @%p0 mbarrier.inval.shared::cta.b64 [smem+8216];"},
        "no mbarrier has been initialised",
    ),
    "a barrier is overwritten": (
        {"consumer:": "consumer: @%p0 st.shared.b32 [smem+8216], 0;"},
        "has been overwritten",
    ),
    "a named barrier counts too many": ({"bar.sync 1, 128": "bar.sync 1, 160"}, "lacks 1 of its"),
    "a warp misses the wgmma": (
        {"consume:": "setp.ge.u32 %p6, %t, 96; @%p6 exit; consume:"},
        "(?s)deadlock.*the other warps of its warpgroup",
    ),
    "more registers are taken than were given up": (
        {"u32 216": "u32 224"},
        "(?s)deadlock.*224 reg",
    ),
    "a descriptor has a base offset": ({"0xC000001": "0xC002001"}, "has a base offset"),
    "a multicast names a third block": ({"[%r15+8192], 3": "[%r15+8192], 7"}, "cluster of 2"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(launch, fault):
    (changes, complaint), body = FAULTS[fault], KERNEL
    for right, wrong in changes.items():
        assert body.count(right) == 1
        body = body.replace(right, wrong)
    with pytest.raises(cm.SimulationError, match=complaint):
        launch(body)


def test_the_fence_may_also_follow_the_barrier(launch):
    fence, barrier = "fence.proxy.async.shared::cta;", "bar.sync 1, 128;"
    launch(KERNEL.replace(f"{fence} {barrier}", f"{barrier} {fence}"))


HANDOVER = """setp.lt.u32 %p0, %t, 32; and.b32 %r1, %t, 31; shl.b32 %r1, %r1, 2; mov.b32 %r0, 0;
    mov.u32 %r2, smem; add.s32 %r1, %r1, %r2; mov.b32 %r3, 0; @!%p0 bra give;
    take: bar.sync 0, 64; ld.shared.b32 %r2, [%r1]; add.s32 %r3, %r3, %r2; bar.arrive 1, 64;
    add.s32 %r0, %r0, 1; setp.lt.s32 %p1, %r0, 3; @%p1 bra take; st.global.b32 [%at0], %r3; ret;
    give: add.s32 %r2, %r0, %t; st.shared.b32 [%r1], %r2; bar.arrive 0, 64; bar.sync 1, 64;
    add.s32 %r0, %r0, 1; setp.lt.s32 %p1, %r0, 3; @%p1 bra give;"""


def test_two_warps_hand_data_over_through_named_barriers(run):
    out = np.zeros(32, np.int32)
    run(HANDOVER, out, threads=64, shared=128)
    assert out.tolist() == [3 * t + 3 for t in range(32, 64)]


def test_a_read_after_the_arrival_that_gives_the_memory_back_is_a_race(run):
    late = HANDOVER.replace("bar.arrive 1, 64;", "bar.arrive 1, 64; ld.shared.b32 %r2, [%r1];")
    with pytest.raises(cm.SimulationError, match="overwritten while warp 0 may still read it"):
        run(late, np.zeros(32, np.int32), threads=64, shared=128)


def test_a_named_barrier_orders_global_memory_too():
    text = """.entry k(.param .u64 p) { .reg .b64 %d; .reg .b32 %t; .reg .pred %p;
        ld.param.u64 %d, [p]; mov.u32 %t, %tid.x; setp.eq.u32 %p, %t, 0;
        @%p st.global.b32 [%d], 1; bar.sync 1, COUNT; ld.global.b32 %t, [%d]; }"""
    out = np.zeros(1, np.int32)
    region = Region.at("out", out.ctypes.data, 4)
    region.written = True

    def launch(count):
        entry = load_ptx(text.replace("COUNT", count))["k"]
        entry.launch(np.uint64(region.address).tobytes(), [1], [64], 0, [region], Launch([region]))

    launch("64")
    with pytest.raises(cm.SimulationError, match="in a race"):
        launch("32")


@pytest.mark.parametrize("budget", [50, None])
def test_a_poll_that_gives_up_ends_and_one_that_does_not_is_a_deadlock(run, budget):
    out = np.zeros(1, np.int32)
    count = f"add.s32 %r0, %r0, 1; setp.ge.or.s32 %p0, %r0, {budget}, %p0;" if budget else ""
    body = f"""mbarrier.init.shared.b64 [smem], 1; mov.b32 %r0, 0;
        again: mbarrier.test_wait.parity.shared.b64 %p0, [smem], 0; {count} @!%p0 bra again;
        st.global.b32 [%at0], %r0;"""
    if budget:
        run(body, out, threads=1, shared=8)
        assert out == budget
    else:
        with pytest.raises(cm.SimulationError, match="deadlock"):
            run(body, out, threads=1, shared=8)

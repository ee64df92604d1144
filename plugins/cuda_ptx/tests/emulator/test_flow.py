import numpy as np
import pytest

import coopmat as cm

SWAP_AND_STORE = "shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; st.global.b32 [%at0], %r0;"


def test_threads_meet_again_after_both_sides_of_a_branch(run):
    out = np.zeros(64, np.int32)
    body = f"""and.b32 %r1, %t, 1; setp.eq.b32 %p0, %r1, 0; @!%p0 bra odd;
        mul.lo.s32 %r0, %t, 10; bra end;
        odd: neg.s32 %r0, %t;
        end: bar.sync 0; {SWAP_AND_STORE}"""
    run(body, out, threads=64)
    assert out.tolist() == [10 * (t ^ 1) if t % 2 else -(t ^ 1) for t in range(64)]


def test_a_thread_that_left_a_loop_keeps_its_registers(run):
    out = np.zeros(32, np.int32)
    body = f"""mov.b32 %r1, 0;
        top: mul.lo.s32 %r0, %r1, %r1; add.s32 %r1, %r1, 1; setp.le.s32 %p0, %r1, %t; @%p0 bra top;
        {SWAP_AND_STORE}"""
    run(body, out)
    assert out.tolist() == [(t ^ 1) ** 2 for t in range(32)]


def test_threads_that_continue_early_wait_for_the_rest(run):
    out = np.zeros(32, np.int32)
    body = f"""mov.b32 %r0, 0; mov.b32 %r1, 0;
        top: bar.sync 0; add.s32 %r1, %r1, 1; setp.gt.s32 %p0, %r1, 5; @%p0 bra end;
        setp.lt.s32 %p1, %t, %r1; @%p1 bra top;
        add.s32 %r0, %r0, 1; bra top;
        end: {SWAP_AND_STORE}"""
    run(body, out)
    assert out.tolist() == [min(t ^ 1, 5) for t in range(32)]


@pytest.mark.parametrize("leave", ["ret", "exit", "bra done"])
def test_a_barrier_does_not_wait_for_threads_that_have_left(run, leave):
    out = np.zeros(64, np.int32)
    body = f"setp.ge.u32 %p0, %t, 32; @%p0 {leave}; bar.sync 0; st.global.b32 [%at0], 1; done:"
    run(body, out, threads=64)
    assert out.tolist() == [1] * 32 + [0] * 32


def test_a_guarded_write_leaves_other_threads_alone_and_an_unwritten_register_shows(run):
    out = np.zeros(32, np.float32)
    run("setp.lt.u32 %p0, %t, 2; @%p0 mov.f32 %r0, 0f3F800000; st.global.f32 [%at0], %r0;", out)
    np.testing.assert_array_equal(out, [1, 1] + [np.nan] * 30)


@pytest.mark.parametrize(
    "instruction",
    [
        "frobnicate.b32 %r0, %r1",
        "tcgen05.fence::before_thread_sync",
        "add.rz.f32 %r0, %r1, %r2",
        "add.cc.u32 %r0, %r1, %r2",
        "add.s32.s32 %r0, %r1, %r2",
        "add.f16x2 %r0, %r1, %r2",
        "fma.f32 %r0, %r1, %r2, %r3",
        "mul.s32 %r0, %r1, %r2",
        "min.NaN.f64 %d0, %d1, %d2",
        "cvt.f16.f32 %h0, %r0",
        "cvt.rn.f32.f16 %r0, %h0",
        "prmt.b32.f4e %r0, %r1, %r2, %r3",
        "ld.const.b32 %r0, [%d0]",
        "bar.red.popc.u32 %r0, 1, %p0",
        "bar.warp.sync 0xffff",
        "ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%r0, %r1}, [%r2]",
        "mma.sync.aligned.m16n8k32.row.col.f32.e2m1.e2m1.f32 a, b, c, d",
        "mma.sync.aligned.m16n8k16.col.col.f32.f16.f16.f32 a, b, c, d",
        "call malloc, (%d0)",
    ],
)
def test_what_is_not_known_is_refused_even_if_it_never_runs(run, instruction):
    with pytest.raises(cm.UnsupportedError, match="does not know") as caught:
        run(f"ret;\n{instruction};")
    assert f"line 15 of the PTX: {instruction}" in str(caught.value)


@pytest.mark.parametrize(
    ("instruction", "complaint"),
    [
        ("add.s32 %r0, %r64, 1", "%r64 is not declared"),
        ("add.s32 %r0, %r01, 1", "%r01 is not declared"),
        ("{ .reg .b32 inner; } mov.b32 %r0, inner", "inner is not declared"),
        ("bra nowhere", "nowhere is not declared"),
        ("add.s64 %d0, %d1, %r0", r"%r0 is a \.b32 register, where \.s64"),
        ("@%r0 ret", r"where \.pred is needed"),
        ("add.s32 %r0, %r1", "takes 3 operands"),
        ("mov.f32 %r0, 1", r"1 is not a \.f32 constant"),
        ("ld.global.v4.b32 {%r0, %r1}, [%d0]", "must have 4 elements"),
        ("ld.global.b32 %r0, [smem]", r"not in the \.global space"),
        ("cp.async.cg.shared.global [%r0], [%d0], 8", "cannot copy 8 bytes"),
    ],
)
def test_wrong_operands_are_named(run, instruction, complaint):
    with pytest.raises(cm.KernelError, match=complaint):
        run(f"ret; {instruction};")

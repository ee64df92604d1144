import numpy as np
import pytest

import coopmat as cm

MINE = "mov.u32 %r9, smem; mad.lo.u32 %r9, %t, 16, %r9;"
COPY_OUT = (
    "ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [%r9]; st.global.v4.b32 [%at1], {%r0, %r1, %r2, %r3};"
)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("ld.global.b32 %r0, [%at0+16];", "out of bounds.*byte 512 .*lane 31"),
        ("st.global.b32 [%at0+-4], %t;", "out of bounds.*byte -4 .*lane 0"),
        ("ld.global.v2.b32 {%r0, %r1}, [%at0+4];", "misaligned for a 8-byte access"),
        (MINE + "st.shared.b32 [%r9+16], %t;", "out of bounds.*byte 512 of smem"),
        (MINE + "st.shared.b32 [%r9+2], %t;", "misaligned"),
        ("shl.b32 %r0, %t, 2; st.shared.b32 [%r0], %t;", "out of bounds"),
        ("ld.shared.b32 %r0, [smem];", "before anything was written"),
        (MINE + "st.shared.b32 [%r9], %t; ld.shared.b32 %r0, [smem];", "race"),
        (".local .align 4 .b8 own[4]; st.local.b32 [own+4], %t;", "out of bounds"),
        (MINE + "cp.async.ca.shared.global [%r9], [%at0+4], 8;", "misaligned"),
        (MINE + "mov.b32 %r0, 20; cp.async.cg.shared.global [%r9], [%at0], 16, %r0;", "more than"),
    ],
)
def test_a_bad_access_is_caught_and_its_line_named(run, body, complaint):
    with pytest.raises(cm.SimulationError, match=complaint) as caught:
        run(body, np.zeros((32, 4), np.int32), shared=512)
    assert body.split(";")[-2].strip() in str(caught.value)


def test_an_access_may_not_straddle_two_arguments(run):
    data = np.zeros(8, np.int32)
    with pytest.raises(cm.SimulationError, match="out of bounds"):
        run("ld.global.v2.b32 {%r0, %r1}, [%base0];", data[:1], data[1:])


def test_generic_addresses_reach_every_space_at_once(run):
    out = np.zeros((32, 1), np.int32)
    body = """.local .align 4 .b8 own[4]; .shared .align 4 .b8 fixed[128];
        cvta.local.u64 %d0, own; cvta.shared.u64 %d1, fixed; mad.wide.u32 %d1, %t, 4, %d1;
        setp.lt.u32 %p0, %t, 10; setp.lt.u32 %p1, %t, 20;
        selp.b64 %d2, %d1, %at0, %p1; selp.b64 %d2, %d0, %d2, %p0;
        st.b32 [%d2], %t; ld.b32 %r0, [%d2]; add.s32 %r0, %r0, 1; st.global.b32 [%at0], %r0;"""
    run(body, out)
    assert out[:, 0].tolist() == list(range(1, 33))


def test_narrow_loads_extend_by_their_type(run):
    data = np.int32([[0xFE, 0]])
    body = """ld.global.s8 %r0, [%at0]; ld.global.u8 %r1, [%at0];
        st.global.v2.b32 [%at0], {%r0, %r1};"""
    run(body, data, threads=1)
    assert data.tolist() == [[-2, 254]]


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [
        ("add.u32", 20 + 2 * 496),
        ("min.s32", 0),
        ("max.s32", 31),
        ("and.b32", 0),
        ("or.b32", 31),
        ("xor.b32", 20),
    ],
)
def test_atomics_lose_no_update(run, opcode, expected):
    cell = np.int32([20])
    run(f"atom.global.{opcode} %r0, [%base0], %t;", cell, grid=2)
    assert cell == expected


def test_exchanges_return_what_was_there(run):
    cell, seen = np.int32([-1]), np.zeros(32, np.int32)
    run("atom.global.exch.b32 %r0, [%base0], %t; st.global.b32 [%at1], %r0;", cell, seen)
    assert sorted([*seen, *cell]) == list(range(-1, 32))

    cell[0] = -1
    run("atom.global.cas.b32 %r0, [%base0], -1, %t; st.global.b32 [%at1], %r0;", cell, seen)
    assert np.flatnonzero(seen == -1).tolist() == cell.tolist()


@pytest.mark.parametrize(
    ("wait", "lands"),
    [
        ("", False),
        ("cp.async.wait_group 0;", False),
        ("cp.async.commit_group; cp.async.wait_group 1;", False),
        ("cp.async.commit_group; cp.async.wait_group 0;", True),
        ("cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;", True),
        ("cp.async.wait_all;", True),
    ],
)
def test_an_asynchronous_copy_lands_at_its_wait(run, wait, lands):
    data, out = np.arange(128, dtype=np.int32).reshape(32, 4), np.zeros((32, 4), np.int32)
    body = f"{MINE} cp.async.cg.shared.global [%r9], [%at0], 16; {wait} bar.sync 0; {COPY_OUT}"
    if lands:
        run(body, data, out, shared=512)
        np.testing.assert_array_equal(out, data)
    else:
        with pytest.raises(cm.SimulationError, match=r"before the asynchronous copy .* waited"):
            run(body, data, out, shared=512)


def test_an_asynchronous_copy_reads_only_its_source_size_and_fills_with_zeros(run):
    data, out = np.full((17, 16), 7, np.uint8), np.ones((32, 16), np.uint8)
    body = f"""{MINE} sub.s32 %r8, 16, %t; max.s32 %r8, %r8, 0;
        cp.async.cg.shared.global [%r9], [%at0], 16, %r8; cp.async.wait_all; {COPY_OUT}"""
    run(body, data, out, shared=512)
    np.testing.assert_array_equal(out, 7 * (np.arange(16) < 16 - np.arange(32)[:, None]))

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coopmat as cm
from coopmat_cuda_ptx.emulator import load_ptx

SAMPLE = """.version 8.0
.target sm_80
.global .align 4 .b8 text[3] = {104, 105, 0};
.extern .shared .align 16 .b8 smem[];
.visible .entry k(.param .u64 .ptr .global .align 1 p, .param .b32 n) .reqntid 32, 1
{ .reg .b32 %r<9>, x; .reg .b64 %d<2>; .reg .pred %p; .local .b32 own[2];
  ld.param.u64 %d0, [p]; mov.u32 x, smem; mov.b64 {%r0, %r1}, %d0;
top: @!%p ld.global.v2.b32 {%r0, %r1}, [%d0+-8]; cvt.rn.f16x2.f32 %r2, %r0, 0f3F800000;
  cp.async.cg.shared.global [x + 0x10], [%d0], 16, %r3; shfl.sync.up.b32 x|%p, x, 1, 0, -1;
  mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%r0, %r1}, {x}, {x}, {%r0, %r1};
  wmma.load.a.sync.aligned.row.m8n8k32.global.s4 {%r0}, [%d0], 32;
  { .param .b64 a; call (x), vprintf, (a, %d0); } atom.add.u32 x, [%d0], 1; @%p bra top; ret; }
"""
TOKENS = re.findall(r"[\w%]+|\s+|.", SAMPLE)


def test_an_inner_scope_hides_an_outer_name_and_comments_are_ignored(run):
    out = np.zeros(1, np.int32)
    body = """mov.b32 %r1, 010; // mov.b32 %r1, 1; }
        { .reg .b32 %r1; mov.b32 %r1, 0b11; /* ret;
        */ add.s32 %r2, %r1, 0x10U; bra on; on: }
        { on: mul.lo.s32 %r2, %r2, %r1; } st.global.b32 [ %at0 + 0 ], %r2;"""
    run(body, out, threads=1)
    assert out == 19 * 8


def test_an_error_gives_the_line_that_loc_names(run, tmp_path):
    source = tmp_path / "mine.py"
    source.write_text("first()\nsecond()\n")
    with pytest.raises(
        cm.SimulationError, match=r"mine.py:2: second\(\)\n  line 15 of the PTX: trap"
    ):
        run(".loc 1 2 0\ntrap;", header=f'.file 1 "{source}"')


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (".entry k() { ret;", "closing brace"),
        ("ret;", "inside an .entry"),
        (".entry k() {\n\n ret }", "can read\n  line 3"),
        (".entry k() { a: a: ret; }", "a is declared twice"),
        (".entry k() { .reg .b32 %r<2>, %r1; }", "%r1 is declared twice"),
        (".entry k() { mov.b32 a b; }", "can read"),
        (".func f() { ret; }", "does not know this declaration"),
    ],
)
def test_malformed_text_is_refused(text, complaint):
    with pytest.raises(cm.CoopmatError, match=complaint):
        load_ptx(text)


def test_the_sample_for_fuzzing_loads():
    assert load_ptx(SAMPLE)["k"].parameters == [(0, 8), (8, 4)]


@settings(max_examples=600)
@given(
    st.dictionaries(
        st.integers(0, len(TOKENS) - 1),
        st.sampled_from(["", "9" * 30, *sorted(set(TOKENS))]) | st.text(max_size=3),
        min_size=1,
        max_size=3,
    )
)
def test_damaged_text_raises_only_our_errors(edits):
    with contextlib.suppress(cm.CoopmatError):
        load_ptx("".join(edits.get(at, token) for at, token in enumerate(TOKENS)))

import pytest

import coopmat as cm

PROTOTYPES = """.extern .func (.param .b32 n) vprintf (.param .b64 a, .param .b64 b);
.extern .func __assertfail (.param .b64 a, .param .b64 b, .param .b32 c,
    .param .b64 d, .param .b64 e);
"""


def strings(**texts):
    return PROTOTYPES + "".join(
        f".global .align 1 .b8 {name}[] = {{{', '.join(map(str, text.encode()))}, 0}};\n"
        for name, text in texts.items()
    )


def test_each_thread_prints_its_own_values(run, capsys):
    body = """.local .align 8 .b8 values[32];
        st.local.b32 [values], %t; cvt.rn.f64.u32 %d0, %t; st.local.f64 [values+8], %d0;
        st.local.b64 [values+16], -5; cvta.global.u64 %d1, word; st.local.b64 [values+24], %d1;
        cvta.global.u64 %d2, form; cvta.local.u64 %d3, values;
        setp.ne.u32 %p0, %t, 1;
        { .param .b64 a; .param .b64 b; .param .b32 n;
          st.param.b64 [a], %d2; st.param.b64 [b], %d3; @%p0 call.uni (n), vprintf, (a, b); }"""
    run(body, threads=3, header=strings(form="%02d: %.1f%% %lld %s\n", word="é%d"))
    assert capsys.readouterr().out == "00: 0.0% -5 é%d\n02: 2.0% -5 é%d\n"


def test_a_failed_assert_gives_its_message_and_thread(run):
    body = """cvta.global.u64 %d0, message; setp.ne.u32 %p0, %t, 35; @%p0 bra holds;
        call __assertfail, (%d0, %d0, 0, %d0, 1); holds:"""
    header = strings(message="x is too large")
    run(body, threads=32, header=header)
    with pytest.raises(cm.SimulationError, match=r"x is too large \(block 0, warp 1, lane 3\)"):
        run(body, threads=64, header=header)


def test_a_trap_stops_the_kernel(run):
    with pytest.raises(cm.SimulationError, match="trap"):
        run("trap;")

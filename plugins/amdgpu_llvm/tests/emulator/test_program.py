"""The emulator on text that is written here."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat.sdk import Region
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emulator import Entry


def _module(body):
    return f"""@lds = internal addrspace(3) global [256 x i8] poison, align 4
define amdgpu_kernel void @test(ptr addrspace(1) %out) {{
entry:
  %t = call i32 @llvm.amdgcn.workitem.id.x()
{body}
  %at = getelementptr i32, ptr addrspace(1) %out, i32 %t
  store i32 %result, ptr addrspace(1) %at, align 4
  ret void
}}"""


def _run(body, target="gfx1100", warps=1):
    chip = Chip.named(target)
    out = np.zeros(chip.lanes * warps, np.int32)
    memory = [Region.at("out", out.ctypes.data, out.nbytes)]
    Entry(_module(body), chip).launch([out.ctypes.data], (1, 1, 1), warps, memory)
    return out


_FIBONACCI = """
  br label %loop
loop:
  %i = phi i32 [0, %entry], [%next, %loop]
  %b = phi i32 [1, %entry], [%sum, %loop]
  %a = phi i32 [0, %entry], [%b, %loop]
  %sum = add nsw i32 %a, %b
  %next = add i32 %i, 1
  %more = icmp slt i32 %i, %t
  br i1 %more, label %loop, label %done
done:
  call void @llvm.amdgcn.s.barrier()
  %pair = insertelement <2 x i32> <i32 7, i32 poison>, i32 %a, i32 1
  %result = extractelement <2 x i32> %pair, i32 1
"""


def test_threads_leave_a_loop_one_by_one_with_their_own_values_and_meet_again():
    expected = [0, 1]
    while len(expected) < 32:
        expected.append(expected[-1] + expected[-2])

    assert_array_equal(_run(_FIBONACCI), expected)


@pytest.mark.parametrize(("target", "reach"), [("gfx1100+wave64", 32), ("gfx942", 64)])
def test_a_permutation_reaches_only_as_far_as_the_chips(target, reach):
    result = _run("%result = call i32 @llvm.amdgcn.ds.bpermute(i32 0, i32 %t)", target)

    assert_array_equal(result, np.arange(64) // reach * reach)


_WMMA = """
  %x = {operand}
  %a = insertelement <16 x i16> zeroinitializer, i16 %x, i32 0
  %d = call <16 x i16> @llvm.amdgcn.wmma.bf16.16x16x16.bf16.v16i16.v16i16(<16 x i16> %a, \
<16 x i16> %a, <16 x i16> zeroinitializer, i1 {opsel})
  %words = bitcast <16 x i16> %d to <8 x i32>
  %result = extractelement <8 x i32> %words, i32 0
"""


@pytest.mark.parametrize("opsel", [0, 1])
def test_opsel_chooses_the_half_of_the_register(opsel):
    result = _run(_WMMA.format(operand="add i16 16256, 0", opsel=opsel))

    assert_array_equal(result.view(cm.bf16.numpy)[opsel::2].astype(float), np.ones(32))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (_WMMA.format(operand="trunc i32 %t to i16", opsel=0), "the same operands"),
        ("%result = load i32, ptr addrspace(3) @lds, align 4", "before anything was written"),
        ("%result = load i32, ptr addrspace(3) @lds, align 8", "misaligned"),
        (
            "%p = getelementptr i32, ptr addrspace(1) %out, i32 64\n"
            "%result = load i32, ptr addrspace(1) %p",
            "out of bounds",
        ),
        (
            "%p = getelementptr i32, ptr addrspace(3) @lds, i32 %t\n"
            "store i32 %t, ptr addrspace(3) %p\n"
            "%result = load i32, ptr addrspace(3) @lds",
            "race",
        ),
    ],
)
def test_what_hardware_would_get_wrong_in_silence_is_caught_with_its_line(body, complaint):
    with pytest.raises(cm.SimulationError, match=complaint) as caught:
        _run(body, warps=2)

    assert "of the LLVM IR" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "target"),
    [
        ("%result = frem float 1.0, 2.0", "gfx1100"),
        ("%result = call i32 @llvm.amdgcn.s.memtime()", "gfx1100"),
        ("%result = add i32 %t, %nowhere", "gfx1100"),
        *((_WMMA.format(operand="add i16 0, 0", opsel=0), x) for x in ("gfx1201", "gfx942")),
    ],
)
def test_what_it_does_not_know_is_refused_before_anything_runs(body, target):
    with pytest.raises(cm.UnsupportedError, match="does not know"):
        Entry(_module(body), Chip.named(target))


_WORDS = _module(_FIBONACCI + _WMMA.format(operand="add i16 0, 0", opsel=0)).split(" ")
_PLACES = st.integers(0, len(_WORDS) - 1)


@settings(max_examples=400)
@given(st.dictionaries(_PLACES, st.sampled_from(_WORDS) | st.text(max_size=3), max_size=3))
def test_damaged_text_is_read_or_refused_but_never_crashes_the_reader(changes):
    text = " ".join(changes.get(i, word) for i, word in enumerate(_WORDS))

    with contextlib.suppress(cm.UnsupportedError):
        assert Entry(text, Chip.named("gfx1100")).module.blocks

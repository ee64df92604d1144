import dataclasses
import shutil
import struct
import subprocess

import pytest

import coopmat as cm
from coopmat_wgsl_spirv import profiles
from coopmat_wgsl_spirv.spirv.assembler import assemble

from .tools import copy


def test_a_result_follows_its_type_and_literals_take_whole_words():
    source = '; a\n%f64 = OpTypeFloat 64\n%x = OpConstant %f64 -2.0\nOpExtension "abcd"\n'

    code = assemble(source).code

    assert struct.unpack(f"<{len(code) // 4}I", code) == (
        *(0x07230203, 0x10600, 0, 3, 0),
        *(3 << 16 | 22, 1, 64),
        *(5 << 16 | 43, 1, 2, 0, 0xC000_0000),
        *(3 << 16 | 10, 0x64636261, 0),
    )


def test_the_report_counts_instructions():
    x = cm.TensorSpec((16,), cm.u8)

    counts = copy.compile(x, x, target="spirv").report.instructions

    assert (counts["OpAtomicAnd"], counts["OpAtomicOr"]) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [cm.bf16, cm.i8, cm.f64], ids=str)
def test_the_words_are_those_of_spirv_as_and_are_valid(need, dtype):
    need(shutil.which("spirv-as"), "spirv-as")
    intel, amd = profiles.OFFLINE["spirv-intel"], profiles.OFFLINE["spirv-amd"]
    everything = dataclasses.replace(intel, features=amd.features | {"fma"})
    a = cm.TensorSpec((33, 33), dtype)
    compiled = cm.matmul.compile(a, a, target=profiles.register(everything, "everything"))
    options = ["--target-env", "vulkan1.3", "-"]

    theirs = subprocess.check_output(
        ["spirv-as", "-o", "-", *options], input=compiled.source.encode()
    )

    assert compiled.binary[12:] == theirs[12:]  # after the number of the tool
    subprocess.run(["spirv-val", *options], input=compiled.binary, check=True)

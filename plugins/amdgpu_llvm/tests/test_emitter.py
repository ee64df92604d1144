import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import Role
from coopmat_amdgpu_llvm import log
from coopmat_amdgpu_llvm.toolchain import listing

from .tools import KINDS, integers, object_file, one_product, product


def _opcodes(compiled):
    return [text.split()[0] for text in listing.instructions(object_file(compiled))]


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("shape", [(16, 16, 64), (16, 8, 24)], ids=str)
def test_a_fragment_deeper_or_narrower_than_the_instruction_gives_the_product(target, shape):
    m, n, k = shape
    a, b, c = integers(m, k), integers(k, n, seed=1), integers(m, n, dtype=cm.f32)
    expected = product(a, b) + c

    one_product.launch(a, b, c, cm.Shape(*shape), device=f"emu:{target}")

    assert_array_equal(c, expected)


def test_operands_that_are_contiguous_along_k_are_loaded_as_vectors():
    a, b, c = integers(16, 16), integers(16, 16).T, integers(16, 16, dtype=cm.f32)
    specs = [
        cm.TensorSpec(x.shape, x.dtype, [n // x.itemsize for n in x.strides]) for x in (a, b, c)
    ]

    opcodes = _opcodes(one_product.compile(*specs, cm.Shape(16, 16, 16), target="gfx1100"))

    assert sum(name.endswith("load_b128") and name[:2] != "s_" for name in opcodes) == 4


@cm.kernel
def _reverse(x: cm.Tensor):
    x[cm.thread_id()] = cm.shuffle(x[cm.thread_id()], cm.warp_size() - 1 - cm.lane_id())


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_a_shuffle_reaches_the_other_half_of_the_warp(target, dtype):
    lanes = cm.target(target).lanes
    x = np.arange(2 * lanes, dtype=dtype)

    _reverse.launch(x, warps=2, device=f"emu:{target}")

    assert_array_equal(x, np.arange(2 * lanes).reshape(2, -1)[:, ::-1].ravel())


@cm.kernel
def _second_warp_multiplies(a: cm.Tensor, c: cm.Tensor):
    shape = cm.Shape(16, 16, 16)
    acc, x = cm.Fragment.full(Role.ACC, shape, 1, cm.f32), cm.Fragment.load(Role.A, shape, a)
    if cm.warp_id() == 1:
        cm.execute(x, cm.cast(x, cm.f16, Role.B), acc)
    cm.store(c[cm.warp_id()], acc)


def test_a_branch_on_the_warp_jumps_over_an_mfma_which_would_ignore_a_mask():
    specs = cm.TensorSpec((16, 16), cm.f16), cm.TensorSpec((2, 16, 16), cm.f32)

    opcodes = _opcodes(_second_warp_multiplies.compile(*specs, warps=2, target="gfx942"))

    before = opcodes[: opcodes.index("v_mfma_f32_16x16x16_f16")]
    control = [name for name in before if "branch" in name or "exec" in name]
    assert control[-1].startswith(("s_cbranch_scc", "s_cbranch_vcc"))


@cm.kernel
def _talk(x: cm.Tensor):
    if cm.thread_id() < 2:
        print('"é"\n; %d', cm.thread_id() - 1, x[cm.thread_id()])
    assert x[0] > 0, "x must be positive"


def test_printed_text_stays_text_and_a_failed_assertion_is_an_error(capsys):
    x = np.array([-0.5, 2], np.float32)

    with pytest.raises(cm.DeviceError, match="x must be positive"):
        _talk.launch(x, device="emu:gfx942")

    assert capsys.readouterr().out == '"é"\n; %d -1 -0.5\n"é"\n; %d 0 2\n'
    assert "s_endpgm" in _opcodes(_talk.compile(x, target="gfx942"))


@cm.kernel
def _chatter():
    print(cm.thread_id())


def test_printing_more_than_the_log_holds_says_that_the_rest_is_lost(capsys):
    with pytest.warns(UserWarning, match="the rest is lost"):
        _chatter.launch(grid=100, warps=16, device="emu:gfx942")

    assert len(capsys.readouterr().out.splitlines()) == log.WORDS // 2 - 1


def test_a_fragment_far_larger_than_the_registers_is_refused():
    specs = [cm.TensorSpec((512, 512), cm.f32)] * 3

    with pytest.raises(cm.UnsupportedError, match="registers"):
        one_product.compile(*specs, cm.Shape(512, 512, 16), target="gfx1100")

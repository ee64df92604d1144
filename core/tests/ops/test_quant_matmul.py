"""`cm.matmul` with block-scaled operands. The conformance suite has each format."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import ir

F32, SIM = np.float32, "sim:generic"


def weights(*shape, name="mxfp4"):
    """Random codes and scales, whose products with small integers sum exactly, and the values."""
    random, (*outer, k) = np.random.default_rng(shape), shape
    block, unit, step = (16, 0x38, 8) if name == "nvfp4" else (32, 127, 1)
    data = random.integers(0, 256, (*outer, cm.cdiv(k, 2)), np.uint8)
    powers = random.integers(-2, 3, (*outer, cm.cdiv(k, block)))
    cells = np.stack([data & 15, data >> 4], -1).reshape(*outer, 2 * data.shape[-1])
    values = (
        cells.view(cm.e2m1.numpy)[..., :k].astype(F32) * F32(2.0**powers).repeat(block, -1)[..., :k]
    )
    return cm.Quantized.from_parts(name, data, np.uint8(unit + step * powers), shape=shape), values


def whole(*shape):
    return np.random.default_rng(1).integers(-4, 5, shape).astype(F32)


def test_d5_k_is_no_multiple_of_the_block(device):
    ones = cm.quantize(np.ones((2, 40), F32), "mxfp4", device=device)
    assert ones.scales.shape == (2, 2)
    assert_array_equal(
        cm.matmul(ones, ones.T, device=device), np.full((2, 2), 40, F32), strict=True
    )


def test_d7_swizzled_scales_with_nan_for_padding(device):
    data = weights(130, 160)[0].data
    scales = np.uint8(124 + np.random.default_rng(0).integers(0, 7, (130, 5)))
    padded = np.pad(scales, ((0, 126), (0, 3)), constant_values=0xFF)
    tiles = padded.reshape(2, 4, 32, 2, 4).transpose(0, 3, 2, 1, 4).ravel()
    plain = cm.Quantized.from_parts("mxfp4", data, scales)
    moved = map(cm.device(device).array, (data, tiles))
    swizzled = cm.Quantized.from_parts("mxfp4", *moved, scale_layout="swizzled")

    assert_array_equal(np.asarray(swizzled.scales), scales)
    x = whole(3, 160)
    assert_array_equal(cm.matmul(x, swizzled.T, device=device), x @ plain.dequantize().T)


def test_every_option_of_matmul_applies(device):
    (w, values), x, c, bias = weights(9, 70, name="nvfp4"), whole(2, 5, 70), whole(9), whole(5)
    w = cm.Quantized.from_parts("nvfp4", w.data, w.scales, shape=w.shape, global_scale=0.25)
    out = np.empty((2, 5, 9), F32)

    def finish(x, row, col):
        return x + bias[row]

    cm.matmul(x, w.T, c=c, alpha=2, beta=3, out=out, epilogue=finish, device=device)
    assert_array_equal(out, 0.5 * x @ values.T + 3 * c + bias[:, None])


@pytest.mark.parametrize(
    ("of_x", "of_w"),
    [
        ((70,), (9, 70)),
        ((5, 70), (70,)),
        ((2, 3, 5, 70), (9, 70)),
        ((2, 1, 5, 70), (3, 9, 70)),
        ((5, 0), (9, 0)),
        ((5, 1), (9, 1)),
        ((0, 70), (9, 70)),
    ],
)
def test_vectors_and_batches_follow_numpy_on_either_side(of_x, of_w):
    (w, values), x, (q, of_q) = weights(*of_w), whole(*of_x), weights(*of_x, name="nvfp4")

    def turned(m):
        return m.mT if m.ndim > 1 else m

    assert_array_equal(cm.matmul(x, turned(w), device=SIM), x @ turned(values))
    assert_array_equal(cm.matmul(w, turned(x), device=SIM), values @ turned(x))
    assert_array_equal(cm.matmul(q, turned(w), device=SIM), of_q @ turned(values))


def test_a_column_major_out_swaps_the_scales_too(device):
    (a, left), (b, right) = weights(7, 70), weights(9, 70, name="nvfp4")
    out = np.empty((9, 7), F32).T
    assert_array_equal(cm.matmul(a, b.T, out=out, device=device), left @ right.T)


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16, cm.f32, cm.f64])
def test_the_result_has_the_type_of_the_activations(dtype):
    (w, values), x = weights(9, 70), whole(5, 70)
    got = cm.matmul(x.astype(dtype.numpy), w.T, device=SIM)
    assert_array_equal(got, (x @ values.T).astype(dtype.numpy), strict=True)


def test_scales_beyond_f16_are_kept_with_f16_activations(device):
    w = cm.quantize(F32([[2.0**40] * 32, [2.0**-40] * 32]), "mxfp4")
    got = cm.matmul(np.ones((5, 32), np.float16), w.T, out_dtype=F32, device=device)
    assert_array_equal(got, [[2.0**45, 2.0**-35]] * 5)


def test_a_repeated_call_reads_the_new_scales_by_their_own_strides():
    (w, values), x = weights(9, 70), whole(1, 70)
    for scales, factor in ((w.scales, 1), (w.scales + 1, 2), (np.asfortranarray(w.scales + 2), 4)):
        again = cm.Quantized.from_parts("mxfp4", w.data, scales, shape=w.shape)
        assert_array_equal(cm.matmul(x, again.T, device="cpu"), factor * x @ values.T)


def test_out_may_lie_over_the_scales():
    (w, values), x = weights(128, 128), whole(1, 128)
    out = w.scales.view(F32).T
    assert_array_equal(cm.matmul(x, w.T, out=out, device="cpu"), x @ values.T)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 67, 8192 + 301), (3, 6, 129), (70, 130, 601)])
def test_the_cpu_is_exact_over_several_steps(name, m, n, k):
    (w, values), x = weights(n, k, name=name), whole(m, k)
    assert_array_equal(cm.matmul(x, w.T, device="cpu"), x @ values.T)


def test_the_full_matrix_is_never_built():
    (w, _), x = weights(512, 1024), whole(1, 1024)
    cm.matmul(x, w.T, device="cpu")
    tracemalloc.start()
    cm.matmul(x, w.T, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.data.nbytes // 4


@pytest.mark.parametrize(
    ("target", "name", "instruction"),
    [
        ("sm_120a", "mxfp4", "kind::mxf4.block_scale"),
        ("sm_120a", "nvfp4", "kind::mxf4nvf4.block_scale"),
        ("gfx950", "mxfp4", "mfma.scale"),
    ],
)
def test_the_block_scaled_instruction_is_used_where_there_is_one(target, name, instruction):
    w = weights(64, 256, name=name)[0]
    assert instruction in cm.matmul.compile(w, w.T, target=target).source


def test_scaled_ir_is_stored_and_read_again():
    w = weights(9, 70)[0]
    kernel = cm.matmul.compile(w, w.T, target="generic").ir
    assert "for blocks of 32" in str(kernel)
    assert ir.Kernel.from_json(kernel.to_json()).digest() == kernel.digest()


def test_blocks_must_run_along_the_sum():
    w = weights(32, 32)[0]
    with pytest.raises(cm.ArgumentError, match=r"(?s)blocks along axis 1.*w\.T"):
        cm.matmul(whole(2, 32), w)
    with pytest.raises(cm.ArgumentError, match="dequantize"):
        cm.matmul(whole(32, 32), whole(32, 32), c=w)


@cm.kernel
def scaled(x, of_x, block: cm.Const):
    shape = cm.Shape(16, 16, 16)
    a, b, acc = (cm.Fragment.load(role, shape, x) for role in cm.Role)
    cm.execute(a, b, acc, scales=(of_x, None), scale_block=block)


@pytest.mark.parametrize(
    ("x", "of_x", "block", "message"),
    [
        (whole(2, 2), np.uint8([[1]]), 32, "scales are floats"),
        (whole(2, 2), whole(2), 32, "2-dimensional"),
        (whole(2, 2), whole(2, 2), 24, "power of two"),
        (np.ones((2, 2)), whole(2, 2), 32, "done in f32"),
    ],
)
def test_a_kernel_is_told_what_scales_must_be(x, of_x, block, message):
    with pytest.raises(cm.KernelError, match=message):
        scaled.compile(x, of_x, block, target="generic")

import numpy as np
import pytest

import coopmat as cm


def whole_numbers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def test_the_device_says_what_it_is():
    device = cm.device("emu:sm_80")
    assert (device.name, device.evidence) == ("emu:sm_80", "emulated")
    assert device.target is cm.target("sm_80")


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16, cm.f32, cm.f64, cm.i8], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(144, 80, 112), (131, 77, 45)])
def test_matmul_is_exact_on_whole_numbers(dtype, m, n, k):
    a, b = whole_numbers((m, k), dtype.numpy, 0), whole_numbers((k, n), dtype.numpy, 1)
    found = cm.matmul(a, b, device="emu:sm_80")
    np.testing.assert_array_equal(found.astype(float), a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(("m", "n", "k"), [(256, 512, 448), (144, 272, 80), (16, 16, 16)])
def test_the_very_kernel_for_4096_cubed_is_right_on_smaller_multiples_of_16(m, n, k):
    spec = cm.TensorSpec((4096, 4096), cm.f16)
    compiled = cm.matmul.compile(spec, spec, target="sm_80")
    assert all(name in compiled.source for name in ("cp.async", "ldmatrix", "mma.sync"))
    # Each matrix lies among NaN, which a stray read would spread and a stray write would replace.
    shapes = [(m, k), (k, n), (m, n)]
    frames = [np.full((rows + 2, cols + 16), np.nan, np.float16) for rows, cols in shapes]
    a, b, out = views = [frame[1:-1, 8:-8] for frame in frames]
    a[:], b[:] = whole_numbers(a.shape, "f2", 0), whole_numbers(b.shape, "f2", 1)
    arrays = list(map(cm.Array.of, views))
    arguments = [value for x in arrays for value in (x, *x.shape, x.strides[0])]
    tile = next(op for op in compiled.ir.body if op.op == "tiles").tile

    blocks = cm.cdiv(m, tile[0]) * cm.cdiv(n, tile[1])
    cm.device("emu:sm_80").load(compiled)(arguments, (blocks, 1, 1), None)

    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))
    assert np.isnan(frames[2]).sum() == frames[2].size - out.size


@cm.kernel
def affine(x: cm.Tensor, scale: float, shift: int):
    i = cm.thread_id()
    assert x[i] >= 0, "x is negative"
    x[i] = x[i] * scale + shift
    if i == 3:
        print("x[3] is", x[i])


def test_scalars_reversed_views_print_and_assert_reach_the_ptx(capsys):
    x = np.arange(32, dtype=np.float32)
    affine.launch(x[::-1], 0.5, -7, grid=1, warps=1, device="emu:sm_80")
    np.testing.assert_array_equal(x, np.arange(32) / 2 - 7)
    assert capsys.readouterr().out == "x[3] is 7\n"
    with pytest.raises(cm.SimulationError, match="x is negative"):
        affine.launch(x, 0.5, -7, grid=1, warps=1, device="emu:sm_80")

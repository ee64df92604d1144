"""`cm.quantize` against independent libraries, and inputs on which other tools have gone wrong."""

import importlib.util

import gfloat
import gfloat.formats
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

F32 = np.float32
MX = {
    "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
    "mxfp6_e2m3": gfloat.formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": gfloat.formats.format_info_mxfp6_e3m2,
    "mxfp8": gfloat.formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_mxfp8_e5m2,
}
FORMATS = [*MX, "nvfp4"]


def varied(shape, spread):
    """Rows of very different sizes. Every other one has few digits, and so many ties."""
    random = np.random.default_rng(0)
    x = random.standard_normal(shape) * 2.0 ** random.integers(-4, 1, shape)
    x[::2] = x[::2].astype(cm.e4m3.numpy)
    return x * 2.0 ** np.linspace(-spread, spread, shape[0]).round()[:, None]


def codes_of(q):
    data = np.asarray(q.data)
    if "fp4" in q.format:
        data = np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)
    return data[:, : q.shape[-1]]


def assert_as_gfloat(x, name, device):
    q, info = cm.quantize(x, name, device=device), MX[name]
    codes, values = codes_of(q), q.dequantize(device=device)
    for row, part in np.ndindex(q.scales.shape):
        cut = row, slice(32 * part, 32 * part + 32)
        block = x[cut].astype(np.float64)
        scale = gfloat.compute_scale_amax(info.etype.emax, block)
        wanted = list(gfloat.encode_block(info, scale, block / scale))
        assert [q.scales[row, part], *codes[cut]] == wanted
        assert_array_equal(values[cut], F32(list(gfloat.decode_block(info, wanted))))


@pytest.mark.parametrize("name", MX)
def test_mx_agrees_with_gfloat_bit_for_bit(name, device):
    assert_as_gfloat(varied((35, 75), 125).astype(F32), name, device)


@pytest.mark.parametrize(("dtype", "spread"), [(cm.f16, 12), (cm.bf16, 125), (cm.f64, 125)])
def test_each_input_type_is_rounded_once(dtype, spread):
    x = varied((9, 64), spread) * (1 + 2.0**-40)  # just past each tie
    assert_as_gfloat(x.astype(dtype.numpy), "mxfp4", "sim:generic")


@pytest.fixture
def torch(need):
    need(importlib.util.find_spec("torchao"), "torchao")
    return importlib.import_module("torch")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nvfp4_agrees_with_torchao_bit_for_bit(torch, dtype, device):
    from torchao.prototype.mx_formats import nvfp4_tensor

    x = torch.tensor(varied((96, 256), 10)).to(getattr(torch, dtype))
    overall = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    scales, data = nvfp4_tensor.nvfp4_quantize(x, 16, overall)

    q = cm.quantize(x, "nvfp4", device=device)

    assert q.global_scale == overall.item()
    assert torch.equal(q.scales, scales.view(torch.uint8))
    assert torch.equal(q.data, data)
    theirs = cm.Quantized.from_parts("nvfp4", data, scales, global_scale=overall)
    assert torch.equal(theirs.dequantize(), q.dequantize())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("rounding", "mode"), [("floor", "FLOOR"), ("ceil", "RCEIL")])
def test_both_scale_roundings_agree_with_torchao(torch, rounding, mode):
    from torchao.prototype.mx_formats import mx_tensor

    x = torch.tensor(varied((96, 256), 60)).float()
    for name, dtype in (("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8", torch.float8_e4m3fn)):
        scales, data = mx_tensor.to_mx(x, dtype, 32, mx_tensor.ScaleCalculationMode[mode])
        q = cm.quantize(x, name, scale_rounding=rounding)
        assert torch.equal(q.scales, scales.view(torch.uint8))
        assert torch.equal(q.data, data.view(torch.uint8))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_swizzled_scales_are_those_of_torchao(torch):
    from torchao.prototype.mx_formats.utils import to_blocked

    scales = torch.tensor(np.random.default_rng(0).integers(0, 255, (130, 5), np.uint8))
    data = torch.zeros(130, 80, dtype=torch.uint8)
    q = cm.Quantized.from_parts("mxfp4", data, to_blocked(scales), scale_layout="swizzled")
    assert torch.equal(q.scales, scales)


def test_nvfp4_is_near_and_with_ceil_clips_nothing():
    x = varied((8, 48), 3).astype(F32)
    largest = np.abs(x).reshape(8, 3, 16).max(-1)
    for rounding in ("floor", "ceil"):
        q = cm.quantize(x, "nvfp4", scale_rounding=rounding, device="sim:generic")
        step = q.scales.view(cm.e4m3.numpy).astype(F32) * q.global_scale
        assert (np.abs(q.dequantize(device="sim:generic") - x) <= step.repeat(16, -1)).all()
        assert (6 * step * (1 + 2.0**-22) >= largest).all() == (rounding == "ceil")


@pytest.mark.parametrize("shape", [(40,), (2, 3, 33), (0, 32), (3, 0), (2, 1)])
def test_any_shape_comes_back(shape):
    x = np.resize(F32([1, -2, 6, 0.5, 3]), shape)
    q = cm.quantize(x, "mxfp4", device="sim:generic")
    assert_array_equal(q.dequantize(device="sim:generic"), x)
    assert_array_equal(q.T.dequantize(device="sim:generic"), x.T)


def test_the_parts_stay_on_the_device():
    device, x = cm.device("emu:sm_80"), np.full((2, 32), 3, F32)
    q = cm.quantize(device.array(x), "nvfp4")
    assert q.data.device is q.scales.device is q.dequantize().device is device
    np.testing.assert_allclose(q.dequantize().numpy(), x, 2.0**-23)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_b6_a_view_gives_the_bytes_of_its_copy(name, device):
    x = np.random.default_rng(0).standard_normal((4, 64), F32)
    for view in (x[:, :32], x[::-1, ::-2]):
        got, wanted = (cm.quantize(w, name, device=device) for w in (view, view.copy()))
        assert_array_equal(got.data, wanted.data)
        assert_array_equal(got.scales, wanted.scales)
        assert got.global_scale == wanted.global_scale


@cm.kernel
def narrowed(x, out, dtype: cm.Const, saturate: cm.Const):
    for i in range(cm.thread_id(), len(x), cm.warp_size()):
        out[i] = cm.cast(x[i], dtype, saturate=saturate)


def converted(x, dtype, saturate, device):
    out = np.zeros(len(x), F32)
    narrowed.launch(x, out, dtype, saturate, device=device)
    return out


def test_d1_what_is_too_large_for_e4m3(device):
    x = F32([464, 465, -1000])
    assert_array_equal(converted(x, cm.e4m3, True, device), [448, 448, -448])
    assert_array_equal(converted(x, cm.e4m3, False, device), [448, np.nan, np.nan])
    block = np.full(32, 957, F32)
    assert_array_equal(cm.quantize(block, "mxfp8", device=device).dequantize(), 896)
    q = cm.quantize(block, "mxfp8", scale_rounding="ceil", device=device)
    assert_array_equal(q.dequantize(), 960)


def test_d2_the_two_e4m3_are_not_confused(device):
    codes = np.uint8([0x38, 0x7F, 0x80])
    plain, fnuz = (
        converted(codes.view(dtype.numpy), cm.f32, False, device)
        for dtype in (cm.e4m3, cm.e4m3fnuz)
    )
    assert_array_equal(plain, [1, np.nan, 0])
    assert np.signbit(plain[2])
    assert_array_equal(fnuz, [0.5, 240, np.nan])
    with pytest.raises(cm.ArgumentError, match="u8 or e4m3"):
        cm.Quantized.from_parts("mxfp8", codes.view(cm.e4m3fnuz.numpy), np.uint8([127]))


@pytest.mark.parametrize("name", FORMATS)
def test_d3_zeros_stay_zeros(name, device):
    q = cm.quantize(np.zeros((35, 75), F32), name, device=device)
    assert not q.data.any()
    assert not np.isnan(q.scales.view((cm.e4m3 if name == "nvfp4" else cm.e8m0).numpy)).any()
    assert_array_equal(q.dequantize(device=device), 0)


def test_d4_the_ends_of_e8m0(device):
    ones = np.full((3, 16), 0x22, np.uint8)
    q = cm.Quantized.from_parts("mxfp4", ones, np.uint8([[0], [134], [255]]))
    assert_array_equal(q.dequantize(device=device)[:, 0], [2.0**-127, 128, np.nan])


@pytest.mark.parametrize("special", [np.nan, -np.inf])
@pytest.mark.parametrize(("name", "nan"), [("mxfp4", 0xFF), ("nvfp4", 0x7F)])
def test_d4_a_nan_spoils_only_its_block(name, nan, special, device):
    x = np.full((2, 64), 21, F32) if name == "nvfp4" else np.ones((2, 64), F32)
    x[1, 33] = special
    q = cm.quantize(x, name, device=device)
    assert np.argwhere(q.scales == nan).tolist() == [[1, 33 // q.block]]
    x[1, 32 : 32 + q.block] = np.nan
    assert_array_equal(q.dequantize(device=device), x)


def test_d6_the_first_value_is_in_the_low_half(device):
    q = cm.quantize(F32([0.5, 6]), "mxfp4", device=device)
    assert (q.data.tolist(), q.scales.tolist()) == ([0x71], [127])


@pytest.mark.parametrize("overall", [{"global_scale": 1 / 128}, {"global_divisor": F32([128])}])
def test_d8_the_global_scale_multiplies_or_divides(overall, device):
    q = cm.Quantized.from_parts(
        "nvfp4", np.full((1, 8), 0x77, np.uint8), np.uint8([[0x7E]]), **overall
    )
    assert_array_equal(q.dequantize(device=device), 21)
    assert_array_equal(cm.matmul(np.ones((1, 16), F32), q.T, device=device), 16 * 21)


def test_data_may_have_an_axis_for_each_block():
    q = cm.quantize(varied((6, 64), 3).reshape(2, 3, 64), "mxfp4", device="sim:generic")
    again = cm.Quantized.from_parts("mxfp4", q.data.reshape(2, 3, 2, 16), q.scales)
    assert_array_equal(again.dequantize(), q.dequantize())


DATA, SCALES = np.zeros((2, 32), np.uint8), np.zeros((2, 2), np.uint8)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("fp4", DATA, SCALES), {}, "The formats are mxfp4"),
        (("mxfp4", F32(DATA), SCALES), {}, "data must be an array of u8"),
        (("mxfp4", DATA, SCALES.view(cm.e4m3.numpy)), {}, "u8 or e8m0"),
        (("nvfp4", DATA, SCALES), {}, r"scales of shape \(2, 4\)"),
        (("mxfp4", DATA, SCALES), {"shape": (2, 65)}, "cannot be"),
        (("mxfp4", DATA, SCALES), {"shape": ()}, "cannot be"),
        (("mxfp4", DATA.reshape(2, 4, 8), SCALES), {}, "a block has 16"),
        (("mxfp4", DATA, SCALES), {"scale_layout": "tiled"}, "'plain' or 'swizzled'"),
        (("mxfp4", DATA, SCALES), {"scale_layout": "swizzled"}, "512 contiguous bytes"),
        (("mxfp4", DATA, SCALES), {"global_scale": 2}, "no global scale"),
        (("nvfp4", DATA, SCALES), {"global_scale": 2, "global_divisor": 2}, "not both"),
        (("nvfp4", DATA, SCALES), {"global_divisor": 0}, "positive, finite"),
        (("nvfp4", DATA, SCALES), {"global_scale": [1, 2]}, "one positive"),
    ],
)
def test_parts_that_do_not_fit_are_refused(arguments, options, message):
    with pytest.raises(cm.ArgumentError, match=message):
        cm.Quantized.from_parts(*arguments, **options)


def test_quantize_refuses_a_scalar_and_an_unknown_rounding():
    with pytest.raises(cm.ArgumentError, match="along an axis"):
        cm.quantize(1.0, "mxfp4")
    with pytest.raises(cm.ArgumentError, match="'floor' or 'ceil'"):
        cm.quantize([1.0], "mxfp4", scale_rounding="nearest")

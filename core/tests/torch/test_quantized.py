import pytest

import coopmat as cm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", "bfloat16"), ("nvfp4", "float32")])
def test_it_passes_opcheck(torch, cmt, format, dtype):
    w = cm.quantize(torch.randn(5, 40), format)
    x, bias = (
        torch.randn(shape, dtype=getattr(torch, dtype), requires_grad=True)
        for shape in ((2, 3, 40), 5)
    )
    given = x, w.data, w.scales, format, bias, w.global_scale

    torch.library.opcheck(torch.ops.coopmat.quantized_matmul.default, given)


def test_values_and_gradients_are_those_of_the_dequantised_weight(torch, cmt, compiled):
    w = cm.quantize(torch.randn(5, 40), "nvfp4")
    x, bias = (torch.randn(shape, requires_grad=True) for shape in ((3, 40), 5))
    data, scales, overall = w.data, w.scales, w.global_scale

    def ours(x, bias):
        return cmt.quantized_matmul(x, data, scales, "nvfp4", bias=bias, global_scale=overall)

    outs = ours(x, bias), compiled(ours)(x, bias), x @ w.dequantize().T + bias

    *found, expected = [(y, torch.autograd.grad(y.square().sum(), (x, bias))) for y in outs]
    torch.testing.assert_close(found, [expected] * 2, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2", "mxfp8", "nvfp4"])
def test_it_is_the_product_with_the_quantized_of_those_parts(torch, cmt, format):
    w, x = cm.quantize(torch.randn(10, 41), format), torch.randn(3, 41)
    typed = w.scales.view(torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu)

    for scales in (w.scales, w.scales, w.scales, typed):
        result = cmt.quantized_matmul(
            x, w.data[::2], scales[::2], format, global_scale=w.global_scale
        )
        torch.testing.assert_close(result, x @ w.dequantize()[::2].T, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_x_that_is_shorter_than_the_weight_is_refused(torch, cmt, device):
    w = cm.quantize(torch.randn(5, 64), "mxfp4")

    with pytest.raises(cm.ArgumentError, match="does not match"):
        cmt.quantized_matmul(*(x.to(device) for x in (torch.ones(62), w.data, w.scales)), "mxfp4")

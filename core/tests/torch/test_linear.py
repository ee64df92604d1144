import copy
import pickle

import pytest

import coopmat as cm

pytestmark = pytest.mark.slow


@pytest.fixture
def layer(torch, cmt, request):
    format = getattr(request, "param", "nvfp4")
    return cmt.QuantizedLinear.from_linear(torch.nn.Linear(41, 6), format).requires_grad_(False)


@pytest.fixture
def x(torch):
    return torch.randn(3, 41)


@pytest.mark.parametrize("layer", ["mxfp4", "mxfp8", "nvfp4"], indirect=True)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_its_state_round_trips_through_safetensors(torch, cmt, layer, x, device, tmp_path):
    from safetensors.torch import load_file, save_file

    save_file(torch.nn.Sequential(layer).state_dict(), tmp_path / "layer.safetensors")
    fresh = torch.nn.Sequential(cmt.QuantizedLinear(41, 6, format=layer.format, device=device))
    if device == "cpu":
        assert not fresh.requires_grad_(False)(x).any()

    fresh.load_state_dict(load_file(tmp_path / "layer.safetensors"), assign=device == "meta")

    assert torch.equal(fresh(x), layer(x))
    torch.testing.assert_close(layer(x), x @ layer.quantized_weight().dequantize().T + layer.bias)


def test_a_change_of_type_leaves_the_weight_alone(torch, layer, x):
    before = layer.quantized_weight().dequantize()
    layer(x)

    layer.to(torch.bfloat16)

    assert torch.equal(layer.quantized_weight().dequantize(), before)
    assert layer(x.bfloat16()).dtype is layer.bias.dtype is torch.bfloat16


def test_copies_have_their_own_weight(torch, layer, x):
    expected = layer(x)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))

    layer.weight_data.zero_()

    assert all(torch.equal(other(x), expected) for other in copies)
    assert torch.equal(layer(x), layer.bias.expand(3, 6))
    layer.weight_data = copies[0].weight_data
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("layer", ["mxfp8"], indirect=True)
def test_the_state_of_another_format_is_refused(cmt, layer):
    other = cmt.QuantizedLinear(41, 6, format="mxfp6_e2m3")

    with pytest.raises(RuntimeError, match="is mxfp8, but the layer is mxfp6_e2m3"):
        other.load_state_dict(layer.state_dict())
    assert not other.weight_data.any()


def test_a_missing_global_scale_is_reported(layer):
    state = layer.state_dict()
    del state["global_scale"]

    with pytest.raises(RuntimeError, match=r"Missing key.*global_scale"):
        layer.load_state_dict(state)


def test_a_wrong_width_is_refused(torch, layer):
    with pytest.raises(cm.ArgumentError, match=r"not \[..., 41\]"):
        layer(torch.ones(42))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_compiles_with_torch_s_default_back_end_and_exports(torch, cmt, layer, x):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            y = self.layer(x)[None, None]
            return cmt.matmul(cmt.attention(y, y, y, causal=True), y.mT)

    model = Model()

    assert torch.equal(torch.compile(model, fullgraph=True)(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))

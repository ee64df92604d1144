import pytest

import coopmat as cm

pytestmark = pytest.mark.slow


@pytest.fixture
def qkv(torch):
    return torch.randn(2, 4, 3, 16), torch.randn(2, 2, 7, 16), torch.randn(2, 2, 7, 8)


def test_it_is_torch_s_attention_eagerly_and_compiled(torch, cmt, compiled, qkv):
    def function(q, k, v, mask):
        return cmt.attention(q, k, v, mask=mask, causal="bottom_right", scale=0.5, return_lse=True)

    mask = torch.arange(7) != 2
    seen = torch.ones(3, 7, dtype=torch.bool).tril(4) & mask
    expected = torch.nn.functional.scaled_dot_product_attention(
        *qkv, attn_mask=seen, scale=0.5, enable_gqa=True
    )

    eager = function(*qkv, mask)

    torch.testing.assert_close(eager[0], expected)
    torch.testing.assert_close(compiled(function)(*qkv, mask), eager, rtol=0, atol=0)


@pytest.mark.parametrize("lse", [False, True])
def test_it_passes_opcheck(torch, cmt, qkv, lse):
    options = None, torch.randn(7), None, torch.tensor([7, 4]), lse

    torch.library.opcheck(torch.ops.coopmat.attention.default, (*qkv, True, "top_left", *options))


@pytest.mark.parametrize("compiling", [False, True])
def test_only_a_backward_pass_raises(torch, cmt, compiled, qkv, compiling):
    q, k, v = qkv
    function = compiled(cmt.attention) if compiling else cmt.attention

    out = function(q, k.requires_grad_(), v)

    assert torch.equal(out, cm.attention(q, k.detach(), v))
    with pytest.raises(cm.UnsupportedError, match="coopmat::attention has no backward"):
        out.sum().backward()


@pytest.mark.parametrize("causal", [True, "", "lower", 1])
def test_the_operator_refuses_what_the_call_does(cmt, qkv, causal):
    with pytest.raises(cm.ArgumentError, match="causal"):
        cmt.attention(qkv[0].requires_grad_(), *qkv[1:], causal=causal)

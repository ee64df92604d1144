import pytest

import coopmat as cm

pytestmark = pytest.mark.slow

SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4, 5)),
    ((3, 4), (4,)),
    ((4,), (4,)),
    ((2, 2, 3, 4), (4, 5)),
    ((3, 4), (2, 2, 4, 5)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 1, 3, 4), (3, 4, 5)),
    ((3, 0), (0, 5)),
]


def integers(torch, shape, dtype):
    return torch.randint(-3, 4, shape).to(dtype).requires_grad_()


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_values_and_gradients_are_torch_s(torch, cmt, shapes):
    a, b = (integers(torch, shape, torch.float32) for shape in shapes)
    c = integers(torch, (a @ b).shape[-1:], torch.float32)

    ours, theirs = cmt.matmul(a, b, c=c, alpha=2, beta=-3), 2 * (a @ b) - 3 * c

    weights = integers(torch, theirs.shape, torch.float32)
    gradients = [torch.autograd.grad(y, (a, b, c), weights) for y in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), rtol=0, atol=0)


def test_second_derivatives_agree_with_differences(torch, cmt):
    a, b = (integers(torch, shape, torch.float64) for shape in ((2, 2, 3), (3, 2)))

    assert torch.autograd.gradgradcheck(cmt.matmul, (a, b))


def test_each_gradient_has_its_input_s_type_and_the_result_may_be_changed(torch, cmt):
    a, b = integers(torch, (3, 4), torch.bfloat16), integers(torch, (4, 5), torch.float32)

    cmt.matmul(a, b).mul_(2).sum().backward()

    assert torch.equal(a.grad, 2 * b.sum(1).expand(3, 4).bfloat16())
    assert torch.equal(b.grad, 2 * a.float().sum(0)[:, None].expand(4, 5))


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [(SHAPES[0], "bfloat16"), (SHAPES[6], "float32"), (SHAPES[3], "int8")],
    ids=str,
)
def test_it_passes_opcheck(torch, cmt, shapes, dtype):
    a, b = (torch.randint(-3, 4, shape).to(getattr(torch, dtype)) for shape in shapes)
    c = (a @ b).detach()
    given = [x.requires_grad_(x.is_floating_point()) for x in (a, b, c)]

    torch.library.opcheck(torch.ops.coopmat.matmul.default, (*given, 2.0, 3.0, None, None))


def test_one_graph_serves_every_size_forward_and_backward(torch, cmt, compiled):
    function = compiled(lambda x, w: cmt.matmul(x, w.T).relu().sum(), dynamic=True)
    w = integers(torch, (5, 4), torch.float32)
    function(integers(torch, (6, 4), torch.float32), w)

    with torch.compiler.set_stance("fail_on_recompile"):
        x = integers(torch, (9, 4), torch.float32)
        ours = torch.autograd.grad(function(x, w), (x, w))

    torch.testing.assert_close(ours, torch.autograd.grad((x @ w.T).relu().sum(), (x, w)))


def test_tensors_that_only_the_dispatcher_understands_go_through_it(torch, cmt):
    a = torch.ones(4, 4)

    assert (cmt.matmul(torch._neg_view(a), a) == -4).all()
    assert cmt.matmul(a.to("meta"), a.to("meta")[0]).shape == (4,)
    assert torch.equal(torch.vmap(cmt.matmul)(a, a), torch.full((4,), 4.0))
    with torch.profiler.profile() as profile:
        cmt.matmul(a, a)
    assert "coopmat::matmul" in [event.name for event in profile.events()]
    with pytest.raises(cm.ArgumentError, match="both cpu and meta"):
        cmt.matmul(a, a.to("meta"))
    with pytest.raises(cm.ArgumentError, match="cannot multiply"):
        cmt.matmul(a.to("meta"), a.to("meta")[:3])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_a_trace_has_the_operator_and_refuses_the_plain_call(torch, cmt, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    a = torch.ones(4, 4)
    trace = {"make_fx": lambda f: make_fx(f)(a), "jit": lambda f: torch.jit.trace(f, a)}[tracer]
    for _ in range(3):
        cm.matmul(a, a)

    assert (trace(lambda x: cmt.matmul(x, x))(2 * a) == 16).all()
    with pytest.raises(cm.ArgumentError, match="tracing"):
        trace(lambda x: cm.matmul(x, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_never_dropped(torch, cmt):
    a, forward = torch.ones(4, 4), torch.autograd.forward_ad

    with pytest.raises(cm.UnsupportedError, match="forward-mode"):
        torch.func.jvp(cmt.matmul, (a, a), (a, a))
    with forward.dual_level(), pytest.raises(cm.UnsupportedError, match="forward-mode"):
        cmt.matmul(forward.make_dual(a.clone(), a), a)

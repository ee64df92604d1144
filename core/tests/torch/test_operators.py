import subprocess
import sys

import pytest

import coopmat as cm

pytestmark = pytest.mark.slow


@cm.kernel
def scale_kernel(out: cm.Tensor, x: cm.Tensor, factor: float):
    if cm.thread_id() == 0:
        out[cm.block_id(0)] = x[cm.block_id(0)] * factor


@pytest.fixture
def define(torch, cmt):
    def like(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
        return x.new_empty(x.shape)

    def fill(out, x, factor=2.0):
        scale_kernel.launch(out, x, factor, grid=len(x))

    return lambda **options: cmt.operator("tests::scale", results=like, **options)(fill)


def test_a_kernel_becomes_an_operator_with_a_gradient(torch, define, compiled):
    scale = define(
        backward=lambda ctx, grad: (scale(grad, ctx.factor), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
    )
    x = torch.arange(5.0, requires_grad=True)

    torch.library.opcheck(torch.ops.tests.scale.default, (x, 3.0))
    assert torch.equal(scale(x.detach()), 2 * x)
    for function in (scale, compiled(scale)):
        y = function(x, factor=3.0)
        assert torch.equal(y, 3 * x)
        assert torch.equal(torch.autograd.grad(y, x, x)[0], 3 * x)


def test_without_a_backward_function_that_pass_raises(torch, define):
    y = define()(torch.ones(3, requires_grad=True))

    with pytest.raises(cm.UnsupportedError, match="tests::scale has no backward"):
        y.sum().backward()


def test_a_bad_name_or_signature_is_refused(cmt):
    with pytest.raises(cm.ArgumentError, match="mine::scale"):
        cmt.operator("scale", results=print)
    with pytest.raises(cm.ArgumentError, match="Annotate"):
        cmt.operator("tests::bare", results=lambda x: x)(print)


def test_importing_coopmat_imports_no_array_library():
    names = "{'torch', 'jax', 'cupy', 'pycuda'}"
    script = f"import sys, coopmat; coopmat.matmul([1], [1]); print({names} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"

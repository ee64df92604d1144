"""The tests of behaviour, on a real GPU. Select them with `-m gpu`."""

import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

from .test_behaviour import *  # noqa: F403
from .test_graphs import *  # noqa: F403
from .test_staging import *  # noqa: F403
from .tools import integers, product

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return cm.device("cuda:0")


def test_a_product_that_fills_the_gpu_is_exact(device):
    a, b = integers(4096, 1024), integers(1024, 4096)

    assert_array_equal(cm.matmul(a, b, out_dtype=cm.f32, device=device), product(a, b))


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch with CUDA")
    return torch


def test_g5_with_torch_s_stream_and_graph(torch):
    a, b, new = integers(48, 32), integers(32, 64), integers(48, 32, seed=1)
    x, y, later = (torch.tensor(values).cuda() for values in (a, b, new))
    cm.matmul(x, y)
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would overtake the copy
        x.copy_(later)
        assert_array_equal(cm.matmul(x, y).cpu().numpy(), product(new, b))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = cm.matmul(x, y)
    x.copy_(torch.tensor(a))
    graph.replay()

    assert_array_equal(result.cpu().numpy(), product(a, b))


def test_torch_shares_our_arrays_by_both_protocols(torch, device):
    values = device.array(integers(8, 4))

    for tensor in (torch.from_dlpack(values), torch.as_tensor(values, device="cuda")):
        assert tensor.data_ptr() == values.address
        assert_array_equal(tensor.cpu().numpy(), integers(8, 4))


def test_cupy_arrays_run_on_cupy_s_stream():
    cupy = pytest.importorskip("cupy")
    a, b = integers(48, 32), integers(32, 64)

    with cupy.cuda.Stream(non_blocking=True):
        assert_array_equal(cm.matmul(cupy.array(a), cupy.array(b)).get(), product(a, b))


def test_jax_arrays_stay_on_the_gpu():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a build of JAX with CUDA")
    a, b = jax.numpy.array(integers(48, 32)), jax.numpy.array(integers(32, 64))

    result = cm.matmul(a, b)

    assert result.device == a.device
    assert_array_equal(result, product(a, b))

"""The tests of behaviour, on a real GPU. Select them with `-m gpu`."""

import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

from .test_behaviour import *  # noqa: F403
from .test_graphs import test_a_warm_launch_can_be_captured_and_replayed  # noqa: F401
from .test_staging import *  # noqa: F403
from .tools import integers, product

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return cm.device("cuda:0")


def test_a_product_that_fills_the_gpu_is_exact(device):
    a, b = integers(4096, 1024), integers(1024, 4096)

    assert_array_equal(cm.matmul(a, b, out_dtype=cm.f32, device=device), product(a, b))


def test_torch_tensors_stay_on_the_gpu_and_on_their_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch with CUDA")
    a, b = integers(48, 32), integers(32, 64)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        result = cm.matmul(torch.tensor(a).cuda(), torch.tensor(b).cuda(), stream=stream)
        assert result.is_cuda
        assert_array_equal(result.cpu().numpy(), product(a, b))

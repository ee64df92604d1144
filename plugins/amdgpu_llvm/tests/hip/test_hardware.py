"""On a real GPU. Select these with `-m gpu`."""

import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

from ..tools import integers, product

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    found = [device for device in cm.devices() if device.name.startswith("hip")]
    return found[0] if found else pytest.skip("needs an AMD GPU")


def test_a_product_that_fills_the_gpu_is_exact(device):
    # Not negative, since RDNA3 is inexact even on small integers of mixed signs.
    a, b = abs(integers(4096, 1024)), abs(integers(1024, 4096))

    assert_array_equal(cm.matmul(a, b, out_dtype=cm.f32, device=device), product(a, b))

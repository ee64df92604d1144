"""The tests of the host, and the conformance suite, on a real GPU. Select them with `-m gpu`."""

import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat_wgsl_spirv.vulkan.device import present

from .test_conformance import conform
from .test_host import *  # noqa: F403
from .tools import integers, product

pytestmark = pytest.mark.gpu


@pytest.fixture
def driver():
    if not present() or cm.device("vulkan:0").evidence != "hardware":
        pytest.skip("needs a GPU with a driver for Vulkan 1.3, and the Vulkan loader")
    return cm.device("vulkan:0")


def test_a_product_that_fills_the_gpu_is_exact(driver):
    a, b = integers(2048, 1024), integers(1024, 2048)

    assert_array_equal(cm.matmul(a, b, out_dtype=cm.f32, device=driver), product(a, b))


def test_the_gpu_conforms(driver):
    assert conform(driver.name)[1] > 250

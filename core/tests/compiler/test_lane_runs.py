import numpy as np
import pytest

import coopmat as cm
from coopmat import Role, testing


@cm.kernel
def product(
    a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, copy: cm.Tensor, shape: cm.Const, orders: cm.Const
):
    lhs = cm.Fragment.load(Role.A, shape, a, k_order=orders[0])
    rhs = cm.Fragment.load(Role.B, shape, b, k_order=orders[1])
    acc = cm.Fragment.load(Role.ACC, shape, out)
    cm.store(out, cm.execute(lhs, rhs * 2, acc))
    cm.store(copy, lhs)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        "sim:generic",
        "sim:sm_80+wmma",
        "emu:sm_70",
        "emu:sm_80",
        "emu:gfx1100",
        "emu:gfx1201",
        "emu:gfx942",
    ],
)
@pytest.mark.parametrize("dtype", [cm.f16, cm.f32, cm.e5m2], ids=str)
@pytest.mark.parametrize(("depth", "k"), [(64, 64), (64, 51), (40, 40)])
def test_runs_give_the_same_product_and_cells(device, dtype, depth, k):
    a, b, c = testing.exact_inputs(20, 16, k, dtype)
    out, copy = c.copy(), np.zeros_like(a)

    product.launch(a, b, out, copy, cm.Shape(20, 16, depth), ("runs", "runs"), device=device)

    testing.assert_matmul_equal(out, a, b, c=c, alpha=2)
    np.testing.assert_array_equal(copy, a)


ARRAYS = [
    cm.TensorSpec((16, 64), cm.f16),
    cm.TensorSpec((64, 8), cm.f16, (1, 64)),
    cm.TensorSpec((16, 8), cm.f32),
    cm.TensorSpec((16, 64), cm.f16),
]


@pytest.mark.parametrize(("order", "wide_loads"), [("steps", 0), ("runs", 6)])
def test_runs_load_16_bytes_at_a_time_and_move_nothing(order, wide_loads):
    compiled = product.compile(*ARRAYS, cm.Shape(16, 8, 64), (order, order), target="sm_80")

    assert compiled.source.count("ld.global.v4") == wide_loads
    assert order == "steps" or "shfl" not in compiled.source
    assert compiled.shared_bytes == 0


def test_a_and_b_must_share_an_order():
    with pytest.raises(cm.KernelError, match="needs one order"):
        product.compile(*ARRAYS, cm.Shape(16, 8, 64), ("runs", "steps"), target="sm_80")

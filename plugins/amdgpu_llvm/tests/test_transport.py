import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm
from coopmat import Role

from .tools import KINDS, integers, one_product, product

_SHAPE = cm.Shape(16, 16, 16)


@cm.kernel
def _twice(x: cm.Tensor, out: cm.Tensor, role: cm.Const):
    """`x @ x @ x`, with the first product as that operand of the second."""
    a, b = cm.Fragment.load(Role.A, _SHAPE, x), cm.Fragment.load(Role.B, _SHAPE, x)
    first, second = (cm.Fragment.full(Role.ACC, _SHAPE, 0, cm.f32) for _ in range(2))
    cm.execute(a, b, first)
    again = cm.cast(first, cm.f16, role)
    cm.execute(*((again, b) if role is Role.A else (a, again)), second)
    cm.store(out, second)


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("role", [Role.A, Role.B])
def test_an_accumulator_becomes_either_operand(target, role):
    x, out = integers(16, 16), np.zeros((16, 16), np.float32)

    _twice.launch(x, out, role, device=f"emu:{target}")

    assert_array_equal(out, product(product(x, x), x))


@pytest.mark.parametrize("target", ["gfx1100", "gfx1100+wave64"])
def test_rdna3_duplicates_an_accumulator_without_shared_memory(target):
    compiled = _twice.compile(integers(16, 16), integers(16, 16), Role.B, target=target)

    assert compiled.shared_bytes == 0


@pytest.mark.parametrize(
    ("target", "dtype", "acc"),
    [("gfx1100", cm.f16, cm.f32), ("gfx1100+wave64", cm.f16, cm.f16), ("gfx942", cm.f64, cm.f64)],
)
def test_a_column_major_accumulator_moves_as_vectors(target, dtype, acc):
    x, c = integers(16, 16, dtype=dtype), integers(16, 13, dtype=acc).T.copy().T
    expected = product(x, x)[:, :13] + c

    one_product.launch(x, x, c, _SHAPE, device=f"emu:{target}")
    compiled = one_product.compile(
        x, x, cm.TensorSpec((16, 16), acc, (1, 16)), _SHAPE, target=target
    )

    assert_array_equal(c, expected)
    stores = [op for op in cm.ir.walk.walk(compiled.lowered.body) if op.op == "store"]
    assert stores and all(op.value.width > 1 for op in stores)

import pickle

import ml_dtypes
import numpy as np
import pytest

import coopmat as cm
from coopmat import dtypes

STORED = [dtype for dtype in dtypes.BY_NAME.values() if dtype not in (cm.tf32, cm.boolean)]
SMALL = [dtype for dtype in STORED if dtype.bits <= 16]


def values(dtype):
    with np.errstate(invalid="ignore"):
        every = (
            np.arange(1 << dtype.bits)
            .astype(f"u{dtype.itemsize}")
            .view(dtype.numpy)
            .astype(np.float64)
        )
    return every[~np.isnan(every)]


@pytest.mark.parametrize("dtype", STORED, ids=str)
def test_limits_and_names_agree_with_numpys(dtype):
    info = (ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(dtype.numpy)
    number = float if dtype.is_float else int

    assert (dtype.min, dtype.max) == (number(info.min), number(info.max))
    assert dtypes.as_dtype(dtype.numpy) is dtypes.as_dtype(str(dtype)) is getattr(cm, str(dtype))
    assert pickle.loads(pickle.dumps(dtype)) is dtype


@pytest.mark.parametrize("wide", SMALL, ids=str)
def test_a_type_holds_another_only_if_it_has_all_its_values(wide):
    for narrow in SMALL:
        if wide.holds(narrow):
            assert np.isin(values(narrow), values(wide)).all(), narrow


@pytest.mark.parametrize(
    ("a", "b", "both"),
    [
        (cm.f16, cm.bf16, cm.f32),
        (cm.i8, cm.f16, cm.f16),
        (cm.u8, cm.i8, cm.i16),
        (cm.i32, cm.f32, cm.f64),
        (cm.e4m3, cm.e5m2, cm.f16),
    ],
)
def test_mixed_types_widen_without_loss(a, b, both):
    assert dtypes.common(a, b) is dtypes.common(b, a) is both

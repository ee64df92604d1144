import numpy as np
import pytest

import coopmat as cm
from coopmat_conformance import numbers


@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16, *numbers.SMALL_FLOATS], ids=str)
def test_the_oracle_rounds_f32_as_numpy_and_ml_dtypes_do(dtype):
    random = np.random.default_rng(0)
    # Short significands, so that many are ties.
    values = (random.integers(-4096, 4096, 2000) * 2.0 ** random.integers(-36, 8, 2000)).astype(
        "f4"
    )
    with np.errstate(over="ignore"):
        expected = values.astype(dtype.numpy).astype("f8")
    np.testing.assert_array_equal(numbers.converted(values, dtype).astype("f8"), expected)


def test_the_oracle_rounds_a_long_integer_once():
    just_below_a_tie = np.array([(2**8 + 3 << 52) - 1], np.int64)
    assert float(numbers.converted(just_below_a_tie, cm.bf16)[0]) == (2**8 + 2) * 2.0**52


def test_the_oracle_wraps_integers_and_saturates_floats():
    assert numbers.converted(np.array([200, -129]), cm.i8).tolist() == [-56, 127]
    assert numbers.converted(np.array([200, -1.9, np.nan]), cm.i8).tolist() == [127, -1, 0]

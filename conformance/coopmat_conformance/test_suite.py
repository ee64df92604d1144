"""The one test that pytest collects. `pytest_plugin` gives it every case."""

from collections.abc import Callable

import pytest

from coopmat_conformance.results import Result


def test_case(case: str, run_case: Callable[[str], Result]) -> None:
    result = run_case(case)
    if result.outcome == "failed":
        pytest.fail(result.explanation(), pytrace=False)
    if result.outcome != "passed":
        pytest.skip(result.message)

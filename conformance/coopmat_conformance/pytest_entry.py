"""Every pytest on the machine loads this, so it adds our options only to runs of our suite."""

import pytest


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if "--pyargs" in args and any(arg.partition(".")[0] == "coopmat_conformance" for arg in args):
        early_config.pluginmanager.import_plugin("coopmat_conformance.pytest_plugin")

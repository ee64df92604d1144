import importlib.util

import pytest


@pytest.fixture
def torch(need):
    need(importlib.util.find_spec("torch"), "torch")
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def cmt(torch):
    return importlib.import_module("coopmat.torch")


@pytest.fixture
def compiled(torch):
    """`torch.compile` as far as the graphs of both passes, which needs no C++ compiler."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(
        function, fullgraph=True, backend="aot_eager", **options
    )

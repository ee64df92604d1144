import importlib
import sys

import pytest

from coopmat.runtime.shortcuts import player, table


@pytest.fixture(autouse=True, params=["python", "native"])
def way(request, monkeypatch):
    """Shortcuts start afresh, and either stay in Python or join the tree at their first use."""
    player.prepare()
    monkeypatch.setattr(table, "NATIVE_AFTER", 1)
    if request.param == "python":
        monkeypatch.setattr(player, "address", None)
    elif not getattr(sys, "_is_gil_enabled", lambda: True)():
        pytest.skip("the native stage needs the GIL")
    for name in ("matmul", "attention"):
        importlib.import_module(f"coopmat.ops.{name}")._shortcuts.forget()
    return request.param


@pytest.fixture
def way_of():
    """Makes a call, and gives the slowest way that it went, with its result."""

    def run(function, *args, **kwargs):
        entered = set()
        sys.setprofile(lambda frame, event, _: entered.add(frame.f_code.co_qualname))
        try:
            result = function(*args, **kwargs)
        finally:
            sys.setprofile(None)
        if entered & {"Variant.run", "Tuner.choose"}:
            return "long", result
        return "python" if "factory.<locals>.run" in entered else "native", result

    return run

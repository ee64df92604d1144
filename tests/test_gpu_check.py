import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import coopmat as cm

SCRIPT = Path(__file__).parent.parent / "scripts" / "gpu_check.py"


def check(monkeypatch, devices, run):
    listed = [
        SimpleNamespace(name=name, evidence=evidence, target=cm.target("generic"), description="")
        for name, evidence in devices.items()
    ]
    monkeypatch.setattr(cm, "devices", lambda: listed)
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, ".", "plugins/one"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(SCRIPT)["main"]()
    return stop.value.code


def test_neither_the_cpu_nor_a_software_driver_passes_for_a_gpu(monkeypatch):
    devices = {"cpu": "hardware", "vulkan:0": "software driver"}
    assert "needs a GPU" in check(monkeypatch, devices, None)


def test_the_tests_run_and_then_the_benchmarks_on_one_gpu_of_each_kind(monkeypatch):
    ran = []
    devices = {"cpu": "hardware", "gpu:0": "hardware", "gpu:1": "hardware"}
    assert check(monkeypatch, devices, lambda line, **_: ran.append(" ".join(line[2:]))) is None
    assert ran == ["pytest -m gpu core/tests tests plugins/one", "benchmarks --device gpu:0"]


def test_a_failure_stops_nothing_else_and_fails_the_whole(monkeypatch):
    def run(line, timeout, **_):
        if "pytest" in line:
            raise subprocess.CalledProcessError(1, line)
        raise subprocess.TimeoutExpired(line, timeout)

    failed, late = check(monkeypatch, {"gpu:0": "hardware"}, run).splitlines()
    assert failed.startswith("failed: python -m pytest")
    assert late.startswith("ran out of time: python -m benchmarks")

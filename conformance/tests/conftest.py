import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest


@pytest.fixture
def broken(tmp_path_factory, monkeypatch, need):
    """Installs `broken_plugins` for the processes that a test starts."""
    need(shutil.which("cc"), "a C compiler")
    site = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).with_name("broken_plugins.py"), site)
    info = site / "broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[coopmat]\nbroken = broken_plugins\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


class Done(NamedTuple):
    code: int
    text: str
    report: dict | None

    @property
    def outcomes(self):
        return {case["id"]: case["outcome"] for case in self.report["cases"]}


@pytest.fixture
def python(tmp_path):
    """Runs a module away from any project, and reads the report that it writes."""

    def run(*words):
        file = tmp_path / "report.json"
        file.unlink(missing_ok=True)
        command = [sys.executable, "-m", *map(str, words), f"--json={file}"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        report = json.loads(file.read_text()) if file.exists() else None
        return Done(done.returncode, done.stdout + done.stderr, report)

    return run


@pytest.fixture
def conform(python):
    return lambda *words: python("coopmat.cli", "conform", *words)

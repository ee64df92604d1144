import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Installs a plugin of one module, for the processes that a test starts."""

    def installed(name, source):
        site = tmp_path_factory.mktemp("site")
        (site / f"{name}.py").write_text(source, "utf-8")
        info = site / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[coopmat]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    return installed


@pytest.fixture
def broken(install, need):
    need(shutil.which("cc"), "a C compiler")
    install("broken_plugins", Path(__file__).with_name("broken_plugins.py").read_text("utf-8"))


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

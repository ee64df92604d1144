import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest

from coopmat.cli import main


class Done(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def coopmat(capsys, monkeypatch):
    """Runs a command in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        code = stop.value.code
        return Done(1, out, err + code) if isinstance(code, str) else Done(code or 0, out, err)

    return run


@pytest.fixture
def installed(tmp_path):
    """Makes a distribution, and gives a way to run commands where it is the only one but core."""

    def install(entry_points="", source=""):
        info = tmp_path / "extra-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(textwrap.dedent(entry_points))
        (tmp_path / "extra.py").write_text(textwrap.dedent(source))
        program = (
            "import importlib.metadata as m\n"
            "m.entry_points = m.distribution('extra').entry_points.select\n"
            "import coopmat.cli.__main__"
        )

        def run(*arguments):
            done = subprocess.run(
                [sys.executable, "-W", "error", "-c", program, *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": str(tmp_path)},
                capture_output=True,
                text=True,
            )
            return Done(done.returncode, done.stdout, done.stderr)

        return run

    return install

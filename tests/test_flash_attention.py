"""The example of flash attention is short and right."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "flash_attention.py"


def test_it_checks_its_own_answer(device, capsys):
    runpy.run_path(str(EXAMPLE))["main"](device)
    assert capsys.readouterr().out.startswith("right")


def test_it_has_under_80_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 80

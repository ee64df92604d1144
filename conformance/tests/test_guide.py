import re
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs" / "writing-a-plugin.md"


@pytest.mark.parametrize("cases", ["row/", pytest.param("", marks=pytest.mark.slow)])
def test_the_first_plugin_of_the_guide_conforms_on_the_simulator(install, conform, cases):
    source = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)[0]
    install("coopmat_acme", source)
    done = conform("--device", "sim:acme", "-k", cases)
    assert done.code == 0, done.text[-4000:]

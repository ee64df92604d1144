"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A page's Python blocks are one script, if it begins with its imports and needs no GPU."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    script = "\n".join(blocks)
    needs_gpu = re.search(r'device[=(]"(cuda|hip|vulkan|webgpu)', script)
    return script if script.startswith("import numpy") and not needs_gpu else None


def heavy_imports(page):
    return re.findall(r"^import (torch|jax)\b", examples(page), re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if heavy_imports(page) else [])
        for page in PAGES
        if examples(page)
    ],
)
def test_the_examples_run(page, tmp_path, need):
    for name in heavy_imports(page):
        need(importlib.util.find_spec(name), name)
    script = tmp_path / "example.py"
    script.write_text(examples(page))

    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]

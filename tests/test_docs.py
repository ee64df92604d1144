"""The manual's examples and commands run, its links lead somewhere, and its tables are fresh."""

import importlib
import importlib.util
import re
import runpy
import shlex
import sys
import textwrap
from pathlib import Path

import pytest

import coopmat as cm
from coopmat.cli import main

ROOT = Path(__file__).parent.parent
FOLDERS = ["", "docs/", "conformance/", "plugins/*/", "examples/", "examples/*/"]
PAGES = [
    str(path.relative_to(ROOT)) for folder in FOLDERS for path in sorted(ROOT.glob(f"{folder}*.md"))
]
GPU = re.compile(r'(?<=device[=(]")(cuda|pycuda|hip|vulkan|webgpu)(?::0)?(?=")')


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page):
    """The language and the text of each fenced block."""
    found = re.findall(r"^ *```(.*?)\n(.*?)^ *```$", read(page), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for language, text in found]


def script(page):
    """A page's Python blocks are one script."""
    return "\n".join(text for language, text in blocks(page) if language == "python")


def heavy_imports(page):
    return re.findall(r"^(?:import|from) (torch|jax|safetensors)\b", script(page), re.MULTILINE)


def commands(page):
    """The lines of its indented and `sh` blocks that start a program."""
    prose = re.sub(r"^ *```(?!sh\n).+?\n.*?^ *```$", "", read(page), flags=re.DOTALL | re.MULTILINE)
    lines = re.findall(r"^ {4,}(\S.*)", prose.replace("\\\n", " "), re.MULTILINE)
    lines += [x for language, text in blocks(page) if language == "sh" for x in text.splitlines()]
    return [x for x in lines if re.match(r"(coopmat|make|pip|python|torchrun) ", x)]


COMMANDS = sorted({shlex.join(shlex.split(x, True)) for page in PAGES for x in commands(page)})


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def as_main(text):
        Path("example.py").write_text(text, "utf-8")
        runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")

    return as_main


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if heavy_imports(page) else [])
        for page in PAGES
        if script(page)
    ],
)
def test_the_python_runs_with_the_cpu_for_any_gpu(page, run, need):
    for name in heavy_imports(page):
        need(importlib.util.find_spec(name), name)
    run(GPU.sub("cpu", script(page)))


@pytest.mark.parametrize(
    ("page", "kind"),
    [
        pytest.param(
            page, kind, marks=pytest.mark.slow if kind in ("vulkan", "webgpu") else pytest.mark.gpu
        )
        for page in PAGES
        for kind in sorted(set(GPU.findall(script(page))))
    ],
)
def test_the_python_runs_on_the_gpu_that_it_names(page, kind, run, need):
    need(f"{kind}:0" in [device.name for device in cm.devices()], f"{kind}:0")
    run(script(page))


@pytest.mark.parametrize("page", PAGES)
def test_no_python_hides_from_these_tests(page):
    assert {language for language, _ in blocks(page)} <= {"python", "sh", "text", "toml", "json"}
    prose = re.sub(r"^ *```.*?^ *```$", "", read(page), flags=re.DOTALL | re.MULTILINE)
    assert not re.findall(r"^ {4,}(?:import \w+( as \w+)?$|from \S+ import |@cm\.)", prose, re.M)


def test_the_debugging_page_shows_what_is_really_printed(run, capsys):
    run(script("docs/debugging.md"))
    printed = capsys.readouterr().out
    shown = [text for language, text in blocks("docs/debugging.md") if language == "text"]
    assert shown and [text for text in shown if text not in printed] == []


def exit_status(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code or 0


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_names_options_files_and_targets_that_exist(command):
    program, *words = shlex.split(command)
    if program == "coopmat":
        assert exit_status([*words, "--help"]) == 0
    elif program == "make":
        assert re.search(rf"^{words[0]}:", read("Makefile"), re.MULTILINE)
    else:
        paths = [word for word in words if re.match(r"(\./)?(plugins|examples|scripts)/|\./", word)]
        assert [path for path in paths if not (ROOT / path.partition("[")[0]).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [x for x in COMMANDS if re.match("coopmat (targets|layout|emit)", x)]
)
def test_a_command_that_needs_no_device_runs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(script("README.md"), "utf-8")
    assert exit_status(shlex.split(command)[1:]) == 0


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page, scripts):
    prose = re.sub(r"^ *```.*?^ *```$|`[^`\n]*`", "", read(page), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(#[^)]*|)\)", prose):
        linked = (ROOT / page).parent / path if path else ROOT / page
        assert linked.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert list(map(scripts("page_parts").anchor, titles)).count(anchor) == 1, anchor


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


@pytest.mark.parametrize("name", ["api.md", "support.md"])
def test_a_generated_page_is_fresh(name, scripts):
    fresh = read(f"docs/{name}") == scripts("make_docs").text(name)
    assert fresh, f"docs/{name} is stale: run `make docs`"


def test_the_reference_has_every_public_name():
    reference = read("docs/api.md")
    assert [name for name in cm.__all__ if not re.search(rf"cm\.{name}\b", reference)] == []


def test_a_public_name_without_a_docstring_is_refused(scripts, monkeypatch):
    reference = scripts("api_reference")
    monkeypatch.setattr(cm.sqrt, "__doc__", None)
    with pytest.raises(reference.Undocumented, match=r"cm\.sqrt is public and has no docstring"):
        list(reference.page())


def test_a_row_of_the_support_page_claims_only_pairs_of_types_that_exist(scripts):
    """Rows are merged, and any A of a row must go with any B of it."""
    tables = scripts("support_tables")
    for name in ("sm_120a", "gfx950", "gfx1100", "spirv-nvidia"):
        specs = cm.target(name).mma
        claimed = {
            (a, b, acc.partition(",")[0], shape)
            for firsts, seconds, acc, shapes, *_ in tables.instruction_rows(
                {name: [(spec, False) for spec in specs]}
            )
            for a in firsts.split(", ")
            for b in seconds.split(", ")
            for shape in shapes.split(", ")
        }
        assert claimed == {tuple(map(str, (x.a, x.b, x.acc, x.shape))) for x in specs}

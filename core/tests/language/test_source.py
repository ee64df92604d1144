"""Kernels that are not in a file: in a notebook, on the command line and at the prompt."""

import os
import subprocess
import sys

import numpy as np
import pytest

import coopmat as cm

PROGRAM = """import numpy as np, coopmat as cm
@cm.kernel
def double(x):
    if cm.thread_id() == 0:
        x[0] *= 2

x = np.full(1, 21.0)
double.launch(x, device="sim:generic")
print("got", x[0])
"""
NO_SOURCE = "cannot read the source of the kernel"


def python(*arguments, typed=None):
    done = subprocess.run([sys.executable, *arguments], input=typed, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_kernel_works_on_the_command_line():
    assert python("-c", PROGRAM, "an argument") == "got 42.0\n"


def test_the_command_line_is_not_taken_for_the_source_of_an_exec():
    other = PROGRAM.replace("*= 2", "*= 3")

    assert NO_SOURCE in python("-c", f"{PROGRAM}exec({other!r})").partition("got 42.0\n")[2]


def test_at_the_prompt_a_kernel_works_where_python_keeps_its_source():
    expected = "got 42.0" if sys.version_info >= (3, 13) else NO_SOURCE

    assert expected in python("-i", typed=PROGRAM)


def test_a_kernel_without_source_says_so():
    names = {}
    exec("def ghost(out):\n    out[0] = 1", names)
    out = np.zeros(1, np.float32)

    with pytest.raises(cm.KernelError, match=f"{NO_SOURCE} ghost"):
        cm.kernel(names["ghost"]).launch(out, device="sim:generic")
    assert out[0] == 0


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs a cell in IPython, and gives its value."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    settings = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell(config=settings)

    def run(text):
        outcome = shell.run_cell(text, store_history=True)
        outcome.raise_error()
        return outcome.result

    run.shell = shell
    run("import numpy as np, coopmat as cm\nSCALE = 2")
    run(
        "def result():\n    x = np.full(1, 5.0)\n    apply.launch(x, device='cpu')\n    return x[0]"
    )
    yield run
    shell.cleanup()


KERNEL = "@cm.kernel\ndef apply(x):\n    x[0] = helper(x[0])"


def test_a_notebook_sees_each_redefinition(cell):
    cell("def helper(v):\n    return v * SCALE if v > 0 else 0")
    cell(f"\n\n%pwd\n{KERNEL}")
    assert cell("result()") == 10
    cell("SCALE = 3")
    assert cell("result()") == 15
    cell("def helper(v):\n    return v + SCALE if v > 0 else 0")
    assert cell("result()") == 8
    cell(KERNEL + " + 100")
    assert cell("result()") == 108


def test_an_error_in_a_notebook_shows_the_line_of_its_cell(cell):
    cell("%pwd\ndef helper(v):\n    return [1, 2][v]")
    cell(KERNEL)

    with pytest.raises(cm.KernelError, match=r":3: return \[1, 2\]\[v\]"):
        cell("result()")


def test_a_cell_that_a_debugger_has_written_to_a_file_still_works(cell, tmp_path, monkeypatch):
    text, file = f"import math\n{KERNEL.replace('helper', 'math.fabs')} + 1", tmp_path / "cell.py"
    file.write_text(text)
    os.utime(file, (2**32, 2**32))
    with monkeypatch.context() as patch:
        patch.setattr(cell.shell.compile, "get_code_name", lambda *_: str(file))
        cell(text)

    assert cell("result()") == 6

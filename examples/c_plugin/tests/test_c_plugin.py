import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing


@pytest.fixture
def device(need):
    need(shutil.which("cc"), "a C compiler")
    return cm.device("c")


def test_the_whole_plugin_is_under_400_lines():
    folder = Path(__file__).parent.parent
    files = [folder / "pyproject.toml", *folder.glob("coopmat_c_plugin/*.py")]
    assert sum(len(file.read_text().splitlines()) for file in files) < 400


def test_matmul_runs_on_a_plugin_that_knows_nothing_of_it(device):
    a, b, _ = testing.exact_inputs(19, 11, 13, cm.i8)
    testing.assert_matmul_equal(cm.matmul(a, b, device=device), a, b)


def test_what_a_kernel_prints_stays_text(device, capfd):
    @cm.kernel
    def say(x: cm.Tensor):
        if cm.thread_id() == 0:
            print('%n"); */ é', x[0], cm.thread_id() - 3)

    say.launch(np.array([1.00390625], "f4"), device=device)
    assert capfd.readouterr().out == '%n"); */ é 1.00390625 -3\n'


def test_a_barrier_does_not_wait_for_threads_that_have_returned(device):
    @cm.kernel
    def reverse(x: cm.Tensor):
        i = cm.thread_id()
        if i >= len(x):
            return
        other = x[len(x) - 1 - i]
        cm.barrier()
        x[i] = other

    x = np.arange(11, dtype=np.int32)
    reverse.launch(x, warps=3, device=device)
    assert x.tolist() == list(range(11))[::-1]


@pytest.mark.slow
def test_it_passes_the_quick_level(device):
    command = [sys.executable, "-m", "coopmat.cli", "conform", "--device", device.name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]

import concurrent.futures
import os
import subprocess
import sys

import numpy as np
import pytest

import coopmat as cm
from coopmat.runtime import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once(folder):
    assert cache.cached(["key"], lambda: ({"n": 1}, b"a\nb")) == ({"n": 1}, b"a\nb")
    assert cache.cached(["key"], lambda: ({}, b"other")) == ({"n": 1}, b"a\nb")
    assert cache.cached(["k", "ey"], lambda: ({}, b"other")) == ({}, b"other")


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"!"]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.cached(["key"], lambda: (1, b"first"))
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))

    assert cache.cached(["key"], lambda: (2, b"second")) == (2, b"second")
    assert cache.cached(["key"], lambda: (3, b"third")) == (2, b"second")


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")

    assert cache.cached(["key"], lambda: (1, b"built")) == (1, b"built")


SCRIPT = """
import numpy as np, coopmat as cm
a = np.ones((20, 20), np.float32)
assert (cm.matmul(a, a, device="cpu") == 20).all()
print("_lowered" in vars(cm.matmul.compile(a, a, target="host")))
"""


def test_processes_share_the_cache_and_a_later_one_compiles_nothing(folder):
    def start():
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True, env=os.environ
        )

    together = [process.communicate()[0].strip() for process in [start(), start(), start()]]

    assert "True" in together and set(together) <= {"True", "False"}
    assert start().communicate()[0].strip() == "False"
    assert len(list(folder.iterdir())) == 2  # the source and the binary


def test_threads_compile_and_launch_side_by_side(folder, device):
    @cm.kernel
    def scale(x: cm.Tensor, by: cm.Const):
        if cm.thread_id() == 0:
            x[cm.block_id()] *= by

    def work(by):
        x = np.ones(50, np.float32)
        scale.launch(x, by % 3, grid=50, device=device)
        return set(x)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == [{by % 3} for by in range(24)]

import concurrent.futures
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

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


@contextlib.contextmanager
def read_only(place):
    place.chmod(0o555)
    root = os.geteuid() == 0  # whom no permission stops
    if root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if root:
            os.seteuid(0)
        place.chmod(0o700)


def test_a_read_only_folder_still_serves_its_entries(monkeypatch):
    with tempfile.TemporaryDirectory() as place:
        monkeypatch.setenv("COOPMAT_CACHE_DIR", place)
        cache.cached(["old"], lambda: (1, b"stored"))
        (entry,) = Path(place).iterdir()
        entry.chmod(0o444)

        with read_only(Path(place)):
            assert cache.cached(["old"], lambda: (2, b"built")) == (1, b"stored")
            assert cache.cached(["new"], lambda: (2, b"built")) == (2, b"built")

        assert list(Path(place).iterdir()) == [entry]


def test_a_full_disk_costs_only_time_and_leaves_no_part_behind(folder):
    cache.cached(["old"], lambda: (1, b"stored"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        built = cache.cached(["new"], lambda: (2, bytes(1000)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert built == (2, bytes(1000))
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_ctrl_c_while_writing_leaves_no_part_behind(folder, monkeypatch, step):
    monkeypatch.setattr(Path, step, mock.Mock(side_effect=KeyboardInterrupt))

    with pytest.raises(KeyboardInterrupt):
        cache.cached(["key"], lambda: (1, b"first"))

    assert not list(folder.iterdir())


def fill(count, size=9000):
    for i in range(count):
        cache.cached([str(i)], lambda: (None, bytes(size)))
        yield


def test_the_cache_stays_within_its_size_and_keeps_what_is_in_use(folder, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_MB", "1")
    cache.cached(["in use"], lambda: (1, b""))

    sizes = []
    for _ in fill(250):
        assert cache.cached(["in use"], lambda: (2, b""))[0] == 1
        sizes.append(sum(path.stat().st_size for path in folder.iterdir()))

    assert max(sizes) <= 10**6 and sizes[-1] > 10**6 // 2


def test_pruning_removes_only_what_the_cache_wrote(folder, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_MB", "1")
    (folder / f"{'b' * 64}.coopmat").mkdir(parents=True)
    names = ["notes.txt", "a" * 64, f"{'a' * 64}.coopmat", "video.part", f"{'b' * 64}.coopmat/x"]
    being_written, abandoned = (folder / f"{'c' * 64}.coopmat.{x * 16}.part" for x in "01")
    for path in (*(folder / name for name in names), abandoned):
        path.write_text("not an entry")
        os.utime(path, (0, 0))
    being_written.touch()

    list(fill(10, size=200_000))

    assert all((folder / name).read_text() == "not an entry" for name in names)
    assert being_written.exists() and not abandoned.exists()
    assert sum(path.stat().st_size > 200_000 for path in folder.iterdir()) == 3


def test_a_size_of_zero_stores_nothing_and_a_wrong_one_is_refused(folder, monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_MB", "0")
    assert cache.cached(["key"], lambda: (1, b"built")) == (1, b"built")
    assert not folder.exists()

    monkeypatch.setenv("COOPMAT_CACHE_MB", "1GB")
    with pytest.raises(cm.ArgumentError, match="whole number of megabytes"):
        cache.cached(["key"], lambda: (1, b"built"))


PROGRAM = """
import sys, numpy as np, coopmat as cm
SIZE = {size}

def changed(x):
    return x {operator} SIZE

@cm.kernel
def apply(x: cm.Tensor):
    if cm.thread_id() == 0:
        x[0] = changed(x[0]) + cm.warp_size()

x = np.full(1, 3, np.int32)
apply.launch(x, device=sys.argv[1])
print(x[0])
"""


def start(program, device="cpu"):
    return subprocess.Popen([sys.executable, program, device], stdout=subprocess.PIPE)


def result(process):
    return int(process.communicate()[0])


def written(folder):
    """An entry that is written again is a new file."""
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


def test_a_new_process_hits_the_cache_unless_a_constant_helper_or_target_changed(folder, tmp_path):
    def run(size, operator, device="cpu"):
        program = tmp_path / "program.py"
        program.write_text(PROGRAM.format(size=size, operator=operator))
        return result(start(program, device))

    assert run(128, "+") == 132
    first = written(folder)
    assert run(128, "+") == 132 and written(folder) == first
    assert run(256, "+") == 260
    assert run(256, "*") == 769
    assert run(256, "*", "emu:sm_80") == 800


def test_processes_fill_one_cache_together_and_mend_a_truncated_entry(folder, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM.format(size=128, operator="+"))

    assert list(map(result, [start(program) for _ in range(4)])) == [132] * 4
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    assert {path.suffix for path in whole} == {".coopmat"}
    for path, content in whole.items():
        path.write_bytes(content[: len(content) // 2])

    assert result(start(program)) == 132
    assert {path: path.read_bytes() for path in folder.iterdir()} == whole


def test_views_of_one_shape_do_not_share_a_kernel_or_a_plan(device):
    a, b, c, d = np.random.default_rng(0).integers(-4, 5, (4, 16, 16)).astype(np.float32)

    for left in (a, b.T, c.T, a):
        np.testing.assert_array_equal(cm.matmul(left, d, device=device), left @ d)
        np.testing.assert_array_equal(cm.matmul(d, left, device=device), d @ left)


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

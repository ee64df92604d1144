import json
from types import SimpleNamespace

import pytest

import coopmat as cm
from coopmat.cli import demo

SMALL = ("demo", "--device", "sim:generic", "--size", 16)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(demo, "_SECONDS", 0)
    monkeypatch.setattr(demo, "_SETTLE", 0)


def test_core_alone_runs_it_on_the_simulator(installed):
    done = installed()("demo")
    assert (done.code, done.err) == (0, "")
    for text in ("on sim:generic", "passed", "NumPy", "mma.16x16x16.f16.f16.f32"):
        assert text in done.out


@pytest.mark.parametrize("dtype", ["f16", "tf32", "f64", "e4m3", "i8", "u8", "i32"])
def test_it_checks_the_result_and_names_each_target_s_instruction(coopmat, dtype):
    done = coopmat(*SMALL, "--dtype", dtype, "--json")
    data = json.loads(done.out)
    assert (done.code, data["failure"]) == (0, None)
    assert data["largest_error"] <= data["bound"]
    assert data["instructions_for"] == dtype
    assert set(data["instructions"]) == {target.name for target in cm.targets()}


def test_a_wrong_result_fails(coopmat, monkeypatch):
    right = cm.matmul
    monkeypatch.setattr(cm, "matmul", lambda a, b, **options: right(b, a, **options))
    done = coopmat(*SMALL)
    assert done.code == 1
    assert "is wrong" in done.err
    assert "passed" not in done.out


def test_a_gpu_comes_before_the_cpu_and_the_cpu_before_imitations():
    best_first = [
        SimpleNamespace(name=name, evidence=evidence)
        for name, evidence in [
            ("any:0", "hardware"),
            ("cpu", "hardware"),
            ("any:1", "software driver"),
            ("sim:generic", "simulated"),
        ]
    ]
    assert list(map(demo._rank, best_first)) == [0, 1, 2, 3]


@pytest.mark.parametrize("option", [("--dtype", "f17"), ("--dtype", "bool"), ("--device", "tpu")])
def test_a_wrong_option_is_one_message(coopmat, option):
    done = coopmat(*SMALL, *option)
    assert (done.code, done.out) == (1, "")
    assert option[1] in done.err

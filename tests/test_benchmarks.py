import dataclasses
import functools
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import coopmat as cm
from benchmarks import contenders, plot, running, timing
from benchmarks.cases import Case, Inputs, cases
from benchmarks.contenders import OURS, Ready
from benchmarks.sweep import measuring
from benchmarks.sweep.products import Product

ROOT = Path(__file__).parent.parent
SMALL = Case("small", cm.f32, 20, 24, 28)
KINDS = [
    Case("batched", cm.bf16, 17, 24, 40, batch=(2,)),
    Case("b.T", cm.i8, 20, 24, 40, transposed="b"),
    Case("a.T", cm.f64, 20, 24, 40, transposed="a"),
    Case("epilogue", cm.f16, 20, 24, 40, epilogue=True),
]


def python(*arguments, **environment):
    command, env = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def benchmarks(*arguments, **environment):
    return python("-m", "benchmarks", *arguments, **environment)


def measure(case, lineup):
    return running.measure(case, lineup, cm.target("host"), rounds=1)


def test_the_cases_cover_every_type_at_both_sizes():
    names = {str(case) for case in cases(on_gpu=False)}
    for dtype in ("f32", "f16", "bf16", "i8", "f64"):
        assert {f"square {dtype} {n}x{n}x{n}" for n in (1024, 2048)} <= names


@pytest.mark.parametrize("case", KINDS, ids=str)
def test_each_kind_of_case_is_checked_and_timed(case):
    ours = functools.partial(contenders.ours, cm.device("cpu"))
    row = measure(case, {OURS: ours, "numpy": contenders.numpy})
    assert row["failures"] == {}
    assert set(row["figures"]) == ({OURS, "numpy"} if case.dtype is cm.f64 else {OURS})


def test_inputs_have_the_layout_and_the_clamping_that_the_case_names():
    inputs = Inputs(dataclasses.replace(SMALL, transposed="b", epilogue=True), exact=True)
    assert inputs.a.flags.c_contiguous
    assert inputs.b.flags.f_contiguous
    assert 0.2 < np.mean(inputs.expected == 0) < 0.8


def skips_a_product(inputs):
    return Ready(lambda: None, lambda: None, lambda: inputs.a[:, 1:] @ inputs.b[1:])


def rounds_its_inputs(inputs):
    a, b = (x.astype(np.float16).astype(np.float32) for x in (inputs.a, inputs.b))
    return Ready(lambda: None, lambda: None, lambda: a @ b)


@pytest.mark.parametrize("wrong", [skips_a_product, rounds_its_inputs])
def test_a_wrong_result_is_reported_and_not_timed(wrong):
    row = measure(SMALL, {OURS: wrong, "numpy": contenders.numpy})
    assert "cells are wrong" in row["failures"][OURS]
    assert list(row["figures"]) == ["numpy"]
    assert row["ratio"] is None


@pytest.mark.parametrize(("very_slow", "count"), [(100, 2), (0, 0)])
def test_a_slow_peer_is_called_only_to_be_checked_and_a_hopeless_one_never(
    monkeypatch, very_slow, count
):
    monkeypatch.setattr(timing, "SLOW", 0)
    monkeypatch.setattr(timing, "VERY_SLOW", very_slow)
    calls = []

    def counted(inputs):
        ready = contenders.numpy(inputs)
        return dataclasses.replace(ready, call=lambda: calls.append((inputs.case, ready.call())))

    row = measure(SMALL, {"peer": counted})
    assert [x["samples"] for x in row["figures"].values()] == ([1] if count else [])
    assert [case for case, _ in calls].count(SMALL) == count


def test_contenders_take_turns_at_going_first(monkeypatch):
    order = []
    monkeypatch.setattr(timing, "_turn", lambda ready, _: [order.append(ready)])
    timing.interleaved({name: name for name in "abc"}, rounds=3)
    assert "".join(order) == "abcbcacab"


def test_settling_outlasts_a_thread_that_spins(monkeypatch):
    used = iter([0, 0.01, 0.01, 0.02, 0.02, 0.02])
    monkeypatch.setattr(time, "process_time", lambda: next(used))
    timing.settle()
    assert next(used, None) is None


def test_a_run_gives_everyone_the_same_threads_and_numpy_its_own_kernel():
    held = {"COOPMAT_THREADS": "1", "OPENBLAS_CORETYPE": "Nehalem"}
    done = benchmarks("--device", "cpu", "--only", "launch", "--quick", "--json", **held)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results["threads"] == 1
    assert all(" 1 threads" in blas and "Nehalem" not in blas for blas in results["blas"])
    (row,) = results["cases"]
    assert {OURS, "numpy"} <= set(row["figures"])
    assert row["ratio"] > 0


def test_compile_figures_need_no_device(need):
    need(importlib.util.find_spec("nvidia"), "ptxas")
    done = benchmarks("--target", "sm_80", "--quick", "--json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["cases"]
    assert row["case"] == "square f16 4096x4096x4096"
    assert row["registers"] > 0
    assert row["loop_instructions"] > row["matrix_instructions"] > 0


@pytest.mark.parametrize("option", ["--device", "--target", "--only"])
def test_an_unknown_name_is_one_message(option):
    done = benchmarks(option, "nothing")
    assert done.returncode == 1
    assert "'nothing'" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_torch_is_right_on_each_kind_of_case(need):
    need(importlib.util.find_spec("torch"), "torch")
    peer = functools.partial(contenders.on_tensors, contenders.torch_call, "cpu")
    for case in KINDS:
        row = measure(case, {"torch": peer})
        assert list(row["figures"]) == ["torch"], row["failures"]


@pytest.mark.slow
def test_the_triton_peer_is_right_in_triton_s_interpreter(need):
    need(importlib.util.find_spec("triton") and importlib.util.find_spec("torch"), "triton")
    script = """if True:
        import functools, coopmat as cm
        from benchmarks import contenders, triton_matmul as peer
        from benchmarks.cases import Case, Inputs
        multiply = functools.partial(
            peer.multiply, kernel=peer.product, rows=16, cols=16, depth_bytes=128
        )
        for case in (
            Case("", cm.f16, 150, 40, 70, transposed="a", epilogue=True),
            Case("", cm.i8, 17, 40, 130, transposed="b"),
            Case("", cm.f64, 17, 33, 20, batch=(2,)),
        ):
            inputs = Inputs(case, exact=True)
            ready = contenders.on_tensors(lambda *x: lambda: multiply(*x), "cpu", inputs)
            ready.call()
            inputs.check(ready.result(), None)
    """
    done = python("-c", script, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "emu:sm_80"])
def test_a_quick_run_passes_its_checks(device):
    done = benchmarks("--device", device, "--quick", "--json")
    assert done.returncode == 0, done.stderr
    assert all(OURS in row["figures"] for row in json.loads(done.stdout)["cases"])


def test_a_seed_fixes_a_sweep_which_meets_every_kind_of_case():
    names = [str(case) for case in measuring.drawn(400, seed=1)]
    assert names[:50] == [str(case) for case in measuring.drawn(50, seed=1)]
    assert names[:50] != [str(case) for case in measuring.drawn(50, seed=2)]
    words = {word for name in names for word in name.split()}
    expected = """c epilogue mxfp4 nvfp4 mxfp8 attention causal mask bias decode quantize dequantize
        f32 f64 f16 bf16 i8 numpy torch out a.T b.T b[::2] tiny thin vector batched long model"""
    assert set(expected.split()) <= words


@pytest.mark.slow
def test_a_sweep_checks_its_results_and_puts_the_worst_first(need):
    need(importlib.util.find_spec("torchao"), "torchao")
    done = benchmarks("--device", "cpu", "--sweep", "6", "--seed", "3", "--threads", "1", "--json")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    ratios = [row["ratio"] for row in results["cases"]]
    assert (results["threads"], len(ratios), ratios) == (1, 6, sorted(ratios))


@pytest.mark.slow
def test_a_sweep_reports_a_wrong_product(need, monkeypatch):
    need(importlib.util.find_spec("torch"), "torch")
    monkeypatch.setattr(cm, "matmul", lambda a, b, **_: a[:, 1:] @ b[1:])
    row = measuring.measure(Product("small", cm.f32, 1, 5, 6, 700), cm.device("cpu"))
    assert "cells are wrong" in row["failures"][OURS]


def test_the_plot_puts_a_faster_case_further_right_and_keeps_names_as_text():
    rows = [{"case": name, "ratio": x} for name, x in (("<a>", 0.5), ("b", 2), ("c", None))]
    drawing = ElementTree.fromstring(plot.svg([{"threads": 2, "cases": rows}]))
    dots = {x[0].text: float(x.get("cx")) for x in drawing.findall("{*}circle") if len(x)}
    assert list(dots) == ["<a>: 0.50", "b: 2.00"]
    assert dots["<a>: 0.50"] < dots["b: 2.00"]

"""What a kernel reads from outside itself may change between launches."""

import functools
import gc
import importlib
import sys
import types
import weakref

import numpy as np
import pytest

import coopmat as cm

SCALE = 128
settings = types.SimpleNamespace(offsets=[1, 2])


def helper(x):
    return x + 1


@cm.kernel
def uses_globals(out: cm.Tensor):
    out[0] = helper(SCALE) + settings.offsets[1]


def run(kernel, *args):
    out = np.zeros(1, np.float32)
    kernel.launch(out, *args, device="sim:generic-1")
    return out[0]


def test_a_changed_global_function_or_attribute_is_seen(monkeypatch):
    assert run(uses_globals) == 131
    monkeypatch.setitem(globals(), "SCALE", 256)
    assert run(uses_globals) == 259
    monkeypatch.setitem(globals(), "helper", lambda x: -x)
    assert run(uses_globals) == -254
    monkeypatch.setattr(settings, "offsets", [1, 2])
    settings.offsets[1] = 6
    assert run(uses_globals) == -250


@cm.kernel
def calls(out: cm.Tensor, function: cm.Const):
    out[0] = function(cm.thread_id())


def test_captured_arrays_are_arguments_and_are_not_kept():
    def reader(table):
        return lambda i: table[i]

    first, second = np.array([3, 0], np.float32), np.array([4, 0, 0], np.float32)
    assert [run(calls, reader(table)) for table in (first, second)] == [3, 4]
    out = np.zeros(1, np.float32)
    assert calls.compile(out, reader(first), target="generic") is calls.compile(
        out, reader(second), target="generic"
    )

    alive = weakref.ref(first)
    del first
    gc.collect()
    assert alive() is None


def test_every_kind_of_callable_is_followed():
    class Layer:
        def __init__(self, bias):
            self.bias = bias

        def __call__(self, i):
            return self.bias[i] if i < 1 else 0

    def scaled(i, table, factor=1):
        return table[i] * factor

    table = np.array([5, 0], np.float32)
    layer = Layer(table)
    sourceless = eval("lambda i: table[i] + 1", {"table": table})
    for function, value in [
        (layer, 5),
        (layer.__call__, 5),
        (functools.partial(scaled, table=table, factor=2), 10),
        (functools.partial(scaled, table=table, factor=3), 15),
        (lambda i, table=table: table[i], 5),
        (sourceless, 6),
    ]:
        assert run(calls, function) == value
    layer.bias = np.array([9, 0], np.float32)
    assert run(calls, layer) == 9


def test_constants_that_compare_equal_but_differ_are_kept_apart():
    @cm.kernel
    def divide(out: cm.Tensor, by: cm.Const):
        out[0] = (out[0] + 1) / by

    assert [run(divide, by) for by in (0.0, -0.0)] == [np.inf, -np.inf]


def test_two_lambdas_on_a_line_are_told_apart():
    one, two = (lambda i: 1 if i == 0 else 0), (lambda i: 2 if i == 0 else 0)
    assert (run(calls, one), run(calls, two)) == (1, 2)


def test_a_helper_whose_file_was_edited_runs_as_it_was_imported(tmp_path, monkeypatch):
    path = tmp_path / "edited_helper.py"
    path.write_text("def helper(i):\n    return i + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_helper")
    del sys.modules["edited_helper"]
    path.write_text("def helper(i):\n    return i + 200\n")

    assert run(calls, module.helper) == 1


def test_a_captured_f64_array_makes_python_floats_f64():
    table, out = np.array([1.0, 0.0]), np.zeros(1, np.float32)

    @cm.kernel
    def residue(out: cm.Tensor, tiny: float):
        out[0] = (table[0] + tiny) - 1.25

    residue.launch(out, 0.25 + 2.0**-40, device="sim:generic-1")
    assert out[0] == pytest.approx(2.0**-40)
    assert out[0] != 0

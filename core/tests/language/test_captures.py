"""What a kernel reads from outside itself may change between launches."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import itertools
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


def test_methods_of_two_of_our_own_objects_are_told_apart():
    @cm.kernel
    def rows(out: cm.Tensor, of: cm.Const):
        out[0] = of(cm.Role.A)[0]

    assert [run(rows, cm.Shape(m, 1, 1).of) for m in (4, 8)] == [4, 8]


@pytest.mark.parametrize(
    "use",
    [
        lambda f: sum(map(f, [1])),
        lambda f: functools.reduce(lambda total, x: total + f(x), [1], 0),
        lambda f: sum(itertools.starmap(functools.partial(f), [(1,)])),
        lambda f: min([1, 2], key=functools.partial(distance, f)),
    ],
    ids=["map", "reduce", "starmap", "key"],
)
def test_a_function_that_python_itself_calls_is_followed(use):
    def times(factor):
        return lambda x: x * factor

    assert [run(applies, use, times(factor)) for factor in (1, 2)] == [1, 2]


def distance(f, x):
    return abs(f(1) - x)


@cm.kernel
def applies(out: cm.Tensor, use: cm.Const, subject: cm.Const):
    out[0] = use(subject)


@dataclasses.dataclass
class Sizes:
    values: list

    def __iter__(self):
        return iter(self.values)

    def __bool__(self):
        return self.values[0] > 1


def in_plain_python(sizes):
    with contextlib.suppress(IndexError):
        return sizes.values[0]


@pytest.mark.parametrize(
    "use",
    [
        lambda sizes: getattr(sizes, "values", None)[0],
        lambda sizes: vars(sizes)["values"][0],
        lambda sizes: dataclasses.astuple(sizes)[0][0],
        lambda sizes: sum(sizes),
        lambda sizes: max(x for x in sizes),
        lambda sizes: [*sizes].pop(),
        lambda sizes: 2 if sizes else 1,
        lambda sizes: 1 if 1 in sizes else 2,
        in_plain_python,
    ],
    ids=["getattr", "vars", "astuple", "sum", "for", "star", "if", "in", "with"],
)
def test_an_object_is_watched_however_it_is_read(use):
    sizes, out = Sizes([1]), np.zeros(1, np.float32)
    assert run(applies, use, sizes) == 1
    first, again = (applies.compile(out, use, sizes, target="generic-1") for _ in range(2))
    assert first is again

    sizes.values[0] = 2

    assert run(applies, use, sizes) == 2


def test_an_object_that_a_kernel_has_read_is_not_kept():
    class Layer:
        def __init__(self):
            self.bias = np.ones(2, np.float32)

        def __call__(self, i):
            return self.bias[i]

    layer = Layer()
    alive = weakref.ref(layer.bias)
    for function in [layer, layer.__call__] * 4:
        calls.launch(np.zeros(1, np.float32), function)

    del layer, function
    gc.collect()

    assert alive() is None


def test_a_setting_that_plain_python_reads_from_a_module_is_watched():
    config = types.ModuleType("config")

    def setting(_):
        with contextlib.suppress(AttributeError):
            return config.size

    assert [run(applies, setting, 0) for config.size in (1, 2)] == [1, 2]


def test_an_epilogue_object_may_change_what_it_does_not_read():
    class Layer:
        steps = 0

        def __call__(self, x):
            return x + 1

    @cm.kernel
    def finish(out: cm.Tensor, layer: cm.Const):
        if layer is not None:
            cm.store(out, cm.Fragment.load(cm.Role.ACC, cm.Shape(1, 1, 1), out), layer)

    out, layer = cm.TensorSpec((1, 1), cm.f32), Layer()
    first = finish.compile(out, layer, target="generic")
    layer.steps = 1

    assert finish.compile(out, layer, target="generic") is first

"""When shortcuts are written, and what becomes of them when their owner is copied."""

import copy
import pickle

import numpy as np
import pytest

import coopmat as cm
from coopmat.runtime.shortcuts import table


def writing(settings):
    @cm.kernel
    def write(out: cm.Tensor):
        out[0] = 2 if settings["mode"] == "fast" else 1

    return write


def test_a_call_that_settles_after_many_changes_gets_a_shortcut(way, way_of, monkeypatch):
    monkeypatch.setattr(table, "_MOST_FOR_A_KEY", 2)
    monkeypatch.setattr(table, "_PAUSE", 5)
    settings, out = {}, np.zeros(1)
    write = writing(settings)
    for settings["mode"] in "abc":
        write.launch(out)
    settings["mode"] = "fast"

    ways = [way_of(write.launch, out)[0] for _ in range(8)]

    assert ways[:6] == ["long"] * 6 and ways[-1] == way and out[0] == 2


def test_a_constant_without_a_hash_stays_in_python(way_of):
    class Caseless(str):
        __hash__ = None

        def __eq__(self, other):
            return self.lower() == other.lower()

    write, out = writing({"mode": Caseless("FAST")}), np.zeros(1)

    ways = [way_of(write.launch, out)[0] for _ in range(8)]

    assert ways[-1] == "python" and out[0] == 2


def test_a_tuned_kernel_refuses_too_many_arguments_every_time():
    tuned, out = cm.autotune(writing({"mode": ""}), {"warps": [1]}, quiet=True), np.zeros(1)
    tuned.launch(out)

    for _ in range(3):
        with pytest.raises(cm.ArgumentError, match="too many"):
            tuned.launch(out, out)


def test_a_copy_of_a_tuned_call_makes_shortcuts_of_its_own(way, way_of):
    a = np.ones((3, 3), np.float32)
    tuned = cm.autotune(cm.matmul, [cm.Schedule(cm.Shape(16, 16, 16), 1)], quiet=True)
    for _ in range(5):
        tuned(a, a)

    for twin in (copy.deepcopy(tuned), pickle.loads(pickle.dumps(tuned))):
        went, result = [way_of(twin, a[:2], a) for _ in range(5)][-1]
        assert went == way and (result == 3).all()


def test_what_holds_a_kernel_that_has_run_can_be_copied():
    tuned, out = cm.autotune(writing({"mode": "fast"}), {"warps": [1]}, quiet=True), np.zeros(1)
    for _ in range(5):
        tuned.launch(np.zeros(1))

    copy.deepcopy(tuned).launch(out)

    assert out[0] == 2

import contextlib
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coopmat as cm
from coopmat import ir
from coopmat.compiler.lowering import lower
from coopmat.plugin import backend
from coopmat.sim.interpreter import simulate
from coopmat.sim.memory import Region


def example(target="generic"):
    a, bias = cm.TensorSpec((40, 40), cm.f16), cm.TensorSpec((40,), cm.f32)
    return cm.matmul.compile(
        a, a, target=target, epilogue=lambda x, i, j: x * -0.0 + bias[j] if x > 0 else np.nan
    )


@pytest.mark.parametrize("form", ["ir", "lowered"])
@pytest.mark.parametrize("target", ["generic", "sm_80", "sm_80+wmma", "host"])
def test_json_gives_back_the_same_kernel(form, target):
    kernel = getattr(example(target), form)

    again = ir.Kernel.from_json(kernel.to_json())

    assert again == kernel
    assert (str(again), again.digest()) == (str(kernel), kernel.digest())


def test_a_kernel_stored_in_format_1_still_opens_and_runs():
    """The file is never regenerated: it stands for what users have stored."""
    kernel = ir.Kernel.from_json(Path(__file__).with_name("format_1.json").read_bytes())
    a, out = np.arange(256, dtype=np.float32).reshape(16, 16) % 7, np.zeros((16, 16), np.float32)
    arguments = [
        x
        for array in (a, out)
        for x in (Region.at("array", array.ctypes.data, array.nbytes), 16, 16, 16)
    ]

    simulate(lower(kernel, backend("generic")).kernel, backend("generic"), arguments, (1, 1, 1))

    np.testing.assert_array_equal(out, a @ a + 1)


def test_the_hash_is_the_same_in_another_process_and_follows_the_code():
    script = "import coopmat as cm; a = cm.TensorSpec((9, 9), cm.f32)\n"
    script += "print(cm.matmul.compile(a, a, target='generic').ir.digest())"
    other = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    a = cm.TensorSpec((9, 9), cm.f32)

    assert cm.matmul.compile(a, a, target="generic").ir.digest() == other.stdout.strip()
    assert cm.matmul.compile(a, a, target="generic", alpha=2).ir.digest() != other.stdout.strip()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not IR"),
        ("[" * 100_000, "not IR"),
        (json.dumps({"version": 2}), "version"),
    ],
    ids=["empty", "deep", "newer"],
)
def test_what_is_not_ir_is_refused(text, cause):
    with pytest.raises(cm.KernelError, match=cause):
        ir.Kernel.from_json(text)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@settings(max_examples=150)
@given(st.data())
def test_damaged_json_opens_or_is_refused_but_never_crashes(data):
    document = json.loads(example().ir.to_json())
    every = list(places(document))
    node, key = every[data.draw(st.integers(0, len(every) - 1))]
    node[key] = data.draw(
        st.sampled_from([None, -1, 0, 7, 2**70, "f32", "bool", "pick", "x", [], {}])
    )

    with contextlib.suppress(cm.KernelError):
        assert str(ir.Kernel.from_json(json.dumps(document))).startswith("kernel")


X, Y = ir.Value(1, cm.i32), ir.Value(2, cm.f32)
ONE = ir.const(1, cm.i32)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ([ir.ops.Compute(X, "add", (X, ONE))], "not defined"),
        ([ir.ops.Position(X, "thread_id"), ir.ops.Position(X, "block_id")], "defined twice"),
        ([ir.ops.Compute(Y, "add", (ONE, ONE))], "do not fit"),
        ([ir.ops.Compute(X, "sqrt", (ONE,))], "do not fit"),
        ([ir.ops.Jump("break")], "not in a loop"),
        ([ir.ops.Loop((ir.ops.Position(X, "thread_id"),)), ir.ops.Print((X,))], "not defined"),
    ],
)
def test_the_verifier_refuses(body, cause):
    with pytest.raises(cm.KernelError, match=cause):
        ir.verify(dataclasses.replace(example().ir, params=(), body=tuple(body)))

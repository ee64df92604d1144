"""Each limit that docs/language.md states, at it and past it."""

import numpy as np
import pytest

import coopmat as cm
from coopmat import ir
from coopmat.language import expressions

X = cm.TensorSpec((8,), cm.f32)


def traced(function, *args):
    return cm.kernel(function).compile(X, *args, target="generic").ir


def unrolled(x, n: cm.Const):
    for _ in cm.unroll(n):
        pass


def descend(n):
    return n if n == 1 else descend(n - 1)


def calls(x, n: cm.Const):
    x[0] = descend(n)


def cells(x, n: cm.Const):
    cm.Fragment.empty(cm.Role.ACC, cm.Shape(1, n, 1), cm.f32)


@pytest.mark.parametrize(
    ("function", "limit", "cause"),
    [
        (unrolled, 4096, "unrolled at most 4096 times"),
        (calls, 32, "nested more than 32 deep"),
        (cells, 1 << 20, "at most 1,048,576 cells"),
    ],
)
def test_a_limit_is_where_the_manual_says(function, limit, cause):
    traced(function, limit)

    with pytest.raises(cm.KernelError, match=cause):
        traced(function, limit + 1)


def writes_ops(x):
    for _ in cm.unroll(4096):
        for _ in cm.unroll(4096):
            x[0] += 1


def writes_nothing(x):
    for _ in cm.unroll(4096):
        for _ in cm.unroll(4096):
            pass


def builds_a_list(x):
    x[0] = len([0 for _ in range(4096) for _ in range(4096)])


@pytest.mark.parametrize(
    ("function", "cause"),
    [(writes_ops, "has grown past"), (writes_nothing, "have run"), (builds_a_list, "have run")],
)
def test_a_kernel_that_grows_without_bound_is_stopped(function, cause, monkeypatch):
    monkeypatch.setattr(ir.builder, "MAX_OPS", 2000)
    monkeypatch.setattr(expressions, "MAX_STEPS", 5000)

    with pytest.raises(cm.KernelError, match=cause):
        traced(function)


def ladder(kernel_in, depth):
    rungs = "".join(f"    elif x[0] == {i}: x[1] = {i}\n" for i in range(1, depth))
    return kernel_in(f"def it(x):\n    if x[0] == 0: x[1] = 0\n{rungs}")


@pytest.mark.parametrize("target", ["host", "sm_80", "gfx942", "spirv"])
def test_branches_nest_128_deep(kernel_in, target):
    assert ladder(kernel_in, 128).compile(X, target=target).source

    with pytest.raises(cm.KernelError, match="nested too deeply"):
        ladder(kernel_in, 129).compile(X, target=target)


def test_an_expression_past_pythons_recursion_limit_is_refused(kernel_in):
    kernel = kernel_in("def it(x):\n    x[0] = " + "+".join(["x[1]"] * 700))

    with pytest.raises(cm.KernelError, match="nested too deeply"):
        kernel.compile(X, target="generic")


def test_no_json_is_written_that_could_not_be_read():
    def nested(depth):
        body = (ir.ops.Jump("return"),)
        for _ in range(depth):
            body = (ir.ops.Loop(body),)
        return ir.Kernel("nested", "generic", 32, 1, cm.i32, (), body)

    assert ir.Kernel.from_json(nested(90).to_json()).digest() == nested(90).digest()
    with pytest.raises(cm.KernelError, match="more than 90 deep"):
        nested(91).to_json()


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_a_recursion_that_branches_is_stopped_by_its_calls(monkeypatch):
    def recursive(x, n: cm.Const):
        x[0] = fibonacci(n)

    monkeypatch.setattr(expressions, "MAX_CALLS", 177)
    traced(recursive, 10)

    with pytest.raises(cm.KernelError, match="more than 177 calls"):
        traced(recursive, 30)


@pytest.mark.parametrize("place", ["acc", "accs[1]"])
def test_nested_loops_that_rebind_a_fragment_are_not_traced_exponentially(
    kernel_in, monkeypatch, place
):
    depth, out = 12, np.zeros((1, 1), np.float32)
    loops = "".join(f"{'    ' * level}for _ in range(2):\n" for level in range(1, depth + 1))
    kernel = kernel_in(
        "def it(out):\n    accs = [0, 0]\n"
        f"    {place} = cm.Fragment.full(cm.Role.ACC, cm.Shape(1, 1, 1), 0, cm.f32)\n"
        f"{loops}{'    ' * depth}    {place} = {place} + 1\n    cm.store(out, {place})"
    )
    monkeypatch.setattr(expressions, "MAX_STEPS", 200)

    kernel.launch(out)

    assert out[0, 0] == 2**depth


def test_a_branch_counts_once_for_each_call_that_it_is_in(monkeypatch):
    def nested(x, depth):
        return nested(x, depth - 1) if depth > 1 else 1 if x > 0 else 2

    def branching(x, depth: cm.Const):
        x[0] = nested(x[1], depth)

    monkeypatch.setattr(expressions, "MAX_CALLS", 20)
    traced(branching, 10)

    with pytest.raises(cm.KernelError, match="more than 20 calls"):
        traced(branching, 11)

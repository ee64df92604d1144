"""Python that a kernel cannot hold gives one error, with the user's line, and writes nothing."""

import types

import numpy as np
import pytest

import coopmat as cm

SHAPE = cm.Shape(16, 16, 16)


def try_block(out):
    try:  # here
        out[0, 0] = 1
    finally:
        pass


def list_index(out):
    for i in range(2):
        out[0, i] = [1, 2][i]  # here


def growing_list(out):
    items = []
    for i in range(out.shape[0]):  # here
        items.append(i)


def maybe_unassigned(out):
    if out[0, 0] > 0:
        x = 1
    out[0, 1] = x  # here


def view_chosen_at_run_time(out):
    for _ in range(3):
        out = out[1:]  # here


def live_alias(out):
    acc = other = cm.Fragment.load(cm.Role.ACC, SHAPE, out)
    for _ in range(3):
        acc = acc * 2
    cm.store(out, other)  # here


def changed_fragment_type(out):
    acc = cm.Fragment.load(cm.Role.ACC, SHAPE, out)
    if out[0, 0] > 0:
        acc = cm.cast(acc, cm.f16)
    cm.store(out, acc)  # here


def returns_a_value(out):
    return out[0, 0]  # here


def sometimes_returns(out):
    def helper(x):  # noqa: RET503
        if x > 0:
            return x

    out[0, 0] = helper(out[0, 1])  # here


def endless_recursion(out):
    def helper(x):
        return helper(x) if x > 0 else x  # here

    helper(out[0, 0])


def unknown_name(out):
    out[0, 0] = nowhere  # noqa: F821  # here


def library_call(out):
    out[0, 0] = np.linalg.norm(out[0, 1])  # here


def wrong_role(out):
    acc = cm.Fragment.load(cm.Role.ACC, SHAPE, out)
    cm.execute(acc, acc, acc)  # here


def narrowing_sum(out):
    a, b = (cm.Fragment.load(role, SHAPE, out) for role in (cm.Role.A, cm.Role.B))
    cm.execute(a, b, cm.Fragment.full(cm.Role.ACC, SHAPE, 0, cm.i32))  # here


def writes_a_tile(out):
    for a_tile, _ in cm.pipeline(out, out, tile=SHAPE):
        a_tile[0, 0] = 1  # here


def leaves_a_pipeline(out):
    for _ in cm.pipeline(out, out, tile=SHAPE):
        break  # here


def epilogue_writes(out):
    def epilogue(x):
        out[0, 0] = x  # here
        return x

    cm.store(out, cm.Fragment.load(cm.Role.ACC, SHAPE, out), epilogue)


def unrolls_too_far(out):
    for i in cm.unroll(10**12):  # here
        out[0, 0] = i


def hidden_state(out):
    counts = np.zeros(1)
    for _ in range(len(out)):  # here
        counts[0] += 1


def changed_object(out):
    state = types.SimpleNamespace(items=[0])
    if out[0, 0] > 0:  # here
        state.items[0] = 1


def advancing_iterator(out):
    numbers = iter([1, 2, 3])
    for i in range(3):
        out[0, i] = next(numbers)  # here


def aliased_list(out):
    first = second = [0, 0]
    if out[0, 0] > 0:
        first = [1, 1]
    second[0] = first[0]  # here


def run_time_key(out):
    out[0, 0] = {1: 5}.get(out[0, 1], 0)  # here


def compares_a_tensor(out):
    if out == 0:  # here
        out[0, 0] = 1


def float_index(out):
    out[0.5, 0] = 1  # here


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (try_block, "cannot hold `try`"),
        (list_index, "cm.unroll"),
        (growing_list, "changes size"),
        (maybe_unassigned, "may not have run"),
        (view_chosen_at_run_time, "slice afresh"),
        (live_alias, "shares a fragment"),
        (changed_fragment_type, "fragments of one type"),
        (returns_a_value, "returns nothing"),
        (sometimes_returns, "none on others"),
        (endless_recursion, "nested more than"),
        (unknown_name, "'nowhere' is not defined"),
        (library_call, "run-time f32"),
        (wrong_role, "role A"),
        (narrowing_sum, "cannot be summed in i32"),
        (writes_a_tile, "read-only"),
        (leaves_a_pipeline, "cannot leave"),
        (epilogue_writes, "not write"),
        (unrolls_too_far, "at most 4096"),
        (hidden_state, "ndarray changes inside"),
        (changed_object, "list changes inside"),
        (advancing_iterator, "would advance"),
        (aliased_list, "fragment or list"),
        (run_time_key, "needs a value at compile time"),
        (compares_a_tensor, "as a whole"),
        (float_index, "must be an integer"),
    ],
)
def test_the_error_names_the_cause_and_the_line(function, cause):
    out = np.ones((16, 16), np.float32)

    with pytest.raises(cm.KernelError, match=cause) as caught:
        cm.kernel(function).launch(out, device="sim:generic")

    assert str(caught.value.location).endswith("# here")
    assert (out == 1).all()


def test_the_language_outside_a_kernel_says_so():
    with pytest.raises(cm.KernelError, match="only inside a kernel"):
        cm.thread_id()

"""Row and column operations: what they cost and refuse. The conformance suite has their values."""

import numpy as np
import pytest

import coopmat as cm
from coopmat import Fragment, Role, ir

SHAPE = cm.Shape(16, 16, 16)
X = np.arange(256, dtype=np.float32).reshape(16, 16)


@cm.kernel
def applied(x: cm.Tensor, out: cm.Tensor, function: cm.Const):
    cm.store(out, function(Fragment.load(Role.ACC, SHAPE, x)))


def centred(x):
    return x - cm.row_max(x) + cm.column_sum(cm.transpose(cm.transpose(x)))


@pytest.mark.parametrize("lanes", ["", "-1", "-8", "-16", "-64"])
def test_lines_are_right_at_every_width_of_warp(lanes):
    out = np.empty_like(X)
    applied.launch(X, out, centred, device=f"sim:generic{lanes}")
    np.testing.assert_array_equal(out, X - X.max(1, keepdims=True) + X.sum(0))


def test_a_row_and_a_column_broadcast_to_a_matrix(device):
    out = np.empty_like(X)
    applied.launch(X, out, lambda x: cm.row_max(x) - cm.column_max(x), device=device)
    np.testing.assert_array_equal(out, X[:, -1:] - X[-1])


def test_a_known_layout_needs_no_shared_memory():
    function = lambda x: x - cm.row_max(x) + cm.column_sum(x)  # noqa: E731
    assert ".shared" not in applied.compile(X, X.copy(), function, target="sm_80").source


def test_the_new_ops_survive_json():
    given = {"x": cm.Array.of(X), "out": cm.Array.of(X.copy())}
    variant, _ = applied.specialise(given, {"function": centred}, cm.target("generic"), 1, None)
    kernel = variant.compiled.ir
    assert ir.Kernel.from_json(kernel.to_json()).digest() == kernel.digest()


@pytest.mark.parametrize(("transport", "by_matrix"), [(None, True), ("lanes", False)])
def test_the_transport_can_be_overridden(transport, by_matrix):
    @cm.kernel
    def staged(x: cm.Tensor):
        for tile, _ in cm.pipeline(x, x, tile=SHAPE):
            cm.store(x, Fragment.load(Role.A, SHAPE, tile, transport=transport))

    source = staged.compile(X.astype(np.float16), target="sm_80").source
    assert ("ldmatrix" in source) == by_matrix


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: cm.reduce(x, cm.minimum, 2, 0), "axis"),
        (lambda x: cm.row_sum(3), "needs a fragment"),
        (lambda x: cm.elementwise(cm.exp, x, out=cm.row_sum(x)), "differ in extent"),
        (lambda x: cm.elementwise(cm.exp, 1.0), "at least one fragment"),
        (lambda x: x.reload(x, transport="bus"), "transport"),
    ],
)
def test_refusals(function, cause):
    with pytest.raises(cm.KernelError, match=cause):
        applied.launch(X, X.copy(), function, device="sim:generic")

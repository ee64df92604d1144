import copy
import dataclasses
import pickle

import numpy as np
import pytest
from pydantic import ValidationError

import coopmat as cm
from coopmat import ir
from coopmat.errors import Location

X = ir.Value(1, cm.i32)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ir.Value(1, "i32"),
        lambda: ir.Value(1, cm.i32, 0),
        lambda: ir.Const(cm.i32, -1),
        lambda: ir.ops.Compute(X, "plus", (X, X)),
        lambda: ir.ops.Compute(X, "add", (X, 1)),
        lambda: ir.ops.Compute(X, "add"),
        lambda: ir.ops.Compute(X, "add", (X, X), colour="red"),
        lambda: ir.ops.Loop([]),
    ],
)
def test_a_wrong_field_is_refused(build):
    with pytest.raises(ValidationError):
        build()


def test_lists_and_numpys_integers_become_plain():
    op = ir.ops.Compute(X, "pick", [X], [np.int64(0)])

    assert op.args == (X,) and repr(op.picks) == "(0,)"


def test_a_node_is_a_frozen_value_wherever_it_was_written():
    op = ir.ops.Compute(X, "neg", (X,), location=Location("a.py", 1))

    for twin in (
        dataclasses.replace(op, location=None),
        pickle.loads(pickle.dumps(op)),
        copy.copy(op),
    ):
        assert twin == op and hash(twin) == hash(op)
    assert op != dataclasses.replace(op, opcode="abs")
    assert ir.ops.CopyCommit() != ir.ops.Barrier("block")
    assert repr(X) == "Value(id=1, dtype=i32, width=1)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.opcode = "abs"

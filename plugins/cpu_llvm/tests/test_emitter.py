"""LLVM 22 loops for ever on some shuffles of arithmetic on 64 bytes, so none may reach it."""

import re

import numpy as np
import pytest

import coopmat as cm
from coopmat import Fragment, Role
from coopmat_cpu_llvm import machine

ARITHMETIC = r"(%\S+) = (?:add|sub|mul|and|or|xor|shl|[al]shr)\b[a-z ]*<(\d+) x i8>"


def shuffled_arithmetic(compiled):
    """In what LLVM's optimiser hands to the part that would hang."""
    chosen = machine._machine(compiled.backend.implementation.processor)
    text = str(machine._optimised(compiled.source, chosen))
    shuffled = re.findall(r"%[\w.]+", "".join(re.findall(r"shufflevector .*", text)))
    return [x for x, width in re.findall(ARITHMETIC, text) if int(width) > 32 and x in shuffled]


@cm.kernel
def filled(a: cm.Tensor, b: cm.Tensor, d: cm.Tensor, value: int, spec: cm.Const):
    acc = Fragment.full(Role.ACC, spec, 0)
    cm.execute(Fragment.full(Role.A, spec, value), Fragment.load(Role.B, spec, b), acc)
    cm.execute(Fragment.load(Role.A, spec, a), Fragment.full(Role.B, spec, 2), acc)
    cm.store(d, acc)


@pytest.mark.parametrize("spec", cm.target("host").mma, ids=lambda spec: spec.instruction)
def test_no_row_of_the_table_shuffles_arithmetic_on_a_full_vector_of_bytes(spec):
    a, b = np.ones((1, spec.k), spec.a.numpy), np.ones((spec.k, spec.n), spec.b.numpy)
    d = np.zeros((1, spec.n), spec.acc.numpy)

    assert not shuffled_arithmetic(filled.compile(a, b, d, 3, spec, target="host"))

    filled.launch(a, b, d, 3, spec, device="cpu")
    assert (d == 5 * spec.k).all()


@cm.kernel
def doubled(x: cm.Tensor, out: cm.Tensor, width: cm.Const):
    cells = cm.cast(cm.load_vector(x, width) + 1, cm.u8)
    cm.store(out, cm.vector(*[cells[i // 2] for i in range(64)]))


@pytest.mark.parametrize("width", [47, 64, 65])
def test_nor_does_a_kernel_that_repeats_bytes(width):
    x, out = np.arange(200, 264).astype(np.uint8), np.zeros(64, np.uint8)

    assert not shuffled_arithmetic(doubled.compile(x, out, width, target="host-avx512"))

    doubled.launch(x, out, width, device="cpu")
    np.testing.assert_array_equal(out, np.repeat(x[:32] + 1, 2))

"""Each way in which a product runs, on each instruction set that this machine has."""

import numpy as np
import pytest

import coopmat as cm
from coopmat import testing
from coopmat_cpu_llvm import machine, processors

LEVELS = [
    x
    for x in ("avx2", "sse2", "neon")
    if processors.named(x).features <= processors.host().features
]
# The orders of a and b, and shapes that end inside a band, a vector, a word and a step.
WAYS = {
    "tall": ("CC", [(271, 299, 1101), (1100, 131, 77)]),
    "tall, both turned": ("FF", [(271, 299, 1101), (150, 130, 2)]),
    "short": ("CF", [(71, 299, 1601), (7, 1100, 3)]),
    "narrow": ("FC", [(m, n, 5) for m in range(5, 16) for n in (9, 17, 40, 65)] + [(53, 77, 1101)]),
    "strided": ("SS", [(13, 21, 37), (5, 9, 1), (30, 100, 300)]),
    "flat": ("CF", [(1100, 1100, 7), (150, 130, 1)]),
    "flat, A turned": ("FC", [(1100, 1030, 7), (151, 130, 1), (157, 200, 32)]),
    "narrow, by rows": ("CC", [(m, 29, k) for m in (5, 7, 8, 11, 12, 205) for k in (2, 3, 519)]),
    "strided dots": ("SS", [(299, 1, 301), (299, 7, 301)]),
    "shallow": ("CC", [(13, 2100, 71)]),
    "dots": ("CF", [(m, 23, 4201) for m in (5, 6, 7, 8, 63)]),
    "dots of a few rows": ("CF", [(m, n, 301) for m in (2, 3, 4) for n in (4, 7, 17)]),
    "dots of a few columns": ("CF", [(m, 13, k) for m in (5, 7, 23) for k in (4201, 192)]),
    "a few rows": ("CC", [(2, 299, 1101), (3, 4200, 33), (4, 17, 3)]),
    "a vector times rows": ("CC", [(1, 4200, 75), (1, 70, 9)]),
    "a vector times many rows": ("CC", [(1, 4200, 301), (1, 257, 4101)]),
    "a few rows and columns": ("CC", [(m, 7, k) for m in (3, 2, 1) for k in (1027, 2050, 4105)]),
    "a short vector": ("CF", [(1, n, k) for n in (4201, 16, 33) for k in (3, 2, 8, 15, 16, 31)]),
    "a vector": ("CF", [(1, 299, 4201), (1, 2, 17)]),
    "a few columns": ("CC", [(299, 3, 1101), (299, 7, 4201), (5, 3, 1101), (9, 8, 1101)]),
    "a few columns, turned": ("FC", [(299, 3, 1101), (4200, 7, 33)]),
}


def laid_out(array, order):
    """Among cells that would spoil a sum."""
    poison = np.nan if array.dtype.kind in "fV" else 99
    rows, cols = array.shape
    around = np.full((rows + 2, 2 * cols + 2), poison, array.dtype, order.replace("S", "C"))
    view = around[1:-1, 1 : 2 * cols : 2] if order == "S" else around[1:-1, 1 : cols + 1]
    view[...] = array
    return view


def check(device, dtype, orders, shape):
    a, b, _ = testing.exact_inputs(*shape, dtype)
    kind = np.int32 if dtype.is_integer else dtype.numpy
    around = np.full((shape[0] + 2, shape[1] + 32), -1, kind)
    out = around[1:-1, 16:-16]

    cm.matmul(*map(laid_out, (a, b), orders), out=out, device=device)

    testing.assert_matmul_equal(out, a, b)
    out[...] = -1
    assert (around == -1).all()


@pytest.mark.parametrize("dtype", [cm.f32, cm.bf16], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_ragged_products_are_exact_and_touch_nothing_around_them(way, dtype):
    orders, shapes = WAYS[way]
    for shape in shapes:
        check("cpu", dtype, orders, shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", cm.i8), ("cpu", cm.f64)] + [(f"cpu:{x}", t) for x in LEVELS for t in (cm.f16, cm.i8)],
    ids=str,
)
@pytest.mark.parametrize("way", WAYS)
def test_so_are_they_in_other_types_and_instruction_sets(way, device, dtype):
    orders, shapes = WAYS[way]
    check(device, dtype, orders, shapes[0])


@pytest.mark.parametrize("dtype", [cm.f32, cm.bf16, cm.i8], ids=str)
@pytest.mark.parametrize(("m", "orders"), [(13, "CC"), (13, "FF"), (3, "CF")])
def test_the_simulator_finds_no_stray_or_early_access_in_it(dtype, m, orders):
    check("sim:host", dtype, orders, (m, 21, 39))


def test_the_library_s_matmul_keeps_no_accumulator_when_it_can_sum_in_the_result():
    a = cm.TensorSpec((3, 64, 64), cm.f32)

    compiled = cm.matmul.compile(a, a, target="host-avx512")

    assert "sums are stored as soon as they are complete" in compiled.notes
    assert compiled.shared_bytes == 0


@pytest.mark.parametrize("m", [1, 200])
def test_f32_rounds_no_worse_than_four_times_numpy(m):
    rng = np.random.default_rng(0)
    a, b = (
        rng.normal(size=(m, 8192)).astype(np.float32),
        rng.normal(size=(8192, 200)).astype(np.float32),
    )
    exact = testing.reference(a, b)

    ours, numpys = (
        np.sqrt(np.mean((x - exact) ** 2)) for x in (cm.matmul(a, b, device="cpu"), a @ b)
    )

    assert ours <= 4 * numpys


@pytest.mark.parametrize(
    ("level", "instruction", "register"),
    [("avx512", "vfmadd231ps", "zmm"), ("avx2", "vfmadd231ps", "ymm"), ("neon", "fmla", ".4s")],
)
def test_each_instruction_set_compiles_to_its_widest_multiply_add(level, instruction, register):
    a = cm.TensorSpec((512, 512), cm.f16)

    lines = machine.assembly(cm.matmul.compile(a, a, target=f"host-{level}")).splitlines()

    assert sum(instruction in line and register in line for line in lines) >= 24


@cm.kernel
def overhanging(a: cm.Tensor, b: cm.Tensor, out: cm.Tensor, tile: cm.Const):
    acc = cm.Fragment.full(cm.Role.ACC, tile, 1, cm.f32)
    for a_tile, b_tile in cm.pipeline(a, b, tile=tile):
        cm.block_mma(a_tile, b_tile, acc)
    cm.store(out, acc)


@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_cells_past_the_operands_edges_gain_nothing(orders):
    a, b, _ = testing.exact_inputs(3, 5, 70, cm.f32)
    out = np.zeros((4, 32), np.float32)

    overhanging.launch(*map(laid_out, (a, b), orders), out, cm.Shape(4, 32, 32), device="cpu")

    np.testing.assert_array_equal(out, 1 + np.pad(a @ b, ((0, 1), (0, 27))))

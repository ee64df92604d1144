"""What a newcomer writes from habit either works, or is refused with what to write instead."""

import textwrap

import numpy as np
import pytest

import coopmat as cm

START = """
import numpy as np

def it(x, out):
    shape = cm.Shape(16, 16, 16)
    a, b = cm.Fragment.load(cm.Role.A, shape, x), cm.Fragment.load(cm.Role.B, shape, x)
    acc = cm.Fragment.full(cm.Role.ACC, shape, 0, cm.f32)
"""


@pytest.fixture
def launch(kernel_in):
    def with_lines(lines, device="sim:generic", **options):
        out = np.zeros((16, 16), np.float32)
        kernel = kernel_in(START + textwrap.indent(lines, "    "))
        kernel.launch(np.ones((16, 48), np.float16), out, device=device, **options)
        return out

    return with_lines


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("acc += a @ b", "cm.execute(a, b, acc)"),
        ("cm.store(out, x @ x.T)", "cm.execute(a, b, acc)"),
        ("cm.where(acc > 0, acc, 0)", "f.map("),
        ("cm.where(acc == 0, 1, acc)", "f.map("),
        ("out[0, 0] = acc[0, 0]", "f.map("),
        ("acc + x[0]", "cm.Fragment.load"),
        ("out += 1", "cm.Fragment.load"),
        ("x.sum()", "cm.Fragment.load"),
        ("cm.execute(x, x, acc)", "cm.Fragment.load"),
        ("acc.T", "cm.transpose(f)"),
        ("acc.sum(1)", "cm.row_sum(f)"),
        ("cm.Fragment.zeros(cm.Role.ACC, shape)", "cm.Fragment.full("),
        ("cm.cast(acc, cm.float32)", "cm.f32?"),
        ("cm.cast(acc, cm.bfloat16)", "cm.bf16?"),
        ("cm.blockid()", "cm.block_id?"),
        ("cm.store(acc, out)", "The view comes first"),
        ("for k, pair in enumerate(cm.pipeline(x, x.T, tile=shape)): pass", "count the steps"),
    ],
)
def test_the_refusal_says_what_to_write(launch, line, hint):
    with pytest.raises(cm.KernelError) as caught:
        launch(line)

    assert hint in caught.value.hint
    assert str(caught.value.location).endswith(line)


def test_an_error_of_another_kind_gets_no_such_hint(launch):
    with pytest.raises(cm.KernelError, match="unsupported operand") as caught:
        launch("shape + 1")

    assert caught.value.hint is None


def test_a_block_product_may_be_assigned_to_its_accumulator(launch, device):
    lines = """for lhs, rhs in cm.pipeline(x, x.T, tile=shape):
    acc = cm.block_mma(lhs, rhs, acc)
cm.store(out, acc)"""

    assert (launch(lines, device) == 48).all()


def test_an_array_stands_for_its_shape_in_counting_tiles():
    assert cm.tile_count(np.zeros((100, 2)), cm.Shape(16, 16, 16)) == 7
    with pytest.raises(cm.KernelError, match=r"such as \(rows, cols\)"):
        cm.tile_count(100, 16)


def test_an_unknown_option_is_answered_with_the_known_ones(launch):
    with pytest.raises(cm.ArgumentError, match=r"num_warps(.|\n)*launch takes grid, warps"):
        launch("pass", num_warps=4)


def test_a_target_given_as_a_device_is_answered_with_its_simulator(launch):
    with pytest.raises(cm.DeviceError, match="'sim:generic-8' simulates"):
        launch("pass", device="generic-8")


@pytest.mark.parametrize(
    "claim",
    [
        "x.dtype == np.float16 and np.dtype('f2') == x.dtype",
        "not x.dtype != np.float16 and x.dtype != np.float32",
        "x.dtype in (np.float32, np.float16) and x.dtype not in [np.int8]",
        "x.shape == (16, 48) and not x.shape == out.shape",
        "x.shape != out.shape and not out.shape != (16, 16)",
        "x.shape != (16,) and not x.shape == (16, 48, 1)",
        "(x.shape, x.dtype) == ((16, 48), cm.f16) and (x.shape[0], 1) != (16, 2)",
    ],
)
def test_types_and_shapes_compare_as_in_numpy(launch, claim):
    assert launch(f"out[0, 0] = 1 if {claim} else 2")[0, 0] == 1


def test_a_shape_prints_its_extents(launch, device, capfd):
    launch("if cm.thread_id() == 0: print(x.shape, f'row {x[0].shape}', ['a', len(x)])", device)
    cm.device(device).synchronize()

    assert capfd.readouterr().out == "(16, 48) row (48,) ['a', 16]\n"


def test_an_assert_may_name_run_time_values_in_its_message(launch):
    with pytest.raises(cm.CoopmatError, match=r"assertion failed: x is \(\?, \?\)"):
        launch("assert x.shape == out.shape, f'x is {x.shape}'")


def test_pythons_roundings_take_a_fragment(launch, device):
    assert (launch("cm.store(out, round(acc + 1.6) * 10 + int(acc - 1.6))", device) == 19).all()

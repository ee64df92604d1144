import importlib.util
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coopmat as cm
from coopmat import testing

DEVICES = ["cpu", "sim:generic", "sim:sm_80", "emu:sm_80"]
SIZES = st.sampled_from([0, 1, 2, 3, 7, 16, 17, 32, 33, 48, 70, 129])
TYPES = st.sampled_from(
    [(t, t) for t in (cm.f16, cm.bf16, cm.f32, cm.f64, cm.i8, cm.u8)]
    + [(cm.u8, cm.i8), (cm.f16, cm.bf16), (cm.i8, cm.f32), (cm.e4m3, cm.e5m2)]
)
BATCHES = st.sampled_from([((), ()), ((), ()), ((2,), (2,)), ((3,), ()), ((2, 1), (1, 3))])
PLACINGS = st.sampled_from(
    ["plain", "plain", "turned", "shifted", "padded", "stepped", "backwards"]
)


def placed(values, how):
    """A view with those values, in a buffer that is otherwise NaN or a canary; and that buffer."""
    *batch, rows, cols = values.shape
    size, key = {
        "plain": ((rows, cols), np.s_[:, :]),
        "turned": ((cols, rows), np.s_[:, :]),
        "shifted": ((rows + 1, cols + 3), np.s_[1:, 1 : cols + 1]),
        "padded": ((rows, -(-cols // 16) * 16 + 16), np.s_[:, :cols]),
        "stepped": ((2 * rows, 3 * cols), np.s_[::2, ::3]),
        "backwards": ((rows, cols), np.s_[::-1, ::-1]),
    }[how]
    buffer = np.full((*batch, *size), 77 if values.dtype.kind in "iu" else np.nan).astype(
        values.dtype
    )
    view = buffer[..., *key].swapaxes(-1, -2) if how == "turned" else buffer[..., *key]
    view[...] = values
    return view, buffer


def random_values(rng, shape, dtype):
    if dtype.is_integer:
        return rng.integers(dtype.min, dtype.max + 1, shape).astype(dtype.numpy)
    return rng.normal(size=shape).astype(dtype.numpy)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=60)
@given(
    st.tuples(SIZES, SIZES, SIZES),
    TYPES,
    BATCHES,
    st.tuples(PLACINGS, PLACINGS, PLACINGS),
    st.booleans(),
    st.booleans(),
)
def test_it_agrees_with_float64(device, sizes, types, batches, placings, with_c, tf32):
    (m, n, k), rng = sizes, np.random.default_rng(sizes)
    a = placed(random_values(rng, (*batches[0], m, k), types[0]), placings[0])[0]
    b = placed(random_values(rng, (*batches[1], k, n), types[1]), placings[1])[0]
    dtype = (
        np.int32
        if all(t.is_integer for t in types)
        else np.float64
        if cm.f64 in types
        else np.float32
    )
    terms = {"c": rng.integers(-9, 9, n).astype(dtype), "alpha": 3, "beta": -2} if with_c else {}
    terms["precision"] = "tf32" if tf32 else None
    out, buffer = placed(np.zeros((*np.broadcast_shapes(*batches), m, n), dtype), placings[2])
    before = buffer.copy()

    assert cm.matmul(a, b, out=out, device=device, **terms) is out

    testing.assert_matmul_close(out, a, b, target=cm.device(device).target, **terms)
    out[...] = 0
    np.testing.assert_array_equal(buffer, before)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [cm.f16, cm.bf16, cm.f32, cm.f64, cm.i8, cm.u8], ids=str)
def test_exact_inputs_give_the_exact_result_in_the_inputs_type(device, dtype):
    a, b, _ = testing.exact_inputs(150, 272, 304, dtype)

    result = cm.matmul(a, b, device=device)

    assert result.dtype == (dtype.numpy if dtype.is_float else np.int32)
    testing.assert_matmul_equal(result, a, b)


@pytest.mark.parametrize(
    "shapes",
    [((5,), (5,)), ((5,), (5, 3)), ((3, 5), (5,)), ((2, 3, 5), (5,)), ((5,), (2, 5, 3))],
    ids=str,
)
def test_vectors_follow_numpys_rules(device, shapes):
    a, b = (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes)

    result = cm.matmul(a, b, device=device)

    assert type(result) is type(a @ b)
    np.testing.assert_array_equal(result, a @ b, strict=True)


def test_an_epilogue_reads_the_arrays_that_it_can_see(device):
    rng = np.random.default_rng(0)
    a, b, _ = testing.exact_inputs(37, 50, 9, cm.i8, batch=(2,))
    bias, rows, cols = (rng.normal(size=shape).astype(np.float32) for shape in (50, (2, 37), 50))

    def epilogue(x, row, col, batch):
        return cm.gelu(x * 2.0**-14 * rows[batch[0], row] * cols[col] + bias[col])

    found = cm.matmul(a, b, epilogue=epilogue, out_dtype=cm.f32, device=device)

    x = testing.reference(a, b) * 2.0**-14 * rows[..., None] * cols + bias
    expected = x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
    # GELU's slope is below 1.13, and its argument has been rounded three times.
    bound = 2.0**-23 * (1.13 * 3 * (abs(x) + abs(bias)) + 8 * abs(expected) + 1)
    testing.assert_within(found, expected, bound)


def test_an_epilogue_may_test_an_index_before_it_uses_it(device):
    a, short = np.ones((4, 4), np.float32), np.ones(3, np.float32)

    found = cm.matmul(
        a,
        a,
        alpha=np.float16(2),
        device=device,
        epilogue=lambda x, i, j: x + (short[j] if j < 3 else 0),
    )

    assert found.tolist() == [[9, 9, 9, 8]] * 4


def test_an_epilogue_can_requantise(device):
    a = np.full((3, 4), 100, np.int8)

    def requantise(x):
        return cm.cast(x // 200, cm.i8, saturate=True)

    found = cm.matmul(
        a,
        a.T * np.array([1, 0, -1], np.int8),
        epilogue=requantise,
        out_dtype=np.int8,
        device=device,
    )

    assert found.tolist() == [[127, 0, -128]] * 3


@pytest.mark.parametrize("overlap", ["a", "b", "c", "turned c", "epilogue"])
def test_out_may_overlap_anything_that_is_read(device, overlap):
    a, b, c = (x.astype(np.float32) for x in testing.exact_inputs(140, 140, 140, cm.f16))
    out = {"a": a, "b": b, "turned c": c.T}.get(overlap, c)
    expected = a @ b + (c[::-1] if overlap == "epilogue" else c)
    more = {"epilogue": lambda x, i, j: x + c[139 - i, j]} if overlap == "epilogue" else {"c": c}

    cm.matmul(a, b, out=np.empty_like(out), device=device, **more)  # the second call is a warm one
    cm.matmul(a, b, out=out, device=device, **more)

    np.testing.assert_array_equal(out, expected)


def misaligned(values):
    view = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


def field_of_records(values):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


@pytest.mark.parametrize(
    "form", [misaligned, field_of_records, lambda x: x.astype(">f4"), np.ma.array]
)
def test_irregular_arrays_give_the_same_result(form):
    a = np.arange(12, dtype=np.float32).reshape(3, 4)

    for _ in range(2):
        out = form(np.zeros((3, 3), np.float32))
        cm.matmul(form(a), form(a.T), out=out)
        np.testing.assert_array_equal(out, a @ a.T)


def test_lists_and_default_integers_work():
    found = cm.matmul([[2**40, 1]], [[3], [4]])

    assert (found.dtype, found.tolist()) == (np.int64, [[3 * 2**40 + 4]])


def test_a_devices_arrays_give_one_of_its_own():
    device = cm.device("sim:generic")
    a = device.array(np.arange(6, dtype=np.float32).reshape(2, 3))

    found = cm.matmul(a, a.T[:, 1:])

    assert found.device is device
    assert found.numpy().tolist() == [[14], [50]]


@pytest.mark.slow
def test_torch_tensors_give_a_tensor(need):
    need(importlib.util.find_spec("torch"), "torch")
    import torch

    a = torch.arange(12.0).reshape(3, 4).bfloat16()

    assert torch.equal(cm.matmul(a, a.T), a @ a.T)
    with pytest.raises(cm.ArgumentError, match="gradient"):
        cm.matmul(a.requires_grad_(), a.T)


ONES = np.ones((4, 4), np.float32)
SHORT, ONES_ROW = ONES[0, :3], ONES[:1]


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"b": ONES[:3]}, cm.ArgumentError, "a has 4 columns but b has 3 rows"),
        ({"a": np.ones((2, 4, 4)), "b": np.ones((3, 4, 4))}, cm.ArgumentError, "do not broadcast"),
        ({"a": 2.0}, cm.ArgumentError, "scalar"),
        ({"a": ONES[:3]}, cm.ArgumentError, "out has shape"),
        ({"c": np.ones(3)}, cm.ArgumentError, "c has shape"),
        ({"a": ONES.astype(complex)}, cm.ArgumentError, "no element type complex128"),
        ({"a": ONES.astype(str)}, cm.ArgumentError, "no element type"),
        ({"a": ONES.astype(bool)}, cm.ArgumentError, "cannot be bool"),
        ({"a": [[1, 2], [3]]}, cm.ArgumentError, "not an array"),
        ({"a": np.ma.masked_equal(ONES, 1)}, cm.ArgumentError, "masked"),
        ({"out": np.full((4, 4), 7)}, cm.ArgumentError, "output of i64 cannot hold"),
        (
            {"out": np.broadcast_to(np.full((4, 4), 7.0), (4, 4))},
            cm.ArgumentError,
            "out is read-only",
        ),
        ({"out_dtype": cm.f16}, cm.ArgumentError, "out_dtype is f16"),
        ({"alpha": 1j}, cm.ArgumentError, "alpha must be a real number"),
        ({"alpha": 1e300}, cm.ArgumentError, "out of the range of f32"),
        ({"precision": "fast"}, cm.ArgumentError, "precision is"),
        ({"epilogue": lambda x, y: x}, cm.ArgumentError, "an epilogue is a function of"),
        ({"epilogue": lambda x: "text"}, cm.KernelError, "must return one number"),
        (
            {"epilogue": lambda x, i, j: x + SHORT[j]},
            cm.ArgumentError,
            "has 3, by each .* 4 columns",
        ),
        (
            {"epilogue": lambda x, i, j: x * ONES_ROW[i, j]},
            cm.ArgumentError,
            "has 1, by each .* 4 rows",
        ),
        ({"device": "cuda:99"}, cm.DeviceError, "(?i)driver|cuda:99"),
    ],
)
def test_a_wrong_call_gives_one_error_and_leaves_out_alone(change, error, cause):
    arguments = {"a": ONES, "b": ONES, "out": np.full((4, 4), 7, np.float32)} | change

    with pytest.raises(error, match=cause):
        cm.matmul(**arguments)

    assert (arguments["out"] == 7).all()

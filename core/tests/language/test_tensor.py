import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coopmat as cm

ENDS = st.integers(-12, 12)


@cm.kernel
def sliced(x: cm.Tensor, out: cm.Tensor, start: int, stop: int, step: cm.Const):
    view = x[start:stop:step]
    if cm.thread_id() == 0:
        out[-1] = len(view)
        for i in range(len(view)):
            out[i] = view[i]


@settings(max_examples=60)
@given(ENDS, ENDS, st.sampled_from([1, 3, -1, -2]))
def test_slices_clamp_as_numpys_do(device, start, stop, step):
    x, out = np.arange(1, 9, dtype=np.int32), np.zeros(10, np.int32)

    sliced.launch(x, out, start, stop, step, device=device)

    assert out[: out[-1]].tolist() == x[start:stop:step].tolist()


@cm.kernel
def gather(x: cm.Tensor, indices: cm.Tensor, out: cm.Tensor):
    i = cm.block_id()
    if cm.thread_id() == 0:
        out[i] = x[indices[i]]
        x[indices[i]] = -1


@pytest.mark.parametrize("device", ["cpu", "emu:sm_80"])
def test_a_device_guards_an_index_that_is_out_of_range(device):
    buffer, out = np.arange(1, 9, dtype=np.float32), np.ones(4, np.float32)
    indices = np.array([-1, 4, 2**32 + 1, 2], np.int64)

    gather.launch(buffer[2:6], indices, out, grid=4, device=device)

    assert out.tolist() == [0, 0, 0, 5]
    assert buffer.tolist() == [1, 2, 3, 4, -1, 6, 7, 8]


def test_the_simulator_reports_it():
    with pytest.raises(
        cm.SimulationError, match=r"index 4 is out of bounds for axis 0 of x"
    ) as caught:
        gather.launch(np.zeros(4), np.array([1, 4]), np.zeros(2), grid=2, device="sim:generic")

    assert "block 1" in str(caught.value)
    assert "out[i] = x[indices[i]]" in str(caught.value)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float64])
def test_vectors_stop_at_the_end_of_a_view(device, step, dtype):
    @cm.kernel
    def double(x: cm.Tensor, out: cm.Tensor):
        for start in range(cm.thread_id() * 8, len(out), cm.warp_size() * 8):
            cm.store(out[start:], cm.load_vector(x[start:], 8, fill=3) * 2)

    x, buffer = np.arange(26, dtype=dtype)[::step][:11], np.zeros(32, dtype)
    double.launch(x, buffer[:13], device=device)

    assert buffer.tolist() == [*(2 * x), 6, 6, *[0] * 19]


def test_packed_values_are_read_and_written_one_by_one(device):
    @cm.kernel
    def reverse(x: cm.Tensor, out: cm.Tensor):
        for i in range(cm.thread_id(), x.shape[1], cm.warp_size()):
            out[0, i] = x[0, x.shape[1] - 1 - i]

    x, out = np.array([[0x71, 0x23, 0x45, 0xF9]], np.uint8), np.full((1, 4), 0xAA, np.uint8)
    reverse.launch(cm.packed(x, cm.e2m1), cm.packed(out, cm.e2m1), device=device)

    assert cm.packed(x, cm.e2m1).numpy()[0, :2].tolist() == [0.5, 6]
    assert out.tolist() == [[0x9F, 0x54, 0x32, 0x17]]


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        (lambda x: x[1, 2:, 3:][4:], ((1, 2), (True, True))),
        (lambda x: x[:9, 5, :].T, ((2, 0), (True, False))),
        (lambda x: x[0, :9][1:], ((1, 2), (False, True))),
        (lambda x: x[0, ::2], None),
        (lambda x: x[0, 0][None], None),
    ],
    ids=["slices", "turned", "stopped earlier", "step", "new axis"],
)
def test_a_plain_slice_knows_its_place_in_the_array(cut, expected):
    @cm.kernel
    def clear(x: cm.Tensor):
        cm.store(cut(x), cm.Fragment.full(cm.Role.ACC, cm.Shape(8, 8, 8), 0, cm.f32))

    body = clear.compile(cm.TensorSpec((20, 20, 20), cm.f32), target="generic").ir.body

    origin = next(op.view.origin for op in body if op.op == "fragment_store")
    assert (origin and (origin.axes, origin.to_edge)) == expected


@pytest.mark.parametrize("step", [2**31 - 1, 1 - 2**31, 2**63 - 1, -(2**70)])
def test_a_slice_with_a_vast_step_has_one_cell(device, step):
    @cm.kernel
    def first(x: cm.Tensor, out: cm.Tensor):
        out[0], out[1] = len(x[::step]), x[::step][0]

    x, out = np.arange(5, 14, dtype=np.int32), np.zeros(2, np.int32)
    first.launch(x, out, device=device)

    assert out.tolist() == [1, 5 if step > 0 else 13]

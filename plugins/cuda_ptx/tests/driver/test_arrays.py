"""Other libraries' arrays, by `__cuda_array_interface__` and by DLPack."""

import ctypes
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import coopmat as cm

from .tools import add, call, integers, product, side_stream

pytestmark = pytest.mark.parametrize("device", ["cuda:0"], indirect=True)


class Foreign:
    """Another library's array, on memory that one of ours holds."""

    def __init__(self, array, **changes):
        self.array, self.dtype = array, array.dtype.numpy
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "strides": tuple(stride * array.dtype.itemsize for stride in array.strides),
            "typestr": self.dtype.str,
            "data": (array.address, False),
        } | changes


def test_views_are_used_in_place_on_the_gpu_that_holds_them(device):
    values = cm.device("cuda:1").array(np.arange(64, dtype=np.float32))

    add.launch(Foreign(values[:32], strides=None), Foreign(values[:31:-1]), 100.0)

    assert values.numpy().tolist() == [*range(32), *range(131, 99, -1)]


def test_without_a_stream_the_work_is_done_on_return(device, stand_in):
    values = Foreign(device.array(np.zeros(32, np.float32)))

    add.launch(values, values, 1.0)

    assert not stand_in.launches[-1].function.context.queue


def test_the_stream_that_an_array_names_is_waited_for(device):
    source, out = (device.array(np.zeros(32, np.float32)) for _ in range(2))
    with side_stream(device) as stream:
        add.launch(source, source, 1.0, stream=stream)
        add.launch(Foreign(source, stream=int(stream)), out, 1.0)

        assert (out.numpy() == 2).all()


def test_work_goes_to_the_stream_that_an_array_names_and_holds_the_array(device, stand_in):
    values = device.array(np.zeros(32, np.float32))
    with side_stream(device) as stream:
        foreign = Foreign(values, stream=int(stream))
        alive = weakref.ref(foreign)

        add.launch(foreign, foreign, 1.0)
        del foreign

        assert stand_in.launches[-1].stream == int(stream)
        assert alive()
        device.synchronize(stream)
        assert not alive()


def test_a_later_launch_lets_go_of_arrays_whose_work_has_ended(device):
    values = device.array(np.zeros(32, np.float32))
    with side_stream(device) as stream:
        arrays = [Foreign(values), Foreign(values)]
        alive = list(map(weakref.ref, arrays))
        add.launch(values, arrays.pop(0), 1.0, stream=stream)
        call(cu.cuStreamSynchronize, stream)

        add.launch(values, arrays.pop(0), 1.0, stream=stream)

        assert [bool(ref()) for ref in alive] == [False, True]
        device.synchronize()


@pytest.mark.parametrize("protocol", ["__cuda_array_interface__", "__dlpack__"])
def test_our_arrays_are_shared_once_their_work_has_ended(device, stand_in, protocol):
    values = cm.device("cuda:1").array(np.zeros((4, 32), np.float32))
    add.launch(values[1], values[1], 1.0)
    view = values[1::2, 3:].T

    shared = getattr(view, protocol)
    other = type("Other", (), {protocol: staticmethod(shared) if callable(shared) else shared})
    read = cm.Array.of(other())

    assert not stand_in.launches[-1].function.context.queue
    assert (read.address, read.shape, read.strides) == (view.address, (29, 2), (1, 64))
    assert (read.dtype, read.device) == (cm.f32, values.device)


def test_a_library_with_only_dlpack_gets_its_own_kind_back_finished(device, stand_in):
    class Standard:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(stream=-1, **options)

        def __array_namespace__(self):
            return SimpleNamespace(from_dlpack=Standard)

    a, b = integers(48, 32), integers(32, 64)
    given = [Standard(device.array(x)) for x in (a, b)]
    for _ in range(3):
        stand_in.calls.clear()
        result = cm.matmul(*given)

        assert "cuStreamSynchronize" in stand_in.calls
        assert not stand_in.launches[-1].function.context.queue
        assert_array_equal(result.array.numpy(), product(a, b))


def test_only_a_gpu_s_arrays_have_the_interface(device):
    assert not hasattr(cm.Array.of(np.ones(3)), "__cuda_array_interface__")
    assert not hasattr(cm.packed(device.empty(4, cm.u8), cm.e2m1), "__cuda_array_interface__")
    assert device.empty(4, cm.e5m2).__cuda_array_interface__["typestr"] == "|V1"
    assert np.from_dlpack(device.array([1, 2]), device="cpu").tolist() == [1, 2]


def test_an_epilogue_may_index_one(device):
    a, b, values = integers(48, 32), integers(32, 64), integers(64)
    bias = Foreign(device.array(values))

    result = cm.matmul(a, b, epilogue=lambda x, row, col: x + bias[col], device=device)

    assert_array_equal(result, product(a, b) + values)


def test_a_type_that_a_typestr_cannot_name_comes_from_dtype(device):
    for dtype, ours in [(ml_dtypes.bfloat16, cm.bf16), (ml_dtypes.float8_e5m2, cm.e5m2)]:
        assert cm.Array.of(Foreign(device.array(np.ones(4, dtype)))).dtype is ours


def test_a_library_that_answers_numpys_empty_like_gets_its_own_kind_back(device):
    class Dispatching(Foreign):
        def __array_function__(self, function, types, args, kwargs):
            assert function is np.empty_like
            return Dispatching(device.empty(kwargs["shape"], kwargs["dtype"]))

    a, b = integers(48, 32), integers(32, 64)

    result = cm.matmul(Dispatching(device.array(a)), b)

    assert_array_equal(result.array.numpy(), product(a, b))
    assert type(cm.matmul(Foreign(device.array(a)), b)) is cm.Array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": "any"}, "masked"),
        ({"typestr": ">f4"}, "byte order"),
        ({"typestr": "<c8"}, "no element type"),
        ({"strides": (6,)}, "not aligned"),
        ({"data": (4096, False)}, "none has address 0x1000"),
        ({"data": (0, False)}, "no memory"),
        ({"data": None}, "malformed"),
    ],
    ids=str,
)
def test_an_interface_that_cannot_be_used_is_refused(device, changes, message):
    with pytest.raises(cm.ArgumentError, match=message):
        cm.Array.of(Foreign(device.empty(32, cm.f32), **changes))


def test_any_interface_is_read_or_refused(device):
    values = device.empty(32, cm.f32)
    atoms = st.none() | st.integers() | st.sampled_from(["", "<f2", "O", "V0", 1.5, values.address])
    keys = st.sampled_from(["shape", "strides", "typestr", "data", "mask"])

    @settings(max_examples=150, derandomize=True, database=None, deadline=None)
    @given(st.dictionaries(keys, atoms | st.lists(atoms, max_size=2).map(tuple), max_size=2))
    def check(changes):
        try:
            array = cm.Array.of(Foreign(values, **changes))
        except cm.ArgumentError:
            return
        assert len(array.shape) == len(array.strides)
        assert min(array.shape, default=0) >= 0

    check()
    values = None  # hypothesis keeps `check` alive


def test_a_read_only_one_is_not_written(device):
    values = device.empty(32, cm.f32)

    with pytest.raises(cm.ArgumentError, match="read-only"):
        add.launch(values, Foreign(values, data=(values.address, True)), 1.0)


def test_dlpack_on_a_gpu_is_used_in_place(device):
    values = device.array(np.zeros(32, np.float32))

    class Exporter:
        def __dlpack__(self):
            capsule = np.zeros(32, np.float32).__dlpack__()
            signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint64.from_address(tensor).value = values.address
            ctypes.c_int32.from_address(tensor + 8).value = 2  # kDLCUDA
            return capsule

    add.launch(Exporter(), Exporter(), 4.0)

    assert (values.numpy() == 4).all()

import gc
import importlib.util
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import coopmat as cm

pytestmark = pytest.mark.slow

VALUES = np.array([[0.5, 1, 1.5, 2], [3, 4, 6, -1]])
CODES = [[0x21, 0x43], [0x65, 0xA7]]  # the same in e2m1


@pytest.fixture
def torch(need):
    need(importlib.util.find_spec("torch"), "torch")
    return importlib.import_module("torch")


@cm.kernel
def clear(x: cm.Tensor):
    x[0, 0] = 0


@pytest.mark.parametrize("dtype", [cm.f32, cm.f16, cm.bf16, cm.e4m3, cm.e5m2fnuz], ids=str)
def test_tensors_are_shared_in_both_directions(torch, dtype):
    a = torch.tensor(VALUES).to(getattr(torch, dtype.numpy_name))[:, 1:]

    result, back = cm.matmul(a, a.T, out_dtype=cm.f32), torch.from_dlpack(cm.Array.of(a))

    assert torch.equal(result, a.float() @ a.float().T)
    assert (back.data_ptr(), back.dtype, back.stride()) == (a.data_ptr(), a.dtype, a.stride())


def test_pairs_of_fp4_count_as_two_values(torch):
    pairs = torch.tensor(CODES, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    scales = torch.ones(2, 1).to(torch.float8_e8m0fnu)

    back = torch.from_dlpack(cm.Array.of(pairs.T))

    assert_array_equal(cm.matmul(pairs, pairs.T), VALUES @ VALUES.T)
    assert_array_equal(cm.Quantized.from_parts("mxfp4", pairs, scales).dequantize(), VALUES)
    assert (back.data_ptr(), back.dtype, back.stride()) == (pairs.data_ptr(), pairs.dtype, (1, 2))


def test_a_gradient_is_never_dropped_however_warm_the_call(torch):
    plain, weight = torch.ones(4, 4), torch.nn.Parameter(torch.ones(4, 4))
    for _ in range(3):
        cm.matmul(plain, plain)
        with torch.no_grad():
            assert (cm.matmul(plain, weight) == 4).all()

    for call in (
        lambda: cm.matmul(plain, weight),
        lambda: cm.matmul(plain, plain * weight),
        lambda: cm.matmul(plain, plain, out=weight),
        lambda: cm.matmul(plain, plain, epilogue=lambda x, row, col: x + weight[row, col]),
        lambda: cm.quantize(weight, "mxfp4"),
        lambda: clear.launch(weight),
    ):
        with pytest.raises(cm.ArgumentError, match="gradient"):
            call()
    forward = torch.autograd.forward_ad
    with forward.dual_level(), warnings.catch_warnings(action="ignore"):
        dual = forward.make_dual(torch.ones(4, 4), plain)
        with pytest.raises(cm.ArgumentError, match="gradient"):
            cm.matmul(plain, dual)


@pytest.mark.parametrize("way", ["out", "overlapping", "kernel", "view"])
def test_autograd_notices_each_write_to_what_it_saved(torch, way):
    saved, ones, weight = torch.ones(4, 4), torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
    write = {
        "out": lambda: cm.matmul(ones, ones, out=saved),
        "overlapping": lambda: cm.matmul(saved, ones, out=saved),
        "kernel": lambda: clear.launch(saved),
        "view": lambda: clear.launch(cm.Array.of(saved)[1:]),
    }[way]
    for _ in range(3):
        loss = (saved * weight).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert ones._version == 0


def test_inference_tensors_are_read_and_written(torch):
    with torch.inference_mode():
        a, out = torch.ones(4, 4), torch.empty(4, 4)
        assert (cm.matmul(a, a, out=out) == 4).all()


def odd_tensors(torch):
    plain, freed = torch.ones(4, 4), torch.ones(4, 4)
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, 4)
    return [
        (torch._neg_view(plain), "negated"),
        (torch.complex(plain, plain).conj(), "no element type"),
        (plain.to("meta"), "device meta"),
        (plain.to_sparse(), "no strided memory"),
        (plain.to_sparse_csr(), "no strided memory"),
        (torch.nested.nested_tensor([plain, plain]), "no strided memory"),
        (torch.nn.UninitializedBuffer(), "no strided memory"),
        (torch.masked.masked_tensor(plain, plain > 0), "own operations"),
        (fake, "own operations"),
        (torch._efficientzerotensor(4, 4), "no memory"),
        (freed, "no memory"),
        (torch.empty(4, 4, dtype=torch.uint4), "no fixed layout"),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_whose_memory_is_not_its_values_is_refused_however_warm_the_call(torch):
    plain = torch.ones(4, 4)
    for tensor, cause in odd_tensors(torch):
        for _ in range(3):
            cm.matmul(plain, plain)
        with pytest.raises(cm.ArgumentError, match=cause):
            cm.matmul(plain, tensor)
    with pytest.raises(cm.ArgumentError, match="no strided memory"):
        torch.vmap(lambda x: cm.matmul(x, x))(plain)


def test_a_plain_subclass_gives_its_own_kind(torch):
    class Tagged(torch.Tensor):
        pass

    a = torch.ones(4, 4).as_subclass(Tagged)

    for _ in range(3):
        assert type(result := cm.matmul(a, a)) is Tagged
        assert (result == 4).all()


def test_a_misaligned_tensor_is_read_from_a_copy_and_not_written(torch):
    a = torch.frombuffer(bytearray(b"\0" + VALUES.tobytes()), dtype=torch.float64, offset=1)

    for _ in range(3):
        assert cm.matmul(a, a) == (VALUES**2).sum()
    with pytest.raises(cm.ArgumentError, match="read-only"):
        clear.launch(a[None])


def test_quantised_parts_keep_their_memory_when_the_tensor_gets_other(torch):
    data = torch.tensor(CODES, dtype=torch.uint8)
    alive = weakref.ref(data.untyped_storage())
    w = cm.Quantized.from_parts("mxfp4", data, torch.full((2, 1), 127, dtype=torch.uint8))

    data.data = torch.zeros_like(data)  # as Module.to does to a parameter
    gc.collect()

    assert alive() is not None
    assert_array_equal(w.dequantize(), VALUES)


@pytest.mark.parametrize("way", ["jit", "fx", "fx before autograd"])
def test_a_trace_that_would_miss_the_call_is_refused_however_warm(torch, way):
    from torch.fx.experimental.proxy_tensor import make_fx

    def square(x):
        return cm.matmul(x, x)

    x = torch.ones(2, 2)
    for _ in range(5):
        square(x)

    with warnings.catch_warnings(), pytest.raises(cm.ArgumentError, match="is tracing"):
        warnings.simplefilter("ignore")  # torch.jit is deprecated
        torch.jit.trace(square, x) if way == "jit" else make_fx(square, pre_dispatch=way != "fx")(x)


def test_sending_quantised_values_to_a_process_leaves_their_memory_where_it_is(torch):
    from multiprocessing.reduction import ForkingPickler

    weight = cm.quantize(torch.ones(4, 32), "mxfp4")

    sent = ForkingPickler.dumps(weight)

    assert weight.data.data_ptr() == weight.cells.address
    assert torch.equal(ForkingPickler.loads(sent).dequantize(), torch.ones(4, 32))


def test_a_weight_whose_storage_has_moved_is_refused(torch):
    x, w = torch.ones(1, 32), cm.quantize(torch.ones(4, 32), "mxfp4")
    for _ in range(5):  # so that there is a shortcut too
        assert (cm.matmul(x, w.T) == 32).all()

    w.data.share_memory_()

    for use in (lambda: cm.matmul(x, w.T), w.dequantize, w.cells.numpy):
        with pytest.raises(cm.ArgumentError, match="has since moved"):
            use()

"""torch's tensors, which the player reads through DLPack's C functions and torch's own guards."""

import contextlib
import importlib
import importlib.util
import sys

import pytest

import coopmat as cm
from coopmat.runtime.shortcuts import writer

pytestmark = pytest.mark.slow


@pytest.fixture
def torch(need):
    need(importlib.util.find_spec("torch"), "torch")
    return importlib.import_module("torch")


def whole(torch, *shape, dtype=None):
    return torch.randint(-4, 5, shape).to(dtype or torch.float32)


def warm(function, *args, **kwargs):
    return [function(*args, **kwargs) for _ in range(5)][-1]


def test_tensors_of_each_type_layout_and_offset_get_their_own_result(torch, way, way_of):
    def operands():
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            a, b = whole(torch, 5, 4, dtype=dtype), whole(torch, 4, 4, dtype=dtype)
            yield from ((a[:4], b), (a[1:], b), (a[:4].T, b), (b, b), (a[0], b), (a[None], b.T))

    for a, b in operands():
        warm(cm.matmul, a, b)

    for a, b in operands():
        went, result = way_of(cm.matmul, a, b)
        assert went == way and torch.equal(result, a @ b)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # make_dual uses it
def test_what_changes_a_tensors_meaning_is_noticed(torch):
    a, b, out = (whole(torch, 6, 6) for _ in range(3))
    warm(cm.matmul, a, b, out=out)
    warm(cm.matmul, a, b)
    with torch.no_grad():
        warm(cm.matmul, a, torch.nn.Parameter(b))
    version, expected = out._version, a @ b

    assert torch.equal(cm.matmul(a, b, out=out), expected) and out._version > version
    assert torch.equal(cm.matmul(a, b, out=b[:]), expected)
    refused = torch.nn.Parameter(b), b.clone().requires_grad_(), b.to("meta"), b.to_sparse()
    for wrong in (*refused, b._neg_view()):
        with pytest.raises(cm.ArgumentError):
            cm.matmul(a, wrong)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(cm.ArgumentError, match="gradient"):
        cm.matmul(a, torch.autograd.forward_ad.make_dual(b, a))


@pytest.mark.parametrize("heap", ["high", "low"])
@pytest.mark.parametrize("row", [0, 4])
def test_a_view_of_a_storage_that_was_freed_is_refused(torch, monkeypatch, heap, row):
    if heap == "low":  # as it is where Python is not position-independent
        for module in (writer, importlib.import_module("coopmat.interop.torch")):
            monkeypatch.setattr(module, "FAR", 1 << 62)
    a, flat = whole(torch, 4, 4), whole(torch, 8, 4)
    view = flat[row : row + 4]
    warm(cm.matmul, a, view)

    flat.untyped_storage().resize_(0)

    with pytest.raises(cm.ArgumentError, match="has no memory"):
        cm.matmul(a, view)


def test_the_operators_shortcuts_hide_nothing_from_torch(torch, way, way_of):
    import coopmat.torch as cmt

    class Seen(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **kwargs or {})

    sys.modules["coopmat.torch.matmul"]._shortcuts.forget()
    sys.modules["coopmat.torch.quantized"]._direct.forget()
    x, w, names = whole(torch, 2, 32), cm.quantize(whole(torch, 4, 32), "mxfp4"), []
    b = w.dequantize().T
    calls = {
        "matmul": lambda x: cmt.matmul(x, b),
        "quantized_matmul": lambda x: cmt.quantized_matmul(x, w.data, w.scales, "mxfp4"),
    }
    for name, call in calls.items():
        leaf = x.clone().requires_grad_()
        for context in (contextlib.nullcontext(x), torch.no_grad()):
            with context as given:
                warm(call, leaf if given is None else given)
        went, result = way_of(call, x)
        assert went == way and torch.equal(result, x @ b)

        assert call(leaf).grad_fn is not None
        assert torch.equal(torch.vmap(call)(x[None])[0], x @ b)
        with Seen():
            call(x)
        assert f"coopmat.{name}.default" in names
        with torch.profiler.profile() as profile:
            call(x)
        assert f"coopmat::{name}" in [event.name for event in profile.events()]


def test_a_scale_that_changes_in_place_is_noticed(torch):
    import coopmat.torch as cmt

    x, w = whole(torch, 2, 32), cm.quantize(whole(torch, 4, 32), "nvfp4")
    scale = torch.tensor(1.0)
    before = warm(cmt.quantized_matmul, x, w.data, w.scales, "nvfp4", global_scale=scale)

    scale *= 2

    after = cmt.quantized_matmul(x, w.data, w.scales, "nvfp4", global_scale=scale)
    assert torch.equal(after, 2 * before)


def test_an_addend_that_is_not_read_still_gets_its_gradient(torch):
    import coopmat.torch as cmt

    a, c = whole(torch, 4, 4), whole(torch, 4, 4)
    warm(cmt.matmul, a, a, c=c, beta=0)

    cmt.matmul(a, a, c=c.requires_grad_(), beta=0).sum().backward()

    assert torch.equal(c.grad, torch.zeros(4, 4))


def test_lengths_on_another_device_are_not_read_by_the_hosts_shortcut(torch, monkeypatch):
    """To read a GPU's would wait for it, and spoil a graph that is being captured."""
    q, lengths, read = whole(torch, 1, 1, 2, 16), torch.tensor([2]), []
    warm(cm.attention, q, q, q, kv_lengths=lengths)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: read.append(tensor.device))

    with pytest.raises(cm.ArgumentError, match="meta"):
        cm.attention(q, q, q, kv_lengths=lengths.to("meta"))

    assert not read


def test_a_kernel_for_aligned_tensors_is_given_no_others(torch, way, way_of):
    @cm.kernel
    def first(x: cm.Tensor, out: cm.Tensor):
        out[0] = x[0]

    cells, out = torch.arange(32.0), torch.zeros(1)
    warm(first.launch, cells[:16], out, device="sim:sm_80")

    for start, expected in ((16, way), (1, "long")):
        went = way_of(first.launch, cells[start : start + 16], out, device="sim:sm_80")[0]
        assert went == expected and out[0] == start


def test_a_dispatch_mode_sees_the_operator_after_it_has_a_shortcut(torch):
    from torch.utils._python_dispatch import TorchDispatchMode

    import coopmat.torch as cmt

    class Seen(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True  # torch's own guards then overlook it

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **kwargs or {})

    a, names = whole(torch, 4, 4), []
    warm(cmt.matmul, a, a)

    with Seen():
        cmt.matmul(a, a)

    assert names == ["coopmat.matmul.default"]


def test_a_view_of_a_tensor_that_has_moved_is_refused(torch):
    x, w = whole(torch, 2, 32), cm.quantize(whole(torch, 4, 32), "mxfp4")
    warm(cm.matmul, x, w.T)

    w.data.share_memory_()

    with pytest.raises(cm.ArgumentError, match="has since moved"):
        cm.matmul(x, w.T)

"""torch's tensors, read by their attributes: DLPack costs ten times as much."""

from __future__ import annotations

import ctypes
import functools
import mmap
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.interop.library import FAR, Library, Test
from coopmat.runtime import devices
from coopmat.runtime.array import Array, unpaired

_OPERATORS = "Use the operators of coopmat.torch"
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY  # that of make_fx
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # where it traces before autograd instead
_DUAL_LEVEL = functools.partial(vars(forward_ad).get, "_current_level")
_increment_versions = torch._C._increment_version
_FRESH_BYTES = 4 << 20  # from here on, malloc may well give pages that were never touched
_ELEMENTS: dict[Any, DType] = {}
_PLACES: dict[Any, Torch] = {}  # by torch's device


class Torch(Library):
    name = "torch"
    frees_in_stream_order = True
    key = operator.attrgetter("shape", "dtype")
    address = staticmethod(torch.Tensor.data_ptr)

    def __init__(self, tensor: Any) -> None:
        place = tensor.device
        self.on_host, self.device = place.type == "cpu", None
        if self.on_host:
            return
        try:
            self.device = devices.holder(*tensor.__dlpack_device__())
            current = getattr(torch._C, f"_{place.type}_getCurrentRawStream")
        except (ValueError, AttributeError):
            raise ArgumentError(
                f"coopmat cannot use a tensor on torch's device {place}",
                hint="For shapes without values, give compile() a cm.TensorSpec.",
            ) from None
        # `current_stream()` gives the same handle, but builds an object around it.
        self.stream = functools.partial(current, place.index)  # type: ignore[method-assign]

    def empty(self, beside: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        return _on_huge_pages(beside.new_empty(shape, dtype=torch_dtype(dtype)))

    def scratch(self, beside: Any, shape: tuple[int, ...], dtype: DType) -> Array | None:
        if not hasattr(torch, dtype.numpy_name):
            return None
        return Array.of(self.empty(beside, shape, dtype))  # in a capture, from the graph's own pool

    def guard(self, tensors: Sequence[Any]) -> list[Test]:
        tests = [Test(_DUAL_LEVEL, (), -1), Test(torch._C._len_torch_dispatch_stack, (), 0)]
        if any(x.requires_grad for x in tensors):
            tests.append(Test(torch.is_grad_enabled, (), False))
        # The native test that guards torch's compiled functions covers class, dispatch keys, type,
        # device, shape and strides, and keeps no tensor alive. It refuses one that comes twice.
        every = range(len(tensors))
        distinct = len({*map(id, tensors)}) == len(tensors)
        for group in [every] if distinct else [[index] for index in every]:
            alike = torch._C._dynamo.guards.TensorGuards(
                *(tensors[i] for i in group), dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
            tests.append(Test(alike.check, group, True))
        return tests + [Test(_has_storage, [i], True) for i in every if tensors[i].data_ptr() < FAR]

    def maker(self, result: Any) -> tuple[Any, ...] | None:
        if type(result) is not torch.Tensor:
            return None
        shape, dtype = tuple(result.shape), result.dtype
        if result.is_cpu:
            make = torch._C._dynamo.guards._empty_strided_cpu, shape, result.stride(), dtype
            if result.nbytes < _FRESH_BYTES:
                return make
            return (lambda: _on_huge_pages(make[0](*make[1:])),)
        template = result.new_empty(()).expand(shape)  # has one element, and the device
        return functools.partial(torch.empty_like, memory_format=torch.contiguous_format), template

    def keep(self, owner: Any) -> Any:
        kept = owner.detach()  # `Module.to` gives a parameter other memory
        kept.coopmat_address = getattr(owner, "coopmat_address", owner.data_ptr())
        return kept

    def has_moved(self, owner: Any) -> bool:
        # `share_memory_` and `resize_` change the storage itself, under all of its tensors.
        return hasattr(owner, "coopmat_address") and owner.coopmat_address != owner.data_ptr()

    def wrote(self, owner: Any) -> None:
        _increment_versions((owner,))  # so that autograd refuses the values that it had saved


def _has_storage(tensor: Any) -> bool:
    """One that was resized to nothing, as FSDP does, has the address 0."""
    return bool(tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize)


def _on_huge_pages(tensor: Any) -> Any:
    """As NumPy asks for. Faulting in small pages takes longer than a shallow product does."""
    if tensor.is_cpu and tensor.nbytes >= _FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr()
        skip = -start % mmap.PAGESIZE
        pages = ctypes.c_void_p(start + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.pythonapi.madvise(*pages, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    if not hasattr(torch, dtype.numpy_name):
        raise ArgumentError(f"torch has no type for a result of {dtype}")
    return getattr(torch, dtype.numpy_name)


def reader(kind: Any) -> Callable[[Any], Array]:
    return read if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else _refuse_subclass


def _refuse_subclass(tensor: Any) -> Array:
    raise ArgumentError(
        f"a {type(tensor).__name__} defines its own operations, so its memory is not its values",
        hint=f"Pass the plain tensor that it holds. {_OPERATORS} under torch.compile.",
    )


def read(tensor: Any) -> Array:
    if (tensor.requires_grad and torch.is_grad_enabled()) or (
        forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    ):
        raise ArgumentError(
            "a tensor requires a gradient, which this call would not record",
            hint=f"{_OPERATORS}. If no gradient is wanted, use torch.no_grad() or .detach().",
        )
    if (
        torch._C._get_tracing_state()
        or torch._C._get_dispatch_mode(_PROXY_MODE) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    ):
        raise ArgumentError(
            "torch is tracing, and would leave this call out of its graph", hint=f"{_OPERATORS}."
        )
    place = _PLACES.get(tensor.device) or _PLACES.setdefault(tensor.device, Torch(tensor))
    try:
        address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
    except (RuntimeError, ValueError) as error:
        raise ArgumentError(
            f"a tensor has no strided memory: {error}",
            hint=f"Make a sparse one dense. {_OPERATORS} under torch.func.",
        ) from None
    if tensor.is_neg():
        raise ArgumentError("a tensor is negated lazily", hint="Pass its .resolve_neg().")
    if 0 not in shape and not _has_storage(tensor):
        raise ArgumentError(f"a tensor of shape {shape} has no memory")
    dtype = _ELEMENTS.get(tensor.dtype) or _element(tensor.dtype)
    on_host = place.on_host
    array = Array(address, shape, strides, dtype, tensor, place.device, on_host, True, not on_host)
    array.library = place
    if address % dtype.itemsize:
        if not on_host:
            raise ArgumentError("a tensor's values are not aligned", hint="Pass its .clone().")
        return replace(read(tensor.detach().clone()), writable=False, original=array.numpy())
    return unpaired(array) if dtype is dtypes.e2m1 else array


def _element(theirs: Any) -> DType:
    name = str(theirs).removesuffix("_x2")
    if name in ("torch.int4", "torch.uint4"):  # torch leaves their layout to each subclass
        raise ArgumentError(f"{name} has no fixed layout", hint="Pass cm.packed of its bytes.")
    return _ELEMENTS.setdefault(theirs, dtypes.as_dtype(name))

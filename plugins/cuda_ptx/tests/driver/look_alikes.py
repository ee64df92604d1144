"""CuPy and a CUDA build of torch, as far as coopmat sees them, on the stand-in's memory."""

import contextlib
import math
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np

import coopmat as cm

from .tools import overwrite


class LookAlike:
    """Lends out memory without calling the driver, as a warm pool does."""

    def __init__(self, device):
        self.stream = 0  # the current one
        self.arena, self.used = device.empty(1 << 20, cm.u8), 0

    def allocate(self, shape, itemsize):
        start, self.used = self.used, self.used + (math.prod(shape) * itemsize + 255 & -256)
        return self.arena.address + start

    def array(self, values):
        made = self.empty(values.shape, values.dtype)
        overwrite(made, values)
        return made


@contextlib.contextmanager
def cupy(device):
    library = LookAlike(device)

    class ndarray:
        device = contextlib.nullcontext()

        def __init__(self, shape, dtype):
            self.shape, self.dtype = shape, np.dtype(dtype)
            self.strides = np.empty(shape, dtype).strides
            address = library.allocate(shape, self.dtype.itemsize)
            self.data = SimpleNamespace(ptr=address, device_id=0)

        def __dlpack__(self, **_):
            raise AssertionError("attributes are quicker")

        def __dlpack_device__(self):
            return 2, 0

    library.empty = ndarray
    cuda = SimpleNamespace(get_current_stream=lambda index: SimpleNamespace(ptr=library.stream))
    sys.modules["cupy"] = SimpleNamespace(ndarray=ndarray, empty=ndarray, cuda=cuda)
    try:
        yield library
    finally:
        del sys.modules["cupy"], library.arena
        sys.modules.pop("coopmat.interop.cupy", None)


@contextlib.contextmanager
def torch(device):
    """Real tensors without memory, which give an address and a device of the stand-in's."""
    import torch

    from coopmat.interop import torch as reading

    library = LookAlike(device)

    class Tensor(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        device, is_cpu = torch.device("cuda", 0), False

        def data_ptr(self):
            return self.address

        def __dlpack_device__(self):
            return 2, 0

        def new_empty(self, shape, dtype):
            return make(shape, dtype, library.allocate(shape, dtype.itemsize))

        def detach(self):
            alias = make(self.shape, self.dtype, self.address)
            alias.base = self
            return alias

    def make(shape, dtype, address):
        made = torch.empty(shape, dtype=dtype, device="meta").as_subclass(Tensor)
        made.address = address
        return made

    library.empty = lambda shape, dtype: Tensor.new_empty(None, shape, getattr(torch, dtype.name))
    current = {"create": True, "new": lambda index: library.stream}
    with (
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", **current),
        mock.patch.dict(reading._PLACES, clear=True),
    ):
        try:
            yield library
        finally:
            del library.arena

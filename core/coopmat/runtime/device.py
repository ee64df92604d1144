"""The contract between the runtime and something that runs kernels."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import numpy as np

from coopmat import dtypes
from coopmat.capability import Target
from coopmat.layout import Grid
from coopmat.runtime.array import Array, extents, row_major

if TYPE_CHECKING:
    from coopmat.runtime.compiled import Compiled

Evidence = Literal["simulated", "emulated", "software driver", "hardware"]


class Program(Protocol):
    """A kernel that is loaded on a device.

    To make repeated calls cheaper, it may also have `coopmat_bind(arguments, grid, varying)`,
    which gives a function of `(stream, *values)` and keeps no array. That launches with
    `arguments`, but for those at the indices `varying`, whose values it is given: an array's
    `base`, or a number.
    If the program's `reads_numpy` is true, a NumPy array may stand for its own address.
    """

    def __call__(self, arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
        """Starts it. It may return before the kernel ends.

        `arguments` follow the kernel's params: an `Array` on this device for each `Memory`,
        whose element 0 is at `Array.base`, and a Python number for each scalar. No extent of
        `grid` is 0. `stream` is what the user passed. If they passed none, it is the handle of
        the current stream of an array's library, or else None.
        """


class Device(abc.ABC):
    """What runs kernels. This base uses the host's memory; an `sdk.Accelerator` has its own."""

    name: str
    target: Target
    evidence: Evidence
    description: str = ""
    workers: int | None = None  # how many blocks it runs side by side, if it knows
    dlpack_device: tuple[int, int] | None = None  # DLPack's type and index for its own memory

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    @abc.abstractmethod
    def load(self, compiled: Compiled) -> Program:
        """Readies a kernel for launching. Called once for each kernel."""

    def reaches(self, other: Device | None) -> bool:
        """Whether its kernels can use the arrays in the memory of `other`."""
        return other is self

    def synchronize(self, stream: Any = None) -> None:  # noqa: B027
        """Waits for the work on `stream`, or for all work if it is None."""

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Array:
        """A new row-major array on this device, not initialised."""
        return Array.of_numpy(np.empty(extents(shape), dtypes.as_dtype(dtype).numpy), self)

    def array(self, values: Any) -> Array:
        """A row-major copy of host data on this device."""
        host = Array.of(values).numpy()
        return Array.of_numpy(host.copy(order="C"), self)


class Accelerator(Device):
    """A device with memory of its own. Host arrays are copied to it and back."""

    default_stream: Any = None  # what None stands for in a launch
    # Attributes that its arrays have, such as a vendor's array protocol, and what gives each.
    array_protocols: ClassVar[Mapping[str, Callable[[Array], Any]]] = {}

    def __init_subclass__(cls) -> None:
        # `Array.__getattr__` would do, but it slows down the reading of every other attribute.
        for name in cls.array_protocols:
            setattr(Array, name, property(functools.partial(_exported, name)))

    @abc.abstractmethod
    def allocate(self, size: int) -> tuple[int, object]:
        """The address of `size` > 0 new bytes, aligned to 256, and an object that owns them.

        They are freed when that object is collected, after the work that uses them has ended.
        """

    @abc.abstractmethod
    def upload(self, address: int, host_address: int, size: int) -> None:
        """Copies from the host. Returns once kernels on any stream would see the bytes."""

    @abc.abstractmethod
    def download(self, host_address: int, address: int, size: int) -> None:
        """Copies to the host, after all work on the device has ended."""

    def allocate_on(self, stream: Any, size: int) -> tuple[int, object]:
        """As `allocate`, for bytes that only work on `stream` uses. Neither end need wait."""
        return self.allocate(size)

    def stream_handle(self, stream: Any) -> Any:
        """What is equal for all the ways to name one stream: an integer, if libraries share it."""
        return stream

    def capturing(self, stream: Any) -> bool:
        """Whether work on `stream` is being recorded as a graph, so that nothing may wait."""
        return False

    def order(self, first: Any, then: Any) -> None:
        """Makes later work on the stream `then` wait for the work so far on `first`."""
        self.synchronize(first)

    def hold(self, stream: Any, owners: object) -> None:
        """Keeps `owners` alive until the work so far on `stream` has ended."""
        self.synchronize(stream)

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Array:
        return self._array_in(self.allocate, shape, dtype)

    def scratch(self, shape: Sequence[int], dtype: Any, stream: Any) -> Array:
        """A temporary for work on `stream`. Drop it once that work is queued."""
        return self._array_in(functools.partial(self.allocate_on, stream), shape, dtype)

    def _array_in(
        self, allocate: Callable[[int], tuple[int, object]], shape: int | Sequence[int], dtype: Any
    ) -> Array:
        sizes, element = extents(shape), dtypes.as_dtype(dtype)
        address, owner = allocate(max(math.prod(sizes) * element.itemsize, 1))
        return Array(address, sizes, row_major(sizes), element, owner, self, on_host=False)

    def array(self, values: Any) -> Array:
        host = Array.of_numpy(np.asarray(Array.of(values).numpy(), order="C"))
        copy = self.empty(host.shape, host.dtype)
        if host.size:
            self.upload(copy.address, host.address, host.span_bytes)
        return copy


def _exported(name: str, array: Array) -> Any:
    device = array.device
    if array.on_host or not isinstance(device, Accelerator) or name not in device.array_protocols:
        raise AttributeError(f"{array!r} has no {name}")
    return device.array_protocols[name](array)

"""Launches that carry tensor maps and may form clusters, through cuda-bindings."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

import coopmat as cm
from coopmat.sdk import Grid, Program
from coopmat_cuda_ptx.drivers import Image
from coopmat_cuda_ptx.drivers.bindings import Bindings, checked
from coopmat_cuda_ptx.drivers.streams import handle_of
from coopmat_cuda_ptx.hopper.launch import MAP_BYTES, Recipe, Start, TensorMap, addressed

_MOST_REMEMBERED = 1024
_FIRST_WITH_MAPS = 12000
_NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0  # in the driver's enumerations

# Drivers up to 13.1 set a bit in the map of a small array that CUTLASS and Triton both clear.
_LAST_FAULTY_DRIVER = 13010
_SMALL_BYTES = 128 << 10
_FAULTY_BIT = 64 + 21


@functools.cache
def _encoder() -> Callable[..., int]:
    """cuTensorMapEncodeTiled itself: cuda-bindings does not align the map as it requires."""
    found = cu.cuGetProcAddress(b"cuTensorMapEncodeTiled", _FIRST_WITH_MAPS, 0)
    address = int(checked("describe an array to TMA", found[:2]))
    if not address:
        raise cm.DeviceError("the NVIDIA driver has no tensor maps", hint="Update it.")
    pointer, number = ctypes.c_void_p, ctypes.c_int
    return ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(address)


@functools.lru_cache(maxsize=4 * _MOST_REMEMBERED)
def encoded(driver: Bindings, given: TensorMap, itemsize: int) -> bytes | None:
    """None if the driver refuses it, as its manual lets it do where lines overlap."""
    room, rank = ctypes.create_string_buffer(2 * MAP_BYTES), len(given.extents)
    at = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_BYTES
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    sizes = wide(*given.extents), wide(*given.strides), narrow(*given.box), narrow(*[1] * rank)
    fields = given.data_type, rank, given.address, *sizes
    options = _NOT_INTERLEAVED, given.swizzle, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS
    answer = driver.answer(lambda: (cu.CUresult(_encoder()(at, *fields, *options)),))
    if answer[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE:
        return None
    checked("describe an array to TMA", answer)
    data = bytearray(ctypes.string_at(at, MAP_BYTES))
    span = 1 + sum((n - 1) * step for n, step in zip(given.extents, (itemsize, *given.strides)))
    if span < _SMALL_BYTES and checked("start", cu.cuDriverGetVersion()) <= _LAST_FAULTY_DRIVER:
        data[_FAULTY_BIT // 8] &= ~(1 << _FAULTY_BIT % 8)
    return bytes(data)


class _Ready(NamedTuple):
    """A call of cuLaunchKernelEx. Nothing in it changes, so threads need not take turns."""

    arguments: tuple[Any, ...]
    held: object  # what its pointers lead to


class Mapped:
    """A `Program`. `plain` gives the one for arrays that TMA cannot take."""

    def __init__(
        self, driver: Bindings, image: Image, recipe: Recipe, plain: Callable[[], Program]
    ) -> None:
        self._driver, self._image, self._recipe, self._plain = driver, image, recipe, plain
        self._function, self._owner = driver.function(image)
        self._ready: dict[Hashable, _Ready] = {}
        ask = functools.partial(driver.call, f"load {image.entry}")
        registers = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        # With fewer registers in the pool than planned, the consumers would wait for ever.
        self.can_run = ask(cu.cuFuncGetAttribute, registers, self._function) >= (
            recipe.registers or 0
        )
        occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        each = ask(occupancy, self._function, image.threads, image.shared_bytes)
        self._resident = max(each * driver.multiprocessors, 1)
        if recipe.pairs:
            pairs = ask(cu.cuOccupancyMaxActiveClusters, self._function, self._config((2, 1, 1), 0))
            self._resident = max(min(self._resident, 2 * pairs), 1)

    def __call__(self, arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
        numbers, handle = addressed(arguments), 0 if stream is None else handle_of(stream)
        key = self._image.parameters.pack_numbers(numbers), grid, handle
        if ready := self._ready.get(key) or self._prepare(key, numbers, grid, handle):
            self._launch(ready, handle)
        else:
            self._plain()(arguments, grid, stream)

    def coopmat_bind(self, arguments: Sequence[Any], grid: Grid, varying: Sequence[int]) -> Any:
        numbers = addressed(arguments)
        if self._described(numbers, grid) is None:
            plain: Any = self._plain()
            return plain.coopmat_bind(arguments, grid, varying)
        pack, binding = self._image.parameters.only(varying).pack_numbers, object()

        def launch(stream: Any, *values: Any) -> None:
            key = pack(values), binding, 0 if stream is None else handle_of(stream)
            if (ready := self._ready.get(key)) is None:
                given = dict(enumerate(numbers)) | dict(zip(varying, values))
                ready = self._prepare(key, list(given.values()), grid, key[2])
                assert ready  # sizes and alignment alone decide that, and they do not vary
            self._launch(ready, key[2])

        return launch

    def _launch(self, ready: _Ready, stream: int) -> None:
        answer = self._driver.answer(cu.cuLaunchKernelEx, *ready.arguments)
        self._driver.launched(answer, self._image.entry, self._owner, stream)

    def _config(self, grid: Grid, stream: int, cluster: int = 2) -> Any:
        attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sizes = attribute.value.clusterDim
        sizes.x, sizes.y, sizes.z = cluster, 1, 1
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self._image.threads, 1, 1
        config.sharedMemBytes, config.hStream = self._image.shared_bytes, stream
        config.attrs, config.numAttrs = [attribute], int(cluster > 1)
        return config

    def _described(self, numbers: list[Any], grid: Grid) -> tuple[Start, bytes] | None:
        """How to start, and the bytes of the maps. None if TMA cannot take these arrays."""
        if (start := self._recipe.start(numbers, grid, self._resident)) is None:
            return None
        maps = [encoded(self._driver, x, y.itemsize) for x, y in zip(start.maps, self._recipe.maps)]
        return (start, b"".join(filter(None, maps))) if all(maps) else None

    def _prepare(self, key: Hashable, numbers: list[Any], grid: Grid, stream: int) -> _Ready | None:
        if (described := self._described(numbers, grid)) is None:
            return None
        (start, maps), parameters = described, self._image.parameters
        values = ctypes.create_string_buffer(parameters.pack_numbers(numbers) + maps)
        offsets = [*parameters.offsets, *range(parameters.size, len(values) - 1, MAP_BYTES)]
        base = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(offsets))(*(base + at for at in offsets))
        config = self._config(start.grid, stream, start.cluster)
        if len(self._ready) >= _MOST_REMEMBERED:
            self._ready = {}
        ready = _Ready((config, self._function, ctypes.addressof(pointers), 0), (values, pointers))
        return self._ready.setdefault(key, ready)

"""NVIDIA GPUs as devices: `cuda:N` through cuda-bindings, and `pycuda:N` through PyCUDA."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import warnings
from typing import Any, ClassVar

import coopmat as cm
from coopmat.sdk import Accelerator, Parameters, Program, device_index, with_room
from coopmat_cuda_ptx.architectures import LISTED
from coopmat_cuda_ptx.drivers import (
    Driver,
    Image,
    arrays,
    aside,
    bindings,
    mapped,
    ordering,
    streams,
)
from coopmat_cuda_ptx.hopper import check, fallback, patience
from coopmat_cuda_ptx.hopper.launch import Recipe
from coopmat_cuda_ptx.names import entry_name

_DLPACK_CUDA = 2


class Gpu(Accelerator):
    """One GPU. Opening it makes no context, and so takes none of its memory."""

    default_stream = 0
    array_protocols: ClassVar = {"__cuda_array_interface__": arrays.export}

    def __init__(self, name: str, driver: Driver, index: int) -> None:
        self.name = name
        self.dlpack_device = _DLPACK_CUDA, index
        self._held = ordering.Held()
        self.driver = driver
        self.evidence = "hardware"
        self.description = driver.model
        self.workers = driver.multiprocessors
        plain = "sm_{}{}".format(*driver.capability)
        try:
            self.target = cm.target(f"{plain}a" if f"{plain}a" in LISTED else plain)
        except cm.UnsupportedError:
            raise cm.DeviceError(
                f"{name} ({driver.model}) is {plain}, which coopmat cannot compile for",
                hint="Matrix units came with sm_70. Use device='cpu'.",
            ) from None
        self._wgmma_works: bool | None = None  # None leaves it to the checks
        self._passed: set[check.Check] = set()
        self._on_trial = False
        if self.target.group_mma and not isinstance(driver, bindings.Bindings):
            self.target = cm.target(fallback.TARGET)  # PyCUDA has no tensor maps

    def restricted(self, family: str) -> Gpu:
        """The same GPU and memory, compiling with only that family of matrix instructions."""
        other = copy.copy(self)
        other.name, other.target = f"{self.name}+{family}", cm.target(f"{self.target}+{family}")
        return other

    def reaches(self, other: cm.Device | None) -> bool:
        return isinstance(other, Gpu) and other.driver is self.driver

    def load(self, compiled: cm.Compiled) -> Program:
        if compiled.shared_bytes > self.driver.shared_limit:
            raise cm.UnsupportedError(
                f"{compiled.ir.name} needs {compiled.shared_bytes:,} bytes of shared memory, "
                f"and a block on {self.name} has {self.driver.shared_limit:,}",
                hint="Use smaller tiles or fewer stages.",
            )
        kernel, recipe = compiled.ir, Recipe.of(compiled.source)
        source, shared_bytes = compiled.source, compiled.shared_bytes
        if self._on_trial:
            source, shared_bytes = patience.impatient(source, shared_bytes)
        sizes = (recipe or kernel).threads, shared_bytes
        image = Image(source.encode() + b"\0", entry_name(kernel), Parameters(kernel), *sizes)
        if self._on_trial:
            return self._for_trial(image, recipe)
        if recipe is None:
            return self.driver.load(image)
        plain = fallback.plain_program(self, compiled)
        if isinstance(self.driver, bindings.Bindings) and all(
            self._passes(self.driver, x) for x in check.needed(source)
        ):
            program = mapped.Mapped(self.driver, image, recipe, plain)
            if program.can_run:
                return program
        return plain()

    def _for_trial(self, image: Image, recipe: Recipe | None) -> Program:
        assert recipe and isinstance(self.driver, bindings.Bindings)
        program = mapped.Mapped(self.driver, image, recipe, _refused)
        if not program.can_run:
            raise cm.DeviceError("the driver gave the kernel fewer registers than it asked for")
        return lambda arguments, _, stream: program(arguments, (check.MOST_BLOCKS, 1, 1), stream)

    def _passes(self, driver: bindings.Bindings, which: check.Check) -> bool:
        """Runs it on first need. One failure takes the whole device off the path."""
        if self._wgmma_works is None and which not in self._passed:
            device = copy.copy(self)
            device._on_trial = True
            try:
                with aside.stream(driver) as own:
                    mirrored = functools.partial(aside.mirrored, driver, own)
                    cause = which(check.Trial(device, own, mirrored))
            except cm.DeviceError as error:
                cause = error.cause
            if cause is None:
                self._passed.add(which)
            else:
                self._wgmma_works, self.target = False, cm.target(fallback.TARGET)
                warnings.warn(
                    f"{self.name} ({self.description}) failed its check of wgmma and TMA, so it "
                    f"uses mma.sync, which is slower: {cause}. Please report this.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return self._wgmma_works is not False

    def allocate(self, size: int) -> tuple[int, object]:
        size = min(size, sys.maxsize)  # so that the driver is what refuses it, whatever its size
        return with_room(lambda: self.driver.allocate(size))

    def allocate_on(self, stream: Any, size: int) -> tuple[int, object]:
        return self.driver.allocate_on(0 if stream is None else stream, min(size, sys.maxsize))

    def stream_handle(self, stream: Any) -> int:
        return streams.canonical(stream)

    def capturing(self, stream: Any) -> bool:
        return self.driver.capturing(streams.canonical(stream))

    def order(self, first: Any, then: Any) -> None:
        # A graph cannot wait for what is outside it: whoever launches the graph sees to that.
        if not (self.capturing(first) or self.capturing(then)):
            self.driver.order(first, then)

    def hold(self, stream: Any, owners: object) -> None:
        if not self.capturing(stream):  # what a graph uses is kept alive by whoever replays it
            self._held.add(streams.canonical(stream), self.driver.mark(stream), owners)

    def upload(self, address: int, host_address: int, size: int) -> None:
        self.driver.upload(address, host_address, size)
        # From pageable memory, the copy returns once the bytes are queued on the default stream.
        self.driver.synchronize(0)

    def download(self, host_address: int, address: int, size: int) -> None:
        self.synchronize()  # the copy itself does not wait for non-blocking streams
        self.driver.download(host_address, address, size)

    def synchronize(self, stream: Any = None) -> None:
        self.driver.synchronize(stream)
        self._held.release()


def _refused() -> Program:
    """A check that fell back to `mma.sync` would pass, and show nothing."""
    raise cm.DeviceError("the driver refused a tensor map")


def present() -> list[str]:
    """The GPUs that can be used: none, if the driver is missing."""
    names = []
    with contextlib.suppress(cm.DeviceError):
        for index in range(bindings.count()):
            with contextlib.suppress(cm.DeviceError):
                names.append(open_device(f"cuda:{index}").name)
    return names


def open_device(name: str) -> Gpu:
    plain, _, family = name.partition("+")
    if family:
        gpu = cm.device(plain)
        assert isinstance(gpu, Gpu)
        return gpu.restricted(family)
    hint = "They count from 0, among those that CUDA_VISIBLE_DEVICES names."
    kind, index = name.partition(":")[0], device_index(name, bindings.count(), hint)
    if kind == "cuda":
        return Gpu(f"cuda:{index}", bindings.Bindings(index), index)
    try:
        from coopmat_cuda_ptx.drivers.pycuda import PyCuda
    except ImportError as error:
        raise cm.DeviceError(
            f"{name} needs PyCUDA, which cannot be imported: {error}",
            hint=f"Run `pip install pycuda`, or use cuda:{index}, which does not need it.",
        ) from error
    return Gpu(f"pycuda:{index}", PyCuda(index), index)

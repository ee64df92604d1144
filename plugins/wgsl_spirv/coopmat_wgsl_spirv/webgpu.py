"""The devices `webgpu:N`, through wgpu-py."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import coopmat as cm
from coopmat.sdk import Program, device_index, exclusive
from coopmat_wgsl_spirv import profiles
from coopmat_wgsl_spirv.host import (
    Binding,
    Buffer,
    Limits,
    ShaderDevice,
    ShaderProgram,
    assumed_workers,
)
from coopmat_wgsl_spirv.profiles import Feature, Profile
from coopmat_wgsl_spirv.shader.flatten import flatten
from coopmat_wgsl_spirv.vulkan.physical import Physical, of_any_version, physical_devices
from coopmat_wgsl_spirv.wgsl.emitter import emit

_WANTED = {"shader-f16", "subgroup", "subgroup-barrier"}


@functools.cache
def _adapters() -> list[Any]:
    """Discrete GPUs first and software drivers last. OpenGL is not up to WebGPU's compute."""
    # On Linux that leaves Vulkan, so without it wgpu need not even be loaded.
    if importlib.util.find_spec("wgpu") is None or (
        sys.platform == "linux" and not of_any_version()
    ):
        return []
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    # Probing OpenGL makes Mesa's LLVM global in the process, and a library with an LLVM of its own,
    # such as Triton, then crashes as it loads. It is too late if the user has started wgpu already.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL"]
    order = {"DiscreteGPU": 0, "CPU": 2}
    return sorted(found, key=lambda adapter: order.get(adapter.info["adapter_type"], 1))


def _in_vulkan(adapter: Any) -> Physical | None:
    info = adapter.info
    same = (
        physical
        for physical in (physical_devices() if info["backend_type"] == "Vulkan" else ())
        if (physical.core.vendorID, physical.core.deviceID)
        == (info["vendor_id"], info["device_id"])
    )
    return next(same, None)


def profile_of(adapter: Any) -> Profile:
    features: set[Feature] = {"wgpu", "f16"} if "shader-f16" in adapter.features else {"wgpu"}
    # Subgroups are of use only if all have one size. wgpu-py does not tell, so Vulkan is asked.
    physical, lanes = _in_vulkan(adapter), 1
    if physical and adapter.features >= {"subgroup", "subgroup-barrier"}:
        least, most = physical.subgroup_sizes
        lanes = least if least == most <= 64 else 1
        if lanes > 1 and not physical.is_lavapipe:  # where it is the whole workgroup's
            features.add("subgroup_barrier")
    limits = adapter.limits
    return Profile(
        "wgsl",
        f"{adapter.info['device']}, through wgpu on {adapter.info['backend_type']}",
        lanes,
        limits["max-compute-workgroup-storage-size"],
        min(
            limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
        ),
        frozenset(features),
    )


class WebGpu(ShaderDevice):
    def __init__(self, name: str, adapter: Any, profile: Profile) -> None:
        super().__init__()
        self.name, self.adapter = name, adapter
        self.description = profile.description
        kind, physical = adapter.info["adapter_type"], _in_vulkan(adapter)
        self.evidence = "software driver" if kind == "CPU" else "hardware"
        assumed = assumed_workers(kind == "DiscreteGPU", kind == "CPU")
        self.workers = physical.workers if physical else assumed
        self.target = cm.target(profiles.register(profile, name))
        self.limits = Limits(
            adapter.limits["max-buffer-size"],
            min(adapter.limits["max-storage-buffer-binding-size"], (1 << 31) - 1) & -16,
            adapter.limits["max-storage-buffers-per-shader-stage"],
        )

    @functools.cached_property
    def _device(self) -> Any:
        features = sorted(_WANTED & self.adapter.features)
        return self.adapter.request_device_sync(required_features=features)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """wgpu's device, whose errors become ours."""
        import wgpu

        try:
            with self.lock:
                yield self._device
        except wgpu.GPUError as error:
            raise cm.DeviceError(f"{self.name} failed: {error}") from error

    def load(self, compiled: cm.Compiled) -> Program:
        return _Pipelines(self, compiled)

    def create(self, size: int, address: int) -> Buffer:
        with self.opened() as gpu:
            usage = "STORAGE|COPY_SRC|COPY_DST"
            return Buffer(gpu.create_buffer(size=size, usage=usage), size, address)

    def write(self, buffer: Buffer, offset: int, host_address: int, size: int) -> None:
        first, end = offset & -4, offset + size + 3 & -4
        data = (ctypes.c_char * size).from_address(host_address)
        with self.opened() as gpu:
            if end - first > size:  # WebGPU copies whole words
                before = gpu.queue.read_buffer(buffer.handle, first, 4)[: offset - first]
                after = gpu.queue.read_buffer(buffer.handle, end - 4, 4)[offset + size - end + 4 :]
                data = b"".join([before, data, after])  # type: ignore[assignment]
            gpu.queue.write_buffer(buffer.handle, first, memoryview(data).cast("B"))
            gpu.queue.submit([])  # until then wgpu keeps a copy of the data, and the buffer
            self.wait()

    def read(self, buffer: Buffer, offset: int, host_address: int, size: int) -> None:
        first, end = offset & -4, offset + size + 3 & -4
        with self.opened() as gpu:
            data = gpu.queue.read_buffer(buffer.handle, first, end - first)
        host = memoryview((ctypes.c_char * size).from_address(host_address)).cast("B")
        host[:] = data[offset - first :][:size]

    def wait(self) -> None:
        with self.opened() as gpu:
            gpu.queue.on_submitted_work_done_sync()


class SharingProgram(ShaderProgram):
    """WebGPU forbids two bindings of a buffer that is written to.

    Arrays that lie in such a buffer share one binding, in a shader that is made for that.
    """

    def __init__(self, device: ShaderDevice, compiled: cm.Compiled) -> None:
        super().__init__(device, compiled)
        self._compiled = compiled
        apart = tuple(buffer.binding for buffer in self.interface.buffers)
        self._sources = {apart: compiled.source}  # by the binding of each array

    @abc.abstractmethod
    def run(
        self, source: str, bindings: list[Binding], arguments: bytes, groups: tuple[int, int]
    ) -> None:
        """As `submit`, with each binding given once."""

    def bindings(self, arrays: list[cm.Array]) -> list[Binding]:
        bindings = super().bindings(arrays)
        for array, described in zip(arrays, self.interface.buffers):
            if described.written:
                together = [i for i, other in enumerate(arrays) if other.owner is array.owner]
                joint = self.binding(array.owner, [arrays[i] for i in together], described.name)
                bindings = [joint if i in together else own for i, own in enumerate(bindings)]
        # Not in `submit`: a thread that has the compiler's lock may be waiting for the device's.
        if (numbers := _numbered(bindings)) not in self._sources:
            self._sources[numbers] = self._source(numbers)
        return bindings

    @exclusive
    def _source(self, numbers: tuple[int, ...]) -> str:
        kernel, target = self._compiled.lowered, self._compiled.target
        return emit(flatten(kernel, profiles.KNOWN[target.name], target, numbers))

    def submit(self, bindings: list[Binding], arguments: bytes, groups: tuple[int, int]) -> None:
        source = self._sources[_numbered(bindings[: len(self.interface.buffers)])]
        self.run(source, list({id(x): x for x in bindings}.values()), arguments, groups)


def _numbered(bindings: list[Binding]) -> tuple[int, ...]:
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(id(binding), len(numbers) + 1) for binding in bindings)


class _Pipelines(SharingProgram):
    device: WebGpu

    def __init__(self, device: WebGpu, compiled: cm.Compiled) -> None:
        super().__init__(device, compiled)
        self._pipelines: dict[str, tuple[Any, Any]] = {}  # each with its layout, by source
        with device.opened() as gpu:
            size = self.interface.arguments_bytes
            self._arguments = gpu.create_buffer(size=size, usage="UNIFORM|COPY_DST")

    def run(
        self, source: str, bindings: list[Binding], arguments: bytes, groups: tuple[int, int]
    ) -> None:
        resources = [{"buffer": self._arguments, "offset": 0, "size": len(arguments)}]
        resources += [
            {"buffer": x.buffer.handle, "offset": x.offset, "size": x.size} for x in bindings
        ]
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        with self.device.opened() as gpu:
            if source not in self._pipelines:
                stage = {"module": gpu.create_shader_module(code=source), "entry_point": "main"}
                made = gpu.create_compute_pipeline(layout="auto", compute=stage)
                self._pipelines[source] = made, made.get_bind_group_layout(0)
            pipeline, layout = self._pipelines[source]
            encoder = gpu.create_command_encoder()
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, gpu.create_bind_group(layout=layout, entries=entries))
            compute.dispatch_workgroups(*groups)
            compute.end()
            gpu.queue.write_buffer(self._arguments, 0, arguments)
            gpu.queue.submit([encoder.finish()])


def present() -> list[str]:
    return [f"webgpu:{index}" for index in range(len(_adapters()))]


def open_device(name: str) -> WebGpu:
    hint = "coopmat needs `pip install wgpu`, and Vulkan, Metal or Direct3D. Devices count from 0."
    index = device_index(name, len(_adapters()), hint)
    adapter = _adapters()[index]
    return WebGpu(f"webgpu:{index}", adapter, profile_of(adapter))

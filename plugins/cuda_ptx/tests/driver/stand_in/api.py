"""The CUDA driver API, as strict as its manual allows. Annotations give the C types."""

import ctypes
import itertools
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
from cuda.bindings import driver as cu

from .kernels import Function, Launch, Module
from .machine import CHIPS, Context, Event, Refusal, Stream, Wait, require

Handle = c_uint64
OutHandle, OutInt = POINTER(c_uint64), POINTER(c_int)

_PLAIN_SHARED = 48 << 10
_PARAM_END, _PARAM_BUFFER, _PARAM_SIZE = 0, 1, 2
_LEGACY_STREAM = 1


class _Stack(threading.local):
    def __init__(self):
        self.handles = []
        self.capture_mode = int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)


class Api:
    def __init__(self):
        self.started = False
        self.objects = {}  # contexts, streams, modules, functions and graphs, by handle
        self.primary = {}  # handles, by GPU
        self.stack = _Stack()  # of this thread's contexts
        self.launches = []
        self.rewrite = None  # a test's change to the PTX that is loaded next
        self._handles = itertools.count(0x1000, 0x10)
        self._texts = {
            int(status): ctypes.create_string_buffer(
                status.name.removeprefix("CUDA_ERROR_").lower().replace("_", " ").encode()
            )
            for status in cu.CUresult
        }

    def all(self, kind):
        return [item for item in self.objects.values() if isinstance(item, kind)]

    def _add(self, item):
        handle = next(self._handles)
        self.objects[handle] = item
        return handle

    def _chip(self, index):
        require(0 <= index < len(CHIPS), "INVALID_DEVICE")
        return CHIPS[index]

    def _context(self):
        require(self.stack.handles, "INVALID_CONTEXT")
        context = self.objects.get(self.stack.handles[-1])
        require(context, "CONTEXT_IS_DESTROYED")
        require(context.fault is None, context.fault)
        return context

    def _idle_context(self):
        """For the calls that cannot be made while a graph is captured."""
        require(all(s.captured is None for s in self.all(Stream)), "STREAM_CAPTURE_UNSUPPORTED")
        return self._context()

    def _beside_captures(self, handle):
        """A stream to wait for or allocate on. During a capture, that takes relaxed mode."""
        stream = self._stream(handle)
        relaxed = self.stack.capture_mode == cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        if not relaxed or stream.blocking or stream.captured is not None:
            self._idle_context()
        return stream

    def _get(self, handle, kind):
        context, item = self._context(), self.objects.get(handle)
        require(isinstance(item, kind) and item.context is context, "INVALID_HANDLE")
        return item

    def _stream(self, handle):
        return self._context().default if handle <= _LEGACY_STREAM else self._get(handle, Stream)

    # The driver and its GPUs

    def cuInit(self, flags: c_uint):
        require(flags == 0, "INVALID_VALUE")
        self.started = True

    def cuGetErrorString(self, status: c_int, out: OutHandle):
        out[0] = ctypes.addressof(self._texts[status])

    def cuDeviceGetCount(self, out: OutInt):
        out[0] = len(CHIPS)

    def cuDeviceGet(self, out: OutInt, index: c_int):
        self._chip(index)
        out[0] = index

    def cuDeviceGetName(self, out: c_void_p, size: c_int, index: c_int):
        name = self._chip(index).model.encode()[: size - 1] + b"\0"
        ctypes.memmove(out, name, len(name))

    def cuDeviceComputeCapability(self, major: OutInt, minor: OutInt, index: c_int):
        major[0], minor[0] = self._chip(index).major, self._chip(index).minor

    def cuDeviceGetAttribute(self, out: OutInt, attribute: c_int, index: c_int):
        chip = self._chip(index)
        out[0] = {
            "COMPUTE_CAPABILITY_MAJOR": chip.major,
            "COMPUTE_CAPABILITY_MINOR": chip.minor,
            "MULTIPROCESSOR_COUNT": chip.multiprocessors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": chip.shared_limit,
            "MAX_SHARED_MEMORY_PER_BLOCK": _PLAIN_SHARED,
            "MAX_THREADS_PER_BLOCK": 1024,
            "MAX_REGISTERS_PER_BLOCK": 65536,
            "WARP_SIZE": 32,
            "MEMORY_POOLS_SUPPORTED": 1,
        }[cu.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    # Contexts

    def cuDevicePrimaryCtxRetain(self, out: OutHandle, index: c_int):
        self._chip(index)
        if index not in self.primary:
            self.primary[index] = self._add(Context(index))
        out[0] = self.primary[index]

    def cuCtxCreate(self, out: OutHandle, options: c_void_p, flags: c_uint, index: c_int):
        self._chip(index)
        out[0] = self._add(Context(index))
        self.stack.handles.append(out[0])

    def cuCtxDestroy(self, handle: Handle):
        require(handle not in self.primary.values(), "INVALID_CONTEXT")
        context = self.objects.pop(handle)
        self.objects = {
            key: item
            for key, item in self.objects.items()
            if getattr(item, "context", None) is not context
        }
        if self.stack.handles[-1:] == [handle]:
            self.stack.handles.pop()

    cuCtxDetach = cuCtxDestroy

    def cuCtxPushCurrent(self, handle: Handle):
        require(isinstance(self.objects.get(handle), Context), "INVALID_CONTEXT")
        self.stack.handles.append(handle)

    def cuCtxPopCurrent(self, out: OutHandle):
        require(self.stack.handles, "INVALID_CONTEXT")
        out[0] = self.stack.handles.pop()

    def cuCtxGetCurrent(self, out: OutHandle):
        out[0] = self.stack.handles[-1] if self.stack.handles else 0

    def cuCtxGetDevice(self, out: OutInt):
        out[0] = self._context().index

    def cuCtxSynchronize(self):
        self._idle_context().wait()

    # Memory

    def cuMemAlloc(self, out: OutHandle, size: c_size_t):
        out[0] = self._idle_context().allocate(size)

    def cuMemFree(self, address: Handle):
        # It "may" wait for the kernels that use the memory, so here it does not.
        require(self._idle_context().memory.pop(address, None) is not None, "INVALID_VALUE")

    def cuMemAllocAsync(self, out: OutHandle, size: c_size_t, stream: Handle):
        """The memory is there only from that point of the stream on, and anew in each replay."""
        context = self._context()
        if self._stream(stream).captured is None:
            self._beside_captures(stream)
        out[0] = address = context.allocate(size)
        data = context.memory.pop(address)
        context.enqueue(self._stream(stream), lambda: context.memory.update({address: data.copy()}))

    def cuMemFreeAsync(self, address: Handle, stream: Handle):
        context = self._context()
        context.enqueue(self._stream(stream), lambda: context.memory.pop(address))

    def cuMemcpyHtoD(self, address: Handle, host: c_void_p, size: c_size_t):
        context = self._idle_context()
        place = context.bytes_at(address, size)
        staged = np.frombuffer(ctypes.string_at(host, size), np.uint8)
        context.wait(context.default)
        context.enqueue(context.default, lambda: np.copyto(place, staged))

    def cuMemcpyDtoH(self, host: c_void_p, address: Handle, size: c_size_t):
        context = self._idle_context()
        place = context.bytes_at(address, size)
        context.wait(context.default)
        ctypes.memmove(host, place.ctypes.data, size)

    def cuPointerGetAttribute(self, out: OutInt, attribute: c_int, address: Handle):
        assert attribute == cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        holders = [each for each in self.all(Context) if address >> 32 << 32 in each.memory]
        require(holders, "INVALID_VALUE")
        out[0] = holders[0].index

    # Streams and graphs

    def cuStreamCreate(self, out: OutHandle, flags: c_uint):
        blocking = flags != cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        out[0] = self._add(Stream(self._context(), blocking))

    def cuStreamDestroy(self, handle: Handle):
        self._get(handle, Stream)
        del self.objects[handle]

    def cuStreamSynchronize(self, handle: Handle):
        self._context().wait(self._beside_captures(handle))

    def cuStreamBeginCapture(self, handle: Handle, mode: c_int):
        self._get(handle, Stream).captured = []

    def cuStreamIsCapturing(self, handle: Handle, out: OutInt):
        out[0] = self._stream(handle).captured is not None

    def cuEventCreate(self, out: OutHandle, flags: c_uint):
        out[0] = self._add(Event(self._context()))

    def cuEventRecord(self, handle: Handle, stream: Handle):
        event, queue = self._get(handle, Event), self._stream(stream)
        assert queue.captured is None, "the stand-in has no events in graphs"
        event.pending = True
        event.context.enqueue(queue, event)

    def cuEventQuery(self, handle: Handle):
        require(isinstance(self.objects.get(handle), Event), "INVALID_HANDLE")
        require(not self.objects[handle].pending, "NOT_READY")

    def cuEventDestroy(self, handle: Handle):
        self._get(handle, Event)
        del self.objects[handle]

    def cuStreamWaitEvent(self, stream: Handle, event: Handle, flags: c_uint):
        queue = self._stream(stream)
        require(queue.captured is None, "STREAM_CAPTURE_ISOLATION")
        queue.context.enqueue(queue, Wait(self._get(event, Event)))

    def cuStreamEndCapture(self, handle: Handle, out: OutHandle):
        stream = self._get(handle, Stream)
        out[0], stream.captured = self._add(stream.captured), None

    def cuGraphInstantiateWithFlags(self, out: OutHandle, graph: Handle, flags: c_uint64):
        out[0] = self._add(list(self.objects[graph]))

    def cuGraphLaunch(self, graph: Handle, stream: Handle):
        for work in self.objects[graph]:
            self._context().enqueue(self._stream(stream), work)

    def cuGraphDestroy(self, graph: Handle):
        del self.objects[graph]

    cuGraphExecDestroy = cuGraphDestroy

    # Kernels

    def cuModuleLoadDataEx(
        self, out: OutHandle, image: c_char_p, count: c_uint, options: OutInt, values: OutHandle
    ):
        context, text = self._context(), image.decode("ascii")
        where = {cu.CUjit_option(options[i]).name.removeprefix("CU_JIT_"): i for i in range(count)}

        def write(log, message):
            if f"{log}_LOG_BUFFER" in where:
                size = where[f"{log}_LOG_BUFFER_SIZE_BYTES"]
                data = message.encode()[: values[size] - 1]
                ctypes.memmove(values[where[f"{log}_LOG_BUFFER"]], data + b"\0", len(data) + 1)
                values[size] = len(data)

        write("INFO", "")
        rewrite, self.rewrite = self.rewrite, None
        try:
            out[0] = self._add(Module(context, rewrite(text) if rewrite else text))
        except Refusal as refusal:
            write("ERROR", refusal.log)
            raise
        write("ERROR", "")

    def cuModuleUnload(self, handle: Handle):
        self._idle_context()
        self._get(handle, Module).loaded = False
        del self.objects[handle]

    def cuModuleGetFunction(self, out: OutHandle, module: Handle, name: c_char_p):
        out[0] = self._add(Function(self._get(module, Module), name.decode()))

    def cuFuncSetAttribute(self, handle: Handle, attribute: c_int, value: c_int):
        assert attribute == cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        function = self._get(handle, Function)
        require(0 <= value <= CHIPS[function.context.index].shared_limit, "INVALID_VALUE")
        function.shared_limit = value

    def cuLaunchKernel(
        self,
        handle: Handle,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        width: c_uint,
        height: c_uint,
        depth: c_uint,
        shared_bytes: c_uint,
        stream: Handle,
        pointers: OutHandle,
        extra: OutHandle,
    ):
        function, queue = self._get(handle, Function), self._stream(stream)
        require(function.module.loaded, "INVALID_HANDLE")
        require(0 < x < 1 << 31 and 0 < y < 1 << 16 and 0 < z < 1 << 16, "INVALID_VALUE")
        require(shared_bytes <= (function.shared_limit or _PLAIN_SHARED), "INVALID_VALUE")
        require(0 < width <= 1024 and height == depth == 1, "INVALID_VALUE")
        require(function.threads in (None, width), "INVALID_VALUE")
        require(not (pointers and extra), "INVALID_VALUE")
        declared = function.entry.parameters
        if extra:
            listed = list(itertools.takewhile(lambda i: extra[i] != _PARAM_END, range(0, 64, 2)))
            given = {extra[i]: extra[i + 1] for i in listed}
            size = c_size_t.from_address(given[_PARAM_SIZE]).value
            require(size == function.entry.parameter_bytes, "LAUNCH_OUT_OF_RESOURCES")
            pointers = [given[_PARAM_BUFFER] + offset for offset, _ in declared]
        require(pointers or not declared, "INVALID_VALUE")
        values = [ctypes.string_at(pointers[i], size) for i, (_, size) in enumerate(declared)]
        launch = Launch(function, (x, y, z), width, shared_bytes, stream, values)
        self.launches.append(launch)
        function.context.enqueue(queue, launch.run)

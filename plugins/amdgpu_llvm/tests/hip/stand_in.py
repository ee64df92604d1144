"""A stand-in for libamdhip64.so, which the real pyhip loads. Its kernels run on the emulator.

It cannot be unloaded, so `install` is for a process of its own. It lays out a launch's arguments
by the code object's own metadata, as HIP does, and runs work as late as HIP may.
"""

import ctypes
import gc
import importlib.util
import itertools
import re
import struct
import threading
import traceback
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import numpy as np

from coopmat.sdk import Region
from coopmat_amdgpu_llvm import toolchain
from coopmat_amdgpu_llvm.emulator import Entry
from coopmat_amdgpu_llvm.toolchain import linker, listing
from tests import callback_library

# What it takes from HIP's headers. `test_library.py` checks each.
CONSTANTS = {
    "hipErrorInvalidValue": 1,
    "hipErrorOutOfMemory": 2,
    "hipErrorNoDevice": 100,
    "hipErrorInvalidDevice": 101,
    "hipErrorNoBinaryForGpu": 209,
    "hipErrorInvalidHandle": 400,
    "hipErrorNotFound": 500,
    "hipErrorIllegalAddress": 700,
    "hipErrorUnknown": 999,
    "hipMemcpyHostToDevice": 1,
    "hipMemcpyDeviceToHost": 2,
    "HIP_LAUNCH_PARAM_BUFFER_POINTER": 1,
    "HIP_LAUNCH_PARAM_BUFFER_SIZE": 2,
    "HIP_LAUNCH_PARAM_END": 3,
}
PROPERTIES = {"name": 0, "multiProcessorCount": 336, "gcnArchName": 396}

GPUS = [
    ("Stand-in MI300X", "gfx942:sramecc+:xnack-", 304),
    ("", "gfx1030", 40),
    ("W", "gfx1100", 48),
]
MEMORY_BYTES = 64 << 20

OutInt, OutHandle = ctypes.POINTER(c_int), ctypes.POINTER(c_void_p)


class Refusal(Exception):
    """HIP's answer is this error: its name, after hipError."""


def require(condition, name):
    if not condition:
        raise Refusal(name)


class _Thread(threading.local):
    current = 0  # each thread's own


class Runtime:
    def __init__(self):
        self.thread = _Thread()
        self.built = {}  # the source and chip of each code object
        self.memory = {}  # (GPU, bytes), by address
        self.objects = {}  # modules, functions and streams, by handle
        self.queue = []  # (GPU, stream, work)
        self.injected = {}  # the error that a call gives, by its name
        self.bugs = []
        self._lock = threading.RLock()
        self._handles = itertools.count(0x1000, 0x10)

    def _new(self, item):
        self.objects[handle := next(self._handles)] = item
        return handle

    def _own(self, handle, kind):
        require(self.objects.get(handle, ())[:2] == (kind, self.thread.current), "InvalidHandle")
        return self.objects[handle][2:]

    def _run(self, due):
        for item in [x for x in self.queue if x[0] == self.thread.current and due(x[1])]:
            self.queue.remove(item)
            item[2]()

    def _on_device(self, address, size):
        return any(
            gpu == self.thread.current and start <= address <= start + data.size - size
            for start, (gpu, data) in self.memory.items()
        )

    def hipDriverGetVersion(self, out: OutInt):
        out[0] = 60342134

    def hipGetDeviceCount(self, out: OutInt):
        out[0] = len(GPUS)

    def hipGetDevice(self, out: OutInt):
        out[0] = self.thread.current

    def hipSetDevice(self, index: c_int):
        require(0 <= index < len(GPUS), "InvalidDevice")
        self.thread.current = index

    def hipGetDeviceProperties(self, out: c_void_p, index: c_int):
        name, processor, units = GPUS[index]
        values = name.encode(), struct.pack("i", units), processor.encode()
        for offset, value in zip(PROPERTIES.values(), values):
            ctypes.memmove(out + offset, value, len(value))

    def hipMalloc(self, out: OutHandle, size: c_size_t):
        used = sum(data.size for _, data in self.memory.values())
        require(used + size <= MEMORY_BYTES, "OutOfMemory")
        raw = np.full(size + 256, 0xFF, np.uint8)
        data = raw[-raw.ctypes.data % 256 :][:size]
        self.memory[data.ctypes.data] = self.thread.current, data
        out[0] = data.ctypes.data

    def hipFree(self, address: c_void_p):
        require(self.memory.pop(address, None), "InvalidValue")

    def hipMemcpy(self, to: c_void_p, source: c_void_p, size: c_size_t, kind: c_int):
        upload = kind == CONSTANTS["hipMemcpyHostToDevice"]
        require(upload or kind == CONSTANTS["hipMemcpyDeviceToHost"], "InvalidValue")
        require(self._on_device(to if upload else source, size), "InvalidValue")
        self._run(lambda stream: not stream)
        data = ctypes.string_at(source, size)
        self.queue.append((self.thread.current, None, lambda: ctypes.memmove(to, data, size)))
        self._run(lambda stream: not stream and not upload)

    def hipStreamCreate(self, out: OutHandle):
        """It does not take turns with the default stream, as torch's do not."""
        out[0] = self._new(("stream", self.thread.current))

    def hipStreamDestroy(self, stream: c_void_p):
        del self.objects[stream]

    def hipStreamSynchronize(self, stream: c_void_p):
        if stream:
            self._own(stream, "stream")
        self._run(lambda other: other == stream)

    def hipDeviceSynchronize(self):
        self._run(bool)
        self._run(lambda stream: True)

    def hipModuleLoadData(self, out: OutHandle, image: c_void_p):
        start, count = struct.unpack("<40xQ12xH", ctypes.string_at(image, 62))
        code = ctypes.string_at(image, start + 64 * count)
        source, chip = self.built[code]
        require(GPUS[self.thread.current][1].startswith(chip.processor), "NoBinaryForGpu")
        out[0] = self._new(("module", self.thread.current, code, Entry(source, chip)))

    def hipModuleUnload(self, module: c_void_p):
        self._own(module, "module")
        self.objects = {k: x for k, x in self.objects.items() if module not in (k, x[-1])}

    def hipModuleGetFunction(self, out: OutHandle, module: c_void_p, name: c_char_p):
        require(b"\0" + name + b".kd\0" in self._own(module, "module")[0], "NotFound")
        out[0] = self._new(("function", self.thread.current, module))

    def hipModuleLaunchKernel(
        self, function: c_void_p, x: c_uint, y: c_uint, z: c_uint,
        threads: c_uint, down: c_uint, deep: c_uint, shared: c_uint,
        stream: c_void_p, pointers: c_void_p, extra: OutHandle,
    ):  # fmt: skip
        code, entry = self._own(*self._own(function, "function"), "module")
        if stream:
            self._own(stream, "stream")
        tags = [
            CONSTANTS[f"HIP_LAUNCH_PARAM_{x}"] for x in ("BUFFER_POINTER", "BUFFER_SIZE", "END")
        ]
        require(not pointers and extra[0:5:2] == tags, "InvalidValue")
        expected = listing._metadata(code, b".max_flat_workgroup_size")
        require((threads, down, deep, shared) == (expected, 1, 1, 0), "InvalidValue")
        packed = ctypes.string_at(extra[1], c_size_t.from_address(extra[3]).value)
        require(len(packed) == listing._metadata(code, b".kernarg_segment_size"), "InvalidValue")
        offsets = re.findall(rb"(?s)\xa7\.offset\xcc?(.)", listing._section(code, b".note"))
        arguments = [
            np.frombuffer(packed, kind.dtype, 1, at[0])[0]
            for kind, at in zip(entry.module.parameters.values(), offsets, strict=True)
        ]

        def work():
            own = [(at, x) for at, (gpu, x) in self.memory.items() if gpu == self.thread.current]
            regions = [Region("device memory", data, at) for at, data in own]
            entry.launch(arguments, (x, y, z), threads // entry.chip.lanes, regions)

        self.queue.append((self.thread.current, stream, work))

    def address(self, name):
        function = getattr(self, name, None)

        def callback(*arguments):
            try:
                require(name not in self.injected, self.injected.get(name))
                with self._lock:
                    gc.disable()  # the real runtime runs no finalizers in the middle of a call
                    try:
                        function(*arguments)
                    finally:
                        gc.enable()
            except Refusal as refusal:
                return CONSTANTS[f"hipError{refusal}"]
            except Exception:
                self.bugs.append(f"in {name}: {traceback.format_exc()}")
                return CONSTANTS["hipErrorUnknown"]
            return 0

        types = function.__annotations__.values() if function else ()
        return _kept(ctypes.CFUNCTYPE(c_int, *types)(callback))


def _kept(pointer):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pointer))  # for as long as the process lives
    return ctypes.cast(pointer, c_void_p).value


def install():
    """The object file stands for the code object, so that these tests need no linker."""
    runtime, assemble = Runtime(), toolchain.assemble

    def remembering(source, chip):
        binary = assemble(source, chip)
        runtime.built[binary.code] = source, chip
        return binary

    toolchain.assemble, linker.link, linker.find = remembering, bytes, lambda: ("none", 0)
    folder = Path(importlib.util.find_spec("pyhip").origin).parent
    text = "".join(path.read_text() for path in folder.glob("*.py"))
    symbols = {name: runtime.address(name) for name in re.findall(r"_libhip\w*\.(hip\w+)", text)}
    no_text = _kept(ctypes.CFUNCTYPE(c_void_p, c_int)(lambda error: None))
    symbols |= dict.fromkeys(("hipGetErrorString", "hiprtcGetErrorString"), no_text)
    for name in ("libamdhip64.so", "libhiprtc.so"):
        callback_library.load(name, symbols)
    return runtime

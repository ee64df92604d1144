"""A stand-in for NVIDIA's driver, which the real cuda-bindings and PyCUDA load as libcuda.so.1.

It cannot be unloaded, so `install` is for a process of its own.
"""

import atexit
import ctypes
import gc
import importlib.util
import re
import threading
import time
import traceback
from pathlib import Path

from cuda.bindings import driver as cu

from tests import callback_library

from .api import OutHandle, OutInt
from .hopper import HopperApi
from .machine import Refusal, require

_BEFORE_INIT = ("cuInit", "cuDriverGetVersion", "cuGetErrorString", "cuGetProcAddress")


class StandIn(HopperApi):
    def __init__(self):
        super().__init__()
        self.calls = []  # the name of each
        self.refusals = []  # (call, error)
        self.bugs = []  # of the stand-in itself
        self.injected = {}  # the error that a call gives, by the call's name
        self.exiting = False
        self._lock = threading.RLock()
        self.addresses = {
            name: self._address(name, getattr(self, name)) for name in dir(self) if name[:2] == "cu"
        }
        self.missing = self._address("a call that the stand-in lacks", self._lacking)

    def cuGetProcAddress(
        self,
        name: ctypes.c_char_p,
        out: OutHandle,
        version: ctypes.c_int,
        flags: ctypes.c_uint64,
        status: OutInt,
    ):
        out[0] = self.addresses.get(name.decode(), self.missing)
        if status:
            status[0] = 0

    def _lacking(self):
        raise NotImplementedError

    def _address(self, name, function):
        def callback(*arguments):
            if self.exiting:  # PyCUDA cleans up while Python is being taken apart
                return 0
            if name == "cuLaunchKernel":
                time.sleep(1e-4)  # other threads get to run before the arguments are read
            with self._lock:
                # The real driver runs no finalizers in the middle of a call.
                collecting = gc.isenabled()
                gc.disable()
                status = self._status(name, function, arguments)
                if collecting:
                    gc.enable()
                return status

        pointer = ctypes.CFUNCTYPE(ctypes.c_int, *function.__annotations__.values())(callback)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pointer))  # for as long as the process lives
        return ctypes.cast(pointer, ctypes.c_void_p).value

    def _status(self, name, function, arguments):
        self.calls.append(name)
        try:
            require(self.started or name in _BEFORE_INIT, "NOT_INITIALIZED")
            require(name not in self.injected, self.injected.get(name))
            function(*arguments)
        except Refusal as refusal:
            self.refusals.append((name, refusal.name))
            return int(getattr(cu.CUresult, f"CUDA_ERROR_{refusal.name}"))
        except Exception:
            self.bugs.append(f"in {name}: {traceback.format_exc()}")
            return int(cu.CUresult.CUDA_ERROR_UNKNOWN)
        return 0


def _pycuda_imports():
    """PyCUDA loads only if all that it links to exists. cuda-bindings asks by cuGetProcAddress."""
    spec = importlib.util.find_spec("pycuda")
    for path in Path(spec.origin).parent.glob("_driver.*") if spec else ():
        yield from map(bytes.decode, re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", path.read_bytes()))


def install():
    stand_in = StandIn()
    symbols = {
        symbol: stand_in.addresses.get(re.sub(r"_v\d+$", "", symbol), stand_in.missing)
        for symbol in ("cuGetProcAddress_v2", *_pycuda_imports())
    }
    callback_library.load("libcuda.so.1", symbols)
    atexit.register(setattr, stand_in, "exiting", True)
    return stand_in

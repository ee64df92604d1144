"""Loads a kernel's library and calls it, on the host's own memory."""

import ctypes
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.sdk import Grid, Program


class Device(cm.Device):
    evidence = "emulated"  # the emitted text runs, but no such unit exists

    def __init__(self, name: str) -> None:
        self.name, self.target = name, cm.target(name)
        self.description = self.target.description

    def load(self, compiled: cm.Compiled) -> Program:
        with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as file:
            file.write(compiled.binary)
            launch = ctypes.PyDLL(file.name).launch  # it keeps the GIL, which guards the statics
        launch.restype = ctypes.c_char_p

        def run(arguments: Sequence[Any], grid: Grid, stream: Any) -> None:
            arrays = [
                x
                if isinstance(param, ir.Memory)
                else cm.Array.of(np.array(x, param.value.dtype.numpy))
                for param, x in zip(compiled.ir.params, arguments)
            ]
            if failure := launch((ctypes.c_void_p * len(arrays))(*(x.base for x in arrays)), *grid):
                raise cm.DeviceError(failure.decode())

        return run

"""The devices `emu:sm_XX`: an interpreter of PTX text on core's NumPy engine."""

from coopmat_cuda_ptx.emulator.device import Emulator
from coopmat_cuda_ptx.emulator.program import Entry, load_ptx, run_ptx

__all__ = ["Emulator", "Entry", "load_ptx", "run_ptx"]

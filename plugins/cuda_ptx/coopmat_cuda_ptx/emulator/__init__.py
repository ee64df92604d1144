"""The devices `emu:sm_XX`: an interpreter of PTX text on core's NumPy engine."""

from coopmat_cuda_ptx.emulator.device import Emulator
from coopmat_cuda_ptx.emulator.program import Entry, load_ptx, run_ptx
from coopmat_cuda_ptx.emulator.tensor_maps import encode_tensor_map

__all__ = ["Emulator", "Entry", "encode_tensor_map", "load_ptx", "run_ptx"]

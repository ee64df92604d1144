"""The devices `emu:gfxNNN`: an interpreter of LLVM IR on core's NumPy engine."""

from coopmat_amdgpu_llvm.emulator.device import Emulator
from coopmat_amdgpu_llvm.emulator.program import Entry

__all__ = ["Emulator", "Entry"]

"""From LLVM IR to a code object, for `Compiled.binary`, `.report` and launches on a GPU."""

from __future__ import annotations

import llvmlite

from coopmat.sdk import Binary
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.toolchain import compiler, linker, listing


def identity() -> str:
    return f"llvmlite {llvmlite.__version__}, lld {linker.find()[1]}"


def assemble(source: str, chip: Chip) -> Binary:
    code = compiler.object_file(source, chip)
    return Binary(linker.link(code), listing.report(code))

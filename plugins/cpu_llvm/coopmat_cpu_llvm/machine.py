"""LLVM itself: from text to an object file, and from that to code in this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
from typing import Any

import llvmlite
import llvmlite.binding as llvm

import coopmat as cm
from coopmat.sdk import Binary, cached, exclusive
from coopmat_cpu_llvm.processors import Processor, host

_library_numbers = itertools.count()


def identity(processor: Processor) -> str:
    return repr((llvmlite.__version__, processor.triple, processor.model, processor.feature_string))


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.model, processor.feature_string, reloc="pic", codemodel="small"
    )


def _optimised(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Hot loops are unrolled already, so more of that would only cost compile time.
    options.loop_vectorization, options.loop_unrolling, options.slp_vectorization = (
        True,
        False,
        False,
    )
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@exclusive  # a target machine serves one compilation at a time
def assemble(source: str, processor: Processor) -> Binary:
    machine = _machine(processor)
    return Binary(machine.emit_object(_optimised(source, machine)), cm.Report())


@exclusive
def assembly(compiled: cm.Compiled) -> str:
    """The machine code of a kernel that was compiled for this plugin, as text."""
    machine = _machine(compiled.backend.implementation.processor)  # type: ignore[attr-defined]
    return str(machine.emit_assembly(_optimised(compiled.source, machine)))


@functools.cache
def _jit() -> Any:
    # The older linker maps code and constants apart, and aborts if they land 2 GB from each other.
    return llvm.create_lljit_compiler(_machine(host()), use_jit_link=True)


@exclusive
def link(code: bytes, *symbols: str) -> Any:
    """Loads an object file. The result maps each symbol to its address, and keeps it loaded."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        library.export_symbol(symbol)
    return library.link(_jit(), f"kernel{next(_library_numbers)}")


def resident(body: str, *symbols: str) -> Any:
    """`link` for a module's text. Threads may still run it as Python shuts down, so it stays."""
    source = f'target triple = "{host().triple}"\n{body}'
    key = ["resident", source, identity(host())]
    library = link(cached(key, lambda: (None, assemble(source, host()).code))[1], *symbols)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library

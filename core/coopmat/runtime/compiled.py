"""A kernel for one target and one set of argument types. Each later form is made on first use."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from coopmat import ir, plugin
from coopmat.compiler.lowering import Lowered, lower
from coopmat.errors import UnsupportedError
from coopmat.lock import MadeOnce
from coopmat.plugin import Backend
from coopmat.runtime import cache


@dataclass(frozen=True)
class Report:
    """What compiling found. A figure is None where the target's tools do not give it."""

    registers: int | None = None  # of one thread
    spills: int | None = None  # bytes of registers that are kept in memory
    instructions: dict[str, int] = field(default_factory=dict)  # static counts, by mnemonic
    main_loop: dict[str, int] = field(default_factory=dict)  # the loop with most matrix ones
    warnings: list[str] = field(default_factory=list)  # from the vendor's tool
    shared_bytes: int = 0
    notes: list[str] = field(default_factory=list)  # instructions, padding, emulation, relayouts

    def __str__(self) -> str:
        counts = {"instructions": self.instructions, "in the main loop": self.main_loop}
        figures = {"registers": self.registers, "bytes spilled": self.spills}
        figures |= {name: sum(count.values()) or None for name, count in counts.items()}
        figures["bytes of shared memory"] = self.shared_bytes
        summary = ", ".join(f"{n:,} {name}" for name, n in figures.items() if n is not None)
        return "\n".join([summary, *self.notes, *self.warnings])


@dataclass(frozen=True)
class Binary:
    """What a back end's assembler gives. Core fills in the report's last two fields."""

    code: bytes
    report: Report


class Compiled:
    """A kernel for one target, as `compile` gives it. Its `ir` is the kernel as it was written."""

    def __init__(self, kernel: ir.Kernel, backend: Backend, stages: int | None) -> None:
        self.ir = kernel  # as the user wrote it, with fragments
        self.backend = backend
        self.target = backend.target
        self.stages = stages

    def __repr__(self) -> str:
        return f"<Compiled {self.ir.name} for {self.target}>"

    def for_target(self, name: str) -> Compiled:
        """The same trace, compiled for another target that has all that it names."""
        return Compiled(self.ir, plugin.backend(name), self.stages)

    @MadeOnce
    def lowered(self) -> ir.Kernel:
        """The IR that the emitter is given."""
        return self._lowered.kernel

    @property
    def source(self) -> str:
        """The target's text: PTX, LLVM IR and so on. For `generic`, the lowered IR."""
        return self._emitted[1].decode()

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one block uses."""
        return int(self._emitted[0]["shared_bytes"])

    @property
    def notes(self) -> list[str]:
        """The instructions that were chosen, and what was padded, emulated or moved."""
        return list(self._emitted[0]["notes"])

    @property
    def binary(self) -> bytes:
        """Machine code. This and `report` may need a vendor's tool, and say so if it is missing."""
        if self._assembled is None:
            raise UnsupportedError(f"{self.target} has no machine code", hint="Use .source.")
        return self._assembled[1]

    @property
    def report(self) -> Report:
        """Registers, spills and counts of instructions. Printing it gives a summary."""
        figures = self._assembled[0] if self._assembled else {}
        return Report(**figures | {"shared_bytes": self.shared_bytes, "notes": self.notes})

    @MadeOnce
    def _lowered(self) -> Lowered:
        return lower(self.ir, self.backend, self.stages)

    def _key(self, *parts: str) -> list[str]:
        plugin = type(self.backend.implementation).__module__.partition(".")[0]
        return [*parts, self.backend.fingerprint, *map(cache.code_digest, ("coopmat", plugin))]

    @MadeOnce
    def _emitted(self) -> cache.Entry:
        def emit() -> cache.Entry:
            kernel = self.lowered
            source = self.backend.hooks.coopmat_emit(kernel=kernel) or str(kernel)
            facts = {"shared_bytes": kernel.shared_layout()[1], "notes": self._lowered.notes}
            return facts, source.encode()

        return cache.cached(self._key("source", self.ir.digest(), str(self.stages)), emit)

    @MadeOnce
    def _assembled(self) -> tuple[Any, bytes] | None:
        def assemble() -> cache.Entry:
            binary: Binary = self.backend.hooks.coopmat_assemble(source=self.source)
            return dataclasses.asdict(binary.report), binary.code

        assembler = self.backend.hooks.coopmat_assembler()
        return (
            cache.cached(self._key("binary", self.source, assembler), assemble)
            if assembler
            else None
        )

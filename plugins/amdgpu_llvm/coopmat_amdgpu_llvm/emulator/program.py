"""Decodes a kernel's blocks, and runs them on the host's memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import coopmat as cm
from coopmat.sdk import Grid, Launch, Region, Scheduler, Spaces, Span, batches, meeting_points
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.emulator import text
from coopmat_amdgpu_llvm.emulator.instructions import DECODERS, FLAGS
from coopmat_amdgpu_llvm.emulator.values import Action, Array, Instruction, Machine, Operand

_SHARED_SPACING = 1 << 20  # between buffers, so that an access past one never lands in the next


@dataclass(slots=True)
class _Step:
    line: text.Line
    action: Action
    result: str | None
    frees: list[str] = field(default_factory=list)  # values that no later step reads


@dataclass(slots=True)
class _Edge:
    target: int
    meets_at: float = 0
    phis: list[tuple[str, Operand]] = field(default_factory=list)


@dataclass(slots=True)
class _Block:
    steps: list[_Step] = field(default_factory=list)
    condition: Operand | None = None
    edges: list[_Edge] = field(default_factory=list)  # none after `ret`


class Entry:
    """The kernel in the text of a module. What the emulator does not know is refused here."""

    def __init__(self, source: str, chip: Chip) -> None:
        self.chip, self.module = chip, text.parse(source)
        # Each buffer has no more alignment than it asks for.
        self._addresses = {
            shared.name: (i + 1) * _SHARED_SPACING + shared.align % _SHARED_SPACING
            for i, shared in enumerate(self.module.shared)
        }
        self._numbers = {label: i for i, label in enumerate(self.module.blocks)}
        self._blocks = [_Block() for _ in self._numbers]
        self._decode()

    def _decode(self) -> None:
        phis: list[tuple[int, int, str, Operand]] = []
        defined: dict[str, _Block | None] = dict.fromkeys(self.module.parameters)
        # The step that reads each value last, unless it is needed outside its block's steps.
        last: dict[str, _Step | None] = {}
        readers: dict[str, Instruction] = {}
        for number, (block, lines) in enumerate(zip(self._blocks, self.module.blocks.values())):
            for line in lines:
                it = Instruction(line, self.chip, self._addresses)
                result = it.next() if it.peek().startswith("%") else None
                it.need(*["="] * bool(result))
                it.take("tail")
                name, step = it.next(), None
                it.skip(FLAGS)
                if (name in ("br", "ret")) != (line is lines[-1]):
                    it.refuse("a block that does not end in its one br or ret")
                if name == "phi" and result:
                    phis += [(source, number, result, x) for source, x in self._incoming(it)]
                elif name in ("br", "ret"):
                    self._jump(it, name, block)
                else:
                    decoder = DECODERS.get(name) or it.refuse(f"the instruction {name}")
                    block.steps.append(step := _Step(line, decoder(it), result))
                if it.peek():
                    it.refuse(f"{it.peek()!r} here")
                for read in it.reads:
                    local = defined.get(read) is block and last.get(read, step) is not None
                    last[read], readers[read] = step if local else None, it
                if result:
                    defined[result] = block
        for name, step in last.items():
            if name not in defined:
                readers[name].refuse(f"the value {name}")
            if step:
                step.frees.append(name)
        self._connect(phis)

    def _label(self, it: Instruction) -> int:
        label = it.next()
        return self._numbers[label] if label in self._numbers else it.refuse(f"the label {label}")

    def _incoming(self, it: Instruction) -> list[tuple[int, Operand]]:
        kind, incoming = it.type(), []
        while it.take("["):
            value = it.value(kind)
            it.need(",")
            incoming.append((self._label(it), value))
            it.need("]")
            it.take(",")
        return incoming

    def _jump(self, it: Instruction, name: str, block: _Block) -> None:
        if name == "ret":
            it.need("void")
            return
        if it.peek() != "label":
            block.condition = it.typed()
        for _ in range(2 if block.condition else 1):
            it.need(*[","] * bool(block.condition), "label")
            block.edges.append(_Edge(self._label(it)))

    def _connect(self, phis: list[tuple[int, int, str, Operand]]) -> None:
        for source, target, name, value in phis:
            for edge in self._blocks[source].edges:
                edge.phis += [(name, value)] * (edge.target == target)
        edges = [(at, edge) for at, block in enumerate(self._blocks) for edge in block.edges]
        for (_, edge), point in zip(edges, meeting_points([(at, e.target) for at, e in edges])):
            edge.meets_at = point

    def launch(
        self,
        arguments: Sequence[Any],
        grid: Grid,
        warps: int,
        memory: Sequence[Region],
        dynamic_shared: int = 0,
        launch: Launch | None = None,
    ) -> None:
        """Runs it to the end. A pointer is the host's address, and must stay within `memory`."""
        module = self.module
        if len(arguments) != len(module.parameters):
            raise cm.ArgumentError(
                f"{module.name} has {len(module.parameters)} parameters, not {len(arguments)}"
            )
        sizes = [dynamic_shared if x.size is None else x.size for x in module.shared]
        spans = [Span("global", region.address, region.size, region) for region in memory]
        with np.errstate(all="ignore"):
            given = {
                name: np.full((1, 1, 1), argument).astype(kind.dtype)
                for (name, kind), argument in zip(module.parameters.items(), arguments)
            }
            for engine in batches(grid, warps, self.chip.lanes, sum(sizes), launch):
                shared = []
                for (name, address), size in zip(self._addresses.items(), sizes):
                    region = engine.shared(name, size)
                    region.address = address
                    shared.append(Span("shared", address, size, region))
                spaces = Spaces(engine, {"global": spans, "shared": shared})
                self._run(Machine(engine, spaces, dict(given)))

    def _run(self, m: Machine) -> None:
        end, values = len(self._blocks), m.values
        scheduler = Scheduler(m.engine, np.ones((1, 1), bool), end, values.values)
        for mask, number in scheduler:
            block, m.mask, m.diverged = self._blocks[number], mask, bool(scheduler.waiting)
            for step in block.steps:
                m.engine.location = step.line
                result = step.action(m)
                if step.result and result is not None:
                    m.assign(step.result, result)
                for name in step.frees:
                    del values[name]
            sides: list[Array] = [mask]
            if block.condition:
                holds = block.condition.read(m)[..., 0]
                sides = [mask & holds, mask & ~holds]
            taken = [(edge, side) for edge, side in zip(block.edges, sides) if side.any()]
            # All phis read before any of them is written.
            moves = [(name, x.read(m), side) for edge, side in taken for name, x in edge.phis]
            for name, value, side in moves:
                m.assign(name, value, side if len(taken) > 1 else None)
            for edge, side in taken:
                scheduler.send(side, edge.meets_at, edge.target)
            if not block.edges:
                scheduler.send(mask, end, end)

"""Decodes a kernel's statements into steps, and leads diverging threads through them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from coopmat.sdk import Scheduler, meeting_points
from coopmat_cuda_ptx.emulator import (
    arithmetic,
    barriers,
    bulk,
    calls,
    collectives,
    conversions,
    mbarriers,
    mma,
    transfers,
    warpgroups,
    wgmma,
    wmma,
)
from coopmat_cuda_ptx.emulator.decoder import Action, Frame, Gate, Instruction, Machine, Reader
from coopmat_cuda_ptx.emulator.parser import Label, Line, Statement

_DECODERS = {
    name: decoder
    for module in (
        *(arithmetic, conversions, transfers, collectives, calls, mma, wmma),
        *(barriers, mbarriers, bulk, warpgroups, wgmma),
    )
    for name, decoder in module.DECODERS.items()
}


@dataclass(slots=True)
class Step:
    line: Line
    guard: Reader | None
    action: Action | None  # None for a jump
    target: int  # of a jump; the end of the kernel for `ret`
    reads: set[int]
    writes: set[int]
    gate: Gate | None
    asynchronous: bool
    # Threads that jump wait until all others have reached this position.
    meets_at: float = 0
    frees: list[int] = field(default_factory=list)  # temporaries that no later step reads
    private: bool = False  # whether it writes only temporaries


def decode(statements: Sequence[Statement], frame: Frame) -> list[Step]:
    steps = [_step(Instruction(statement, frame), len(statements)) for statement in statements]
    jumps = [(position, step) for position, step in enumerate(steps) if not step.action]
    ends = {at for at, step in jumps if step.target == len(steps) and not step.guard}
    for _, step in jumps:
        if step.target in ends:  # as good as `ret`, so no barrier waits for those who take it
            step.target = len(steps)
    edges = [(position, step.target) for position, step in jumps]
    for (_, step), meets_at in zip(jumps, meeting_points(edges)):
        step.meets_at = meets_at
    leaders = {at for position, target in edges for at in (position + 1, target)}
    _find_temporaries(steps, leaders | {at for at, step in enumerate(steps) if step.gate})
    for step in steps if frame.in_flight else ():
        reads, writes = (
            [x for x in xs if x in frame.in_flight] for xs in (step.reads, step.writes)
        )
        if step.action and not step.asynchronous and (reads or writes):
            step.action = _watched(step.action, reads, writes)
    return steps


def _watched(action: Action, reads: list[int], writes: list[int]) -> Action:
    """For an instruction that uses registers which a `wgmma` also does."""

    def run(m: Machine) -> None:
        m.state(warpgroups.Products).touch(reads, writes)
        action(m)

    return run


def _step(it: Instruction, end: int) -> Step:
    statement, action, target = it.statement, None, end
    guard = it.source(statement.guard, "pred") if statement.guard else None
    if it.name in ("bra", "ret", "exit"):
        it.take("uni")
        for name in it.operands(it.name == "bra"):
            label = it.find(name)
            target = label.position if isinstance(label, Label) else it.wrong(f"{name} is no label")
    else:
        action = (_DECODERS.get(it.name) or it.refuse())(it)
    if it.modifiers:
        it.refuse(f"the modifier .{it.modifiers[0]} in {statement.opcode}")
    return Step(
        statement.line, guard, action, target, it.reads, it.writes, it.gate, it.asynchronous
    )


def _find_temporaries(steps: list[Step], leaders: set[int]) -> None:
    """Marks the registers whose whole life is in one straight run of steps.

    Most are of this kind. They need no mask when written, and dropping them bounds the memory.
    """
    born: dict[int, int | None] = {}  # in which run; None if it may outlive one
    last: dict[int, Step] = {}
    run = 0
    for position, step in enumerate(steps):
        run += position in leaders
        for slot in step.reads | step.writes:
            fresh = slot not in step.reads and not step.guard
            if born.setdefault(slot, run if fresh else None) != run:
                born[slot] = None
            last[slot] = step
    for slot, step in last.items():
        if born[slot] is not None and step.action:
            step.frees.append(slot)
    for step in steps:
        step.private = all(born[slot] is not None for slot in step.writes)


def run(steps: list[Step], m: Machine) -> None:
    engine, blank, end = m.engine, list(m.registers), len(steps)
    scheduler = Scheduler(engine, m.mask, end, lambda: m.registers, overtakes=True)
    waiting, parked, send = scheduler.waiting, scheduler.parked, scheduler.send
    for mask, start in scheduler:
        stop = min((position for _, position in waiting if position > start), default=end)
        for position in range(start, stop):
            step = steps[position]
            engine.location = step.line
            if step.gate:
                mask = scheduler.rejoin(mask, position)
                m.mask = mask & step.guard(m) if step.guard else mask
                m.partial, m.timed_out = True, scheduler.timed_out and position == start
                if m.mask.any() and (hold := step.gate(m)):
                    mask = scheduler.park(mask, hold, position)
                    if not mask.any():
                        break
            m.mask = mask & step.guard(m) if step.guard else mask
            if not step.action:
                send(m.mask, step.meets_at, step.target)
                send(mask & ~m.mask, position + 1, position + 1)
                break
            if not step.guard or m.mask.any():
                m.partial = bool(step.guard or ((waiting or parked) and not step.private))
                step.action(m)
            for slot in step.frees:
                m.registers[slot] = blank[slot]
        else:
            send(mask, stop, stop)
    for state in m.states.values():
        state.finish()

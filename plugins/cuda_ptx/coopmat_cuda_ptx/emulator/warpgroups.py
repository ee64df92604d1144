"""What four warps do together: their registers, and which of them a `wgmma` may still be using."""

from __future__ import annotations

import numpy as np

from coopmat.sdk import Agent, Hold
from coopmat_cuda_ptx.emulator.decoder import LANES, Action, Decoder, Instruction, Machine, State
from coopmat_cuda_ptx.emulator.scalars import Array

THREADS = 4 * LANES
# How a register was last used since a fence. An accumulator has the positive code of a shape.
_UNTOUCHED, _TOUCHED, _OPERAND = 0, -1, -2
_HINT = "Commit it and wait for its group first."


def agent(group: int) -> Agent:
    return Agent(f"a wgmma of warpgroup {group}", group, _HINT)


def _by_group(m: Machine) -> Array:
    """The mask as `[block, warpgroup, thread]`."""
    blocks, threads = m.engine.shape
    mask = np.zeros((blocks, -(-threads // THREADS) * THREADS), bool)
    mask[:, :threads] = m.mask
    return mask.reshape(blocks, -1, THREADS)


def running(m: Machine) -> tuple[Array, Array]:
    """The block and the number of each warpgroup that has a running thread."""
    blocks, groups = np.nonzero(_by_group(m).any(2))
    return blocks, groups


def together(m: Machine) -> Hold | None:
    """A gate that lets only whole warpgroups pass."""
    m.engine.whole_warps(m.mask, "an instruction of a warpgroup")
    mask = _by_group(m)
    if not (incomplete := mask.any(2) & ~mask.all(2)).any():
        return None
    threads = np.repeat(incomplete, THREADS, 1)[:, : m.engine.shape[1]]
    return Hold(threads, lambda *_: "the other warps of its warpgroup")


class Products(State):
    """The `wgmma` in flight. Arrays end in `[block, warpgroup]`, and may begin with a register."""

    def __init__(self, m: Machine) -> None:
        self.m, shape = m, _by_group(m).shape[:2]
        self.fenced = np.zeros(shape, bool)
        self.committed = np.zeros(shape, np.int32)
        self.over = np.zeros(shape, np.int32)  # how many of those groups are known to be
        self.times: dict[tuple[int, int, int], int] = {}  # of each commit
        self.rows = {slot: row for row, slot in enumerate(m.frame.in_flight)}
        self.use = np.zeros((len(self.rows), *shape), np.int32)
        # How many groups must be over before the register is free to write, and to read.
        self.busy, self.unready = np.zeros_like(self.use), np.zeros_like(self.use)

    def _refuse(self, wrong: Array, slots: list[int], cause: str, hint: str) -> None:
        """`wrong` is `[one of the slots, one of the running warpgroups]`."""
        if wrong.any():
            (index, group), (blocks, groups) = np.argwhere(wrong)[0], running(self.m)
            name = list(self.m.frame.slots)[slots[index]].name
            first = self.m.concurrent.only(blocks[group], groups[group] * THREADS)
            self.m.engine.fail(f"{name} {cause}", first, hint)

    def _at(self, slots: list[int], where: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        return np.array([self.rows[slot] for slot in slots], int)[:, None], *where

    def touch(self, reads: list[int], writes: list[int]) -> None:
        """Another instruction uses these registers."""
        where = running(self.m)
        for slots, table, verb in (reads, self.unready, "read"), (writes, self.busy, "written"):
            if slots:
                at = self._at(slots, where)
                cause = f"is {verb} before the wgmma that uses it was waited for"
                self._refuse(table[at] > self.over[where], slots, cause, _HINT)
                self.use[at] = _TOUCHED

    def begin(self, sums: list[int], operands: list[int], shape: int) -> None:
        where, hint = running(self.m), "Put wgmma.fence before the wgmma."
        self._refuse(~self.fenced[where][None], sums, "has had no wgmma.fence yet", hint)
        of_sums, of_operands = self._at(sums, where), self._at(operands, where)
        early = self.unready[of_operands] > self.over[where]
        self._refuse(early, operands, "is read before the wgmma that uses it was waited for", _HINT)
        for slots, at, use in (sums, of_sums, shape), (operands, of_operands, _OPERAND):
            wrong = (self.use[at] != _UNTOUCHED) & (self.use[at] != use)
            self._refuse(wrong, slots, "has been accessed since the last wgmma.fence", hint)
            self.use[at], self.busy[at] = use, self.committed[where] + 1
        self.unready[of_sums] = self.committed[where] + 1

    def fence(self) -> None:
        blocks, groups = running(self.m)
        self.fenced[blocks, groups], self.use[:, blocks, groups] = True, _UNTOUCHED

    def commit(self) -> None:
        for block, group in zip(*running(self.m)):
            self.committed[block, group] += 1
            self.times[block, group, self.committed[block, group]] = self.m.concurrent.clock.now

    def wait(self, pending: int) -> None:
        clock = self.m.concurrent.clock
        for block, group in zip(*running(self.m)):
            if (over := self.committed[block, group] - pending) > self.over[block, group]:
                self.over[block, group] = over
                view = clock.ended(block, agent(int(group)), self.times.pop((block, group, over)))
                clock.learn(block, 4 * group + np.arange(4), view)


class _Pool(State):
    """The registers that each thread of a warp has, out of those that the block began with."""

    def __init__(self, m: Machine) -> None:
        self.held = np.full((m.engine.shape[0], m.engine.warps), m.frame.registers)
        self.spare = np.zeros(len(self.held), int)


def _set_registers(it: Instruction) -> Action:
    for modifier in ("sync", "aligned", "u32"):
        it.need(modifier)
    grows, count = it.need("inc", "dec") == "inc", it.number(*it.operands(1))
    if count % 8 or not 24 <= count <= 256:
        it.wrong("the number of registers must be a multiple of 8 from 24 to 256")
    if not it.frame.registers:
        it.wrong("setmaxnreg has no effect without .maxnreg, .reqntid or .maxntid")

    # Warp by warp: Triton has the warps of one group do this in different branches.
    def gate(m: Machine) -> Hold | None:
        pool, held = m.state(_Pool), np.zeros(m.engine.shape, bool)
        for block, warp in np.argwhere(m.engine.whole_warps(m.mask, it.name)).tolist():
            if (more := count - pool.held[block, warp]) and grows != (more > 0):
                cause = f"{it.statement.opcode} cannot go from {count - more} registers to {count}"
                m.engine.fail(cause, m.concurrent.only(block, warp * LANES))
            if more > pool.spare[block]:
                held[block, warp * LANES] = True
            else:
                pool.held[block, warp] = count
                pool.spare[block] -= more
                m.engine.changes += 1
        reason = f"{count} registers a thread, which the block's other warps have not given up"
        return Hold(held, lambda *_: reason) if held.any() else None

    return it.waits(gate)


DECODERS: dict[str, Decoder] = {"setmaxnreg": _set_registers}

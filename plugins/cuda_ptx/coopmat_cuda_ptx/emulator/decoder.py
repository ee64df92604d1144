"""What an instruction's decoder works with: its modifiers, and its operands as closures.

A decoder runs once, when the PTX is loaded, and returns the `Action` that runs the instruction.
A register is an array `[block, thread]`, with length 1 on an axis along which it does not vary.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar, cast

import numpy as np

from coopmat import KernelError, UnsupportedError
from coopmat.sdk import ConcurrentEngine, Engine, Grid, Hold
from coopmat_cuda_ptx.emulator.memory import GENERIC, PARAMETERS, RANK_BIT, Memory, Placement
from coopmat_cuda_ptx.emulator.parser import NAME, Function, Label, Register, Statement, Variable
from coopmat_cuda_ptx.emulator.scalars import TYPES, Array, constant, integer, literal

LANES = 32
_CONCURRENT = ("wgmma", "mbarrier", "cp.async.bulk", "setmaxnreg", "prefetch.")


class State:
    """What a family of instructions remembers about a batch. See `Machine.state`."""

    def __init__(self, m: Machine) -> None:
        pass

    def finish(self) -> None:
        """Called when all threads have exited."""


_State = TypeVar("_State", bound=State)


@dataclass(slots=True)
class Machine:
    """A batch of blocks as an instruction sees it."""

    engine: Engine
    frame: Frame
    memory: Memory
    block: Grid
    cluster: Grid
    parameters: bytes
    registers: list[Array]
    mask: Array  # the threads that run this instruction
    partial: bool = False  # whether other threads still need what it overwrites
    timed_out: bool = False  # whether they have waited at it until no other could run
    states: dict[type[State], State] = field(default_factory=dict)

    @property
    def concurrent(self) -> ConcurrentEngine:
        """The engine, in a kernel whose `Frame` is `concurrent`."""
        return cast(ConcurrentEngine, self.engine)

    def state(self, kind: type[_State]) -> _State:
        if kind not in self.states:
            self.states[kind] = kind(self)
        return cast(_State, self.states[kind])

    def split(self, who: tuple[int, int], address: int) -> tuple[int, int]:
        """The block that a thread's `cluster_address` is in, and the address there."""
        (rank, within), size = divmod(address, 1 << RANK_BIT), math.prod(self.cluster)
        if not 0 <= rank < size:
            cause = f"{address:#x} is not in the shared memory of a block that this may reach"
            self.engine.fail(cause, self.concurrent.only(*who))
        return who[0] - who[0] % size + rank, within


Action = Callable[[Machine], None]
Reader = Callable[[Machine], Array]
Writer = Callable[[Machine, Array], None]
Gate = Callable[[Machine], Hold | None]
Decoder = Callable[["Instruction"], Action]

_ADDRESS = re.compile(rf"\[(?:({NAME})(?:\+(.+))?|(\d\w*))\]")
_SPECIAL: dict[str, Callable[[Machine, int], Array | int]] = {
    "%tid": lambda m, axis: (
        m.engine.thread_id // np.prod((1, *m.block)[: axis + 1]) % m.block[axis]
    ),
    "%ntid": lambda m, axis: m.block[axis],
    "%ctaid": lambda m, axis: m.engine.block_id[axis],
    "%nctaid": lambda m, axis: m.engine.grid[axis],
    "%cluster_ctaid": lambda m, axis: m.engine.block_id[axis] % m.cluster[axis],
    "%cluster_nctaid": lambda m, axis: m.cluster[axis],
    "%clusterid": lambda m, axis: m.engine.block_id[axis] // m.cluster[axis],
    "%nclusterid": lambda m, axis: m.engine.grid[axis] // m.cluster[axis],
}
_SPECIAL_SCALARS: dict[str, Callable[[Machine], Array | int]] = {
    "%laneid": lambda m: m.engine.thread_id % LANES,
    "%cluster_ctarank": lambda m: m.memory.home >> RANK_BIT,
    "%cluster_nctarank": lambda m: math.prod(m.cluster),
}


def _special(name: str) -> Callable[[Machine], Array | int] | None:
    family, _, axis = name.partition(".")
    if family in _SPECIAL and axis in ("x", "y", "z"):
        return lambda m: _SPECIAL[family](m, "xyz".index(axis))
    return _SPECIAL_SCALARS.get(name)


class Frame:
    """The storage of one kernel, allotted as its instructions name it."""

    def __init__(
        self, function: Function, parameters: dict[Variable, int], architecture: int
    ) -> None:
        self.parameters = parameters  # the offset of each
        self.architecture = architecture
        self.slots: dict[Register, int] = {}
        self.placement = Placement(function.shared)
        self.concurrent = any(map(_needs_order, function.statements))
        self.in_flight: dict[int, None] = {}  # the slots that some `wgmma` uses
        self.registers = _registers_at_launch(function.tuning)


def _needs_order(statement: Statement) -> bool:
    """Whether it lets warps run apart and wait for each other, or sets an agent to work."""
    if statement.opcode.startswith("bar"):
        return len(statement.operands) == 2 or "cluster" in statement.opcode
    return statement.opcode.startswith(_CONCURRENT)


def _registers_at_launch(tuning: dict[str, tuple[int, ...]]) -> int:
    """The most that each thread can have, or 0 if the PTX sets no bound."""
    if "maxnreg" in tuning:
        return -(-tuning["maxnreg"][0] // 8) * 8
    threads = math.prod(tuning.get("reqntid") or tuning.get("maxntid") or [0])
    threads *= tuning.get("minnctapersm", [1])[0]
    return threads and min((1 << 16) // threads // 8 * 8, 256)


class Instruction:
    """A statement being decoded. Its decoder must take every modifier, or it is refused."""

    def __init__(self, statement: Statement, frame: Frame) -> None:
        self.statement = statement
        self.frame = frame
        self.name, *self.modifiers = statement.opcode.split(".")
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self.gate: Gate | None = None  # runs first, and may hold warps back until it runs again
        self.asynchronous = False  # whether it goes on using its registers

    def waits(self, gate: Gate) -> Action:
        """The action of an instruction that is all gate."""
        self.gate = gate
        return lambda m: None

    def refuse(self, what: str | None = None) -> NoReturn:
        cause = f"the emulator does not know {what or self.statement.opcode}"
        raise UnsupportedError(cause, self.statement.line)

    def wrong(self, cause: str) -> NoReturn:
        raise KernelError(cause, self.statement.line)

    def take(self, *choices: str) -> str | None:
        """The first of the modifiers that is among `choices`."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), None)
        if found:
            self.modifiers.remove(found)
        return found

    def need(self, *choices: str) -> str:
        return self.take(*choices) or self.refuse()

    def space(self, *choices: str) -> str | None:
        found = self.take(*choices, *(["shared::cta"] if "shared" in choices else []))
        return found and found.removesuffix("::cta")

    def operands(self, *counts: int) -> list[str]:
        given = self.statement.operands
        if len(given) not in counts:
            if self.modifiers:
                self.refuse()
            self.wrong(f"this takes {' or '.join(map(str, counts))} operands, not {len(given)}")
        return given

    def items(self, text: str, counts: Collection[int]) -> list[str]:
        """The operands inside braces or brackets."""
        found = text[1:-1].split(",") if text[0] in "{(" else [text]
        if len(found) not in counts:
            self.wrong(f"{text} must have {' or '.join(map(str, counts))} elements")
        return found

    def number(self, text: str) -> int:
        found = integer(text)
        return self.wrong(f"{text} must be an integer constant") if found is None else found

    def find(self, name: str) -> Register | Variable | Label:
        found = self.statement.scope.find(name)
        return self.wrong(f"{name} is not declared") if found is None else found

    def _register(self, name: str, type_: str, wider: bool) -> tuple[int, int]:
        """Its slot and its size."""
        register = self.find(name)
        if not isinstance(register, Register):
            self.wrong(f"{name} is not a register")
        has, wants = TYPES[register.type].itemsize, TYPES[type_].itemsize
        fits = has == wants or (wider and has > wants)
        if not fits or (register.type == "pred") != (type_ == "pred"):
            self.wrong(f"{name} is a .{register.type} register, where .{type_} is needed")
        return self.frame.slots.setdefault(register, len(self.frame.slots)), has

    def slot(self, name: str, type_: str) -> int:
        return self._register(name, type_, wider=False)[0]

    def source(self, text: str, type_: str, *, wider: bool = False) -> Reader:
        """With `wider`, a larger register gives its low bits, as `st` and `cvt` allow."""
        dtype = TYPES[type_]
        if text[:1] == "!" and type_ == "pred":
            positive = self.source(text[1:], type_)
            return lambda m: ~positive(m)
        if text[:1] in "+-0123456789":
            if (value := literal(text, type_)) is None:
                self.wrong(f"{text or 'nothing'} is not a .{type_} constant")
            return lambda m: value
        if special := _special(text):
            return lambda m: np.array(special(m), dtype, ndmin=2)
        slot, size = self._register(text, type_, wider)
        self.reads.add(slot)
        if size == dtype.itemsize:
            return lambda m: m.registers[slot].view(dtype)
        whole, low = f"u{size}", f"u{dtype.itemsize}"
        return lambda m: m.registers[slot].view(whole).astype(low).view(dtype)

    def destination(self, text: str, type_: str, *, wider: bool = False) -> Writer:
        """With `wider`, the value is extended to fill a larger register, as by `ld` and `cvt`."""
        if text == "_":
            return lambda m, value: None
        slot, size = self._register(text, type_, wider)
        self.writes.add(slot)

        def write(m: Machine, value: Array) -> None:
            if m.partial:
                value = np.where(m.mask, value, m.registers[slot].view(value.dtype))
            m.registers[slot] = value

        if size == (own := TYPES[type_].itemsize):
            return write
        kind = "i" if type_[0] == "s" else "u"
        return lambda m, value: write(m, value.view(f"{kind}{own}").astype(f"{kind}{size}"))

    def sources(self, texts: Sequence[str], type_: str, *, wider: bool = False) -> Reader:
        """Reads `[block, thread, element]`."""
        readers = [self.source(text, type_, wider=wider) for text in texts]

        def read(m: Machine) -> Array:
            values = [reader(m) for reader in readers]
            shape = map(max, zip(*{value.shape for value in values}))
            out = np.empty((*shape, len(values)), TYPES[type_])
            for index, value in enumerate(values):
                out[..., index] = value
            return out

        return read

    def destinations(self, texts: Sequence[str], type_: str, *, wider: bool = False) -> Writer:
        writers = [self.destination(text, type_, wider=wider) for text in texts]

        def write(m: Machine, values: Array) -> None:
            for index, writer in enumerate(writers):
                writer(m, values[..., index])

        return write

    def variable(self, name: str) -> Variable | None:
        found = self.statement.scope.find(name)
        return found if isinstance(found, Variable) else None

    def address_of(self, variable: Variable) -> int:
        if variable in self.frame.parameters:
            return PARAMETERS + self.frame.parameters[variable]
        return self.frame.placement.address(variable)

    def home(self, variable: Variable) -> str:
        """Its space. The parameters of a call are local."""
        local = variable.space == "param" and variable not in self.frame.parameters
        return "local" if local else variable.space

    def pointer(self, text: str, type_: str) -> Reader:
        """Reads an operand that may also be a variable, which stands for its address."""
        if not (variable := self.variable(text)):
            return self.source(text, type_)
        if variable.space == "global" and TYPES[type_].itemsize < 8:
            self.wrong(f"the address of {text} has 64 bits")
        read = self.source(str(self.address_of(variable)), type_)
        if variable.space != "shared":
            return read
        return lambda m: read(m) + m.memory.home.astype(TYPES[type_])

    def base_and_offset(self, text: str) -> tuple[str | None, int]:
        if not (found := _ADDRESS.fullmatch(text)):
            self.wrong(f"{text} is not an address")
        offset = self.number(found[2] or found[3] or "0")
        if not -(1 << 31) <= offset < 1 << 31:
            self.wrong(f"the offset in {text} does not fit in 32 bits")
        return found[1], offset

    def address(self, text: str, space: str | None) -> Reader:
        """Reads `[base+offset]` as an i64."""
        base, offset = self.base_and_offset(text)
        if base is None or (variable := self.variable(base)):
            if base and variable:
                home = self.home(variable)
                if space not in (None, home):
                    self.wrong(f"{base} is not in the .{space} space")
                offset += self.address_of(variable) + (0 if space else GENERIC[home])
            fixed = constant(offset, "s64")
            return lambda m: fixed
        register = self.find(base)
        short = isinstance(register, Register) and TYPES[register.type].itemsize == 4
        if short and space in ("shared", "local", "param"):
            narrow, step = self.source(base, "u32"), constant(offset, "u32")
            return lambda m: (narrow(m) + step).astype(np.int64)
        wide = self.source(base, "s64")
        return (lambda m: wide(m) + offset) if offset else wide

    def cluster_address(self, text: str, space: str | None) -> Reader:
        """Reads a shared address with its block's rank. In .shared::cluster it may be a peer's."""
        read = self.address(text, space and "shared")
        if space == "shared::cluster" and not self.variable(self.base_and_offset(text)[0] or ""):
            return read

        def own(m: Machine) -> Array:
            addresses, home = read(m) - (0 if space else GENERIC["shared"]), m.memory.home
            ranks = addresses >> RANK_BIT << RANK_BIT
            if space and (wrong := m.mask & (ranks != 0) & (ranks != home)).any():
                m.engine.fail(f"{text} is not in the shared memory of this block", wrong)
            return np.where(ranks == 0, addresses + home, addresses)

        return own

    def compute(self, function: Callable[..., Array], result: str, *types: str) -> Action:
        """The action of `opcode d, a, b...`, which is `d = function(a, b...)`."""
        out, *given = self.operands(1 + len(types))
        readers = [self.source(text, type_) for text, type_ in zip(given, types)]
        write = self.destination(out, result)
        return lambda m: write(m, function(*[read(m) for read in readers]))

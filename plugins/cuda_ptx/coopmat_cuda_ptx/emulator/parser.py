"""Splits PTX text into declarations and statements. What a statement means is decided later."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from coopmat import KernelError, UnsupportedError
from coopmat.sdk import Location
from coopmat_cuda_ptx.emulator.scalars import TYPES, literal

NAME = r"[A-Za-z_$%][\w$]*"
_COUNT = r"\d{1,9}"
_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.S)
_FILE = re.compile(r'^[ \t]*\.file\s+(\d+)\s+"([^"\n]*)"', re.M)
_ITEM = re.compile(
    rf"""\s*(?:
      (?P<open>\{{) | (?P<close>\}})
    | (?P<label>{NAME})\s*:(?!:)
    | (?P<setting>\.(?:version|target|address_size|loc|file)\b[^\n]*)
    | (?P<ignored>\.section\s[^{{]*\{{[^}}]*\}} | \.pragma\s[^;]*; | \.extern\s+\.func\b[^;{{]*;)
    | (?P<entry>(?:\.visible\s+)?\.entry\s[^{{;]*)\{{
    | (?P<declaration>\.[^;]*);
    | (?P<statement>[@a-z][^;]*);
    )""",
    re.X,
)
_ENTRY = re.compile(rf"(?:\.visible\s+)?\.entry\s+({NAME})\s*(?:\(([^()]*)\))?([^()]*)")
_TUNING = re.compile(
    r"\s*\.(?:explicitcluster\b|"
    rf"(reqntid|maxntid|minnctapersm|maxnreg|reqnctapercluster)\s+({_COUNT}(?:\s*,\s*{_COUNT})*))"
)
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.S)
_REGISTER = re.compile(rf"\s*({NAME})\s*(?:<\s*({_COUNT})\s*>)?\s*")
_NUMBERED = re.compile(r"(.*\D)(0|[1-9]\d{0,8})")
_VARIABLE = re.compile(
    rf"""(?:\.(?:visible|extern)\s+)? \.(?P<space>global|shared|local|param)\s+
    (?:\.align\s+(?P<align>[1-9]\d{{0,3}})\s+)? \.(?P<type>\w+)\s+
    (?:\.ptr\s*(?:\.global\s*)?(?:\.align\s+\d+\s+)?)?
    (?P<name>{NAME})\s* (?:\[\s*(?P<count>\d{{0,7}})\s*\]\s*)? (?:=(?P<values>.*))?""",
    re.X | re.S,
)
_STATEMENT = re.compile(rf"(?:@(!?{NAME})\s+)?([a-z][\w.:]*)(.*)", re.S)
_OPERAND = re.compile(r"\s*(\{[^{}]*\}|\[[^\[\]]*\]|\([^()]*\)|[^\s,{}\[\]()]+)\s*(?:,(?!\s*$)|$)")


@dataclass(frozen=True, slots=True)
class Line(Location):
    """A line of PTX, and the line of the user's kernel that a `.loc` says it came from."""

    text: str
    origin: Location | None

    def __str__(self) -> str:
        here = f"line {self.line} of the PTX: {' '.join(self.text.split())[:300]}"
        return f"{self.origin}\n  {here}" if self.origin else here


@dataclass(frozen=True, eq=False)
class Register:
    name: str
    type: str


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    align: int
    size: int | None  # None for dynamic shared memory
    initial: bytes


class Label(NamedTuple):
    position: int


@dataclass
class Scope:
    outer: Scope | None = None
    names: dict[str, Register | Variable | Label] = field(default_factory=dict)
    ranges: dict[str, tuple[int, str]] = field(default_factory=dict)  # `%r<12>`: count and type

    def own(self, name: str) -> Register | Variable | Label | None:
        if name not in self.names and (numbered := _NUMBERED.fullmatch(name)):
            count, type_ = self.ranges.get(numbered[1], (0, ""))
            if int(numbered[2]) < count:
                self.names[name] = Register(name, type_)
        return self.names.get(name)

    def find(self, name: str) -> Register | Variable | Label | None:
        found = self.own(name)
        return self.outer.find(name) if found is None and self.outer else found


class Statement(NamedTuple):
    line: Line
    scope: Scope
    guard: str | None
    opcode: str
    operands: list[str]


@dataclass
class Function:
    name: str
    parameters: list[Variable] = field(default_factory=list)
    shared: list[Variable] = field(default_factory=list)  # its own, and the module's before it
    tuning: dict[str, tuple[int, ...]] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)


@dataclass
class Module:
    architecture: int = 0  # 90 for sm_90a
    functions: list[Function] = field(default_factory=list)


def parse(text: str) -> Module:
    return _Parser(text).run()


class _Parser:
    """Has a method for each group of `_ITEM`."""

    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(_blanked, text).rstrip().rstrip("\0").rstrip()
        self.files = dict(_FILE.findall(self.text))
        self.module = Module()
        self.scope = Scope()
        self.shared: list[Variable] = []
        self.origin: Location | None = None
        self.line = Line("PTX", 1, "", None)

    def run(self) -> Module:
        at = counted = 0
        while at < len(self.text):
            item = _ITEM.match(self.text, at)
            kind = item and item.lastgroup
            found = item[kind] if item and kind else self.text[at:].lstrip().partition("\n")[0]
            start = self.text.index(found, at)
            number = self.line.line + self.text.count("\n", counted, start)
            self.line, counted = Line("PTX", number, found, self.origin), start
            if not item:
                raise self.malformed()
            getattr(self, f"_{kind}")(found)
            at = item.end()
        if self.scope.outer:
            raise KernelError("the PTX ends before a closing brace", self.line)
        return self.module

    def malformed(self) -> KernelError:
        return KernelError("this is not PTX that the emulator can read", self.line)

    def function(self) -> Function:
        if not self.scope.outer:
            raise KernelError("this must be inside an .entry", self.line)
        return self.module.functions[-1]

    def declare(self, name: str, entity: Register | Variable | Label) -> None:
        if self.scope.own(name) is not None:
            raise KernelError(f"{name} is declared twice", self.line)
        self.scope.names[name] = entity

    def _ignored(self, text: str) -> None:
        pass

    def _open(self, text: str) -> None:
        self.function()
        self.scope = Scope(self.scope)

    def _close(self, text: str) -> None:
        if not self.scope.outer:
            raise self.malformed()
        self.scope = self.scope.outer

    def _label(self, text: str) -> None:
        self.declare(text, Label(len(self.function().statements)))

    def _setting(self, text: str) -> None:
        if found := re.match(rf"\.loc\s+(\d+)\s+({_COUNT})", text):
            file = self.files.get(found[1])
            self.origin = Location(file, int(found[2])) if file else None
        elif found := re.match(rf"\.target\s+sm_({_COUNT})", text):
            self.module.architecture = int(found[1])
        elif re.match(r"\.address_size\s+32", text):
            raise UnsupportedError("the emulator has 64-bit addresses only", self.line)

    def _entry(self, text: str) -> None:
        found = _ENTRY.fullmatch(text)
        if not found or self.scope.outer or _TUNING.sub("", found[3]).strip():
            raise self.malformed()
        self.scope = Scope(self.scope)
        function = Function(found[1])
        for part in found[2].split(",") if (found[2] or "").strip() else ():
            if not part.strip().startswith(".param"):
                raise self.malformed()
            function.parameters.append(self.variable(part.strip()))
        for name, numbers in _TUNING.findall(found[3]):
            if name:
                function.tuning[name] = tuple(map(int, numbers.split(",")))
        function.shared = list(self.shared)
        self.module.functions.append(function)

    def _declaration(self, text: str) -> None:
        if not (found := _REGISTERS.fullmatch(text)):
            self.variable(text)
            return
        for part in found[2].split(","):
            if not (register := _REGISTER.fullmatch(part)) or found[1] not in TYPES:
                raise self.malformed()
            name, count = register.groups()
            if count is None:
                self.declare(name, Register(name, found[1]))
            elif name in self.scope.ranges:
                raise KernelError(f"{name}<> is declared twice", self.line)
            else:
                self.scope.ranges[name] = int(count), found[1]

    def variable(self, text: str) -> Variable:
        found = _VARIABLE.fullmatch(text)
        if not found or found["type"] not in TYPES:
            raise UnsupportedError("the emulator does not know this declaration", self.line)
        space, itemsize = found["space"], TYPES[found["type"]].itemsize
        initial = b""
        for part in found["values"].strip().strip("{}").split(",") if found["values"] else ():
            if (value := literal(part.strip(), found["type"])) is None or space != "global":
                raise self.malformed()
            initial += value.tobytes()
        size = len(initial) if found["count"] == "" else itemsize * int(found["count"] or 1)
        dynamic = space == "shared" and found["count"] == ""
        if size < max(len(initial), 1) and not dynamic:
            raise self.malformed()
        align = int(found["align"] or itemsize)
        variable = Variable(found["name"], space, align, None if dynamic else size, initial)
        self.declare(variable.name, variable)
        if space == "shared":
            (self.function().shared if self.scope.outer else self.shared).append(variable)
        return variable

    def _statement(self, text: str) -> None:
        if not (found := _STATEMENT.fullmatch(text)):
            raise self.malformed()
        guard, opcode, rest = found[1], found[2], found[3].strip()
        operands, at = [], 0
        while at < len(rest):
            if not (operand := _OPERAND.match(rest, at)):
                raise self.malformed()
            operands.append("".join(operand[1].split()))
            at = operand.end()
        self.function().statements.append(Statement(self.line, self.scope, guard, opcode, operands))


def _blanked(found: re.Match[str]) -> str:
    """A comment's line breaks alone, so that lines keep their numbers. A string stays."""
    return found[0] if found[0][0] == '"' else " " + "\n" * found[0].count("\n")

"""What a run gives. `Report` is the JSON file."""

from __future__ import annotations

import typing
from typing import Literal

from pydantic import BaseModel, computed_field

Outcome = Literal["passed", "failed", "unsupported", "not_run"]
OUTCOMES: tuple[Outcome, ...] = typing.get_args(Outcome)
_CELLS_IN_TEXT = 8


class WrongCell(BaseModel):
    index: tuple[int, ...]
    got: str  # as text, since JSON has no NaN and no exact 64-bit integers
    expected: str
    lanes: list[int] = []
    inputs: str = ""  # for a function of numbers, its arguments


class Difference(BaseModel):
    """How an array differs from what it should hold."""

    count: int
    cells: list[WrongCell]  # the first of them
    lanes: list[int]  # all that hold a wrong cell; none where the layout is not known
    corner: tuple[int, ...]  # the index of the picture's first cell
    picture: list[str]  # rows of "." for right and "x" for wrong
    cause: str = ""


class Result(BaseModel):
    id: str
    outcome: Outcome
    row: str | None = None  # the instruction under test
    seconds: float = 0
    message: str = ""
    difference: Difference | None = None
    output: str = ""  # what the driver or the kernel printed meanwhile
    rerun: str = ""

    def explanation(self) -> str:
        lines = [self.message]
        if found := self.difference:
            for cell in found.cells[:_CELLS_IN_TEXT]:
                held = f", in lane {spans(cell.lanes)}" if cell.lanes else ""
                held += f", for {cell.inputs}" if cell.inputs else ""
                lines.append(f"  {list(cell.index)} is {cell.got}, not {cell.expected}{held}")
            lines += [f"From {list(found.corner)}, with x for a wrong cell:"]
            lines += [f"  {row}" for row in found.picture]
            lines += [f"Lanes with wrong cells: {spans(found.lanes)}"] * bool(found.lanes)
            lines += [f"Likely cause: {found.cause}"] * bool(found.cause)
        lines += [self.output.rstrip()] * bool(self.output)
        return "\n".join([*lines, f"Rerun: {self.rerun}"])


class Row(BaseModel):
    """An instruction of the table."""

    instruction: str
    summary: str
    native: bool


class Subject(BaseModel):
    """What is being checked."""

    device: str | None  # None if only compilation is
    target: str
    description: str
    evidence: str
    versions: dict[str, str]
    rows: list[Row]


class Report(Subject):
    version: Literal[1] = 1
    level: str
    selection: str  # the -k expression, if any
    seconds: float
    cases: list[Result]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[Outcome, int]:
        return tally(self.cases)

    @property
    def conforms(self) -> bool:
        counts = self.counts
        return counts["passed"] > 0 and counts["failed"] == counts["not_run"] == 0

    def summary(self) -> str:
        counts = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in self.counts.items())
        return f"{self.device or self.target} ({self.evidence}), {self.level}: {counts}"


def tally(results: list[Result]) -> dict[Outcome, int]:
    return {name: sum(result.outcome == name for result in results) for name in OUTCOMES}


def spans(numbers: list[int]) -> str:
    """Sorted numbers as in "0-3, 8"."""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends))

"""What coopmat raises. Each error gives the cause, the user's line and a way forward."""

import linecache
from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True, slots=True)
class Location:
    """A line of a user's kernel."""

    file: str
    line: int

    def __str__(self) -> str:
        place = f"{PurePath(self.file).name}:{self.line}"
        text = linecache.getline(self.file, self.line).strip()[:200]
        return f"{place}: {text}" if text else place


class CoopmatError(Exception):
    """The base of every error that coopmat raises."""

    def __init__(
        self, cause: str, location: Location | None = None, hint: str | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.location = location
        self.hint = hint

    def __str__(self) -> str:
        lines = [self.cause, self.location and f"  {self.location}", self.hint]
        return "\n".join(line for line in lines if line)


class KernelError(CoopmatError):
    """The source of a kernel is wrong, or is Python that a kernel cannot hold."""


class UnsupportedError(CoopmatError):
    """The kernel is valid, but this target or this installation cannot do it."""


class ArgumentError(CoopmatError):
    """A call was given the wrong shapes, types or options. Nothing was written."""


class DeviceError(CoopmatError):
    """A driver is missing or has failed, or a kernel's `assert` failed on a device."""


class SimulationError(CoopmatError):
    """The simulator caught a kernel doing what hardware would get wrong in silence."""

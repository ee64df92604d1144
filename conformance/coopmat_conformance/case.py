"""A case: an address, and a function that checks one thing on a rig."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from coopmat_conformance.results import Difference


@dataclass(frozen=True)
class Case:
    id: str  # family/subject/variant, in characters that pytest's -k takes
    check: Callable[..., None]
    arguments: tuple[Any, ...] = ()  # which follow the rig
    quick: bool = False
    row: str | None = None


class Unsupported(Exception):
    """The case needs what the table does not claim. Never raised for a plugin's refusal."""


class Wrong(Exception):
    """The device gave a wrong answer."""

    def __init__(self, message: str, difference: Difference | None = None) -> None:
        super().__init__(message)
        self.difference = difference

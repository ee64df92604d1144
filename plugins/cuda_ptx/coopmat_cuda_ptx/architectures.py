"""NVIDIA's chips, and which of the known ones an unknown one is compiled as."""

from __future__ import annotations

import re
from dataclasses import dataclass

# The first PTX version that has all that we always use on each.
LISTED = {
    "sm_70": (6, 4),
    "sm_72": (6, 4),
    "sm_75": (6, 5),
    "sm_80": (7, 0),
    "sm_86": (7, 1),
    "sm_89": (7, 8),
    "sm_90": (7, 8),
    "sm_90a": (8, 0),
    "sm_100a": (8, 6),
    "sm_120": (8, 7),
    "sm_120a": (8, 7),
}

# The most that one block may opt in to, from the CUDA programming guide's table of limits.
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


def _number(name: str) -> int:
    return int(name.removeprefix("sm_").rstrip("af"))


def since(first: int, before: int = 1000) -> tuple[str, ...]:
    return tuple(name for name in LISTED if first <= _number(name) < before)


@dataclass(frozen=True)
class Architecture:
    name: str  # as asked for: "sm_87", or "sm_80+wmma"
    chip: str  # what ptxas assembles for: "sm_87"
    table: str  # the listed architecture whose instructions it has: "sm_86"
    family: str | None  # "wmma" or "mma" if only that family of instructions may be used

    @staticmethod
    def named(name: str) -> Architecture | None:
        match = re.fullmatch(r"(sm_([1-9]\d{1,2})([af]?))(?:\+(wmma|mma))?", name)
        if not match or int(match[2]) < (90 if match[3] else 70):
            return None
        number = int(match[2])
        # Plain PTX runs on any later chip. What a suffix adds stays within one major version.
        compatible = [
            listed
            for listed in LISTED
            if _number(listed) <= number
            and (listed[-1] != "a" or (match[3] and _number(listed) // 10 == number // 10))
        ]
        return Architecture(name, match[1], compatible[-1], match[4])

    @property
    def number(self) -> int:
        """Its table's compute capability, times ten."""
        return _number(self.table)

    @property
    def has_wgmma(self) -> bool:
        return self.table == "sm_90a" and self.family is None

    @property
    def ptx_target(self) -> str:
        return self.chip if self.table.endswith("a") else self.table

    @property
    def ptx_version(self) -> tuple[int, int]:
        return LISTED.get(self.ptx_target, (8, 8))

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get(_number(self.chip), 99) * 1024

"""AMD's chips that have matrix units."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Family = Literal["RDNA3", "RDNA4", "CDNA2", "CDNA3", "CDNA4"]

_WAVE64 = "+wave64"

# The chips of one family have the same instructions, but each needs a code object of its own.
_FAMILIES: dict[Family, tuple[str, ...]] = {
    "RDNA3": tuple(f"gfx11{series}{number}" for series in "05" for number in "0123"),
    "RDNA4": ("gfx1200", "gfx1201"),
    "CDNA2": ("gfx90a",),
    "CDNA3": ("gfx942",),
    "CDNA4": ("gfx950",),
}

_RDNA = ("gfx1100", "gfx1151", "gfx1201")
LISTED = (*_RDNA, *(name + _WAVE64 for name in _RDNA), "gfx90a", "gfx942", "gfx950")


@dataclass(frozen=True)
class Chip:
    name: str  # the target's: "gfx1100+wave64"
    processor: str  # LLVM's and HIP's: "gfx1100"
    family: Family
    lanes: Literal[32, 64]

    @staticmethod
    def named(name: str) -> Chip | None:
        processor = name.removesuffix(_WAVE64)
        for family, members in _FAMILIES.items():
            if family.startswith("RDNA") and processor in members:
                return Chip(name, processor, family, 32 if name == processor else 64)
            if name in members:
                return Chip(name, name, family, 64)
        return None

    @property
    def is_rdna(self) -> bool:
        return self.family.startswith("RDNA")

    @property
    def shared_bytes(self) -> int:
        return (160 if self.family == "CDNA4" else 64) << 10

    @property
    def features(self) -> str:
        """LLVM's. With 16-bit registers, it moves halves one by one where `v_perm` moves two."""
        return f"+wavefrontsize{self.lanes}" + ",-real-true16" * self.is_rdna

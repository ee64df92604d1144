"""The built-in targets, which only the simulator runs. They differ in the width of a warp.

Their layouts belong to no hardware, so a kernel that is right on all of them assumes none.
"""

from __future__ import annotations

from typing import Any

from coopmat import dtypes as t
from coopmat.capability import MmaSpec, Numerics, Target
from coopmat.layout import Layout, Role, Shape
from coopmat.layout.linear import steps
from coopmat.plugin.hookspecs import hookimpl

_LANES: dict[str, Any] = {
    "generic": 32,
    "generic-1": 1,
    "generic-8": 8,
    "generic-16": 16,
    "generic-64": 64,
}

_TYPES = [
    *((a, a, t.f32) for a in (t.f16, t.bf16, t.tf32, t.f32)),
    (t.f16, t.f16, t.f16),
    (t.f64, t.f64, t.f64),
    *((a, b, t.i32) for a in (t.i8, t.u8) for b in (t.i8, t.u8)),
]


def _layout(role: Role, lanes: int) -> Layout:
    """16x16 cells: four neighbours in a row (for B, a column) in a lane, then across the lanes."""
    fast = 0 if role is Role.B else 1
    spread = steps(1 - fast, 1, 16) + steps(fast, 4, 16)
    lane_bits = lanes.bit_length() - 1
    return Layout(
        lane_bases=spread[:lane_bits], element_bases=steps(fast, 1, 4) + spread[lane_bits:]
    )


class _Backend:
    def __init__(self, name: str) -> None:
        self.name = name

    @hookimpl
    def coopmat_table(self) -> Target:
        lanes = _LANES[self.name]
        layouts = {role: _layout(role, lanes) for role in Role}
        rows = [
            MmaSpec(
                instruction=f"mma.16x16x16.{a}.{b}.{acc}",
                shape=Shape(16, 16, 16),
                a=a,
                b=b,
                acc=acc,
                layouts=layouts,
                archs=tuple(_LANES),
                numerics=Numerics(),
            )
            for a, b, acc in _TYPES
        ]
        return Target(
            name=self.name,
            description=f"the simulator's own, with {lanes}-lane warps",
            lanes=lanes,
            mma=tuple(rows),
            shared_bytes=64 << 10,
            conversions=(t.f16, t.bf16, t.tf32),
        )


@hookimpl
def coopmat_targets() -> list[str]:
    return list(_LANES)


@hookimpl
def coopmat_backend(name: str) -> object | None:
    return _Backend(name) if name in _LANES else None

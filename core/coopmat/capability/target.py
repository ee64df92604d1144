"""A thing to compile for: its table of instructions and its limits."""

from __future__ import annotations

import collections
import functools
from typing import Literal

from pydantic import BaseModel, ConfigDict, model_validator

from coopmat import dtypes
from coopmat.capability.mma import MmaSpec
from coopmat.dtypes import DType
from coopmat.errors import UnsupportedError
from coopmat.layout import Shape, cdiv

# "any_alignment": a vector access needs only its elements' alignment.
# "masked_access": a load or store takes a `count`.
Feature = Literal["any_alignment", "masked_access"]


class Target(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    name: str
    description: str
    lanes: Literal[1, 2, 4, 8, 16, 32, 64]
    mma: tuple[MmaSpec, ...]
    shared_bytes: int  # that one block may use
    max_threads: int = 1024
    max_grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    vector_bytes: int = 16  # the widest load or store
    index: DType = dtypes.i32  # the narrowest type of an index; large arrays get i64 anywhere
    # The narrow floats that the emitter converts to and from f32. Core does the others in bits.
    conversions: tuple[DType, ...] = ()
    features: tuple[Feature, ...] = ()

    @model_validator(mode="after")
    def _table_is_consistent(self) -> Target:
        for name, count in collections.Counter(spec.instruction for spec in self.mma).items():
            if count > 1:
                raise ValueError(f"the table of {self.name} has {name} {count} times")
        for spec in self.mma:
            if any(layout.lanes != self.lanes for layout in spec.layouts.values()):
                raise ValueError(f"{spec.instruction} is not laid out for {self.lanes} lanes")
        return self

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Target {self.name}: {len(self.mma)} matrix instructions>"

    def __hash__(self) -> int:
        return hash(self.name)

    @functools.cached_property
    def by_instruction(self) -> dict[str, MmaSpec]:
        return {spec.instruction: spec for spec in self.mma}

    def find_mma(
        self,
        *,
        a: DType | None = None,
        b: DType | None = None,
        acc: DType | None = None,
        shape: Shape | None = None,
    ) -> MmaSpec:
        """The largest instruction that matches. `b` defaults to `a`, and `acc` to its usual one."""
        b = b or a
        usual = acc or (a and dtypes.accumulator(a))
        wanted = {"a": a, "b": b, "acc": acc, "shape": shape}

        def misses(spec: MmaSpec) -> int:
            return sum(want not in (None, getattr(spec, key)) for key, want in wanted.items())

        ranked = sorted(
            self.mma,
            key=lambda s: (misses(s), s.a is not a, s.acc is not usual, not s.native, -_work(s)),
        )
        if ranked and not misses(ranked[0]):
            return ranked[0]
        asked = ", ".join(f"{key}={want}" for key, want in wanted.items() if want)
        nearest = f"Nearest on {self.name}: {ranked[0]}. " if ranked else ""
        raise UnsupportedError(
            f"{self.name} has no matrix instruction with {asked}",
            hint=f"{nearest}Pass a Shape to let coopmat choose, or emulate.",
        )

    def choose_mma(self, a: DType, b: DType, acc: DType, shape: Shape) -> MmaSpec | None:
        """The best instruction to cover a product with, or None if there is none for its types.

        Operands may be widened for it, but never narrowed.
        """

        def cost(spec: MmaSpec) -> tuple[int, ...]:
            count = cdiv(shape.m, spec.m) * cdiv(shape.n, spec.n) * cdiv(shape.k, spec.k)
            conversions = (spec.a is not a) + (spec.b is not b)
            bits = spec.a.bits + spec.b.bits
            return not spec.native, bits, conversions, count * _work(spec), count

        fitting = [s for s in self.mma if s.acc is acc and s.a.holds(a) and s.b.holds(b)]
        return min(fitting, key=cost, default=None)


def _work(spec: MmaSpec) -> int:
    return spec.m * spec.n * spec.k

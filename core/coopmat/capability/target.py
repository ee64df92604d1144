"""A thing to compile for: its table of instructions and its limits."""

from __future__ import annotations

import collections
import functools
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, model_validator

from coopmat import dtypes
from coopmat.capability import emulated
from coopmat.capability.mma import MmaSpec
from coopmat.dtypes import DType
from coopmat.errors import UnsupportedError
from coopmat.layout import Role, Shape, cdiv

# "any_alignment": a vector access needs only its elements' alignment.
# "masked_access": a load or store takes a `count`.
# "load_matrix", "store_matrix": the emitter takes the op of that name. Elsewhere core emulates it.
# "exp2": the emitter takes that opcode, which `cm.fast_exp2` then is.
Feature = Literal["exp2", "any_alignment", "masked_access", "load_matrix", "store_matrix"]


class Phases(NamedTuple):
    """How shared memory serves a warp's access: in phases, each of which can use a bank once."""

    lanes: tuple[int, ...]  # the lanes of one phase differ by the XORs of these
    bank_bytes: int  # of all banks together


class Target(BaseModel):
    """What a kernel is compiled for: matrix instructions and limits. `cm.target` gives one."""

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
    # Types that it can neither store nor compute in. A kernel that needs one is refused.
    missing_types: tuple[DType, ...] = ()
    flushes_subnormals: bool = False  # arithmetic in f32 and f64 may take or give them as zero
    # Instructions that several warps run together on shared memory, laid out over all their lanes.
    # Only the back end's own lowering of `cm.block_mma` reaches them.
    group_mma: tuple[MmaSpec, ...] = ()
    # For the profile, if reads of 16 bytes are not served eight neighbouring lanes at a time.
    wide_reads: Phases | None = None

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
        scale: DType | None = None,
        scale_count: int | None = None,
        instruction: str = "",
    ) -> MmaSpec:
        """The largest instruction that matches. `b` defaults to `a`, and `acc` to its usual one.

        `scale` asks for a block-scaled one, and `instruction` for one whose name begins so. If the
        table has none at all for these types, the result is emulated and has `native=False`.
        """
        a, b, acc, scale = (
            None if x is None else dtypes.as_dtype(x) for x in (a, b or a, acc, scale)
        )
        usual = acc or (a and b and dtypes.accumulator(dtypes.common(a, b)))

        def wrong_types(spec: MmaSpec) -> int:
            wrong = sum(
                want not in (None, have)
                for want, have in ((a, spec.a), (b, spec.b), (acc, spec.acc))
            )
            if not spec.scales or not scale:
                return wrong + (spec.scales is not scale)  # type: ignore[comparison-overlap]
            return wrong + (
                spec.scales.dtype is not scale or scale_count not in (None, spec.scales.count)
            )

        def misses(spec: MmaSpec) -> int:
            wrong_shape = shape not in (None, spec.shape)
            return wrong_types(spec) + wrong_shape + (not spec.instruction.startswith(instruction))

        def rank(spec: MmaSpec) -> tuple[int, ...]:
            return (
                misses(spec),
                wrong_types(spec),
                spec.saturating,
                _is_opaque(spec),
                spec.acc is not usual,
                not spec.native,
                -_work(spec),
            )

        best = min(self.mma, key=rank, default=None)
        if best and not misses(best):
            return best
        if a and b and usual and not instruction and all(map(wrong_types, self.mma)):
            base = self.choose_mma(a, b, usual, shape or Shape(64, 64, 64))
            if found := emulated.stand_in(
                base, self.lanes, (a, b, usual), shape, scale, scale_count
            ):
                return found
        wanted = {
            "a": a,
            "b": b,
            "acc": acc,
            "shape": shape,
            "scale": scale,
            "instruction": instruction,
        }
        asked = ", ".join(f"{key}={want}" for key, want in wanted.items() if want)
        nearest = f"Nearest on {self.name}: {best}. " if best else ""
        raise UnsupportedError(
            f"{self.name} has no matrix instruction with {asked}",
            hint=f"{nearest}Give fragments a Shape to let coopmat choose.",
        )

    def group_rows(self, a: DType, b: DType, acc: DType) -> list[MmaSpec]:
        """The rows of `group_mma` for just these types."""
        return [s for s in self.group_mma if s.a is a and s.b is b and s.acc is acc]

    def choose_mma(
        self, a: DType, b: DType, acc: DType, shape: Shape, axes: tuple[int | None, ...] = ()
    ) -> MmaSpec | None:
        """The best instruction to cover a product with, or None if there is none for its types.

        Operands may be widened for it, but never narrowed. `axes` says along which axis A and B
        are contiguous in memory, which matters to opaque layouts.
        """

        def cost(spec: MmaSpec) -> tuple[int, ...]:
            count = cdiv(shape.m, spec.m) * cdiv(shape.n, spec.n) * cdiv(shape.k, spec.k)
            conversions = (spec.a is not a) + (spec.b is not b)
            hidden = [spec.layout(role).opaque for role in Role]
            detours = sum(axis not in opaque.axes for axis, opaque in zip(axes, hidden) if opaque)
            bits = spec.a.bits + spec.b.bits
            return (
                bits,
                conversions,
                not spec.native,
                _is_opaque(spec),
                detours,
                count * _work(spec),
                count,
            )

        fitting = [
            s for s in self.mma if s.acc is acc and s.a.holds(a) and s.b.holds(b) and not s.scales
        ]
        return min((s for s in fitting if not s.saturating), key=cost, default=None)


def _is_opaque(spec: MmaSpec) -> bool:
    return spec.layout(Role.ACC).opaque is not None


def _work(spec: MmaSpec) -> int:
    return spec.m * spec.n * spec.k

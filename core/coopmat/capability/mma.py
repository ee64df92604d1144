"""One row of a target's table: one matrix instruction."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, model_validator

from coopmat.dtypes import DType
from coopmat.layout import Layout, Role, Shape


class Numerics(BaseModel):
    """How an instruction rounds, as far as an error bound needs to know."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    # Products are summed `block` at a time, each cut off `fraction_bits` below the largest.
    # None means one correctly rounded multiply-add after another.
    block: int = 1
    fraction_bits: int | None = None
    flushes_subnormals: bool = False


class MmaSpec(BaseModel):
    """`acc += a @ b` for one shape and set of types, and where the operands' cells live."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    instruction: str  # the vendor's opcode, unique within a table
    shape: Shape
    a: DType
    b: DType
    acc: DType
    layouts: dict[Role, Layout]
    archs: tuple[str, ...] = ()  # the targets of its plugin that have it
    native: bool = True  # False if no matrix or vector unit does it in one step
    numerics: Numerics | None = None  # None where nobody has measured it
    source: str = ""

    @model_validator(mode="after")
    def _layouts_fit(self) -> MmaSpec:
        for role in Role:
            if role not in self.layouts or self.layouts[role].shape != self.shape.of(role):
                rows, cols = self.shape.of(role)
                raise ValueError(f"{self.instruction} needs a {rows}x{cols} layout for {role.name}")
        return self

    def __str__(self) -> str:
        return f"{self.shape} {self.a}*{self.b}+{self.acc}"

    def __hash__(self) -> int:
        return hash(self.instruction)

    def layout(self, role: Role) -> Layout:
        return self.layouts[role]

    def dtype(self, role: Role) -> DType:
        return {Role.A: self.a, Role.B: self.b, Role.ACC: self.acc}[role]

    # So that a spec can stand wherever a Shape does.
    @property
    def m(self) -> int:
        return self.shape.m

    @property
    def n(self) -> int:
        return self.shape.n

    @property
    def k(self) -> int:
        return self.shape.k

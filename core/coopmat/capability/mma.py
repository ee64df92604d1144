"""One row of a target's table: one matrix instruction."""

from __future__ import annotations

from typing import Any, Literal, NoReturn

from pydantic import BaseModel, ConfigDict, model_validator

from coopmat.dtypes import DType
from coopmat.errors import ArgumentError, KernelError
from coopmat.layout import Layout, Role, Shape, picture


class Numerics(BaseModel):
    """How an instruction rounds: for an error bound, and with an `adder`, bit for bit."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    # Products are summed `block` at a time, each cut off `fraction_bits` below the largest.
    # None means one correctly rounded multiply-add after another.
    block: int = 1
    fraction_bits: int | None = None
    flushes_subnormals: bool = False
    # How a block meets the accumulator, where measurements have fixed every bit:
    # "truncating": all are aligned to the largest exponent at once, and cut toward zero.
    # "two-stage": the products are summed first; that sum and the accumulator are cut downward.
    # "complementing": a product of the other sign than the accumulator is negated with no carry.
    # "pairwise": products are summed two by two, and every cut is downward.
    adder: Literal["truncating", "two-stage", "complementing", "pairwise"] | None = None
    least_exponent: int | None = None  # that a truncating adder aligns to
    order: tuple[int, ...] = ()  # in which the k are taken, if not from 0 up
    widened: bool = False  # operands become f16, and the accumulator is added last, to nearest


class Scales(BaseModel):
    """Block scaling: each row of A and column of B has `count` factors, one for each part of k."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    dtype: DType  # the sign of an e4m3 one is ignored
    count: int
    layouts: dict[Role, Layout]  # m x count for A, and count x n for B


EMULATED = "emulated "  # begins the name of a row that core has made up


class MmaSpec(BaseModel):
    """`acc += a @ b` for one shape and set of types, and where the operands' cells live."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    instruction: str  # the vendor's opcode, unique within a table
    shape: Shape
    a: DType
    b: DType
    acc: DType
    layouts: dict[Role, Layout]
    scales: Scales | None = None
    saturating: bool = False  # an integer sum stops at its type's limits; used only if named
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
        scaled = f", scaled by {self.scales.count} {self.scales.dtype}" if self.scales else ""
        saturating = ", saturating" * self.saturating
        return f"{self.shape} {self.a}*{self.b}+{self.acc}{scaled}{saturating}"

    def __repr__(self) -> str:
        return f"<MmaSpec {self}: {self.instruction}>"

    @property
    def is_emulated(self) -> bool:
        """Whether core made this row up, for types that the target has no instruction for."""
        return self.instruction.startswith(EMULATED)

    def __hash__(self) -> int:
        return hash(self.instruction)

    def layout(self, role: Role) -> Layout:
        """Which lane holds which cell of the matrix in that role."""
        return self.layouts[role]

    def dtype(self, role: Role) -> DType:
        """The type of the matrix in that role."""
        return {Role.A: self.a, Role.B: self.b, Role.ACC: self.acc}[role]

    def pictures(self, only: Role | None = None) -> list[picture.Grid]:
        """Which lane and element holds each cell of its matrices, and of their scales."""
        shown = [(role, role.name, self.dtype(role), self.layout(role)) for role in Role]
        if scales := self.scales:
            shown += [
                (r, f"scales of {r.name}", scales.dtype, x) for r, x in scales.layouts.items()
            ]
        return [
            picture.of_layout(layout, "{}: {}x{} {}".format(name, *layout.shape, dtype))
            for role, name, dtype, layout in shown
            if only in (None, role)
        ]

    def _repr_svg_(self) -> str | None:
        """What Jupyter shows."""
        hidden = any(layout.opaque for layout in self.layouts.values())
        return None if hidden else picture.svg(self.pictures(), self.instruction)

    # So that a spec can stand wherever a Shape does.
    @property
    def m(self) -> int:
        """The rows of A and of the accumulator."""
        return self.shape.m

    @property
    def n(self) -> int:
        """The columns of B and of the accumulator."""
        return self.shape.n

    @property
    def k(self) -> int:
        """The columns of A and the rows of B."""
        return self.shape.k

    # The manual level: a lane's registers are a list of numbers, in the order of the layout.

    def num_elems(self, role: Role) -> int:
        """The cells of the whole matrix."""
        rows, cols = self.shape.of(role)
        return rows * cols

    def elems_per_lane(self, role: Role) -> int:
        """The length of a lane's list, which counts duplicates and padding."""
        return self.layout(role).elements_per_lane

    def vector_layout(self, role: Role) -> Literal["row", "col"]:
        """Whether a lane's neighbouring elements lie along a row or down a column."""
        self.layout(role).require_known()
        first = next(iter(self.layout(role).element_bases), None)
        return "col" if first == (1, 0) or (first != (0, 1) and role is Role.B) else "row"

    def vector_size(self, role: Role) -> int:
        """How many neighbouring elements of a lane are also neighbours in the matrix."""
        run = self.layout(role).runs(int(self.vector_layout(role) == "row"))[0]
        return max(
            1 << bit
            for bit in range(len(run).bit_length())
            if run[: 1 << bit] == [*range(1 << bit)]
        )

    def vectors_per_lane(self, role: Role) -> int:
        """How many runs of `vector_size` elements a lane's list has."""
        return self.elems_per_lane(role) // self.vector_size(role)

    def position_of_nth(self, lane: Any, element: Any, role: Role) -> tuple[Any, Any]:
        """The row and column of a lane's element. Either number may be a run-time one."""
        return self.layout(role).position(lane, element)

    def scales_count(self) -> int:
        """How many scales each row of A, and each column of B, has."""
        return self._scales().count

    def scales_vector_size(self, role: Role = Role.A) -> int:
        """The length of a lane's list of scales, which counts padding."""
        return self._scale_layout(role).elements_per_lane

    def scale_position(self, lane: Any, element: Any, role: Role) -> tuple[Any, Any]:
        """Where a lane's scale is: (row, part of k) for A, and (part of k, column) for B."""
        return self._scale_layout(role).position(lane, element)

    def scales_index(self, lane: Any, role: Role) -> Any:
        """The row of A, or the column of B, that a lane's first scales belong to."""
        return self.scale_position(lane, 0, role)[role is Role.B]

    def _scales(self) -> Scales:
        if self.scales is None:
            raise ArgumentError(
                f"{self.instruction} has no scales", hint="Use find_mma(scale=...)."
            )
        return self.scales

    def _scale_layout(self, role: Role) -> Layout:
        if role is Role.ACC:
            raise ArgumentError("an accumulator has no scales")
        return self._scales().layouts[role]

    # Inside a kernel, `coopmat.language.manual` stands in for these three.

    def execute(self, a: Any, b: Any, c: Any, *, scales: Any = None, out: Any = None) -> Any:
        """The registers of `a @ b + c`: a new list, or `out`, which may be `c`.

        A block-scaled instruction takes `scales=(of_a, of_b)`.
        """
        _only_in_kernels()

    def load_matrix(
        self, row: Any, role: Role, count: int, transposed: bool = False, *, out: Any = None
    ) -> Any:
        """Loads 1, 2 or 4 matrices of 8 rows of 16 bytes. Lane 8 * i + r gives row r of matrix i.

        Lane 4 * r + w receives the w-th 32 bits of row r of each matrix, or of its transpose.
        """
        _only_in_kernels()

    def store_matrix(
        self, row: Any, registers: Any, role: Role, count: int, transposed: bool = False
    ) -> None:
        """The reverse of `load_matrix`."""
        _only_in_kernels()


def _only_in_kernels() -> NoReturn:
    raise KernelError("this method works only in the source of a kernel or of its helpers")

"""How a target wants a library kernel cut up. The kernel's source is the same for all."""

from dataclasses import astuple, dataclass

from coopmat.dtypes import DType
from coopmat.errors import ArgumentError
from coopmat.layout import Shape, cdiv

MOST_SPLITS = 256


@dataclass(frozen=True)
class MatmulProblem:
    """A call of `cm.matmul`, as far as a schedule depends on it."""

    batch: int
    m: int
    n: int
    k: int
    a: DType  # as stored
    b: DType
    operands: tuple[DType, DType]  # as multiplied
    acc: DType
    aligned: bool  # both operands are contiguous along an axis, in rows aligned to 16 bytes
    workers: int | None = None  # how many blocks the device runs side by side, if it is known
    k_strides: tuple[int, int] = (1, 0)  # of a and of b, in cells; 0 if k is 1 or it is not known

    @property
    def along_k(self) -> bool:
        """Whether both operands are contiguous along k, as in `x @ w.T`."""
        return self.k_strides == (1, 1)

    def trimmed(self, tile: Shape, least: Shape) -> Shape:
        """`tile`, no longer along any axis than the power of two that covers the product."""
        axes = zip(astuple(tile), astuple(least), (self.m, self.n, self.k))
        return Shape(*(max(min(size, 1 << (n - 1).bit_length()), low) for size, low, n in axes))

    def tiles(self, tile: Shape) -> int:
        """How many cover the result."""
        return int(self.batch * cdiv(self.m, tile.m) * cdiv(self.n, tile.n))


@dataclass(frozen=True)
class AttentionProblem:
    """A call of `cm.attention`, as far as a schedule depends on it."""

    batch: int  # times the heads
    queries: int
    keys: int
    size: int  # of a query and a key, padded
    value_size: int  # padded
    dtype: DType
    aligned: bool  # k and v are contiguous along an axis, in rows aligned to 16 bytes
    masked: bool  # a mask or a bias is read for each score
    causal: bool
    workers: int | None = None


@dataclass(frozen=True)
class Schedule:
    """How `cm.matmul` or `cm.attention` is cut up among blocks and warps."""

    tile: Shape  # what one block multiplies in one step
    warps: int
    stages: int | None = None  # how many steps' tiles a pipeline holds at once
    grid: tuple[int, int, int] | None = None  # for a matmul; by default, a block for each tile
    # Among how many blocks, at most, each sum over k (or the keys) is split. They are added in a
    # fixed order by a second kernel. None: as many as fill the device, if it says how large it is.
    splits: int | None = None

    def __post_init__(self) -> None:
        splits = 1 if self.splits is None else self.splits
        if (
            type(self.tile) is not Shape
            or type(splits) is not int
            or not 1 <= splits <= MOST_SPLITS
        ):
            raise ArgumentError(
                f"a schedule has a cm.Shape and 1 to {MOST_SPLITS} splits, "
                f"not {self.tile!r} and {self.splits!r}"
            )

    def __str__(self) -> str:
        counts = {"warps": self.warps, "stages": self.stages, "splits": self.splits}
        return ", ".join([str(self.tile), *(f"{name}={n}" for name, n in counts.items() if n)])

"""A whole kernel, and its stored form."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import field
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import printer, walk
from coopmat.ir.node import node
from coopmat.ir.ops import Compute, Region
from coopmat.ir.values import Memory, Positive, Value
from coopmat.ir.verifier import verify
from coopmat.layout import cdiv

MAX_STORED_DEPTH = 90  # a region takes two of the 200 levels that pydantic's parser allows


@node
class Parameter:
    """A scalar argument, with what the launch promises about an integer."""

    value: Value
    low: int | None = None
    high: int | None = None
    multiple_of: Positive = 1
    # The id of the array of which it is an extent. Any of those multiply to `high` at most.
    extent_of: int | None = None


@node
class Kernel:
    name: str
    target: str
    lanes: Positive
    warps: Positive
    index: DType  # of Python ints: offsets, extents and positions
    params: tuple[Memory | Parameter, ...]
    body: Region
    names: dict[int, str] = field(default_factory=dict)  # the user's names for values, by id
    version: Literal[1] = 1

    def __str__(self) -> str:
        return printer.kernel_text(self, locations=True)

    @property
    def threads(self) -> int:
        return self.lanes * self.warps

    def digest(self) -> str:
        """A hash that is the same in every process, and wherever the source file lies."""
        return hashlib.sha256(printer.kernel_text(self, locations=False).encode()).hexdigest()

    def written(self) -> set[int]:
        """The ids of all that the kernel may write to."""
        return {entity.id for op in walk.walk(self.body) for entity in walk.writes(op)}

    def shared_layout(self) -> tuple[dict[Memory, int], int]:
        """The byte offset of each shared buffer, and the bytes that they take together."""
        offsets: dict[Memory, int] = {}
        end = 0
        for op in walk.walk(self.body):
            for used in () if type(op) is Compute else walk.uses(op):
                if isinstance(used, Memory) and used.size is not None and used not in offsets:
                    offsets[used] = cdiv(end, used.align) * used.align
                    end = offsets[used] + used.size * used.dtype.itemsize
        return offsets, end

    def to_json(self) -> str:
        if _depth(self.body) > MAX_STORED_DEPTH:
            raise KernelError(
                f"{self.name} has regions more than {MAX_STORED_DEPTH} deep, "
                "which could not be read back from JSON"
            )
        return _adapter().dump_json(self).decode()

    @staticmethod
    def from_json(text: str | bytes) -> Kernel:
        """The kernel that `to_json` wrote, verified."""
        try:
            kernel = _adapter().validate_json(text)
        except ValidationError as error:
            problems = error.errors()
            first = next((p for p in problems if p["loc"] == ("version",)), problems[0])
            where = ".".join(map(str, first["loc"])) or "the text"
            raise KernelError(f"this is not IR that we can read: {where}: {first['msg']}") from None
        verify(kernel)
        return kernel


def _depth(region: Region) -> int:
    return max((1 + _depth(inner) for op in region for inner in walk.regions(op)), default=0)


@functools.cache
def _adapter() -> TypeAdapter[Kernel]:
    return TypeAdapter(Kernel)

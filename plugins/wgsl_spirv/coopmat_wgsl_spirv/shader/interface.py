"""All that a host must know to launch a shader. It is the first line of the shader's source."""

from __future__ import annotations

import json
from typing import Literal

from pydantic import BaseModel, ConfigDict

from coopmat import DType, cdiv
from coopmat.sdk import kernel_log

# The fewest workgroups along an axis that Vulkan and WebGPU promise. A grid of any shape is
# dispatched as rows of this many, and the shader works out its own position.
ROW = 65535


def dispatch(blocks: int) -> tuple[int, int]:
    return min(blocks, ROW), cdiv(blocks, ROW)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")


class Argument(_Record):
    """A number in the uniform buffer, with what the shader assumes of it."""

    name: str
    kind: Literal["grid", "start", "scalar"]  # a start: elements from its binding to its array
    dtype: DType
    offset: int  # in bytes
    low: int | None = None
    high: int | None = None
    multiple_of: int = 1


class Buffer(_Record):
    name: str
    binding: int
    dtype: DType
    written: bool


class Log(_Record):
    """Core's `kernel_log`, of 32-bit words, since neither language has `print` or `assert`."""

    binding: int
    bytes: int
    messages: list[kernel_log.Message]


class Interface(_Record):
    kernel: str
    target: str
    entry_point: str = "main"
    threads: int
    subgroup_size: int | None  # which the pipeline must have
    shared_bytes: int
    features: list[str] = []  # WebGPU's features, or SPIR-V's capabilities
    dispatch_row: int = ROW
    arguments_binding: int = 0
    arguments_bytes: int
    arguments: list[Argument]  # the grid's three extents, then one for each of the kernel's params
    buffers: list[Buffer]
    log: Log | None

    def header(self, comment: str) -> str:
        # As ASCII, in which nothing of the user's can end the comment.
        return f"{comment} {json.dumps(self.model_dump(mode='json'))}"

    @staticmethod
    def of_source(source: str) -> Interface:
        return Interface.model_validate_json(source[source.index("{") : source.index("\n")])

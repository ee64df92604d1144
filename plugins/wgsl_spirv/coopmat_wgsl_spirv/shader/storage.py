"""How each memory is declared. A shader's arrays hold words, whatever the kernel's hold."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat_wgsl_spirv.profiles import Profile

Access = ops.Load | ops.Store | ops.Atomic | ops.OpaqueLoad | ops.OpaqueStore


@dataclass(frozen=True)
class Storage:
    """An array whose items are `width` cells. A cell is a u32, a u64 or an f16."""

    name: str
    cell: cm.DType
    width: int
    length: int | None  # in items; only shared memory has one
    binding: int | None
    written: bool
    atomic: bool  # then every access to it is

    @property
    def item_bytes(self) -> int:
        return self.cell.itemsize * self.width


def plan(kernel: ir.Kernel, profile: Profile, bindings: Mapping[int, int]) -> dict[int, Storage]:
    """The storage of each memory, by id. Memories with one of `bindings` share one."""
    accesses = collections.defaultdict(list)
    for op in ir.walk.walk(kernel.body):
        if isinstance(op, Access):
            accesses[op.memory.id].append(op)
    groups = collections.defaultdict(list)
    for param in kernel.params:
        if isinstance(param, ir.Memory):
            groups[bindings[param.id]].append(param)
    placed = [*groups.items(), *((None, [memory]) for memory in kernel.shared_layout()[0])]
    planned: dict[int, Storage] = {}
    for binding, memories in placed:
        together = [op for memory in memories for op in accesses[memory.id]]
        storage = _storage(memories, together, binding, profile)
        planned |= {memory.id: storage for memory in memories}
    return planned


def _bytes(op: Access) -> int:
    """The size of the aligned pieces that an access moves."""
    if isinstance(op, ops.OpaqueLoad | ops.OpaqueStore):
        assert op.layout.opaque
        return op.layout.opaque.align
    return (op.out if isinstance(op, ops.Load) else op.value).width * op.memory.dtype.itemsize


def _storage(
    memories: list[ir.Memory], accesses: list[Access], binding: int | None, profile: Profile
) -> Storage:
    first = memories[0]
    atomic = any(isinstance(op, ops.Atomic) for op in accesses)
    # Another thread may be storing to the rest of such a word.
    splits_words = any(isinstance(op, ops.Store) and _bytes(op) < 4 for op in accesses)
    cell, width = cm.u32, 1
    if splits_words and "f16" in profile.features and all(m.dtype is cm.f16 for m in memories):
        cell = cm.f16
    elif splits_words:
        atomic = True
    elif atomic and first.dtype.bits == 64:
        cell = cm.u64
        if "int64_atomics" not in profile.features:
            raise cm.UnsupportedError(
                f"{first.name} is {first.dtype}, and this device has no 64-bit atomics",
                next(op.location for op in accesses if isinstance(op, ops.Atomic)),
                "Use a 32-bit type.",
            )
    elif not atomic and all(_bytes(op) == 16 for op in accesses):
        width = 4
    length = first.size and cm.cdiv(first.size * first.dtype.itemsize, cell.itemsize * width)
    written = any(not isinstance(op, ops.Load | ops.OpaqueLoad) for op in accesses)
    return Storage(first.name, cell, width, length, binding, written, atomic)

"""Instructions that access memory: loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from coopmat.sdk import SharedRegion
from coopmat_cuda_ptx.emulator import bulk, floats
from coopmat_cuda_ptx.emulator.arithmetic import select
from coopmat_cuda_ptx.emulator.decoder import Action, Decoder, Instruction, Machine
from coopmat_cuda_ptx.emulator.memory import GENERIC, RANK_BIT
from coopmat_cuda_ptx.emulator.scalars import BYTES, FLOATS, TYPES, WORDS, Array

# These say how to cache, which changes no result.
_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L1::evict_last")
_PREFETCH = ("L2::64B", "L2::128B", "L2::256B")
_LONG, _RAW = ("u32", "s32", "u64", "s64"), ("b32", "b64")
_UPDATES: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "add": (np.add, ("u32", "s32", "u64", *FLOATS)),
    "min": (np.minimum, _LONG),
    "max": (np.maximum, _LONG),
    "and": (np.bitwise_and, _RAW),
    "or": (np.bitwise_or, _RAW),
    "xor": (np.bitwise_xor, _RAW),
    "exch": (lambda old, new: new, _RAW),
    "cas": (lambda old, expected, new: select(new, old, old == expected), ("b16", *_RAW)),
}


def _access(it: Instruction) -> tuple[str | None, str, int, int]:
    """The space, type, vector width and bytes of a load or store."""
    space = it.space("global", "shared", "local", "param")
    it.take("volatile", "weak")
    it.take(*_HINTS)
    width, type_ = int((it.take("v2", "v4") or "v1")[1]), it.need(*BYTES, *WORDS)
    if (size := width * TYPES[type_].itemsize) > 16:
        it.refuse()
    return "local" if space == "param" else space, type_, width, size


def _load(it: Instruction) -> Action:
    of_parameter = "param" in it.modifiers
    space, type_, width, size = _access(it)
    if space == "global":
        it.take("nc")
        it.take(*_PREFETCH)
    out, place = it.operands(2)
    write, dtype = it.destinations(it.items(out, [width]), type_, wider=True), TYPES[type_]
    base, offset = it.base_and_offset(place)
    variable = it.variable(base or "")
    if of_parameter and variable and variable in it.frame.parameters:
        start = it.frame.parameters[variable] + offset
        if start % size or not 0 <= offset <= (variable.size or 0) - size:
            it.wrong(f"this is misaligned, or out of bounds for {base}")
        return lambda m: write(m, np.frombuffer(m.parameters, dtype, width, start)[None, None])
    address = it.address(place, space)
    return lambda m: write(m, m.memory.load(space, address(m), dtype, width, m.mask, size))


def _store(it: Instruction) -> Action:
    space, type_, width, size = _access(it)
    place, given = it.operands(2)
    address, read = (
        it.address(place, space),
        it.sources(it.items(given, [width]), type_, wider=True),
    )
    return lambda m: m.memory.store(space, address(m), read(m), m.mask, size)


def _convert_address(it: Instruction) -> Action:
    inwards, space, type_ = it.take("to"), it.space(*GENERIC) or it.refuse(), it.need("u64")
    step = -GENERIC[space] if inwards else GENERIC[space]
    out, given = it.operands(2)
    if (variable := it.variable(given)) and (inwards or variable.space != space):
        it.wrong(f"{given} is in the .{variable.space} space")
    read, write = it.pointer(given, "s64"), it.destination(out, type_)
    return lambda m: write(m, read(m) + step)


def _map_address(it: Instruction) -> Action:
    type_ = it.need("u32", "u64") if it.take("shared::cluster") else it.need("u64")
    out, given, peer = it.operands(3)
    read, rank, write = it.pointer(given, type_), it.source(peer, "u32"), it.destination(out, type_)

    def move(m: Machine) -> None:
        addresses, ranks, size = read(m), rank(m).astype(TYPES[type_]), math.prod(m.cluster)
        if (wrong := m.mask & (ranks >= size)).any():
            m.engine.fail(f"mapa names a block outside the cluster, which has {size}", wrong)
        write(m, addresses ^ (addresses >> RANK_BIT & 0xFF ^ ranks) << RANK_BIT)

    return move


def _atomic(it: Instruction) -> Action:
    space, kind = it.space("global", "shared"), it.need(*_UPDATES)
    it.take("relaxed", "acquire", "release", "acq_rel")
    it.take("cta", "gpu", "sys")
    exact, types = _UPDATES[kind]
    type_, returns = it.need(*types), it.name == "atom"
    operands = it.operands(2 + returns + (kind == "cas"))
    write = it.destination(operands[0] if returns else "_", type_)
    address = it.address(operands[returns], space)
    readers = [it.source(text, type_) for text in operands[returns + 1 :]]

    def flushing(*values: Array) -> Array:
        return floats.flushed(exact(*map(floats.flushed, values)))

    def atomic(m: Machine) -> None:
        given, old = [read(m)[..., None] for read in readers], np.zeros((1, 1), TYPES[type_])
        for region, offsets, threads in m.memory.parts(space, address(m), old.itemsize, m.mask):
            # In global memory, and only there, an f32 sum flushes subnormals.
            update = flushing if type_ == "f32" and not isinstance(region, SharedRegion) else exact
            found = m.engine.atomic(region, offsets, update, given, threads)
            old = np.where(threads, found[..., 0], old)
        write(m, old)

    return atomic


def _wait(m: Machine, pending: int, *, commit: bool) -> None:
    if commit:
        m.engine.commit(m.mask)
    m.engine.wait(pending, m.mask)


def _copy(it: Instruction) -> Action:
    it.need("async")
    if it.take("bulk"):
        return bulk.copy(it)
    form = it.need("ca", "cg", "commit_group", "wait_group", "wait_all")
    if form == "wait_group":
        pending = it.number(*it.operands(1))
        return lambda m: _wait(m, pending, commit=False)
    if form in ("commit_group", "wait_all"):
        it.operands(0)
        return lambda m: _wait(m, 0, commit=True) if form == "wait_all" else m.engine.commit(m.mask)
    if (it.space("shared"), it.space("global")) != ("shared", "global"):
        it.refuse()
    it.take(*_PREFETCH)
    operands = it.operands(3, 4)
    to, source = it.address(operands[0], "shared"), it.address(operands[1], "global")
    size, given = it.number(operands[2]), it.source(operands[-1], "u32")
    if size not in ((16,) if form == "cg" else (4, 8, 16)):
        it.wrong(f"cp.async.{form} cannot copy {size} bytes")

    def copy(m: Machine) -> None:
        lengths, addresses = np.where(m.mask, given(m), 0), source(m)
        if (lengths > size).any():
            m.engine.fail(
                f"cp.async is to read more than the {size} bytes it copies", lengths > size
            )
        data = np.zeros((*m.engine.shape, size), np.uint8)
        for n in map(int, np.unique(lengths[lengths > 0])):
            data[..., :n] |= m.memory.load("global", addresses, np.uint8, n, lengths == n, size)
        for region, offsets, threads in m.memory.parts("shared", to(m), size, m.mask):
            m.engine.copy_async(cast(SharedRegion, region), offsets, data, threads)

    return copy


DECODERS: dict[str, Decoder] = {
    "ld": _load,
    "st": _store,
    "cvta": _convert_address,
    "mapa": _map_address,
    "atom": _atomic,
    "red": _atomic,
    "cp": _copy,
}

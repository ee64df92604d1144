"""`wgmma`: a warpgroup's product, with B and perhaps A read from shared memory by descriptors."""

from __future__ import annotations

import re
from typing import NamedTuple, cast

import numpy as np

import coopmat as cm
from coopmat.sdk import Issuer, SharedRegion, rounding
from coopmat_cuda_ptx.emulator import layouts, warpgroups
from coopmat_cuda_ptx.emulator.conversions import FORMATS
from coopmat_cuda_ptx.emulator.decoder import LANES, Action, Decoder, Instruction, Machine, Reader
from coopmat_cuda_ptx.emulator.fragments import ELEMENT_TYPES, Fragment, bits_of, result_bits
from coopmat_cuda_ptx.emulator.scalars import Array
from coopmat_cuda_ptx.emulator.warpgroups import THREADS, Products

# The types that A and B may each have, the accumulator's, and how an H100 sums the products:
# how many at once, and with how many fraction bits.
_FORMS = [
    (("f16",), ("f16", "f32"), (16, 25)),
    (("bf16",), ("f32",), (16, 25)),
    (("tf32",), ("f32",), (8, 25)),
    (("e4m3", "e5m2"), ("f16", "f32"), (32, 13)),
    (("s8", "u8"), ("s32",), None),
]
_ROWS, _K_BYTES = 64, 32


class _Group(NamedTuple):
    """A running warpgroup, and the index of its threads in `[block, thread]`."""

    block: int
    number: int

    @property
    def threads(self) -> tuple[int, slice]:
        return self.block, slice(self.number * THREADS, (self.number + 1) * THREADS)


def _from_shared(
    m: Machine, group: _Group, descriptors: Array, rows: int, size: int, k_major: bool
) -> Array:
    """The bits of `[row of A or column of B, k]`."""
    engine, first = m.concurrent, group.number * THREADS
    given, blamed = descriptors[group.threads], engine.only(group.block, first)
    if (given != given[0]).any():
        engine.fail("a matrix descriptor differs between the threads of a warpgroup", blamed)
    if int(given[0]) & layouts.UNUSED_BITS:
        cause = f"the matrix descriptor {int(given[0]):#x} has a base offset or a reserved bit set"
        engine.fail(cause, blamed, "Align the tile to 8 rows, and keep 18 bits of its address.")
    addresses = layouts.described(int(given[0]), rows, k_major)
    region, offsets = m.memory.holder("shared", addresses, layouts.CHUNK, blamed)
    by = Issuer(group.block, first, range(first // LANES, first // LANES + 4))
    agent, shared = warpgroups.agent(group.number), cast(SharedRegion, region)
    bits = engine.agent_read(agent, by, shared, offsets, layouts.CHUNK).view(f"u{size}")
    return bits.reshape(rows, -1) if k_major else bits.reshape(-1, rows).T


def _unit(it: Instruction, types: tuple[str, str, str], k: int) -> rounding.Unit | None:
    """How it rounds, where that has been measured."""
    d, a, b = types
    sums = [sums for inputs, totals, sums in _FORMS if {a, b} <= set(inputs) and d in totals]
    if not sums:
        it.refuse()
    if not sums[0] or (d == "f16" and a != "f16"):
        return None
    (block, bits), least = sums[0], {"f16": -21, "f32": -133}[d]
    numerics = cm.Numerics(
        block=block, fraction_bits=bits, adder="truncating", least_exponent=least
    )
    return rounding.Unit(FORMATS[a], FORMATS[b], FORMATS[d], k, numerics)


def _choice(it: Instruction, text: str, *choices: int) -> int:
    value = it.number(text)
    return value if value in choices else it.wrong(f"{text} must be one of {choices}")


def _registers(it: Instruction, fragment: Fragment, text: str) -> tuple[Reader, list[int]]:
    """Reads the fragment's elements as `[block, thread, element]`. Also its registers' slots."""
    names = it.items(text, [fragment.size // 4])
    slots, read = [it.slot(name, "b32") for name in names], it.sources(names, "b32")
    it.frame.in_flight |= dict.fromkeys(slots)
    whole = f"u{fragment.bits // 8}"
    return lambda m: np.broadcast_to(read(m), (*m.engine.shape, len(slots))).view(whole), slots


def _matrix(fragment: Fragment, elements: Array) -> Array:
    """From `[thread of a warpgroup, element]`. Each warp holds the next 16 rows."""
    by_warp = fragment.layout.gather(elements.reshape(1, 4, LANES, -1))
    return fragment.values(by_warp.reshape(_ROWS, -1))


def _multiply(it: Instruction) -> Action:
    shape = re.fullmatch(r"m64n([1-9]\d{0,2})k(8|16|32)", next(iter(it.modifiers), ""))
    n, k = map(int, shape.groups()) if shape and it.take(shape[0]) else it.refuse()
    d, a, b = (it.need(*ELEMENT_TYPES) for _ in range(3))
    unit, size = _unit(it, (d, a, b), k), bits_of(a) // 8
    if k * size != _K_BYTES or n > 256 or n % (16 if d == "s32" and n > 32 else 8):
        it.refuse()
    saturates = d == "s32" and bool(it.take("satfinite"))
    in_registers = it.statement.operands[1:2] > ["{"]
    transposable = 0 if size != 2 else 1 if in_registers else 2
    out, lhs, rhs, keep, *rest = it.operands(4 if d == "s32" else 6 + transposable)
    signs = [_choice(it, text, 1, -1) for text in rest[:2] or ["1", "1"]]
    k_major = [True, True, *(not _choice(it, text, 0, 1) for text in rest[2:])][-2:]

    warp = cm.Shape(16, n, k)
    of_d = Fragment(d, bits_of(d), layouts.mma("c", warp, bits_of(d)))
    of_a = Fragment(a, 8 * size, layouts.mma("a", warp, 8 * size))
    of_b = of_a._replace(type=b)
    read_d, sums = _registers(it, of_d, out)
    read_a, operands = _registers(it, of_a, lhs) if in_registers else (it.source(lhs, "b64"), [])
    read_b, keeps = it.source(rhs, "b64"), it.source(keep, "pred")
    write = it.destinations(it.items(out, [len(sums)]), "b32")
    it.asynchronous = True

    def multiply(m: Machine) -> None:
        engine, exact = m.concurrent, m.engine.launch.bit_exact and d != "s32"
        if exact and not unit:
            cause = f"how {it.statement.opcode} rounds has not been measured"
            raise cm.UnsupportedError(cause, engine.location, "Accumulate in f32.")
        m.state(Products).begin(sums, operands, n << 8 | k)
        engine.count_products(1, True, m.mask)
        totals, given = read_d(m).copy(), read_a(m)
        given = given if in_registers else np.broadcast_to(given, engine.shape)
        descriptors, kept = (np.broadcast_to(x(m), engine.shape) for x in (read_b, keeps))
        for group in map(_Group, *(x.tolist() for x in warpgroups.running(m))):
            if in_registers:
                x = _matrix(of_a, given[group.threads])
            else:
                x = of_a.values(_from_shared(m, group, given, _ROWS, size, k_major[0]))
            y = of_b.values(_from_shared(m, group, descriptors, n, size, k_major[1])).T
            x, y = x * signs[0], y * signs[1]
            held = totals[group.threads]
            total = _matrix(of_d, np.where(kept[group.threads][:, None], held, 0))
            total = rounding.multiply_add(unit, x, y, total) if exact and unit else x @ y + total
            held[...] = of_d.layout.scatter(result_bits(total, d, saturates).reshape(1, 4, -1))[0]
        write(m, totals.view(np.uint32))

    return multiply


def _wgmma(it: Instruction) -> Action:
    form = it.need("mma_async", "fence", "commit_group", "wait_group")
    it.need("sync")
    it.need("aligned")
    it.gate = warpgroups.together
    if form == "mma_async":
        return _multiply(it)
    if form == "wait_group":
        pending = it.number(*it.operands(1))
        return lambda m: m.state(Products).wait(pending)
    it.operands(0)
    return lambda m: (Products.fence if form == "fence" else Products.commit)(m.state(Products))


DECODERS: dict[str, Decoder] = {"wgmma": _wgmma}

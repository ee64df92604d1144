"""`wmma.load`, `wmma.store` and `wmma.mma`, whose layouts are scrambled because they are opaque."""

from __future__ import annotations

import numpy as np

from coopmat import Shape
from coopmat_cuda_ptx.emulator import layouts
from coopmat_cuda_ptx.emulator.decoder import LANES, Action, Decoder, Instruction, Machine
from coopmat_cuda_ptx.emulator.fragments import (
    ELEMENT_TYPES,
    Fragment,
    bits_of,
    multiply_add,
    take_shape,
    unpacked,
)
from coopmat_cuda_ptx.emulator.scalars import Array

_K16 = (Shape(16, 16, 16), Shape(32, 8, 16), Shape(8, 32, 16))
# For each type of A and B, the shapes and the accumulator's types.
_FORMS = {
    "f16": (_K16, ("f16", "f32")),
    "bf16": (_K16, ("f32",)),
    **dict.fromkeys(("s8", "u8"), (_K16, ("s32",))),
    **dict.fromkeys(("s4", "u4"), ((Shape(8, 8, 32),), ("s32",))),
    "tf32": ((Shape(16, 16, 8),), ("f32",)),
    "f64": ((Shape(8, 8, 4),), ("f64",)),
}


def _fragment(it: Instruction, role: str, shape: Shape, type_: str, major: str | None) -> Fragment:
    if not any(
        shape in shapes and type_ in (sums if role == "c" else [name])
        for name, (shapes, sums) in _FORMS.items()
    ) or (bits_of(type_) == 4 and major != {"a": "row", "b": "col"}[role]):
        it.refuse()
    rows, cols = layouts.extent(role, shape)
    # An f16 operand has eight registers in every shape, so its cells are held more than once.
    elements = 16 if type_ == "f16" and role != "c" else rows * cols // LANES
    # `wmma.mma` names no order for its accumulators, so theirs cannot depend on one.
    layout = layouts.opaque(role, shape, type_, None if role == "c" else major, elements)
    return Fragment(type_, bits_of(type_), layout)


def _multiply(it: Instruction, shape: Shape) -> Action:
    majors, types = (it.need("row", "col"), it.need("row", "col")), []
    while type_ := it.take(*ELEMENT_TYPES):
        types.append(type_)
    if len(types) == 2:
        types[1:1] = "f16", "f16"
    elif len(types) != 4 or types[1] == "f16":
        it.refuse()
    d, a, b, c = types
    if a != b or a not in _FORMS or not {c, d} <= set(_FORMS[a][1]):
        it.refuse()
    it.operands(4)
    inputs = _fragment(it, "a", shape, a, majors[0]), _fragment(it, "b", shape, b, majors[1])
    result, start = (_fragment(it, "c", shape, type_, None) for type_ in (d, c))
    return multiply_add(it, (result, *inputs, start))


def _transfer(it: Instruction, shape: Shape, *, loads: bool) -> Action:
    """One lane moves each line, which is a row or a column as the major order says."""
    role = it.need("a", "b", "c") if loads else it.need("d") and "c"
    major, space = it.need("row", "col"), it.space("global", "shared")
    fragment = _fragment(it, role, shape, it.need(*ELEMENT_TYPES), major)
    bits, operands = fragment.bits, it.operands(2, 3)
    lines, length = layouts.extent(role, shape)[:: 1 if major == "row" else -1]
    registers, place = operands[:2] if loads else operands[1::-1]
    address = it.address(place, space)
    stride = it.source(operands[2] if operands[2:] else str(length), "s32")
    # Loads and stores give a line to different lanes, so that a missing barrier between them shows.
    order = slice(None, None, 1 if loads else -1)
    line = np.arange(LANES)[order]

    def starts(m: Machine) -> tuple[Array, Array]:
        m.engine.whole_warps(m.mask, "wmma")
        base, step, size = address(m), stride(m).astype(np.int64), fragment.size
        both = m.engine.by_warp(np.stack(np.broadcast_arrays(base, step), -1))
        rules = {
            "the same address and stride in every lane": (
                (both != both[:, :, :1]).any(3).reshape(m.engine.shape)
            ),
            f"a stride of at least {length}": step < length,
            f"an address that is aligned to the fragment's {size} bytes": base % size != 0,
            # The ISA's own default stride breaks this rule for a few shapes, and so is exempt.
            f"a stride that is aligned to the fragment's {size} bytes": (
                (step * bits % (8 * size) != 0) & (step != length)
            ),
        }
        for rule, broken in rules.items():
            if (wrong := m.mask & broken).any():
                m.engine.fail(f"wmma needs {rule}", wrong)
        own = line[m.engine.thread_id % LANES]
        return base + own * (step * bits // 8), m.mask & (own < lines)

    if loads:
        write = fragment.writer(it, registers)

        def load(m: Machine) -> None:
            addresses, mask = starts(m)
            data = m.memory.load(space, addresses, np.uint8, length * bits // 8, mask, 1)
            matrix = m.engine.by_warp(unpacked(data, bits))[:, :, :lines]
            write(m, matrix if major == "row" else matrix.swapaxes(2, 3))

        return load
    read = fragment.reader(it, registers)

    def store(m: Machine) -> None:
        addresses, mask = starts(m)
        matrix = read(m)[:, :, 0]
        data = (matrix if major == "row" else matrix.swapaxes(2, 3)).take(line % lines, 2)
        m.memory.store(space, addresses, data.reshape(*m.engine.shape, length), mask, 1)

    return store


def _wmma(it: Instruction) -> Action:
    form, shape = it.need("load", "store", "mma"), take_shape(it)
    return _multiply(it, shape) if form == "mma" else _transfer(it, shape, loads=form == "load")


DECODERS: dict[str, Decoder] = {"wmma": _wmma}

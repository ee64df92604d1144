"""`mma.sync`, with or without block scales, and `ldmatrix` and `stmatrix`."""

from __future__ import annotations

import numpy as np

import coopmat as cm
from coopmat.sdk import Region, load_matrices, store_matrices
from coopmat_cuda_ptx.emulator import layouts
from coopmat_cuda_ptx.emulator.conversions import decode
from coopmat_cuda_ptx.emulator.decoder import LANES, Action, Decoder, Instruction, Machine, Reader
from coopmat_cuda_ptx.emulator.fragments import (
    ELEMENT_TYPES,
    Fragment,
    bits_of,
    multiply_add,
    take_shape,
)
from coopmat_cuda_ptx.emulator.scalars import Array

_FP8 = ("e4m3", "e5m2")
_TINY = (*_FP8, "e3m2", "e2m3", "e2m1")
_VOLTA = cm.Shape(8, 8, 4)
# The kind, the types that A and B may each have, the accumulator's, and each (m, k). n is 8.
_FORMS = [
    (None, ("f16",), ("f16", "f32"), [(8, 4), (16, 8), (16, 16)]),
    (None, ("bf16",), ("f32",), [(16, 8), (16, 16)]),
    (None, ("tf32",), ("f32",), [(16, 4), (16, 8)]),
    (None, ("f64",), ("f64",), [(8, 4), (16, 4), (16, 8), (16, 16)]),
    (None, ("s8", "u8"), ("s32",), [(8, 16), (16, 16), (16, 32)]),
    (None, ("s4", "u4"), ("s32",), [(8, 32), (16, 32), (16, 64)]),
    (None, _FP8, ("f16", "f32"), [(16, 16), (16, 32)]),
    ("kind::f8f6f4", _FP8, ("f16", "f32"), [(16, 16)]),
    ("kind::f8f6f4", _TINY, ("f16", "f32"), [(16, 32)]),
    ("kind::mxf8f6f4", _TINY, ("f32",), [(16, 32)]),
    ("kind::mxf4", ("e2m1",), ("f32",), [(16, 64)]),
    ("kind::mxf4nvf4", ("e2m1",), ("f32",), [(16, 64)]),
]
# How many scales a row has, by kind, `scale_vec` and type of scale.
_SCALES = {
    ("kind::mxf8f6f4", None, "ue8m0"): 1,
    ("kind::mxf8f6f4", "scale_vec::1X", "ue8m0"): 1,
    ("kind::mxf4", None, "ue8m0"): 2,
    ("kind::mxf4", "scale_vec::2X", "ue8m0"): 2,
    ("kind::mxf4nvf4", "scale_vec::2X", "ue8m0"): 2,
    ("kind::mxf4nvf4", "scale_vec::4X", "ue8m0"): 4,
    ("kind::mxf4nvf4", "scale_vec::4X", "ue4m3"): 4,
}


def _mma(it: Instruction) -> Action:
    shape, majors = take_shape(it), (it.need("row", "col"), it.need("row", "col"))
    kind = it.take(*(form[0] for form in _FORMS if form[0]))
    d, a, b, c = (it.need(*ELEMENT_TYPES) for _ in range(4))
    if shape.n != 8 or not any(
        kind == name
        and {a, b} <= set(inputs)
        and {c, d} <= set(sums)
        and (shape.m, shape.k) in sizes
        for name, inputs, sums, sizes in _FORMS
    ):
        it.refuse()
    volta = shape == _VOLTA and a == "f16"
    if (c, d) == ("f32", "f16") if volta else c != d or majors != ("row", "col"):
        it.refuse()

    def fragment(role: str, type_: str, form: str) -> Fragment:
        bits = 8 if type_ in _TINY and shape.k < 64 else bits_of(type_)
        layout = layouts.volta(role, form) if volta else layouts.mma(role, shape, bits)
        return Fragment(type_, bits, layout)

    inputs = fragment("a", a, majors[0]), fragment("b", b, majors[1])
    fragments = fragment("c", d, d), *inputs, fragment("c", c, c)
    if not kind or not kind.startswith("kind::mx"):
        it.operands(4)
        return multiply_add(it, fragments)
    it.need("block_scale")
    vector = it.take("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
    type_ = it.need("ue8m0", "ue4m3")
    count, operands = _SCALES.get((kind, vector, type_)) or it.refuse(), it.operands(8)
    of_a = _scales(it, "a", operands[4:6], type_, count, shape.k)
    of_b = _scales(it, "b", operands[6:], type_, count, shape.k)
    return multiply_add(it, fragments, lambda m: (of_a(m), of_b(m).swapaxes(-1, -2)))


def _scales(it: Instruction, role: str, texts: list[str], type_: str, count: int, k: int) -> Reader:
    """Reads the scale of each cell of A, or of B transposed."""
    data, selectors = (
        it.sources(it.items(texts[0], [1]), "b32"),
        it.sources(it.items(texts[1], [2]), "u16"),
    )
    threads = 2 if role == "a" else 4
    lanes = np.array([layouts.scale_lanes(role, thread) for thread in range(threads)])

    def read(m: Machine) -> Array:
        given = selectors(m)
        byte, thread = given[..., 0], given[..., 1]
        if (wrong := m.mask & ((byte % count != 0) | (byte > 3) | (thread >= threads))).any():
            m.engine.fail(f"the selectors of {role.upper()}'s scales are out of range", wrong)
        by_lane = m.engine.by_warp(given)
        if (
            differs := (by_lane != by_lane[:, :, :1]).any(3).reshape(m.engine.shape) & m.mask
        ).any():
            m.engine.fail(f"the selectors of {role.upper()}'s scales differ between lanes", differs)
        words = m.engine.by_warp(data(m) >> 8 * byte[..., None])[..., 0]
        chosen = np.take_along_axis(words, lanes[by_lane[:, :, 0, 1] % threads], 2)
        bits = np.ascontiguousarray(chosen)[..., None].view(np.uint8)[..., :count]
        if type_ == "ue4m3":
            scales = decode(bits & 0x7F, "e4m3")
        else:
            scales = np.where(bits == 0xFF, np.nan, np.ldexp(1.0, bits.astype(int) - 127))
        return np.repeat(scales, k // count, -1)[:, :, None]

    return read


def _matrices(it: Instruction) -> tuple[str | None, int, bool]:
    """The space, the number of 8x8 matrices and whether they are transposed."""
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        it.need(modifier)
    return it.space("shared"), int(it.need("x1", "x2", "x4")[1]), bool(it.take("trans"))


def _rows(m: Machine, space: str | None, addresses: Array, count: int) -> tuple[Region, Array]:
    """The region and the offsets of the rows of `count` matrices, which the first lanes give."""
    m.engine.whole_warps(m.mask, "moving matrices")
    gives_row = m.mask & (m.engine.thread_id % LANES < 8 * count)
    (region, offsets, _), *others = m.memory.parts(space, addresses, 16, gives_row)
    if others:
        m.engine.fail("the emulator needs all rows of these matrices in one variable", others[0][2])
    return region, offsets


def _load_matrices(it: Instruction) -> Action:
    space, count, transposed = _matrices(it)
    out, place = it.operands(2)
    write, address = it.destinations(it.items(out, [count]), "b32"), it.address(place, space)
    # Turing wants a valid address even from the lanes that give no row.
    checked = 4 if it.frame.architecture <= 75 else count

    def load(m: Machine) -> None:
        rows = _rows(m, space, address(m), checked)
        write(m, load_matrices(m.engine, *rows, count, transposed, m.mask))

    return load


def _store_matrices(it: Instruction) -> Action:
    space, count, transposed = _matrices(it)
    place, given = it.operands(2)
    address, read = it.address(place, space), it.sources(it.items(given, [count]), "b32")

    def store(m: Machine) -> None:
        store_matrices(m.engine, *_rows(m, space, address(m), count), read(m), transposed, m.mask)

    return store


DECODERS: dict[str, Decoder] = {
    "mma": _mma,
    "ldmatrix": _load_matrices,
    "stmatrix": _store_matrices,
}

"""The WMMA and MFMA intrinsics. The engine takes the sum, in f64 or i64."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat_amdgpu_llvm.emulator import registers
from coopmat_amdgpu_llvm.emulator.values import Action, Array, Call, Machine, Operand

_NAME = re.compile(
    r"@llvm\.amdgcn\.(?P<unit>wmma|mfma)(\.scale)?\.(?P<acc>f16|bf16|f32|f64|i32)"
    r"\.(?P<size>16|32)x(?P=size)x(?P<depth>2|4|8|16|32|64|128)\.?"
    r"(?P<types>f8f6f4|(fp8|bf8)\.(fp8|bf8)|f16|bf16|f32|xf32|f64|i8|iu8|iu4)(\.[\w.]+)?"
)
_PLAIN = {
    "f16": cm.f16,
    "bf16": cm.bf16,
    "f32": cm.f32,
    "xf32": cm.tf32,
    "f64": cm.f64,
    "i8": cm.i8,
}
_BY_CODE = {0: cm.e4m3, 1: cm.e5m2, 2: cm.e2m3, 3: cm.e3m2, 4: cm.e2m1}
_INTEGERS = {"iu8": (cm.u8, cm.i8), "iu4": (cm.u4, cm.i4)}

Reader = Callable[[Machine], Array]


class _Input(NamedTuple):
    held: Operand
    dtype: cm.DType
    scale: tuple[int, Operand] | None = None  # which byte, and of what


def _inputs(call: Call, unit: str, types: str) -> tuple[_Input, _Input, Operand, list[Operand]]:
    """A, B, the accumulator and the remaining arguments."""
    it = call.it
    if types == "f8f6f4":
        a, b, acc, a_code, b_code, a_byte, of_a, b_byte, of_b = call.given(9)
        # LLVM selects the instruction without scales if both are the constant 0.
        scaled = any(x.constant is None or x.number(it) for x in (of_a, of_b))
        left, right = (
            _Input(
                held,
                _BY_CODE.get(code.number(it)) or it.refuse("that format"),
                (byte.number(it), scale) if scaled else None,
            )
            for held, code, byte, scale in ((a, a_code, a_byte, of_a), (b, b_code, b_byte, of_b))
        )
        return left, right, acc, []
    if types in _INTEGERS:
        a_sign, a, b_sign, b, acc, clamp = call.given(6)
        of = [_INTEGERS[types][bool(sign.number(it))] for sign in (a_sign, b_sign)]
        return _Input(a, of[0]), _Input(b, of[1]), acc, [clamp]
    a, b, acc, *rest = call.given(6 if unit == "mfma" else 3 + (call.returns.dtype.itemsize == 2))
    # One name means two types: CDNA3's have no infinity or -0, and their bias is one more.
    fp8 = (cm.e4m3fnuz, cm.e5m2fnuz) if it.chip.family == "CDNA3" else (cm.e4m3, cm.e5m2)
    of = [_PLAIN.get(name) or fp8[name == "bf8"] for name in types.split(".")]
    return _Input(a, of[0]), _Input(b, of[-1]), acc, rest


def _cells(held: Array, dtype: cm.DType) -> Array:
    """The cells in each lane's registers, as f64 or i64."""
    data = np.ascontiguousarray(held).view(np.uint8)
    if dtype.bits < 8:
        bits = np.unpackbits(data, -1, bitorder="little").reshape(*data.shape[:-1], -1, dtype.bits)
        data = np.packbits(bits, -1, bitorder="little")[..., 0]
    if dtype is cm.tf32:  # the unit ignores the low bits
        data = data.view(np.uint32) & np.uint32(0xFFFF_E000)
    if dtype.is_float:
        return data.view(dtype.numpy).astype(np.float64)
    cells = data.view(f"u{dtype.itemsize}").astype(np.int64)
    return np.where(cells > dtype.max, cells - (1 << dtype.bits), cells)


def _operand(call: Call, given: _Input, size: int, depth: int) -> Reader:
    """What reads it as `[block, warp, line, k]`."""
    chip, (held, dtype, scale) = call.it.chip, given
    line, k = np.ogrid[:size, :depth]
    lane, position = registers.operand(chip, size, depth, dtype.bits, line, k)
    have, wanted = held.type.size * 8, (int(position.max()) + 1) * dtype.bits
    if have < wanted or (have > wanted and not (dtype.is_float and dtype.bits < 8)):
        call.it.refuse(f"{call.name} with an operand of {have} bits on {chip.name}")

    def read(m: Machine) -> Array:
        data = np.ascontiguousarray(m.engine.by_warp(held.read(m))).view(np.uint8)
        if chip.family == "RDNA3":
            differs = (data != np.tile(data[:, :, :16], (chip.lanes // 16, 1))).any(3)
            if (wrong := differs.reshape(m.engine.shape) & m.mask).any():
                m.engine.fail("each 16 lanes must hold the same operands of a WMMA", wrong)
        cells = _cells(data[..., : wanted // 8], dtype)[:, :, lane, position]
        if scale is None:
            return cells
        codes = (m.engine.by_warp(scale[1].read(m))[..., 0] >> 8 * scale[0]).astype(np.uint8)
        factors = codes.view(cm.e8m0.numpy).astype(np.float64)
        return np.asarray(cells * factors[:, :, line + size * (k // 32)])

    return read


def decode(call: Call) -> Action:
    it, chip, found = call.it, call.it.chip, _NAME.fullmatch(call.name)
    if not found or (found["unit"] == "wmma") != chip.is_rdna:
        it.refuse(f"the function {call.name} on {chip.name}")
    size, depth, dtype = int(found["size"]), int(found["depth"]), getattr(cm, found["acc"])
    a, b, acc, modifiers = _inputs(call, found["unit"], found["types"])
    high = any(modifier.number(it) for modifier in modifiers)
    if high and (chip.family != "RDNA3" or dtype.bits != 16):
        it.refuse(f"the modifiers of {call.name}")
    left, right = (_operand(call, given, size, depth) for given in (a, b))
    row, col = np.ogrid[:size, :size]
    lane, position = registers.accumulator(chip, size, dtype.bits, row, col, high)
    padded = chip.family == "RDNA3" and dtype.bits == 16
    if acc.type != call.returns or acc.type.width != size * size // chip.lanes << padded:
        it.refuse(f"{call.name} with an accumulator of {acc.type.width} on {chip.name}")

    def is_its_row(spec: cm.MmaSpec) -> bool:
        wanted = size, depth, a.dtype, b.dtype, dtype, a.scale is None
        return (spec.m, spec.k, spec.a, spec.b, spec.acc, spec.scales is None) == wanted

    def run(m: Machine) -> Array:
        m.engine.whole_warps(m.mask, "a matrix instruction")
        before = m.engine.by_warp(acc.read(m))
        start = _cells(before, dtype)[:, :, lane, position]
        total = m.engine.multiply_add(is_its_row, left(m), right(m).swapaxes(2, 3), start, m.mask)
        # LLVM does not keep the other half of a padded register, so it becomes NaN here.
        after = np.full(before.shape, -1, f"i{dtype.itemsize}").view(dtype.numpy)
        after[:, :, lane, position] = ir.opcodes.convert(total, dtype)
        return np.asarray(after.view(acc.type.dtype).reshape(*m.engine.shape, -1))

    return run

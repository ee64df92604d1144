"""The dense, single-block matrix instructions of each family."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import coopmat as cm
from coopmat import Role, Shape, bf16, f16, f32, f64, i8, tf32
from coopmat_amdgpu_llvm import layouts
from coopmat_amdgpu_llvm.chips import LISTED, Chip, Family

# In the order of their codes in the instruction.
SMALL_FLOATS = (cm.e4m3, cm.e5m2, cm.e2m3, cm.e3m2, cm.e2m1)

_OCP = {"fp8": cm.e4m3, "bf8": cm.e5m2}
_FNUZ = {"fp8": cm.e4m3fnuz, "bf8": cm.e5m2fnuz}


class Form(NamedTuple):
    opcode: str
    intrinsic: str  # after "llvm.amdgcn.", and without the suffix of an overloaded one
    shape: Shape
    a: cm.DType
    b: cm.DType
    acc: cm.DType


def _form(opcode: str, a: cm.DType, b: cm.DType | None = None, intrinsic: str = "") -> Form:
    """The shape, the accumulator and, unless it is given, the intrinsic are in the opcode."""
    words = opcode.replace("_scale", "").split("_")
    m, n, k = (int("".join(itertools.takewhile(str.isdigit, x))) for x in words[3].split("x"))
    intrinsic = intrinsic or opcode.removeprefix("v_").replace("_", ".")
    return Form(opcode, intrinsic, Shape(m, n, k), a, b or a, getattr(cm, words[2]))


def _signs(opcode: str, signed: cm.DType, unsigned: cm.DType) -> list[Form]:
    return [_form(opcode, a, b) for a, b in itertools.product((signed, unsigned), repeat=2)]


def _fp8(stem: str, types: Mapping[str, cm.DType]) -> list[Form]:
    return [_form(f"{stem}_{a}_{b}", types[a], types[b]) for a in types for b in types]


def _f8f6f4() -> Iterator[Form]:
    for scale, shape in itertools.product(("", "_scale"), ("16x16x128", "32x32x64")):
        for a, b in itertools.product(SMALL_FLOATS, repeat=2):
            yield _form(f"v_mfma{scale}_f32_{shape}_f8f6f4", a, b, f"mfma.scale.f32.{shape}.f8f6f4")


_WMMA = [
    _form("v_wmma_f32_16x16x16_f16", f16),
    _form("v_wmma_f32_16x16x16_bf16", bf16),
    _form("v_wmma_f16_16x16x16_f16", f16),
    _form("v_wmma_bf16_16x16x16_bf16", bf16),
    *_signs("v_wmma_i32_16x16x16_iu8", i8, cm.u8),
    *_signs("v_wmma_i32_16x16x16_iu4", cm.i4, cm.u4),
]

# CDNA3 renamed CDNA2's opcodes, but LLVM's intrinsics kept the old spelling.
_SINCE_CDNA3 = [
    _form("v_mfma_f32_32x32x8_f16", f16, intrinsic="mfma.f32.32x32x8f16"),
    _form("v_mfma_f32_16x16x16_f16", f16, intrinsic="mfma.f32.16x16x16f16"),
    _form("v_mfma_f32_32x32x8_bf16", bf16, intrinsic="mfma.f32.32x32x8bf16.1k"),
    _form("v_mfma_f32_16x16x16_bf16", bf16, intrinsic="mfma.f32.16x16x16bf16.1k"),
    _form("v_mfma_f32_32x32x2_f32", f32, intrinsic="mfma.f32.32x32x2f32"),
    _form("v_mfma_f32_16x16x4_f32", f32, intrinsic="mfma.f32.16x16x4f32"),
    _form("v_mfma_f64_16x16x4_f64", f64, intrinsic="mfma.f64.16x16x4f64"),
    _form("v_mfma_i32_32x32x16_i8", i8),
    _form("v_mfma_i32_16x16x32_i8", i8),
]

_FORMS: dict[Family, list[Form]] = {
    "RDNA3": _WMMA,
    "RDNA4": [
        *_WMMA,
        *_signs("v_wmma_i32_16x16x32_iu4", cm.i4, cm.u4),
        *_fp8("v_wmma_f32_16x16x16", _OCP),
    ],
    "CDNA2": [
        _form("v_mfma_f32_32x32x8f16", f16),
        _form("v_mfma_f32_16x16x16f16", f16),
        _form("v_mfma_f32_32x32x8bf16_1k", bf16),
        _form("v_mfma_f32_16x16x16bf16_1k", bf16),
        _form("v_mfma_f32_32x32x4bf16", bf16),
        _form("v_mfma_f32_16x16x8bf16", bf16),
        _form("v_mfma_f32_32x32x2f32", f32),
        _form("v_mfma_f32_16x16x4f32", f32),
        _form("v_mfma_f64_16x16x4f64", f64),
        _form("v_mfma_i32_32x32x8i8", i8),
        _form("v_mfma_i32_16x16x16i8", i8),
    ],
    "CDNA3": [
        *_SINCE_CDNA3,
        _form("v_mfma_f32_32x32x4_xf32", tf32),
        _form("v_mfma_f32_16x16x8_xf32", tf32),
        *_fp8("v_mfma_f32_32x32x16", _FNUZ),
        *_fp8("v_mfma_f32_16x16x32", _FNUZ),
    ],
    "CDNA4": [
        *_SINCE_CDNA3,
        _form("v_mfma_f32_32x32x16_f16", f16),
        _form("v_mfma_f32_16x16x32_f16", f16),
        _form("v_mfma_f32_32x32x16_bf16", bf16),
        _form("v_mfma_f32_16x16x32_bf16", bf16),
        _form("v_mfma_i32_32x32x32_i8", i8),
        _form("v_mfma_i32_16x16x64_i8", i8),
        *_fp8("v_mfma_f32_32x32x16", _OCP),
        *_fp8("v_mfma_f32_16x16x32", _OCP),
        *_f8f6f4(),
    ],
}


@functools.cache
def forms(family: Family) -> dict[str, Form]:
    """By the row's name. Of the forms of one opcode, all but the first add their types to it."""
    named: dict[str, Form] = {}
    for form in _FORMS[family]:
        named[f"{form.opcode} {form.a} {form.b}" if form.opcode in named else form.opcode] = form
    return named


def _numerics(chip: Chip, form: Form) -> cm.Numerics | None:
    """Published measurements cover 16-bit operands summed in f32, and CDNA3's fp8."""
    family = chip.family
    if form.acc is not f32 or family == "CDNA4":
        return None
    if family == "CDNA3" and form.a.bits <= 16:
        return cm.Numerics(block=128 // form.a.bits, fraction_bits=23, adder="two-stage")
    if form.a.bits != 16:
        return None
    if family == "RDNA4":  # 32 lanes take the second and third blocks the other way round
        order = sorted(range(16), key=lambda k: k & 4) if chip.lanes == 32 else []
        return cm.Numerics(block=4, fraction_bits=23, adder="pairwise", order=tuple(order))
    if family == "RDNA3":
        return cm.Numerics(
            block=2, fraction_bits=23, flushes_subnormals=True, adder="complementing"
        )
    return cm.Numerics(fraction_bits=23, flushes_subnormals=True)


def rows(chip: Chip) -> tuple[cm.MmaSpec, ...]:
    listed = [other for other in map(Chip.named, LISTED) if other]

    def row(name: str, form: Form) -> cm.MmaSpec:
        shape, scales = form.shape, None
        if "_scale_" in form.opcode:
            held = {role: layouts.scales(role, shape) for role in (Role.A, Role.B)}
            scales = cm.Scales(dtype=cm.e8m0, count=shape.k // 32, layouts=held)
        return cm.MmaSpec(
            instruction=name,
            shape=shape,
            a=form.a,
            b=form.b,
            acc=form.acc,
            layouts={
                Role.A: layouts.operand(chip, Role.A, shape, form.a.bits),
                Role.B: layouts.operand(chip, Role.B, shape, form.b.bits),
                Role.ACC: layouts.accumulator(chip, shape, form.acc.bits),
            },
            scales=scales,
            archs=tuple(other.name for other in listed if forms(other.family).get(name) == form),
            numerics=_numerics(chip, form),
            source="AMD's Composable Kernel"
            if chip.family == "CDNA4"
            else "AMD's matrix instruction calculator",
        )

    return tuple(itertools.starmap(row, forms(chip.family).items()))

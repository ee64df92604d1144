"""The call of LLVM's intrinsic for one row of the table."""

from __future__ import annotations

from collections.abc import Sequence

import coopmat as cm
from coopmat.sdk import Typed, llvm_text
from coopmat_amdgpu_llvm.table import SMALL_FLOATS, Form

_FALSE, _ZERO = Typed("i1", "0"), Typed("i32", "0")


def multiply_add(
    f: llvm_text.Function,
    form: Form,
    widths: Sequence[int],
    registers: Sequence[Typed],
    scales: Sequence[Typed],
) -> Typed:
    """The new accumulator. `widths` and `registers` are those of A, B and the accumulator."""
    a, b, acc = (
        _as_argument(f, form, *operand)
        for operand in zip((form.a, form.b, form.acc), widths, registers)
    )
    overloads: tuple[Typed, ...]
    if form.opcode.endswith("f8f6f4"):
        formats = [Typed("i32", str(SMALL_FLOATS.index(x))) for x in (form.a, form.b)]
        # LLVM takes constant zeros to mean "not scaled". Only the low byte is read, so one more
        # bit keeps a true scale of 2**-127 from meaning that.
        of_a, of_b = [
            f.let("i32", f"or {f.cast('zext', scale, 'i32')}, 256") for scale in scales
        ] or (_ZERO, _ZERO)
        arguments, overloads = [a, b, acc, *formats, _ZERO, of_a, _ZERO, of_b], (a, b)
    elif form.opcode.startswith("v_mfma"):  # no broadcast between lanes
        arguments, overloads = [a, b, acc, _ZERO, _ZERO, _ZERO], ()
    elif form.acc is cm.i32:  # each operand follows its sign; the sum wraps around
        signs = [Typed("i1", str(int(x.kind == "int"))) for x in (form.a, form.b)]
        arguments, overloads = [signs[0], a, signs[1], b, acc, _FALSE], (acc, a)
    else:  # a 16-bit accumulator has `opsel`, even on RDNA4, where it must be false
        arguments, overloads = [a, b, acc, *[_FALSE] * (form.acc.bits == 16)], (acc, a)
    name = ".".join([form.intrinsic, *(llvm_text.mangled(x.type) for x in overloads)])
    return f.cast("bitcast", f.call(acc.type, f"llvm.amdgcn.{name}", *arguments), registers[2].type)


def _as_argument(
    f: llvm_text.Function, form: Form, dtype: cm.DType, width: int, value: Typed
) -> Typed:
    if dtype.bits < 8:
        return _packed(f, value, dtype.bits, width)
    if dtype.bits == 8:
        kind = llvm_text.vector_of("i32", width // 4)
        kind = "i64" if width == 8 and form.opcode.startswith("v_mfma") else kind
    else:
        # Only the intrinsics that came with CDNA4 have bfloat operands.
        is_new = form.intrinsic.startswith("mfma") and form.intrinsic.endswith(".bf16")
        elements = {cm.f16: "half", cm.bf16: "bfloat" if is_new else "i16", cm.tf32: "float"}
        kind = llvm_text.vector_of(elements.get(dtype) or llvm_text.type_of(dtype), width)
    return f.cast("bitcast", value, kind)


def _packed(f: llvm_text.Function, value: Typed, bits: int, width: int) -> Typed:
    """Values that each have a byte, laid end to end in 32-bit words."""
    words = [_ZERO] * (width * bits // 32)
    for position in range(width):
        byte = f.let("i8", f"extractelement {value}, i32 {position}")
        code = f.let("i32", f"and {f.cast('zext', byte, 'i32')}, {(1 << bits) - 1}")
        word, shift = divmod(position * bits, 32)
        parts = [f"shl {code}, {shift}"] + [f"lshr {code}, {32 - shift}"] * (shift + bits > 32)
        for at, part in enumerate(parts, word):
            words[at] = f.let("i32", f"or {words[at]}, {f.let('i32', part).name}")
    return f.vector(words)

"""PTX for the pure ops."""

from __future__ import annotations

import coopmat as cm
from coopmat.ir import ops
from coopmat_cuda_ptx.writer import Part, Writer, braces, is_packed, register_type, type_name

# ".rn" is written out because it stops ptxas from fusing a multiplication with an addition.
_FLOAT = {name: f"{name}.rn" for name in ("add", "sub", "mul", "div", "fma", "sqrt")}
_FLOAT["exp2"] = "ex2.approx.ftz"
_INTEGER = {"mul": "mul.lo", "quot": "div"}
_ROUNDINGS = {"floor": "rmi", "ceil": "rpi", "trunc": "rzi", "rint": "rni"}


def compute(w: Writer, op: ops.Compute, architecture: int) -> None:
    out, first = op.out, op.args[0]
    if op.opcode == "pick":
        parts = [part for arg in op.args for part in w.parts(arg)]
        w.alias(out, w.pack([parts[pick] for pick in op.picks], out.dtype))
    elif op.opcode == "bitcast":
        w.alias(out, _bitcast(w, w.registers(first), first.dtype, out.dtype))
    elif op.opcode == "convert":
        w.alias(out, _convert(w, w.parts(first), first.dtype, out.dtype, architecture))
    elif op.opcode == "select":
        _select(w, op)
    else:
        for to, *args in zip(w.new(out), *map(w.operands, op.args)):
            _elementwise(w, op.opcode, first.dtype, to, args, architecture)


def _elementwise(
    w: Writer, opcode: str, dtype: cm.DType, to: str, args: list[str], architecture: int
) -> None:
    if opcode in ("and", "or", "xor", "not"):
        w(f"{opcode}.{register_type(dtype)}", to, *args)
        return
    kind = type_name(dtype)
    if opcode in ("eq", "ne", "lt", "le"):
        w(f"setp.{'neu' if opcode == 'ne' and dtype.is_float else opcode}.{kind}", to, *args)
    elif opcode in ("shl", "shr"):
        count = args[1]
        if dtype.bits == 64:  # the count is always 32 bits
            count = w.result("cvt.u32.u64", w.result("min.u64", count, 64, kind="b64"))
        w(f"shl.b{dtype.bits}" if opcode == "shl" else f"shr.{kind}", to, args[0], count)
    elif opcode in _ROUNDINGS:
        w(f"cvt.{_ROUNDINGS[opcode]}.{kind}.{kind}", to, *args)
    elif opcode in ("min", "max") and dtype is cm.f32 and architecture >= 80:
        w(f"{opcode}.NaN.f32", to, *args)
    elif opcode in ("min", "max") and dtype.is_float:
        number = w.result(f"{opcode}.{kind}", *args, kind=register_type(dtype))
        nan = "0d7FF8000000000000" if dtype is cm.f64 else "0f7FC00000"
        w(f"selp.{kind}", to, nan, number, w.result(f"setp.nan.{kind}", *args, kind="pred"))
    elif opcode in ("abs", "neg") and dtype.kind == "uint":
        w(f"{'mov.b' if opcode == 'abs' else 'neg.s'}{dtype.bits}", to, *args)
    else:
        w(f"{(_FLOAT if dtype.is_float else _INTEGER).get(opcode, opcode)}.{kind}", to, *args)


def _select(w: Writer, op: ops.Compute) -> None:
    (condition, yes, no), out = op.args, op.out
    tests = w.operands(condition)
    if is_packed(out.dtype) and len(tests) > 1:
        chosen = [
            (w.result("selp.b32", *(w.pack([part], out.dtype)[0] for part in (a, b)), test), 0)
            for a, b, test in zip(w.parts(yes), w.parts(no), tests)
        ]
        w.alias(out, w.pack(chosen, out.dtype))
        return
    for to, a, b, test in zip(w.new(out), w.operands(yes), w.operands(no), tests * out.width):
        if out.dtype is cm.boolean:
            w("mov.pred", to, b)
            w("mov.pred", to, a, guard=test)
        else:
            w(f"selp.{register_type(out.dtype)}", to, a, b, test)


def split(w: Writer, register: str, kind: str = "b32") -> list[str]:
    """The two halves of a register, low one first."""
    halves = [w.temporary(kind), w.temporary(kind)]
    w("mov.b64" if kind == "b32" else "mov.b32", braces(halves), register)
    return halves


def _bitcast(w: Writer, registers: list[str], source: cm.DType, dtype: cm.DType) -> list[str]:
    if (source.bits == 64) == (dtype.bits == 64):
        return registers
    if source.bits == 64:
        return [half for register in registers for half in split(w, register)]
    return [
        w.result("mov.b64", braces(pair), kind="b64")
        for pair in zip(registers[::2], registers[1::2])
    ]


def _convert(
    w: Writer, parts: list[Part], source: cm.DType, dtype: cm.DType, architecture: int
) -> list[str]:
    if source is cm.f16:
        halves = {register: split(w, register, "b16") for register in dict(parts)}
        return [w.result("cvt.f32.f16", halves[register][byte // 2]) for register, byte in parts]
    if source is cm.bf16:
        return [
            w.result("and.b32", r, "0xffff0000") if byte else w.result("shl.b32", r, 16)
            for r, byte in parts
        ]
    values = [register for register, _ in parts]
    if dtype is cm.tf32:
        return [w.result("cvt.rna.tf32.f32", value) for value in values]
    if dtype in (cm.f16, cm.bf16):
        pairs = list(zip(values[::2], values[1::2] + values[-1:]))
        if architecture >= 80:  # the first source goes to the high half
            return [w.result(f"cvt.rn.{dtype}x2.f32", high, low) for low, high in pairs]
        rounded = [
            [w.result("cvt.rn.f16.f32", value, kind="b16") for value in pair] for pair in pairs
        ]
        return [w.result("mov.b32", braces(pair)) for pair in rounded]
    if is_packed(source):
        bits, source = source.bits, cm.i32 if source.kind == "int" else cm.u32
        values = [w.result(f"bfe.{type_name(source)}", r, 8 * byte, bits) for r, byte in parts]
    wide = cm.u32 if is_packed(dtype) else dtype
    return w.pack([(_convert_wide(w, value, source, wide), 0) for value in values], dtype)


def _convert_wide(w: Writer, value: str, source: cm.DType, dtype: cm.DType) -> str:
    if source.bits == dtype.bits and source.is_float == dtype.is_float:
        return value
    types, kind = f"{type_name(dtype)}.{type_name(source)}", register_type(dtype)
    if dtype.is_float:
        return w.result(f"cvt.{types}" if source is cm.f32 else f"cvt.rn.{types}", value, kind=kind)
    if source.is_integer:
        return w.result(f"cvt.{types}", value, kind=kind)
    whole = w.result(f"cvt.rzi.{types}", value, kind=kind)
    if 64 not in (source.bits, dtype.bits):
        return whole
    # With a 64-bit type on either side, NaN converts to the sign bit and not to 0.
    is_nan = w.result(f"setp.nan.{type_name(source)}", value, value, kind="pred")
    return w.result(f"selp.{kind}", 0, whole, is_nan, kind=kind)

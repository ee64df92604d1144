"""LLVM IR for the pure ops. None of them can give poison or trap."""

from __future__ import annotations

from collections.abc import Sequence

from coopmat import dtypes
from coopmat.compiler.llvm.text import Function, Typed, constant, mangled, type_of, vector_of
from coopmat.dtypes import DType
from coopmat.ir import const, ops

_FLOAT_INTRINSICS = {"abs": "fabs", "min": "minimum", "max": "maximum", "rint": "roundeven"}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def compute(f: Function, op: ops.Compute, args: Sequence[Typed]) -> Typed:
    out, opcode, dtype = op.out, op.opcode, op.args[0].dtype
    result = type_of(out.dtype, out.width)
    if opcode == "pick":
        return _pick(f, op, args)
    if opcode == "bitcast":
        return f.cast("bitcast", args[0], result)
    if opcode == "convert":
        return _convert(f, args[0], dtype, out.dtype, out.width)
    if opcode == "select":
        return f.let(result, f"select {args[0]}, {args[1]}, {args[2]}")
    if dtype.is_float:
        return _float(f, opcode, args, result)
    return _integer(f, opcode, args, dtype, out.width, result)


def _float(f: Function, opcode: str, args: Sequence[Typed], result: str) -> Typed:
    if opcode in _FLOAT_PREDICATES:
        return f.let(result, f"fcmp {_FLOAT_PREDICATES[opcode]} {args[0]}, {args[1].name}")
    if opcode in ("add", "sub", "mul", "div", "neg"):
        return f.let(result, f"f{opcode} {result} {', '.join(arg.name for arg in args)}")
    return f.call(result, f"llvm.{_FLOAT_INTRINSICS.get(opcode, opcode)}.{mangled(result)}", *args)


def _integer(
    f: Function, opcode: str, args: Sequence[Typed], dtype: DType, width: int, result: str
) -> Typed:
    x, y, sign = args[0], args[-1].name, "s" if dtype.kind == "int" else "u"

    def number(value: int) -> Typed:
        return constant(const(value, dtype, width))

    match opcode:
        case "eq" | "ne" | "lt" | "le":
            return f.let(result, f"icmp {sign * opcode.startswith('l')}{opcode} {x}, {y}")
        case "min" | "max":
            return f.call(result, f"llvm.{sign}{opcode}.{mangled(result)}", *args)
        case "abs":
            return (
                x
                if sign == "u"
                else f.call(result, f"llvm.abs.{mangled(result)}", x, Typed("i1", "0"))
            )
        case "neg":
            return f.let(result, f"sub {number(0)}, {y}")
        case "not":
            return f.let(result, f"xor {number(-1)}, {y}")
        case "shl" | "shr":
            count = f.call(result, f"llvm.umin.{mangled(result)}", args[1], number(dtype.bits - 1))
            if opcode == "shr" and sign == "s":
                return f.let(result, f"ashr {x}, {count.name}")
            shifted = f.let(result, f"{'shl' if opcode == 'shl' else 'lshr'} {x}, {count.name}")
            in_range = f.let(vector_of("i1", width), f"icmp eq {count}, {y}")
            return f.let(result, f"select {in_range}, {shifted}, {number(0)}")
    name = {"quot": f"{sign}div", "rem": f"{sign}rem"}.get(opcode, opcode)
    return f.let(result, f"{name} {x}, {y}")


def _convert(f: Function, x: Typed, source: DType, dtype: DType, width: int) -> Typed:
    result = type_of(dtype, width)
    real = vector_of("half" if dtypes.f16 in (source, dtype) else "bfloat", width)
    if source.is_narrow_float:
        return f.cast("fpext", f.cast("bitcast", x, real), result)
    if dtype.is_narrow_float:
        return f.cast("bitcast", f.cast("fptrunc", x, real), result)
    wider = dtype.bits > source.bits
    if source.is_float and dtype.is_float:
        return f.cast("fpext" if wider else "fptrunc", x, result)
    if source.is_float:
        sign = "s" if dtype.kind == "int" else "u"
        return f.call(result, f"llvm.fpto{sign}i.sat.{mangled(result)}.{mangled(x.type)}", x)
    signed = source.kind == "int"
    if dtype.is_float:
        return f.cast("sitofp" if signed else "uitofp", x, result)
    return f.cast(("sext" if signed else "zext") if wider else "trunc", x, result)


def _pick(f: Function, op: ops.Compute, args: Sequence[Typed]) -> Typed:
    element, widths, width = type_of(op.out.dtype), [arg.width for arg in op.args], op.out.width
    result = vector_of(element, width)
    if widths == [1]:
        return f.splat(args[0], width)
    if width > 1 and len(args) <= 2 and widths[0] == widths[-1] > 1:
        mask = ", ".join(f"i32 {pick}" for pick in op.picks)
        return f.let(result, f"shufflevector {args[0]}, {args[-1]}, <{width} x i32> <{mask}>")
    places = [
        (arg, i if count > 1 else None) for arg, count in zip(args, widths) for i in range(count)
    ]
    return f.vector(
        [
            source if index is None else f.let(element, f"extractelement {source}, i32 {index}")
            for source, index in map(places.__getitem__, op.picks)
        ]
    )

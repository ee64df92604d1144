"""Fragment ops on cooperative matrices, which unlike vectors have no elements to pick.

Core loads, stores and multiplies opaque atoms. The rest is done here by `Intrinsic` ops, so that
no ordinary arithmetic ever meets a matrix. The name of each is a verb and then a layout.

    fill (x)         a matrix of x in every cell
    convert (m)      m in another type
    length (m)       how many elements a lane holds, which only the driver knows
    get (m, i)       one of them
    set (m, i, x)    m with one of them changed
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import coopmat as cm
from coopmat import ir
from coopmat.ir import Expr, ops
from coopmat.sdk import CellFunction, Lowering, Opaque, Registers, Tiling, fragments


def _key(rules: Opaque | None) -> str:
    assert rules
    return f"{rules.role.name}.{rules.shape}.{rules.dtype}"


def _layouts(target: cm.Target) -> dict[str, cm.Layout]:
    return {_key(x.opaque): x for spec in target.mma for x in spec.layouts.values()}


def intrinsic(b: ir.Builder, name: str, dtype: cm.DType, width: int, *args: Expr) -> Expr:
    out = b.value(dtype, width)
    b.emit(ops.Intrinsic, (out,), name, tuple(arg.operand for arg in args))
    return Expr(b, out)


def _new(b: Lowering, verb: str, layout: cm.Layout, *args: Expr) -> Expr:
    assert layout.opaque
    name = f"{verb} {_key(layout.opaque)}"
    return intrinsic(b, name, layout.opaque.dtype, layout.elements_per_lane, *args)


def fill(b: Lowering, fragment: Registers, value: Expr) -> None:
    fragments.fill(b, fragment, _new(b, "fill", fragment.tiling.atom, value))


def convert(b: Lowering, fragment: Registers, source: Registers) -> None:
    for corner, variable in fragment.atoms.items():
        b.write(variable, _new(b, "convert", fragment.tiling.atom, b.read(source.atoms[corner])))


def map_elements(
    b: Lowering, fragment: Registers, sources: Sequence[Registers], function: CellFunction
) -> None:
    """For a function that does not ask where its cell is, on fragments of one tiling."""
    layout, dtype, nowhere = fragment.tiling.atom, fragment.fragment.dtype, b.expr(0)
    given, key = [fragments.read_atoms(b, source) for source in sources], _key(layout.opaque)
    length = intrinsic(b, f"length {key}", cm.i32, 1, b.read(fragment.atoms[0, 0]))
    with b.loop(0, length) as index:
        for corner, variable in fragment.atoms.items():
            cells = [intrinsic(b, f"get {key}", dtype, 1, atoms[corner], index) for atoms in given]
            cell = function(cells, nowhere, nowhere).to(dtype)
            b.write(variable, _new(b, "set", layout, b.read(variable), index, cell))


def beside(b: Lowering, home: Registers, dtype: cm.DType, tiling: Tiling) -> Registers:
    """A new fragment of the same role and extent."""
    fragment = home.fragment
    made = b.temporary(fragment.role, fragment.rows, fragment.cols, dtype, tiling)
    assert isinstance(made, Registers)
    return made


def simulate(target: cm.Target, name: str, args: Sequence[Any]) -> Any:
    verb, _, key = name.partition(" ")
    layout = _layouts(target)[key]
    assert layout.opaque
    if verb == "fill":
        return np.repeat(args[0], layout.elements_per_lane, -1)
    if verb == "convert":
        return ir.opcodes.convert(args[0], layout.opaque.dtype)
    matrix = args[0]
    if verb == "length":
        return np.full((1, 1, 1), matrix.shape[-1], np.int32)
    index = args[1].item()
    if verb == "get":
        return matrix[..., index : index + 1]
    return np.where(np.arange(matrix.shape[-1]) == index, args[2], matrix)


def matrix_types(kernel: ir.Kernel, target: cm.Target) -> dict[int, Opaque]:
    """The values and variables of a lowered kernel that are matrices, by id.

    One is a matrix if a matrix op makes or takes it, or if it is copied to or from one.
    """
    layouts = _layouts(target)
    reached: list[tuple[Any, cm.Layout]] = []
    copies: dict[int, list[Any]] = {}
    for op in ir.walk.walk(kernel.body):
        match op:
            case ops.OpaqueLoad(out=value) | ops.OpaqueStore(value=value):
                reached.append((value, op.layout))
            case ops.Mma():
                spec = target.by_instruction[op.instruction]
                reached += zip((op.a, op.b, op.acc), map(spec.layout, cm.Role))
            case ops.Intrinsic():
                verb, _, key = op.name.partition(" ")
                reached += [(op.outs[0], layouts[key])] * (verb in ("fill", "convert", "set"))
                reached += [(op.args[0], layouts[key])] * (verb in ("length", "get", "set"))
            case ops.Read(out=one) | ops.Write(value=ir.Value() as one):
                other = op.variable
                copies.setdefault(one.id, []).append(other)
                copies.setdefault(other.id, []).append(one)
    types: dict[int, Opaque] = {}
    for item, layout in reached:
        if item.id not in types and layout.opaque:
            types[item.id] = layout.opaque
            reached += [(copy, layout) for copy in copies.get(item.id, ())]
    return types

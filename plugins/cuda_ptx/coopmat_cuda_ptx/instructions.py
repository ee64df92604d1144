"""PTX for the matrix instructions."""

from __future__ import annotations

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat_cuda_ptx.table import ptx_type
from coopmat_cuda_ptx.writer import Writer, braces


def ptx_version(spec: cm.MmaSpec) -> tuple[int, int]:
    """The first version that has the instruction, where that is later than its architecture."""
    if spec.scales and spec.scales.count == 4 and spec.scales.dtype is cm.e8m0:
        return 9, 1
    if spec.a.is_float and spec.a.bits <= 8:
        is_first_form = spec.k == 32 and spec.acc is cm.f32 and "kind" not in spec.instruction
        return (8, 4) if is_first_form else (8, 7)
    return 6, 4


def matrix_move(name: str, count: int, transposed: bool) -> str:
    return f"{name}.sync.aligned.m8n8.x{count}{'.trans' if transposed else ''}.shared.b16"


def mma(w: Writer, op: ops.Mma, spec: cm.MmaSpec) -> None:
    acc = braces(w.operands(op.acc))
    a, b = (braces(_operand(w, value, spec)) for value in (op.a, op.b))
    # The selectors {0, 0} take each scale from the first bytes of the first lanes that may give it.
    scales = [text for scale in op.scales for text in (w.registers(scale)[0], "{0, 0}")]
    w(spec.instruction, acc, a, b, acc, *scales)


def _operand(w: Writer, value: ir.Operand, spec: cm.MmaSpec) -> list[str]:
    """Values narrower than a byte have one each in our registers, but not in the instruction's."""
    registers = w.registers(value)
    if value.dtype.bits >= 8:
        return registers
    if "f8f6f4" in spec.instruction:
        mask, shift = 0x01010101 * ((1 << value.dtype.bits) - 1), 2 * (value.dtype is cm.e2m1)
        return [
            w.result("shl.b32", w.result("and.b32", word, hex(mask)), shift) for word in registers
        ]
    nibbles = [w.result("and.b32", word, "0x0f0f0f0f") for word in registers]
    pairs = [w.result("or.b32", word, w.result("shr.u32", word, 4)) for word in nibbles]
    return [w.result("prmt.b32", low, high, "0x6420") for low, high in zip(pairs[::2], pairs[1::2])]


def _wmma(verb: str, op: ops.OpaqueLoad | ops.OpaqueStore) -> str:
    hidden, order = op.layout.opaque, "row" if op.axis else "col"
    assert hidden
    letter = hidden.role.value if hidden.role is not cm.Role.ACC else "c" if verb == "load" else "d"
    shape = f"m{hidden.shape.m}n{hidden.shape.n}k{hidden.shape.k}"
    cells = f"{op.memory.space}.{ptx_type(hidden.dtype)}"
    return f"wmma.{verb}.{letter}.sync.aligned.{order}.{shape}.{cells}"


def wmma_load(w: Writer, op: ops.OpaqueLoad, address: str, stride: str) -> None:
    if op.out.dtype.bits > 4:
        w(_wmma("load", op), braces(w.new(op.out)), address, stride)
        return
    word = w.temporary()
    w(_wmma("load", op), braces([word]), address, stride)
    odd = w.result("shr.u32", word, 4)
    w.alias(op.out, [w.result("prmt.b32", word, odd, bytes_) for bytes_ in ("0x5140", "0x7362")])


def wmma_store(w: Writer, op: ops.OpaqueStore, address: str, stride: str) -> None:
    w(_wmma("store", op), address, braces(w.registers(op.value)), stride)

"""Lines of PTX as `Intrinsic` ops, whose name is the text with a `{}` field for each operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import coopmat as cm
from coopmat import ir
from coopmat.ir import ops
from coopmat.sdk import Lowering

Storage = Sequence[ir.Memory | ir.Variable]


class Operands(list[str]):
    """The registers of one operand: `{0}` is all of them, and `{0[2]}` is one."""

    def __format__(self, _: str) -> str:
        return ", ".join(self)


def do(
    b: Lowering, text: str, *args: ir.Scalar, reads: Storage = (), changes: Storage = ()
) -> None:
    """The fields are `args`, then `reads`, then `changes`. Semicolons part instructions."""
    operands = tuple(b.expr(x).operand for x in args)
    b.emit(ops.Intrinsic, (), text, operands, tuple(reads), tuple(changes))


def get(b: Lowering, dtype: cm.DType, text: str, *args: ir.Scalar, reads: Storage = ()) -> ir.Expr:
    """The fields are the result, then `args`, then `reads`."""
    out = b.value(dtype)
    b.emit(ops.Intrinsic, (out,), text, tuple(b.expr(x).operand for x in args), tuple(reads))
    return b.expr(out)


def address(b: Lowering, memory: ir.Memory) -> ir.Expr:
    """Of a shared buffer. As an operand, that is a register and a displacement."""
    return get(b, cm.i32, "add.s32 {0}, {1}", reads=[memory])


def by_one_lane(b: Lowering, write: Callable[[], None]) -> None:
    """It is the same lane each time, and the whole warp must get here."""
    b.branch(get(b, cm.boolean, "elect.sync _|{0}, 0xffffffff"), write)


def publish(b: Lowering) -> None:
    """Lets TMA and `wgmma` see what this warp's ordinary stores have put in shared memory."""
    do(b, "fence.proxy.async.shared::cta")
    b.barrier("warp")


def vector(first: int, count: int) -> str:
    """The fields from `first` on, in braces."""
    return "{{" + ", ".join(f"{{{i}}}" for i in range(first, first + count)) + "}}"

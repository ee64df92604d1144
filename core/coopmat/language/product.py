"""The product of a warp's fragments, and what any product asks of its operands."""

from __future__ import annotations

from typing import Any

from coopmat import dtypes
from coopmat.dtypes import DType
from coopmat.errors import KernelError
from coopmat.ir import ops
from coopmat.language.context import current
from coopmat.language.fragment import Fragment
from coopmat.language.scales import checked, product_type, scaled_cell
from coopmat.language.tensor import Tensor
from coopmat.layout import Role


def execute(
    a: Fragment,
    b: Fragment,
    acc: Fragment,
    out: Fragment | None = None,
    *,
    scales: tuple[Tensor | None, Tensor | None] | None = None,
    scale_block: int | tuple[int, int] = 32,
) -> Fragment:
    """`acc += a @ b`. With `out`, the sum goes there and `acc` is left alone.

    With `scales=(of_a, of_b)`, `a[i, k]` counts `of_a[i, k // scale_block]` times, and `b[k, j]`
    counts `of_b[k // scale_block, j]` times. Either view may be None. Past its edge, it is 1.
    """
    for fragment, role in (
        (a, Role.A),
        (b, Role.B),
        (acc, Role.ACC),
        (acc if out is None else out, Role.ACC),
    ):
        require_role(fragment, role, "cm.execute")
    if (a.ir.rows, a.ir.cols, b.ir.cols) != (acc.ir.rows, b.ir.rows, acc.ir.cols):
        shapes = ["x".join(map(str, fragment.shape)) for fragment in (a, b, acc)]
        raise KernelError(
            "cannot add the product of a {} and a {} fragment to a {} one".format(*shapes),
            hint="Make all three from the same cm.Shape.",
        )
    if a.ir.k_order != b.ir.k_order:
        raise KernelError(
            f"A holds k in {a.ir.k_order} and B in {b.ir.k_order}, but a product needs one order",
            hint="Load both with the same k_order.",
        )
    of_a, of_b = checked(scales, scale_block, (a.dtype, b.dtype), "cm.execute")
    a = a.map(scaled_cell(of_a, 1), product_type(a.dtype, of_a[0].dtype)) if of_a else a
    b = b.map(scaled_cell(of_b, 0), product_type(b.dtype, of_b[0].dtype)) if of_b else b
    total = acc
    if out is not None and out is not acc:
        total = out if out.dtype.holds(acc.dtype) else acc.like()
        total.assign(acc)
    require_accumulates(total, a.dtype, b.dtype)
    current().emit(ops.Execute, a.ir, b.ir, total.ir)
    return total if out is None else out.assign(total)


def require_role(fragment: Any, role: Role, user: str) -> None:
    if not isinstance(fragment, Fragment) or fragment.role is not role:
        hint = None
        if isinstance(fragment, Fragment):
            hint = f"Change its role with cm.cast(fragment, dtype, role=cm.Role.{role.name})."
        elif isinstance(fragment, Tensor):
            hint = "Load it with cm.Fragment.load. A pipeline's tiles go to cm.block_mma."
        raise KernelError(
            f"{user} needs a fragment in role {role.name}, not {fragment!r}", hint=hint
        )


def require_accumulates(acc: Fragment, a: DType, b: DType) -> None:
    """Refuses an accumulator into which products of those types would have to be narrowed."""
    summed = dtypes.accumulator(acc.dtype)
    if acc.dtype.bits < 16 or not (summed.holds(a) and summed.holds(b)):
        raise KernelError(
            f"products of {a} and {b} cannot be summed in {acc.dtype}",
            hint=f"Give the accumulator the type {dtypes.accumulator(dtypes.common(a, b))}.",
        )

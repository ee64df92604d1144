"""The manual level: a lane's registers as a list of numbers, in a layout that the user names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from coopmat import dtypes
from coopmat.capability import MmaSpec
from coopmat.dtypes import DType
from coopmat.errors import KernelError, UnsupportedError
from coopmat.ir import Expr, ops
from coopmat.language import threads
from coopmat.language.context import current
from coopmat.language.fragment import Fragment, combine, store
from coopmat.language.product import execute
from coopmat.language.tensor import Tensor
from coopmat.layout import Layout, Role


def pack(
    role: Role,
    layout: Layout,
    registers: Sequence[Any],
    dtype: DType,
    instruction: str | None = None,
) -> Fragment:
    """The fragment whose cells the lanes hold as `registers`, in `layout`."""
    fragment = Fragment(role, *layout.shape, dtypes.as_dtype(dtype), instruction)
    current().emit(
        ops.FragmentPack, fragment.ir, layout, _vector(registers, layout, fragment.dtype)
    )
    return fragment


def unpack(fragment: Fragment, layout: Layout) -> list[Expr]:
    """This lane's cells of `fragment`, as they would be in `layout`."""
    _require_usable(layout)
    if not isinstance(fragment, Fragment) or layout.shape != fragment.shape:
        raise KernelError(f"a layout of {layout.shape} cells does not fit {fragment!r}")
    width = layout.elements_per_lane
    return _numbers(
        current().define(ops.FragmentUnpack, fragment.dtype, width, layout, fragment.ir)
    )


def relayout(registers: Sequence[Any], source: Layout, wanted: Layout) -> list[Expr]:
    """The same matrix in another layout. The report says what that cost."""
    return unpack(pack(Role.ACC, source, registers, current().meet(*registers)), wanted)


def execute_registers(
    spec: MmaSpec, a: Any, b: Any, c: Any, *, scales: Any = None, out: Any = None
) -> Any:
    if (scales is None) != (spec.scales is None) or (scales is not None and len(scales) != 2):
        needs = "needs scales=(of_a, of_b)" if spec.scales else "takes no scales"
        raise KernelError(f"{spec.instruction} {needs}")
    name = None if spec.is_emulated else spec.instruction
    lhs, rhs, acc = (
        pack(role, spec.layout(role), registers, spec.dtype(role), name)
        for role, registers in zip(Role, (a, b, c))
    )
    if spec.scales is None:
        execute(lhs, rhs, acc)
        return _given_back(unpack(acc, spec.layout(Role.ACC)), out)
    layouts, dtype = [spec.scales.layouts[role] for role in (Role.A, Role.B)], spec.scales.dtype
    factors = [_vector(registers, layout, dtype) for registers, layout in zip(scales, layouts)]
    if dtype.min < 0:
        factors = [(x.bitcast(dtypes.u8) & 0x7F).to(dtypes.u8).bitcast(dtype) for x in factors]
    if name:
        current().emit(ops.Execute, lhs.ir, rhs.ir, acc.ir, tuple(x.operand for x in factors))
    else:
        held = [
            pack(Role.ACC, layout, _numbers(x), dtypes.f32) for x, layout in zip(factors, layouts)
        ]
        _execute_scaled_by_parts(lhs, rhs, acc, *held)
    return _given_back(unpack(acc, spec.layout(Role.ACC)), out)


def _execute_scaled_by_parts(
    a: Fragment, b: Fragment, acc: Fragment, of_a: Fragment, of_b: Fragment
) -> None:
    """Multiplies each part of k alone and scales its sum in f64, where no scale can overflow."""
    builder, count = current(), of_a.shape[1]
    builder.assigning = "scales"
    tables = [
        threads.shared((builder.warps, *x.shape), dtypes.f32)[threads.warp_id()]
        for x in (of_a, of_b)
    ]
    store(tables[0], of_a)
    store(tables[1], of_b)
    threads.warp_barrier()
    depth = a.shape[1] // count
    wide = dtypes.f32 if dtypes.f64 in builder.target.missing_types else dtypes.f64

    def add_part(part: int) -> None:
        def kept(x: Expr, k: Expr) -> Expr:
            return builder.select(k // depth == part, x, builder.expr(0, x.dtype))

        def scaled(x: Expr, row: Expr, col: Expr) -> Any:
            left, right = tables[0][row, part].to(wide), tables[1][part, col]
            if wide is dtypes.f64:
                return x * (left * right)
            # In this order no step overflows or vanishes unless the result does.
            return builder.select((left > 1) ^ (right > 1), x * (left * right), x * left * right)

        total = acc.like(dtypes.f32)
        total.fill(0)
        execute(a.map(lambda x, _, k: kept(x, k)), b.map(lambda x, k, _: kept(x, k)), total)
        combine(lambda x, y: x + y, [acc, total.map(scaled, wide)], into=acc)

    for part in range(count):
        add_part(part)
    threads.warp_barrier()


def load_matrix(
    spec: MmaSpec, row: Any, role: Role, count: int, transposed: bool = False, *, out: Any = None
) -> Any:
    offset, guard, width = _matrix_rows(row, count, transposed)
    loaded = current().define(
        ops.LoadMatrix, row.dtype, width, row.memory, offset, guard, bool(transposed)
    )
    return _given_back(_numbers(loaded), out)


def store_matrix(
    spec: MmaSpec, row: Any, registers: Any, role: Role, count: int, transposed: bool = False
) -> None:
    b, (offset, guard, width) = current(), _matrix_rows(row, count, transposed)
    if len(registers) != width:
        raise KernelError(
            f"{count} matrices of {row.dtype} take {width} numbers a lane, not {len(registers)}"
        )
    value = b.pick([b.expr(x, row.dtype) for x in registers])
    b.emit(ops.StoreMatrix, row.writable().memory, offset, value, guard, bool(transposed))


def _matrix_rows(row: Any, count: int, transposed: bool) -> tuple[Expr, Expr, int]:
    b = current()
    if b.target.lanes < 32:
        cause = f"moving 8x8 matrices takes 32 lanes, and a warp on {b.target} has {b.target.lanes}"
        raise UnsupportedError(cause, hint="Use Fragment.load and cm.store, which work anywhere.")
    if not isinstance(row, Tensor) or row.ndim != 1 or b.expr(row.strides[0]).constant != 1:
        raise KernelError(f"each lane gives a contiguous row, as in tile[r, c:], not {row!r}")
    if count not in (1, 2, 4):
        raise KernelError(f"1, 2 or 4 matrices are moved at once, not {count!r}")
    size = row.dtype.itemsize
    if size > (2 if transposed else 4) or row.memory.packed:
        raise KernelError(
            f"matrices of {row.dtype} cannot be moved{' transposed' * bool(transposed)}"
        )
    # Lanes past the last matrix give no row, so theirs need not exist. Some chips still
    # want a valid address from them.
    gives = threads.lane_id() < 8 * count
    length = b.select(gives, row.shape[0], 16 // size)
    b.emit(ops.CheckIndex, b.expr(16 // size - 1), length, f"the row of {row.memory.name}")
    return b.select(gives, row.offset, 0), (length >= 16 // size) & row.guard, count * 4 // size


def _require_usable(layout: Layout) -> None:
    layout.require_known()
    if layout.lanes != (lanes := current().target.lanes):
        raise UnsupportedError(
            f"this layout is for {layout.lanes} lanes, and a warp on {current().target} has {lanes}"
        )


def _vector(registers: Any, layout: Layout, dtype: DType) -> Expr:
    """Padding at the end may be left out."""
    _require_usable(layout)
    b, width = current(), layout.elements_per_lane
    if not isinstance(registers, list | tuple | Expr):
        raise KernelError(f"a lane's registers are a list of numbers, not {registers!r}")
    given = b.pick([b.expr(x, dtype) for x in registers])  # type: ignore[union-attr]
    if given.width > width or any(layout.element_cells[given.width :]):
        raise KernelError(f"each lane holds {width} elements of this matrix, not {given.width}")
    return b.pick([given], [min(i, given.width - 1) for i in range(width)])


def _numbers(vector: Expr) -> list[Expr]:
    return [vector[i] for i in range(vector.width)]


def _given_back(numbers: list[Expr], out: Any) -> Any:
    if out is None:
        return numbers
    if not isinstance(out, list) or len(out) != len(numbers):
        raise KernelError(f"out must be a list of {len(numbers)} numbers")
    out[:] = numbers
    return out


# What stands in for the methods of `MmaSpec` inside a kernel.
METHODS: dict[Any, Any] = {
    MmaSpec.execute: execute_registers,
    MmaSpec.load_matrix: load_matrix,
    MmaSpec.store_matrix: store_matrix,
}
